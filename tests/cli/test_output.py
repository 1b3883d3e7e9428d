import json
import math
import sys

from gguf_graft.cli import output
from tests import builders

HOSTILE = "[bold]\x1b]0;title\x07\nerror: \u202e\x9b"


def test_text_from_a_file_is_inert(tmp_path, command):
    file = builders.model(keys={"general.name": ("s", HOSTILE), HOSTILE: ("s", [HOSTILE])})
    file.tensors[HOSTILE] = builders.floats("", (1,))
    path = file.write(tmp_path / "m.gguf")
    text = command("inspect", path, "--keys", "--tensors").out
    text += command("diff", path, builders.TRUNK).out
    assert r"[bold]\x1b]0;title\x07\nerror: \u202e\x9b" in text
    assert all(line.isprintable() and not line.startswith("error") for line in text.split("\n"))


def test_an_error_stays_on_one_line_whatever_the_file_says(tmp_path, command):
    path = builders.model(arch=HOSTILE).write(tmp_path / "m.gguf")
    outcome = command("merge", path, builders.DONOR, tmp_path / "out.gguf")
    assert outcome.refused("the architecture is [bold]")
    assert all(line.isprintable() for line in outcome.err.split("\n"))


def test_json_is_strict_whatever_the_file_holds(tmp_path, command):
    keys = {
        "tokens": ("s", [b"\xff"]),
        "chat": ("s", "\u2581"),
        "nan": ("f", math.nan),
        b"\xfe": ("B", 1),
    }
    path = builders.File(keys).write(tmp_path / "m.gguf")
    found = command("inspect", path, "--json").json["metadata"]
    json.dumps(found, ensure_ascii=False, allow_nan=False).encode()
    assert {key: summary["value"] for key, summary in found.items()} == {
        "tokens": ["\\xff"],
        "chat": "\u2581",
        "nan": None,
        "\\xfe": 1,
    }


def test_progress_goes_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(output, "_LOG_INTERVAL", 0)
    with output.progress("Merging", in_bytes=True) as update:
        update(1500, 2_000_000)
    assert capsys.readouterr() == ("", "Merging: 1.50 kB of 2.00 MB\n")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with output.progress("[red]Merging") as update:
        update(1, 2)
    out, err = capsys.readouterr()
    assert out == ""
    assert "[red]Merging" in err
