from contextlib import ExitStack

import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings


@pytest.fixture
def serving(fork):
    """Start real servers that last for one test. Each call gives an OpenAI base URL."""
    with ExitStack() as stack:

        def start(model=assets.SAPLING_DONOR, **choices) -> str:
            settings = serve_settings(model, ctx=512, **choices)
            return stack.enter_context(start_server(settings, fork)).base_url

        yield start


@pytest.fixture
def llama_config(tmp_path, monkeypatch):
    """Where llama-server looks for the user's options. No file is there yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    return tmp_path / "llama.cpp" / "config.ini"


@pytest.fixture
def dead_head(damaged_donor):
    return damaged_donor("blk.4.nextn.eh_proj.weight", lambda data: bytes(len(data)))


@pytest.fixture
def thinking(tmp_path) -> list[str]:
    """Server arguments under which every reply is a thought that never ends."""
    template = tmp_path / "thinks.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
    )
    return ["--chat-template-file", str(template)]
