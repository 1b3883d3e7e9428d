"""Real builds of llama.cpp, cached under GRAFT_HOME like any other.

A test that changes GRAFT_HOME must read `source_dir` before it does.
"""

import os

import pytest

from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.fork import build_fork

# llama.cpp's threads spin while they wait, and crawl when the cores are shared.
os.environ.setdefault("LLAMA_ARG_THREADS", "1")


@pytest.fixture(scope="session")
def fork() -> Build:
    """The patched CPU build."""
    return build_fork(cpu=True)


@pytest.fixture(scope="session")
def stock() -> Build:
    """The unpatched CPU build."""
    return build_fork(cpu=True, stock=True)
