"""The two wheels on Windows Python, under Wine. GRAFT_TEST_WINE_PYTHON names its python.exe."""

import json
import os
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import psutil
import pytest

from gguf_graft.engine.backends.vulkan import VULKAN
from tests.builders import DONOR, on_platforms, opt_in
from tools import engine_wheel, mingw
from tools.engine.lab import ROOT

pytestmark = [
    on_platforms("wine", "glslc", f"{mingw.PREFIX}g++-posix"),
    opt_in("GRAFT_TEST_WINE_PYTHON", "needs a Python for Windows"),
]

# Wine 8 lacks this one function, which every module written in Rust asks for.
RANDOM = b"""
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *p, long long n) { return SystemFunction036(p, n); }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("windows") / "мои модели"


@pytest.fixture(scope="module")
def graft(folder):
    """Start the installed graft, with everything in that folder."""
    engine_wheel.pack_wheel(engine_wheel.portable_build(VULKAN.target(), windows=True), folder)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    (folder / "модель.gguf").write_bytes(DONOR.read_bytes())
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {"WINEDEBUG": "-all", "LC_ALL": "C.UTF-8", "GRAFT_HOME": f"Z:{folder}/кэш"}
    env["WINEPREFIX"] = str(prefix := folder.parent / "prefix")
    env["WINEDLLOVERRIDES"] = "winedbg.exe=d"  # or a crash waits for a click

    def heed_interrupts():  # a shell ignores them for jobs in the background
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def start(*words, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        setting = {"cwd": folder, "env": env | variables, "preexec_fn": heed_interrupts}
        return subprocess.Popen(["wine", *words], **pipes, **setting)

    output(start(Path(os.environ["GRAFT_TEST_WINE_PYTHON"]).absolute(), "-m", "venv", "env"))
    shim = prefix / "drive_c/windows/system32/bcryptprimitives.dll"
    if not shim.exists():
        command = [f"{mingw.PREFIX}gcc-posix", "-shared", "-o", shim, "-x", "c", "-"]
        subprocess.run(command, input=RANDOM, check=True)
    # Wine 8 also lacks functions that NumPy 2 calls.
    wheels = [*(wheel.name for wheel in folder.glob("*.whl")), "numpy<2"]
    output(start("env/Scripts/python.exe", "-m", "pip", "install", "--no-compile", *wheels))
    return lambda *words, **variables: start("env/Scripts/graft.exe", *words, **variables)


def output(process) -> str:
    text, errors = (each.decode(errors="replace") for each in process.communicate())
    assert process.returncode == 0, text + errors
    return text


def running(folder, word) -> list[psutil.Process]:
    found = psutil.process_iter(["cmdline", "cwd"])
    here = (each for each in found if each.info["cwd"] == str(folder))
    return [each for each in here if any(word in part for part in each.info["cmdline"] or ())]


def test_the_demo(graft):
    report = json.loads(output(graft("demo", "--json")))
    assert report["passed"] and "gguf_graft_engine_vulkan" in report["build"]["bin_dir"]
    assert report["verify"]["sha256"].startswith("7c3aa790cdb74907")


@pytest.mark.parametrize("variables", [{}, {"GGML_VK_VISIBLE_DEVICES": "0"}])
def test_run(graft, variables):
    if variables and "DISPLAY" not in os.environ:
        pytest.skip("Wine offers Vulkan only with a display")
    assert ("Vulkan card" in output(graft("doctor", **variables))) == bool(variables)
    words = ["Write a function.", "--tokens", "24", "-c", "2k", "--", "--temp", "0"]
    assert "def " in output(graft("run", "модель.gguf", *words, **variables))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_server_is_left_behind(graft, folder, stop):
    with graft("serve", "модель.gguf", "--port", "0", "--json") as process:
        try:
            assert [*takewhile(lambda line: line.rstrip() != b"}", process.stdout)]
            assert running(folder, "llama-server")
            # The launchers start Python in turn, and the last is graft itself.
            max(running(folder, "graft.exe"), key=lambda each: each.pid).send_signal(stop)
            for _ in range(300):
                if not psutil.wait_procs(running(folder, "llama-server"), timeout=0.1)[1]:
                    break
            assert running(folder, "llama-server") == []
        finally:
            process.kill()


def test_a_bundle_has_a_launcher(graft, folder, command):
    (folder / "my model.gguf").write_bytes(DONOR.read_bytes())
    made = json.loads(output(graft("pack", "my model.gguf", "выпуск", "--json")))
    passed = {check["name"] for check in made["validation"]["checks"] if check["passed"]}
    assert passed == {"audit", "serves", "identity"}
    assert {"serve.cmd", "bin/llama-server.exe"} <= set(made["files"])
    assert command("audit", folder / "выпуск").code == 0
    assert running(folder, "llama-server") == []
