"""A llama-server process that lives for one `with` block."""

import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.engine.diagnosis import diagnose
from gguf_graft.errors import InputError, ServerError
from gguf_graft.host import cache
from gguf_graft.host.programs import Command, child, exit_code
from gguf_graft.serving.client import Client, is_loopback, key_in_environment
from gguf_graft.serving.keys import clean_keys, key_files, read_keys
from gguf_graft.serving.settings import LOOPBACK, ServeSettings
from gguf_graft.serving.states import state_variables

_LOG_TAIL = 1 << 16
_SILENT_MINUTES = 60


@dataclass(frozen=True)
class Server:
    client: Client
    process: "subprocess.Popen[bytes]"
    log: Path

    @property
    def base_url(self) -> str:
        """What an OpenAI client wants."""
        return f"{self.client.url}/v1"

    def wait(self) -> None:
        """Block while the server runs. Nothing of ours ends it here, so any end is an error."""
        raise self.post_mortem()

    def post_mortem(self) -> ServerError:
        if exit_code(self.process) == 0:
            message = "llama-server was told to stop by another program"
            return ServerError(message, f"Start it again. The log is {self.log}.")
        return post_mortem("llama-server", self.process, self.log)

    def death(self) -> ServerError | None:
        """Why it died, if it did. A dying server drops its connections before it exits."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
            return self.post_mortem()
        return None


def address(settings: ServeSettings, host: str, port: int) -> tuple[str, int]:
    """Where the server will listen, since the user's own arguments may say otherwise.

    Beyond loopback it needs a key.
    """
    given = settings.own.value("--port") or str(port)
    if not given.isdecimal() or int(given) > 65535:
        raise InputError(f"{given} is not a port", "Give a number up to 65535; 0 finds a free one.")
    hosts = settings.own.value("--host") or host
    if not all(map(is_loopback, hosts.split(","))) and not (
        settings.allow_no_key or api_key(settings)
    ):
        raise InputError(
            f"anyone who can reach {hosts or 'this machine'} could use it: there is no API key",
            "Set LLAMA_API_KEY or give --api-key-file; `graft serve --no-api-key` does without.",
        )
    return hosts, int(given)


def api_key(settings: ServeSettings) -> str | None:
    """One of the keys that the server will ask for."""
    keys = [key for file in key_files(settings) for key in read_keys(file)]
    return keys[0] if keys else key_in_environment()


def claim_port(host: str, port: int) -> int:
    """`port` if it is free, or any free one for 0: another server must not pass for ours."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            found = int(probe.getsockname()[1])
            if not port and is_loopback(host):
                # A connection that this end closes keeps the system from giving the port to anyone
                # else for a while. Servers, which reuse addresses, can still take it.
                with socket.create_connection((host, found), timeout=10):
                    probe.accept()[0].close()
            return found
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host} port {port}: {cause}",
            "Stop what is using it, or choose another --port or --host.",
        ) from error


def reachable(host: str) -> str:
    """The address at which this machine reaches something that listens on `host`."""
    return {"0.0.0.0": LOOPBACK, "": LOOPBACK, "::": "::1"}.get(host, host)


def local_url(hosts: str, port: int | str) -> str:
    reach = reachable(hosts.split(",")[0])
    return f"http://[{reach}]:{port}" if ":" in reach else f"http://{reach}:{port}"


@contextmanager
def logged_child(
    command: Command, env: Mapping[str, str], log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    log.parent.mkdir(parents=True, exist_ok=True)
    # A server holds nothing worth saving, and a busy one is slow to heed a polite signal.
    kill = getattr(signal, "SIGKILL", signal.SIGTERM)
    with log.open("wb") as sink, ExitStack() as stack:
        try:
            process = stack.enter_context(child(command, env=env, stdout=sink, orphan_signal=kill))
        except OSError as error:
            hint = "--server takes a llama-server built for this machine."
            raise ServerError(f"cannot run {command[0]}: {error.strerror}", hint) from error
        yield process


def post_mortem(program: str, process: "subprocess.Popen[bytes]", log: Path) -> ServerError:
    code = exit_code(process)
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        tail = file.read().decode(errors="replace")
    return diagnose(program, tail, code, f"The log is {log}.")


def await_start(
    program: str, process: "subprocess.Popen[bytes]", log: Path, is_ready: Callable[[], bool]
) -> None:
    """Loading may take any time, so the deadline runs from the last thing that was logged."""
    logged, since = 0, time.monotonic()
    while not is_ready():
        if process.poll() is not None:
            raise post_mortem(program, process, log)
        if (size := log.stat().st_size) != logged:
            logged, since = size, time.monotonic()
        if time.monotonic() - since > _SILENT_MINUTES * 60:
            message = f"{program} has not started, and was silent for {_SILENT_MINUTES} minutes"
            raise ServerError(message, f"The log is {log}.")
        time.sleep(0.05)


@contextmanager
def start_server(
    settings: ServeSettings, build: Build, *, host: str = LOOPBACK, port: int = 0
) -> Iterator[Server]:
    """Run the server, healthy, until the block ends. Port 0 takes any free port.

    The log is kept if the server fails, or if the port was named.
    """
    host, named = address(settings, host, port)
    port = claim_port(host.split(",")[0], named)
    prefix = settings.own.value("--api-prefix") or ""
    client = Client(local_url(host, port) + prefix, api_key(settings))
    log = cache.home() / "logs" / f"llama-server-{port}.log"
    variables = build.environment(invariant=settings.invariant) | state_variables(settings, build)
    with ExitStack() as stack:
        with clean_keys(settings, variables) as (given, env):
            command = [str(build.server), *given.arguments(host, port)]
            if settings.own.has("--port") and not named:
                command += ["--port", str(port)]
            process = stack.enter_context(logged_child(command, env, log))
            await_start("llama-server", process, log, client.is_healthy)
        server = Server(client, process, log)
        try:
            yield server
        except ServerError as error:
            hint = f"{error.hint} The log is {log}."
            raise server.death() or ServerError(error.message, hint) from error
        has_died = process.poll() is not None
    if not (named or has_died):
        log.unlink(missing_ok=True)
