"""Fit and the served checks on a model that graft did not make."""

import pytest

from gguf_graft.serving.settings import serve_settings
from tests import smollm2
from tools.bench_fit import compare

pytestmark = smollm2.needed

EXAMPLE = (
    "<|im_start|>user\\nWhat is the weather in Lisbon?<|im_end|>\\n<|im_start|>assistant\\n"
    '<tool_call>\\n{"name": "get_weather", "arguments": {"city": "Lisbon"}}\\n</tool_call>'
    "<|im_end|>\\n"
)


@pytest.fixture(scope="module")
def models(fork, tmp_path_factory):
    return smollm2.convert(fork, tmp_path_factory.mktemp("smollm2"))


def test_fit_is_within_2_percent(fork, models):
    for model, cache_type in zip(models, ("f16", "q8_0"), strict=True):
        assert abs(compare(serve_settings(model, cache_type=cache_type), fork)["error"]) < 0.02


def test_the_checks_pass_or_do_not_apply(fork, command, models):
    result = command("check", models[1], "--server", fork.bin_dir, "--depth", 500, "--json")
    others = [check["name"] for check in result.json["checks"] if check["status"] != "pass"]
    assert (result.code, others) == (0, ["thinking", "tools", "image"])


def test_it_calls_a_tool_once_its_template_shows_how(fork, command, models, tmp_path):
    text = (fork.source_dir / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text("utf-8")
    at = text.index("{%- else %}", text.index("</tool_call><|im_end|>"))
    template = tmp_path / "tools.jinja"
    template.write_text(f"{text[:at]}{{{{- '{2 * EXAMPLE}' }}}}\n{text[at:]}", "utf-8")
    options = ["--server", fork.bin_dir, "--only", "tools", "--tokens", 24, "--json"]
    result = command("check", models[1], *options, "--", "--chat-template-file", template)
    assert result.json["checks"][0]["status"] == "pass"
