import json

import pytest

from tests.companions import projector, qwen_projector
from tools.fuzz_traffic import main
from tools.tiny_models import FAMILIES
from tools.tiny_models.spec import EMBD


def fuzz(fork, folder, family, *options):
    model = FAMILIES[family]().write(folder / "model.gguf")
    stretched = ["--override-kv", f"{family}.context_length=int:1024"]
    own = [*stretched, "--chat-template", "chatml", "-t", "1"]
    options += ("--requests", "40", "--server", str(fork.server))
    return main([str(model), *options, "--", *own])


@pytest.mark.parametrize(("family", "eyes"), [("gemma3", projector), ("qwen35moe", qwen_projector)])
def test_no_reply_depends_on_the_traffic(fork, tmp_path, capsys, family, eyes):
    path = eyes(EMBD).write(tmp_path / "projector.gguf")
    assert fuzz(fork, tmp_path, family, "--mmproj", str(path)) == 0
    summary = capsys.readouterr().err
    assert summary.startswith("0 of 40 replies") and " 0 resumed" not in summary


def test_it_prints_those_that_do(fork, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tools.fuzz_traffic.OPTIONS", 3 * [{"n_cache_reuse": 8}])  # off the grid
    assert fuzz(fork, tmp_path, "gemma3") == 1
    found = json.loads(capsys.readouterr().out.splitlines()[0])
    assert found["got"][0] != found["alone"]
