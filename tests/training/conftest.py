import os
from functools import partial
from pathlib import Path

import pytest

from gguf_graft.host.jobs import run_in_child
from gguf_graft.measure.bindings.library import library_failure


@pytest.fixture
def on_engine(fork):
    """Run the `main` of a module in this folder on the fork's bindings, and give its events."""
    env = fork.environment()
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    explain = partial(library_failure, fork)
    return lambda module, **request: list(run_in_child(module, request, env, explain))
