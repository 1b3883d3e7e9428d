import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import DONOR, SAMPLES, TRUNK, TRUNKS, codes, model, sha256, values


@pytest.fixture
def merged(tmp_path):
    return graft.merge(TRUNK, DONOR, tmp_path / "merged.gguf").output


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_verify_writes_nothing(merged, command):
    outcome = command("strip", merged, "--verify", "--json")
    assert (outcome.code, outcome.json["verified"]) == (0, True)
    assert outcome.json["files"] == [{"output": None, "size": 1_792_000, "sha256": sha256(TRUNK)}]
    assert builders.listing(merged.parent) == [merged.name]


def test_no_changed_byte_of_the_trunk_passes(tmp_path, save):
    trunk = model(
        tokens=2, width=2, keys={".attention.head_count_kv": ("I", [0, 2])}, trailer=b"end"
    )
    donor = model(tokens=2, width=2, head=1)
    merged = graft.merge(save(trunk), save(donor), tmp_path / "merged.gguf").output
    original, found = merged.read_bytes(), open_model(merged)
    head = found.tensors["blk.2.attn_q.weight"].start
    array = original.index(b"head_count_kv") + len("head_count_kv")
    rows = original.index(b"token_embd.weight")
    for offset in [
        *range(array, array + 16 + 8),
        *range(original.index(b"general.name"), original.index(b"Outline") + 7),
        *range(rows, original.index(b"blk.2.attn_q") - 8),
        *range(found.shards[0].data_start, head),
        *range(-3, 0),
    ]:
        merged.write_bytes(original)
        flip(merged, offset)
        with pytest.raises(graft.GraftError):
            graft.strip(merged, verify=True)
    merged.write_bytes(original)
    assert graft.strip(merged, verify=True).verified


def test_a_failed_verification_is_exit_1_and_keeps_the_old_output(merged, out, command):
    flip(merged, 1_000_000)
    out.write_bytes(b"old")
    for arguments in (["--verify"], [out, "--verify", "--force"], ["--against", TRUNK]):
        outcome = command("strip", merged, *arguments)
        assert (outcome.code, outcome.out) == (1, "")
        assert sha256(TRUNK) in outcome.err
    assert out.read_bytes() == b"old"
    report = graft.strip(merged, out, force=True)
    assert (report.verified, codes(report)) == (False, ["trunk-changed"])
    assert report.files[0].sha256 == sha256(out)


def test_against(merged, command):
    for right in (TRUNK, sha256(TRUNK), f"sha256:{sha256(TRUNK).upper()}"):
        assert command("strip", merged, "--against", right).code == 0
    for wrong in (TRUNKS["Q2_0"], "0" * 64):
        assert command("strip", merged, "--verify", "--against", wrong).code == 1
    assert command("strip", merged, "--against", sha256(TRUNK)[:-1]).refused("nor a sha256")
    assert command("strip", merged, "--against", "").code == 2


def test_never_passes_with_nothing_to_compare(out, command):
    assert command("strip", DONOR, "--verify").refused("nothing to compare with")
    assert command("strip", DONOR, out, "--verify").refused("nothing to compare with")
    assert command("strip", DONOR).refused("nothing to do")
    assert "Not verified" in command("strip", DONOR, out).out


@pytest.mark.parametrize(
    "keys", [{}, {"graft.head_blocks": ("I", 2), "graft.tool": ("s", "other")}]
)
@pytest.mark.parametrize("head_last", [True, False])
def test_files_from_other_tools_and_own_heads(save, out, keys, head_last):
    whole = model(head=1, keys=keys | {".attention.head_count_kv": ("I", [0, 2, 2])})
    bare = model(keys={".attention.head_count_kv": ("I", [0, 2])})
    for file in () if head_last else (whole, bare):
        file.tensors["output.weight"] = file.tensors.pop("output.weight")
    graft.strip(save(whole), out)
    assert out.read_bytes() == bare.encode()


def test_a_split_model_with_its_own_head_strips_to_one_file(tmp_path, out):
    graft.strip(model(head=1).write_split(tmp_path / "m", 4, 3)[2], out)
    assert out.read_bytes() == model().encode()


def test_an_edit_after_the_merge_survives_the_strip(tmp_path, merged, out):
    edited = graft.edit(merged, tmp_path / "edited.gguf", values={"general.name": "Mine"})
    assert codes(edited) == ["trunk-changed"]
    trunk = graft.edit(TRUNK, out, values={"general.name": "Mine"}).output
    assert graft.strip(edited.output, against=trunk).verified
    with pytest.raises(graft.CheckFailed):
        graft.strip(edited.output, verify=True)


def test_what_cannot_be_stripped(tmp_path, merged, out, command):
    assert command("strip", TRUNK, out).refused("has no MTP head")
    assert command("strip", SAMPLES / "head-v1.gguf", out).refused("is only a head")
    for key, value, cause in [
        ("graft.format_version", 3, "has graft format 3"),
        ("graft.trunk.layout", '{"files":[{"tensors":55}]}', "had 55 when it was merged"),
        *(
            ("graft.trunk.layout", text, "is damaged")
            for text in ("[", "[]", '{"files":[]}', '{"files":[{"tensors":-1}]}', '{"files":[7]}')
        ),
    ]:
        edited = graft.edit(merged, tmp_path / "edited.gguf", values={key: value}, force=True)
        assert command("strip", edited.output, out).refused(cause)


# The files in samples/surgery were written by released formats, and must never be regenerated.


def test_frozen_grafts_still_strip():
    assert graft.strip(SAMPLES / "merged-v1.gguf", verify=True).files[0].sha256 == sha256(
        SAMPLES / "trunk.gguf"
    )
    assert graft.strip(SAMPLES / "merged-published.gguf", against=SAMPLES / "trunk.gguf").verified
    assert [
        f.sha256 for f in graft.strip(SAMPLES / "merged-v1-irregular.gguf", verify=True).files
    ] == [
        "c6e4c2bbca39e6546de9212d7a8d52ac1d77b7081b5770150f38958f7c20ff5b",
        "289a66164a49acc7926db59bbb47c9694bfa25af3017ed50006dfab61bc416f7",
    ]


@pytest.mark.parametrize("name", ["head-v1", "head-published", "sidecar-v1"])
def test_frozen_heads_still_merge_to_the_same_bytes(out, name):
    graft.merge(
        SAMPLES / "trunk.gguf",
        SAMPLES / f"{name}.gguf",
        out,
        embed_tokens=True,
        reference_layout=True,
    )
    assert sha256(out) == sha256(SAMPLES / "merged-published.gguf")


def test_format_1_is_still_written_as_it_was_frozen(tmp_path, out):
    sidecar = SAMPLES / "sidecar-v1.gguf"
    assert sha256(
        graft.merge(SAMPLES / "trunk.gguf", sidecar, out, graft_format=1).output
    ) == sha256(SAMPLES / "merged-v1.gguf")
    assert sha256(graft.extract(sidecar, tmp_path / "h").output) == sha256(SAMPLES / "head-v1.gguf")
    assert values(sidecar)["graft.format_version"] == 1
