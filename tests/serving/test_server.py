import sys
from pathlib import Path

import pytest

from gguf_graft.errors import ServerError
from gguf_graft.serving import keys, server
from gguf_graft.serving.client import Client
from gguf_graft.serving.settings import serve_settings
from tests.builders import TRUNK


def start(tmp_path, script, is_ready):
    log = tmp_path / "log"
    with server.logged_child(["sh", "-c", script], {}, log) as process:
        server.await_start("the program", process, log, is_ready)


def test_a_program_that_hangs_in_silence_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_SILENT_MINUTES", 0.001)
    with pytest.raises(ServerError, match="the program has not started"):
        start(tmp_path, "exec sleep 600", lambda: False)


def test_one_that_ends_is_explained(tmp_path):
    with pytest.raises(ServerError, match="exit code 3: no room"):
        start(tmp_path, "echo no room; exit 3", lambda: False)


def test_keys_reach_the_server_clean_however_they_were_saved(fork, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes("# ours\r\nsesame\r\nbarley \r\n".encode("utf-16"))
    (tmp_path / "b").write_bytes("millet\r\n".encode("utf-8-sig"))
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(tmp_path / "b"))
    settings = serve_settings(TRUNK, ctx=256, server_args=["--api-key-file", str(tmp_path / "a")])
    with keys.clean_keys(settings, {}) as (given, _):
        assert Path(given.api_key_file).stat().st_mode & 0o077 == 0
    with server.start_server(settings, fork) as running:
        for key in ("sesame", "barley", "millet"):
            assert Client(running.client.url, key).post("/tokenize", {"content": "a"})["tokens"]
            assert key not in f"{running.process.args} {running.log.read_text()}"
        with pytest.raises(ServerError, match=r"(?i)key"):
            Client(running.client.url, "oats").post("/tokenize", {"content": "a"})
        assert not Path(running.process.args[-1]).parent.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems choose ports otherwise")
def test_a_chosen_port_goes_to_no_one_else():
    claimed = [server.claim_port("127.0.0.1", 0) for _ in range(500)]
    assert len(set(claimed)) == len(claimed)
    assert server.claim_port("127.0.0.1", claimed[0]) == claimed[0]


def test_the_seed_may_come_from_the_environment(serving, monkeypatch):
    def texts(seed):
        monkeypatch.setenv("LLAMA_ARG_SEED", seed)
        client, request = Client(serving()), {"prompt": "The", "n_predict": 32, "ignore_eos": True}
        return {client.post("/completion", request)["content"] for _ in range(3)}

    assert (len(texts("1")), len(texts("-1"))) == (1, 3)
