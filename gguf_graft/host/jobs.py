"""Python jobs that run in a child, which may crash without us and frees all that it held.

A job is a generator of events. They cross as lines of JSON on the child's stdout.
"""

import importlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf_graft import errors
from gguf_graft.host.programs import child
from gguf_graft.storage.temporary import scratch_folder

Events = Iterator[dict[str, Any]]

# The current folder must not shadow a build's bindings, which PYTHONPATH names.
_START = "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
_ROOT = str(Path(errors.__file__).parent.parent)


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main()` of one of our modules in a new Python."""
    return [sys.executable, "-c", f"{_START}from {module} import main; main()", _ROOT, *arguments]


def run_in_child(
    module: str,
    request: Mapping[str, object],
    env: Mapping[str, str],
    explain: Callable[[str, int], errors.GraftError],
) -> Generator[dict[str, Any], None, None]:
    """The events of `module.main(**request)`, as they happen.

    A GraftError there is raised here. Of any other end, `explain` gets the log and the exit code.
    """
    with scratch_folder("job") as scratch:
        arguments, log = scratch / "request", scratch / "log"
        arguments.write_bytes(pickle.dumps(request))
        command = python_command(__name__, module, str(arguments))
        with (
            log.open("wb") as sink,
            child(command, env=env, stdout=subprocess.PIPE, stderr=sink) as process,
        ):
            for event in map(json.loads, process.stdout or ()):
                if "raised" in event:
                    raise getattr(errors, event["raised"], errors.InputError)(*event["with"])
                yield event
            code = process.wait()
        if code != 0:
            raise explain(log.read_text(errors="replace"), code)


def main() -> None:
    """The child's side."""
    job, arguments = importlib.import_module(sys.argv[1]).main, sys.argv[2]
    with os.fdopen(os.dup(1), "w") as events:
        os.dup2(2, 1)  # whatever a library prints belongs in the log
        try:
            for event in job(**pickle.loads(Path(arguments).read_bytes())):
                print(json.dumps(event), file=events, flush=True)
        except errors.GraftError as error:
            raised = {"raised": error.kind, "with": [error.message, error.hint]}
            print(json.dumps(raised), file=events, flush=True)
