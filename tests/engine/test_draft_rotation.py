"""A model drafts the same tokens whether its tables are stored plain or rotated."""

import re

import pytest

from gguf_graft.errors import ServerError
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tests.engine.drafters import DRAFTERS
from tools.server_log import REPLIED, read_log
from tools.tiny_models import FAMILIES, rotated


def drafts(build, spec, folder, *arguments, draft=0):
    model = spec.write(folder / "target.gguf")
    arguments = ["--verbose", "--no-warmup", *map(str, arguments)]
    settings = serve_settings(model, ctx=256, draft=draft, cache_type="f16", server_args=arguments)
    with start_server(settings, build) as server:
        request = {"prompt": [5, 80, 200, 9], "n_predict": 8, "temperature": 0, "ignore_eos": True}
        server.client.post("/completion", request)
        log = read_log(server, REPLIED)
    tokens = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", log)
    assert len(set(tokens)) > 3
    return tokens


@pytest.mark.parametrize("family", ["qwen35moe", "qwen3next"])
def test_head_reads_a_rotated_embedding_table(fork, stock_server, tmp_path, family):
    plain = FAMILIES[family]()
    expected = drafts(stock_server, plain, tmp_path, draft=2)
    with pytest.raises(ServerError, match="as if it were plain"):
        drafts(stock_server, rotated(plain), tmp_path, draft=2)
    assert drafts(fork, rotated(plain), tmp_path, draft=2) == expected


@pytest.mark.parametrize("name", DRAFTERS)
def test_drafter_borrows_rotated_tables(fork, stock_server, tmp_path, name):
    kind, drafter = DRAFTERS[name]
    arguments = ["--spec-type", kind, "-md", drafter.write(tmp_path / "drafter.gguf")]
    plain = FAMILIES["qwen35"]()
    expected = drafts(stock_server, plain, tmp_path, *arguments)
    assert drafts(stock_server, rotated(plain), tmp_path, *arguments) != expected
    assert drafts(fork, rotated(plain), tmp_path, *arguments) == expected
