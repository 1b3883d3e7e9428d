import json
from dataclasses import replace
from pathlib import Path

import pytest

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError, OutputError
from gguf_graft.results.files import Curve, Figure, Point, load_result, make_result, save_result
from gguf_graft.results.privacy import public_words
from gguf_graft.results.subject import Subject
from gguf_graft.serving.settings import serve_settings
from tests.builders import DONOR, sha256

KEY = "sk-not-for-print"


@pytest.fixture
def result(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_print")
    settings = serve_settings(DONOR, server_args=["-ngl", "0"])
    settings = replace(settings, server_args=(*settings.server_args, "--api-key", KEY))
    return make_result(
        "probe",
        Subject.of(settings, Build(tmp_path / "bin/llama-server")),
        figures=[Figure("tokens", 3), Figure("rate", float("nan"), "tok/s")],
        curves=[Curve("decode", [Point(0, [1.0, 5.0, 2.0])]), Curve("prefill", [])],
        data={
            "model": DONOR,
            "error": f"{KEY} or hf_not_for_print, see {tmp_path}/a.log and http://me:pw@host/v1",
            "reply": ["/", "run /usr/bin/env"],
        },
        command=["graft", "probe", str(DONOR), "--", f"--api-key={KEY}"],
    )


def test_it_names_the_model_and_holds_no_key_or_folder(result, tmp_path):
    save_result(result, tmp_path / "r.json")
    text = (tmp_path / "r.json").read_text()
    for private in ("not-for-print", "not_for_print", "me:pw", tmp_path, DONOR.parent):
        assert str(private) not in text
    assert load_result(tmp_path / "r.json") == result
    [model] = result.subject.models
    assert (model.name, model.sha256) == (DONOR.name, sha256(DONOR))
    assert "-ctk" in result.subject.flags
    assert result.subject.hardware.cores >= 1
    assert result.data["reply"] == ["/", "run /usr/bin/env"]
    assert [figure.value for figure in result.figures] == [3, None]
    assert [curve.points[0].median for curve in result.curves] == [2.0]


@pytest.mark.parametrize(
    ("word", "public"),
    [
        ("/home/me/my models/a.gguf", "a.gguf"),
        (r"C:\Users\me\a.gguf", "a.gguf"),
        ("models/a.gguf", "models/a.gguf"),
        ("-DFLAGS=-I/home/me/a -I/home/me/b", "-DFLAGS=-Ia -Ib"),
        ("-DRPATH=$ORIGIN;/home/me/lib", "-DRPATH=$ORIGIN;lib"),
        ("https://me:pw@host/v1?key=1", "https://host/v1"),
    ],
)
def test_words_of_a_command(word, public):
    assert public_words([word]) == [public]


def test_only_a_result_is_ever_replaced(result, tmp_path):
    path, other = tmp_path / "r.json", tmp_path / "tasks.json"
    save_result(result, path)
    with pytest.raises(OutputError, match="already exists"):
        save_result(result, path)
    save_result(replace(result, label="again"), path, force=True)
    assert load_result(path).label == "again"
    other.write_text("[]")
    with pytest.raises(OutputError, match="is not a result"):
        save_result(result, other, force=True)
    assert other.read_text() == "[]"


def test_a_newer_format_is_refused(tmp_path: Path):
    (tmp_path / "r.json").write_text(json.dumps({"format": "graft-result", "format_version": 2}))
    with pytest.raises(InputError, match="newer format"):
        load_result(tmp_path / "r.json")
