"""One Ctrl-C, at each kind of place where a KeyboardInterrupt alone would not end the program."""

import os
import subprocess
import sys
import threading

import pytest

import gguf_graft as graft
from gguf_graft.cli import interrupts
from tests.builders import TRUNK, listing

PROGRAM = """
import signal, threading, time
from concurrent.futures import ThreadPoolExecutor
from gguf_graft.cli.interrupts import exit_with
signal.signal(signal.SIGINT, signal.default_int_handler)
def press(*_): signal.raise_signal(signal.SIGINT)
def forever(): threading.Event().wait()

def in_a_finaliser():
    type("Litter", (), dict(__del__=press))()
    time.sleep(1000)

def with_a_blocked_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(forever)
        press()

def with_slow_tidying():
    try:
        press()
    finally:
        time.sleep(0.7)
        print(end="all ")

def program():
    try:
        {}()
    finally:
        print("tidied")
exit_with(program)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("place", ["in_a_finaliser", "with_a_blocked_pool", "with_slow_tidying"])
def test_one_ctrl_c_is_enough(place):
    script = PROGRAM.format(place)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    said = b"all tidied\n" if place == "with_slow_tidying" else b"tidied\n"
    assert (done.returncode, done.stdout, done.stderr) == (130, said, b"")


@pytest.mark.parametrize("started", [True, False])
def test_ctrl_c_as_the_writer_starts_its_thread(tmp_path, monkeypatch, command, started):
    threads = []

    def start(thread, real=threading.Thread.start):
        if started:
            real(thread)
            threads.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start)
    assert command("edit", TRUNK, tmp_path / "out", "--set", "general.name=x").code == 130
    assert [thread.is_alive() for thread in threads] == [False] * started
    assert listing(tmp_path) == []


@pytest.mark.parametrize("error", [ImportError("numpy"), graft.ServerError("it died")])
def test_an_error_that_ctrl_c_caused_is_an_interruption(monkeypatch, command, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(graft, "inspect", fail)
    monkeypatch.setattr(interrupts, "pressed", True)
    outcome = command("inspect", TRUNK, "--json")
    assert (outcome.code, outcome.json["error"]["kind"]) == (130, "Interrupted")
