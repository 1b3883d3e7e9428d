"""Real builds of llama.cpp, cached under GRAFT_HOME like any other, and models to run on them.

A test that changes GRAFT_HOME must read `source_dir` before it does.
"""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from gguf_graft import assets
from gguf_graft.cli.main import run
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import build_fork
from gguf_graft.storage import open_model

pytest_plugins = ["tests.machine_fixtures", "tests.server_fixtures"]

# llama.cpp's threads spin while they wait, and crawl when the cores are shared.
os.environ.setdefault("LLAMA_ARG_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A test that passes on one sampled text may fail on the next.
os.environ.setdefault("LLAMA_ARG_SEED", "1")
# Making the chat page takes minutes, and is left to its own test.
os.environ.setdefault("GRAFT_CHAT_PAGE", "0")


@pytest.fixture(scope="session")
def fork() -> Build:
    """The patched CPU build."""
    return build_fork(cpu=True)


@pytest.fixture(scope="session")
def stock() -> Build:
    """The unpatched CPU libraries and their bindings.

    Count on no programs here: compiling them a second time would double a cold run.
    """
    return build_fork(cpu=True, stock=True, targets=["llama"])


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def failures(self) -> list[str]:
        return [failure["code"] for failure in self.json["failures"]]

    def refused(self, cause: str) -> bool:
        """Exit 2, ending in a one-line cause and a hint."""
        *_, error, hint = ["", "", *self.err.splitlines()]
        return self.code == 2 and cause in error and hint.startswith("hint: ")


@pytest.fixture
def command(capsys):
    """Run a `graft` command in this process."""

    def call(*arguments) -> Outcome:
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture
def damaged_donor(tmp_path):
    """Make a copy of the Sapling donor in which `change` has rewritten one tensor's bytes."""

    def make(name: str, change) -> Path:
        path = Path(shutil.copyfile(assets.SAPLING_DONOR, tmp_path / "damaged.gguf"))
        tensor = open_model(path).tensors[name]
        data = change(tensor.read())
        assert len(data) == tensor.size
        with path.open("r+b") as file:
            file.seek(tensor.start)
            file.write(data)
        return path

    return make
