import socket
from contextlib import ExitStack

import psutil
import pytest

from gguf_graft import assets
from gguf_graft.errors import ServerError
from gguf_graft.measure.drafting import sample_drafts
from gguf_graft.serving.memory.buffers import reported_buffers
from gguf_graft.serving.rpc import start_worker
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tools.server_log import LOADED, read_log

DONOR = assets.SAPLING_DONOR


@pytest.fixture
def workers(fork):
    with ExitStack() as stack:
        yield [stack.enter_context(start_worker(fork, port=0, threads=1)) for _ in range(2)]


def test_identity_holds_across_two_workers(fork, command, workers):
    addresses = ",".join(worker.address for worker in workers)
    options = ["--rpc", addresses, "--server", fork.bin_dir, "--ctx", 512, "--json"]
    result = command("identity", DONOR, "--draft", 7, "--prompts", 2, "--tokens", 24, *options)
    assert (result.code, len(result.json["setup"]["devices"])) == (0, 2)


def test_each_holds_a_part_and_the_loss_of_one_is_explained(fork, workers):
    addresses = [worker.address for worker in workers]
    settings = serve_settings(DONOR, ctx=512, rpc=addresses, server_args=["-lv", "4"])
    with pytest.raises(ServerError, match="worker"), start_server(settings, fork) as server:
        log = read_log(server, LOADED)
        for address in addresses:
            assert dict(reported_buffers(log, rf"RPC\d\[{address}\]"))["model"] > 0.5
        workers[1].process.kill()
        sample_drafts(server.client)
    server.log.unlink()


def test_a_worker_listens_on_loopback_and_warns(fork, command, monkeypatch):
    listening = []

    def look(worker):
        found = psutil.Process(worker.process.pid).net_connections()
        listening.extend(each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN)

    monkeypatch.setattr("gguf_graft.serving.rpc.Worker.wait", look)
    result = command("worker", "--port", 0, "--server", fork.bin_dir, "--json")
    assert (result.code, listening) == (0, ["127.0.0.1"])
    assert "no authentication" in result.err
    assert not psutil.pid_exists(result.json["pid"])


def test_a_device_that_is_not_there(fork, command, home):
    result = command("worker", "--port", 0, "--server", fork.bin_dir, "--device", "CUDA9")
    assert result.refused("there is no device CUDA9")


def test_bad_addresses(command):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        silent = f"127.0.0.1:{ours.getsockname()[1]}"
        assert command("serve", DONOR, "--rpc", silent).refused(f"no worker answers at {silent}")
    for address in ("127.0.0.1:port", "127.0.0.1:70000", ":1", ""):
        assert command("serve", DONOR, "--rpc", address).refused("not a worker's address")
