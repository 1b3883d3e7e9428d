import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import File, model, tensor_bytes, values

KEYS = {
    **{f"array.{code}": (code, ["a", ""] if code == "s" else [0, 1]) for code in builders.TYPE_IDS},
    **{f"one.{code}": (code, "" if code == "s" else 1) for code in builders.TYPE_IDS},
    "empty": ("h", []),
    "tokens": ("s", [b"\xff", "\u2581"]),
}


@pytest.mark.parametrize(("order", "version"), [("<", 3), (">", 2)])
@pytest.mark.parametrize(
    ("assignment", "stored"),
    [
        ("one.B=255", ("B", 255)),
        ("one.q=-9223372036854775808", ("q", -(2**63))),
        ("one.I=1e3", ("I", 1000)),
        ("one.I=[0, 2]", ("I", [0, 2])),
        ("one.f=2", ("f", 2.0)),
        ("one.d=.1", ("d", 0.1)),
        ("one.?=False", ("?", False)),
        ("one.s=1.0", ("s", "1.0")),
        ("one.s=a=b, [c]", ("s", "a=b, [c]")),
        ('array.s=["x", "\u2581"]', ("s", ["x", "\u2581"])),
        ("array.H=[]", ("H", [])),
        ("empty=[-1]", ("h", [-1])),
        ("one.I:uint64=7", ("Q", 7)),
        ("new:STRING=12", ("s", "12")),
        ("new:INT8[]=[]", ("b", [])),
        ("new=12", ("I", 12)),
        ("new=[-1, 2]", ("i", [-1, 2])),
        ("new=5000000000", ("Q", 5_000_000_000)),
        ("new=0.5", ("f", 0.5)),
        ("new=true", ("?", True)),
        ("new=words", ("s", "words")),
        ("new=", ("s", "")),
    ],
)
def test_set_changes_one_key_and_nothing_else(
    save, out, command, order, version, assignment, stored
):
    before = model(keys=KEYS, order=order, version=version)
    assert command("edit", save(before), out, "--set", assignment).code == 0
    before.keys[assignment.split("=")[0].split(":")[0]] = stored
    assert out.read_bytes() == before.encode()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "one.B=256"], "256 does not fit the type UINT8"),
        (["--set", "one.I=-1"], "does not fit"),
        (["--set", "one.f=1e99"], "does not fit"),
        (["--set", "one.I=1.5"], "holds UINT32"),
        (["--set", "one.I=true"], "holds UINT32"),
        (["--set", "one.?=yes"], "holds BOOL"),
        (["--set", "one.f=fast"], "holds FLOAT32"),
        (["--set", "array.I=3"], "takes a JSON list"),
        (["--set", "array.s=[1]"], "holds STRING"),
        (["--set", 'array.s=["\\ud800"]'], "is not valid Unicode"),
        (["--set", "new=[[1]]"], "is not one"),
        (["--set", "new=[]"], "does not show its type"),
        (["--set", "new:INT=1"], "INT is not a type"),
        (["--set", "new:INT8=[1]"], "one value, not a list"),
        (["--set", "new"], "has no '='"),
        (["--set", "=1"], "cannot be empty"),
        (["--set", "k" * 2000 + "=1"], "above the limit"),
        (["--set", "a=1", "--set", "a=2"], "more than once"),
        (["--set", "one.I=1", "--delete", "one.I"], "more than once"),
        (["--set", "split.count=2"], "the output is one file"),
        (["--set", "general.alignment=48"], "power of two"),
        (["--set-file", "a=absent.txt"], "cannot read absent.txt"),
        (["--delete", "general.nmae"], "has no key general.nmae"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(save, out, command, options, cause):
    outcome = command("edit", save(model(keys=KEYS)), out, *options)
    assert outcome.refused(cause)
    assert "damaged" not in outcome.err
    assert not out.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_set_file_stores_text_and_delete_removes(tmp_path, save, out, command, encoding):
    text, numbers = tmp_path / "chat.jinja", tmp_path / "numbers.json"
    text.write_bytes("12\r\nun café\n".encode(encoding))
    numbers.write_bytes(b"\xef\xbb\xbf[4,\r\n5]\r\n")
    file = model(keys=KEYS)
    options = [
        "--set-file",
        f"chat={text}",
        "--set-file",
        f"array.i={numbers}",
        "--delete",
        "empty",
    ]
    assert command("edit", save(file), out, *options).code == 0
    file.keys |= {"chat": ("s", "12\nun café\n".encode()), "array.i": ("i", [4, 5])}
    del file.keys["empty"]
    assert out.read_bytes() == file.encode()


def test_python_values(save, out):
    graft.edit(save(File(KEYS)), out, values={"one.H": 7, "array.f": (0.5,), "new": ["a"]})
    assert [values(out)[key] for key in ("one.H", "array.f", "new")] == [7, [0.5], ["a"]]


def test_a_new_alignment_moves_the_tensors_without_changing_them(save, out):
    path = save(model())
    graft.edit(path, out, values={"general.alignment": 256})
    assert out.read_bytes() == model(keys={"general.alignment": ("I", 256)}).encode()
    assert tensor_bytes(out) == tensor_bytes(path)
    assert open_model(out).alignment == 256


def test_a_split_model_becomes_one_file(tmp_path, out):
    graft.edit(model().write_split(tmp_path / "m", 2, 2)[1], out)
    assert out.read_bytes() == model().encode()
