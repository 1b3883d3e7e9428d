import json
import shutil
import subprocess
from dataclasses import asdict, replace

import pynvml
import pytest

from gguf_graft import assets
from gguf_graft.engine.backends.nvcc import Toolkit
from gguf_graft.engine.builds import MANIFEST

TRUNK = assets.SAPLING_TRUNK


@pytest.fixture
def cached(fork, home):
    """Put a build in the cache: the fork's files, with these changes to its manifest."""

    def make(name, **changes):
        folder = home / "builds" / name
        folder.mkdir(parents=True)
        for file in fork.bin_dir.iterdir():
            if file.name != MANIFEST:
                (folder / file.name).symlink_to(file)
        (folder / "llama-server").unlink()
        shutil.copy(fork.server, folder)
        manifest = asdict(replace(fork.manifest, **changes))
        (folder / MANIFEST).write_text(json.dumps({"format_version": 1, **manifest}))
        return folder

    return make


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setattr("gguf_graft.engine.backends.nvcc.find_toolkits", list)


def items(result, subject) -> list[tuple[str, str, str]]:
    found = [item for item in result.json["items"] if item["subject"] == subject]
    return [(item["health"], item["found"], item["advice"]) for item in found]


def test_it_says_which_build_runs_the_file(command, cached, no_toolkit):
    ours, theirs = cached("fork-cpu"), cached("other", source="elsewhere", source_key="1" * 12)
    # What upstream's server says of this file.
    (theirs / "llama-server").write_text(
        "#!/bin/sh\n[ $1 = -m ] || exit 0\n"
        "echo \"tensor 'output.weight' has invalid ggml type 143. should be in [0, 42)\"; exit 1\n"
    )

    result = command("doctor", TRUNK, "--server", theirs, "--json")
    assert (result.code, result.failures) == (1, ["model"])
    (bad, cause, advice), (good, _, _) = items(result, "model")
    assert (bad, good, advice) == ("error", "ok", f"Give --server {ours}")
    assert "does not know tensor type 143" in cause
    assert "needs graft's fork, since it has PTQ1_0 tensors" in items(result, "fork")[0][1]
    assert {items(result, name)[0][0] for name in ("compiler", "git", "build", "fit")} == {"ok"}


def test_a_finished_build_needs_no_toolkit(command, fork, programs, driver, home, monkeypatch):
    toolkit = Toolkit(programs("cuda/bin/nvcc", "exit 1"), (13, 0), frozenset({86}))
    monkeypatch.setattr("gguf_graft.engine.backends.nvcc.find_toolkits", lambda: [toolkit])
    driver((8, 6))
    assert items(command("doctor", "--json"), "CUDA toolkit")[0][0] == "error"
    result = command("doctor", "--server", fork.bin_dir, "--json")
    assert (result.code, items(result, "CUDA toolkit")[0][0]) == (0, "warning")


def test_a_bare_machine(command, programs, driver, home, no_toolkit):
    driver(fault=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    programs("bin/c++", "echo 'error: filesystem: No such file'; exit 1")
    result = command("doctor", "--json")
    assert (result.code, result.failures) == (1, ["git", "compiler"])
    assert "version mismatch" in items(result, "driver")[0][1]
    assert "build-fork" in items(result, "build")[0][2]
    assert not home.exists()


@pytest.mark.parametrize(
    ("version", "toolkits", "health", "text"),
    [
        ("580.65", [(13, 0)], "ok", "13.0 at"),
        ("550.54", [(13, 0)], "error", "too new for driver 550"),
        ("550.54", [], "error", "nvcc was not found"),
        ("580.65", [], "ok", "graft will fetch 13.0"),
    ],
)
def test_card_driver_and_toolkit(
    command, programs, home, monkeypatch, driver, version, toolkits, health, text
):
    driver((8, 6), version=version)
    nvcc = programs("bin/nvcc", "true")
    found = [Toolkit(nvcc, release, frozenset({86})) for release in toolkits]
    monkeypatch.setattr("gguf_graft.engine.backends.nvcc.find_toolkits", lambda: found)
    result = command("doctor", "--json")
    assert items(result, "card") == [("ok", "RTX 3060, 11,900 MiB of 12,288 MiB free", "")]
    [(state, said, _)] = items(result, "CUDA toolkit")
    assert (state, text in said) == (health, True)


def test_a_full_disk_and_little_memory(command, programs, home, monkeypatch, no_toolkit):
    usage = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    monkeypatch.setattr("gguf_graft.host.machine.usable_memory", lambda: 1 << 29)
    result = command("doctor", "--json")
    assert (items(result, "disk")[0][0], items(result, "memory")[0][0]) == ("error", "warning")


def test_builds_are_listed_and_removed(command, cached, home):
    def states(*options):
        return {b["name"]: b["state"] for b in command("builds", "--json", *options).json["builds"]}

    assert "no builds" in command("builds").out
    cached("new")
    cached("mine", source="a folder", source_key="2" * 12)
    old = cached("old", source_key="1" * 12)
    (home / "builds/half").mkdir()
    everything = {"new": "default", "mine": "custom", "old": "outdated", "half": "unfinished"}
    assert states() == everything

    assert command("builds", "--remove", "mine", "--remove", "..").refused("no build named '..'")
    shutil.copy(shutil.which("sleep"), old / "sleep")
    with subprocess.Popen([old / "sleep", "60"]) as running:
        refusal = command("builds", "--prune")
        running.kill()
    assert refusal.refused(f"process {running.pid} is running from old")
    assert states() == everything
    assert states("--prune", "--remove", "half") == {"new": "default", "mine": "custom"}
