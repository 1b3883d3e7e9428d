"""Other machines' cards, through llama.cpp's RPC back end."""

import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import WORKER
from gguf_graft.errors import InputError, ServerError
from gguf_graft.host import cache, machine
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.client import is_loopback
from gguf_graft.serving.server import await_start, claim_port, logged_child, post_mortem, reachable
from gguf_graft.serving.settings import LOOPBACK

WORKER_PORT = 50052

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Worker:
    address: str
    """What `--rpc` takes."""
    process: "subprocess.Popen[bytes]"
    log: Path

    def wait(self) -> None:
        """Block while the worker runs. It never ends of itself, except by a fault."""
        raise post_mortem(WORKER, self.process, self.log)


def find_workers(lists: Sequence[str]) -> list[str]:
    """The addresses in lists such as `a:50052,b`, once each has been seen to listen."""
    found: dict[str, tuple[str, int]] = {}
    for word in (word.strip() for text in lists for word in text.split(",")):
        host, colon, port = word.partition(":")
        if not host or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
            hint = "Write HOST:PORT, with a name or an IPv4 address, and commas between workers."
            raise InputError(f"{word!r} is not a worker's address", hint)
        number = int(port or WORKER_PORT)
        found[f"{host}:{number}"] = host, number
    for name, place in found.items():
        if not _listens(*place):
            hint = "Start `graft worker` there, with a --host that this machine can reach."
            raise ServerError(f"no worker answers at {name}", hint)
    return list(found)


@contextmanager
def start_worker(
    build: Build,
    *,
    host: str = LOOPBACK,
    port: int = WORKER_PORT,
    device: str | None = None,
    threads: int | None = None,
    keep_weights: bool = False,
    invariant: bool = True,
    observer: Observer = SILENT,
) -> Iterator[Worker]:
    """Lend this machine's cards, or else its CPU, until the block ends. Port 0 takes any."""
    program = build.program(WORKER)
    if not program.is_file():
        raise InputError(f"{build.bin_dir} has no {WORKER}", "`graft build-fork` makes one.")
    if ":" in host:
        raise InputError(f"a worker cannot listen on {host}", "Give a name or an IPv4 address.")
    port = claim_port(host, port)
    who = "every user of this machine" if is_loopback(host) else f"whoever can reach {host}"
    observer.note(
        f"Warning: RPC has no authentication or encryption, so {who} can run code through this "
        "worker. Keep it to a network that you trust, or to an SSH tunnel."
    )
    command = [str(program), "--host", socket.gethostbyname(host), "--port", str(port)]
    command += ["--threads", str(threads or max(1, machine.usable_cores() // 2))]
    command += ["--device", device] if device else []
    command += ["--cache"] if keep_weights else []
    env = build.environment(invariant=invariant) | {"LLAMA_CACHE": str(cache.home())}
    log = cache.home() / "logs" / f"worker-{port}.log"
    with logged_child(command, env, log) as process:
        await_start(WORKER, process, log, lambda: _listens(reachable(host), port))
        yield Worker(f"{host}:{port}", process, log)


def _listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError):
        return False
    return True
