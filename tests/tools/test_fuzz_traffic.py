import json

import pytest

from tools.fuzz_traffic import main
from tools.tiny_models import FAMILIES


def fuzz(fork, folder, family):
    model = FAMILIES[family]().write(folder / "model.gguf")
    stretched = ["--override-kv", f"{family}.context_length=int:1024"]
    own = [*stretched, "--chat-template", "chatml", "-t", "1"]
    return main([str(model), "--requests", "40", "--server", str(fork.server), "--", *own])


@pytest.mark.parametrize("family", ["gemma3", "qwen35moe"])
def test_no_reply_depends_on_the_traffic(fork, tmp_path, capsys, family):
    assert fuzz(fork, tmp_path, family) == 0
    summary = capsys.readouterr().err
    assert summary.startswith("0 of 40 replies") and " 0 resumed" not in summary


def test_it_prints_those_that_do(fork, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tools.fuzz_traffic.OPTIONS", 3 * [{"n_cache_reuse": 8}])  # off the grid
    assert fuzz(fork, tmp_path, "gemma3") == 1
    found = json.loads(capsys.readouterr().out.splitlines()[0])
    assert found["got"][0] != found["alone"]
