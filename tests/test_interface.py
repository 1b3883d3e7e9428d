"""What was released stays: every line of the frozen interface is still true."""

import subprocess
import sys
from pathlib import Path

import gguf_graft
from tools import interface

ROOT = Path(__file__).parents[1]
RELEASED = (ROOT / "tests/samples/interface.txt").read_text("utf-8").splitlines()


def test_nothing_released_is_gone():
    # In a process of its own, where no test has defined an error or replaced a function.
    command = [sys.executable, "-m", "tools.interface"]
    today = set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    assert [line for line in RELEASED if line not in today] == []


def test_a_changed_parameter_is_noticed(monkeypatch):
    monkeypatch.setattr(gguf_graft, "inspect", lambda path, *, tensors=False: None)
    assert set(RELEASED) - set(interface.lines()) == {"inspect(0: model)"}
