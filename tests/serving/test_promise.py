from dataclasses import replace

import pytest

from gguf_graft import assets
from gguf_graft.serving.client import Client
from gguf_graft.serving.promise import voided_by
from gguf_graft.serving.settings import serve_settings

SETTINGS = serve_settings(assets.SAPLING_DONOR)


def causes(arguments: str = "", **changes) -> list[str]:
    lines = voided_by(replace(SETTINGS, server_args=tuple(arguments.split()), **changes))
    return [line.removeprefix("With ").partition(",")[0] for line in lines]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-np 1 -kvu --cache-reuse 0 -ub 64 --spec-draft-n-max 31", []),
        ("--context-shift --no-context-shift", []),
        ("-np 4 -kvu", []),
        ("-np 4 -kvu -no-kvu", ["--parallel 4"]),
        ("-np 33 -kvu", ["--parallel 33"]),
        ("-np 4 -kvu --context-shift", ["--parallel 4", "--context-shift"]),
        ("-np -1 -kvu -no-kvu", ["--parallel -1"]),
        ("--cache_reuse 256 --context-shift", ["--cache-reuse", "--context-shift"]),
        ("-fa off --spec-synth-len 2", ["--flash-attn off", "simulated acceptance"]),
        ("--spec-draft-sampling probabilistic", ["--spec-draft-sampling probabilistic"]),
        ("-bs", ["--backend-sampling"]),
        ("--spec-draft-n-max 32", ["--spec-draft-n-max above 31"]),
        ("--spec-default", ["--spec-ngram-mod-n-max above 31"]),
        ("--spec-type draft-mtp,ngram-simple", ["--spec-ngram-simple-size-m above 31"]),
        ("--spec-type ngram-simple --spec-ngram-simple-size-m 16", []),
        ("--spec-default --spec-auto", []),
    ],
)
def test_each_argument_that_voids_the_promise_gets_a_line(arguments, expected):
    assert causes(arguments) == expected


def test_so_do_the_mode_and_the_environment(monkeypatch):
    assert causes(invariant=False) == ["--no-invariant"]
    monkeypatch.setenv("LLAMA_ARG_CONTEXT_SHIFT", "1")
    monkeypatch.setenv("LLAMA_NO_PROMPT_GRID", "1")
    assert causes() == ["LLAMA_NO_PROMPT_GRID=1", "--context-shift"]
    assert causes("--no-context-shift") == ["LLAMA_NO_PROMPT_GRID=1"]


def test_so_does_an_architecture_that_upstream_resumes_wrongly():
    assert causes(architecture="qwen4exp") == ["qwen4exp"]
    assert causes(architecture="one that graft does not know") == []


def test_so_does_a_file_that_the_server_takes_options_from(serving, llama_config):
    assert voided_by(SETTINGS) == []
    llama_config.write_text("[*]\ntypical = 0.5\n")
    [line] = voided_by(SETTINGS)
    assert f"takes options from {llama_config}." in line
    defaults = Client(serving()).get("/props")["default_generation_settings"]
    assert defaults["params"]["typical_p"] == 0.5


def test_serve_says_so(fork, command):
    serve = ["serve", assets.SAPLING_DONOR, "--server", fork.server, "--dry-run"]
    assert "may depend" not in command(*serve).err
    assert "a reply may depend on what was cached" in command(*serve, "--", "--cache-reuse", 8).err
