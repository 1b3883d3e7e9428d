import pytest

from gguf_graft.errors import ServerError
from gguf_graft.serving import server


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
