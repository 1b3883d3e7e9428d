import time
from types import SimpleNamespace

import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tools import server_log
from tools.server_log import LOADED, REPLIED, read_log


@pytest.fixture
def server(fork):
    with start_server(serve_settings(assets.SAPLING_DONOR, ctx=256), fork) as running:
        yield running


def test_it_waits_for_a_line_that_is_yet_to_come(server, monkeypatch):
    assert REPLIED not in read_log(server, LOADED)

    def ask(_):
        server.client.post("/completion", {"prompt": "def", "n_predict": 1})

    monkeypatch.setattr(server_log, "time", SimpleNamespace(monotonic=time.monotonic, sleep=ask))
    assert REPLIED in read_log(server, REPLIED)


def test_a_line_that_never_comes_is_an_error(server):
    with pytest.raises(TimeoutError, match=REPLIED):
        read_log(server, REPLIED, seconds=0)
