"""Finding and running other programs, so that none outlives us."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from gguf_graft.errors import BuildError
from gguf_graft.host.windows import held

Command = Sequence[str | Path]

KILLED = -9  # the exit code after SIGKILL, which Windows has no name for

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 10


def find_program(name: str) -> str:
    """Look beside this Python first: wheels put cmake and ninja there, not always on PATH."""
    folders = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise BuildError(f"{name} was not found", f"Install {name} and put it on PATH.")
    return found


def capture(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout: float | None = None,
) -> tuple[bool, str]:
    """Whether `command` could run and succeeded, and all that it printed."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=env,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stdout.decode(errors="replace")


def telling_line(output: str, *markers: str) -> str:
    """The first line with the earliest of `markers` that occurs at all, else the last line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    marked = (line for marker in markers for line in lines if marker in line)
    return next(marked, lines[-1] if lines else "it printed nothing")[:300]


def git(folder: Path, *arguments: str | Path, stdin: bytes = b"") -> tuple[bool, str]:
    return capture(
        [find_program("git"), *arguments], cwd=folder, env=outside_git(folder), stdin=stdin
    )


def outside_git(folder: Path) -> dict[str, str]:
    """An environment in which git sees no repository around `folder`.

    Inside a subfolder of some repository, `git apply` succeeds and changes nothing.
    """
    pointers = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    env = {name: value for name, value in os.environ.items() if name not in pointers}
    return env | {"GIT_CEILING_DIRECTORIES": str(folder.resolve().parent)}


@contextmanager
def child(
    command: Command,
    *,
    env: Mapping[str, str],
    stdout: int | IO[bytes],
    stderr: int | IO[bytes] = subprocess.STDOUT,
    orphan_signal: int = signal.SIGTERM,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `command` until the block ends.

    If we are killed, on Linux it gets `orphan_signal`, and on Windows it is ended.
    """
    process = subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        preexec_fn=_on_our_death(orphan_signal),
    )
    with process, held(process.pid):
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                pass
            finally:
                process.kill()


def exit_code(process: "subprocess.Popen[bytes]") -> int:
    """Wait for it. On Windows, Ctrl-C cannot interrupt one long wait."""
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.5 if sys.platform == "win32" else None)


def _on_our_death(signal_number: int) -> Callable[[], None] | None:
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal_number))
        if os.getppid() != parent:
            os._exit(1)

    return arm
