"""Engine wheels, installed by pip."""

import json
import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from gguf_graft import assets
from gguf_graft.bundle.licensing import source_licences
from gguf_graft.engine import fork
from gguf_graft.engine.backends.cpu import CPU, Target
from gguf_graft.engine.builds import MODULES_FLAG, Build, Manifest
from gguf_graft.engine.patches import patched_key, read_series
from gguf_graft.engine.sources import fetch_source, read_pin
from gguf_graft.host import machine
from tests.builders import on_platforms
from tools import engine_wheel
from tools.engine.lab import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture
def install(tmp_path, monkeypatch, driver):
    """Install a wheel of a stand-in server, with these changes to its manifest."""
    source = fetch_source()
    fetched = SimpleNamespace(tree=source.tree)
    monkeypatch.setattr(engine_wheel, "fetch_source", lambda: fetched)
    monkeypatch.setenv("GRAFT_HOME", str(tmp_path / "home"))
    key = patched_key(read_pin().key, read_series(assets.PATCHES))
    usual = Manifest(source.label, key, ["a.patch"], [MODULES_FLAG], [], [], None, None)
    server = tmp_path / "bin/llama-server"
    server.parent.mkdir()
    server.write_text("#!/bin/sh\necho from the wheel\n")
    server.chmod(0o755)

    def run(**changes) -> Path:
        build = Build(server, replace(usual, **changes))
        wheel = engine_wheel.pack_wheel(build, tmp_path)
        site = tmp_path / "site"
        command = [*PIP, "install", "--no-deps", "--no-index", "--target", site, wheel]
        subprocess.run(command, check=True)
        monkeypatch.syspath_prepend(site)
        return site / wheel.name.partition("-")[0] / "bin"

    return run


def test_a_wheel_of_these_patches_is_used_and_runs(install):
    assert fork.find_build() is None
    folder = install()
    build = fork.choose_build()
    assert (build.bin_dir, build.is_fork) == (folder, True)
    assert subprocess.check_output([build.server]) == b"from the wheel\n"
    assert fork.find_build(stock=True) is None
    assert [*folder.parents[1].glob("*.dist-info/licenses/*LICENSE")]
    assert source_licences(folder) == source_licences(engine_wheel.fetch_source().tree)


def test_a_wheel_of_other_patches_is_passed_over_with_a_word(install, monkeypatch):
    folder = install(source_key="0" * 12)
    monkeypatch.setattr(fork, "build_fork", lambda **_: sys.exit(7))
    notes = []
    observer = SimpleNamespace(note=notes.append)
    with pytest.raises(SystemExit):
        fork.choose_build(observer=observer)
    assert f"{folder} is not for this graft" in notes[0]


def test_the_cards_wheel_comes_first_and_serves_without_a_card_too(install, driver):
    cuda = install(cuda_architectures=["86"], cuda_release="13.0")
    assert fork.find_build().bin_dir == cuda
    cpu = install()
    assert fork.find_build().bin_dir == cpu
    driver((8, 6))
    assert machine.card_architectures() == ("86",)
    assert (fork.find_build().bin_dir, fork.find_build(backend=CPU).bin_dir) == (cuda, cpu)
    driver((8, 6), version="550.54")  # too old for what CUDA 13 compiles
    assert fork.find_build().bin_dir == cpu
    [metadata] = cuda.parents[1].glob("*cuda*.dist-info/METADATA")
    assert "Requires-Dist: nvidia-cublas>=13.0,<14" in metadata.read_text()


@on_platforms()
def test_the_demo_from_two_wheels_with_no_compiler(tmp_path):
    build = engine_wheel.portable_build(Target())
    engine_wheel.pack_wheel(build, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    venv.create(tmp_path / "env", symlinks=True)
    programs = tmp_path / "env/bin"
    wheels = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "--python", programs / "python", "install", *wheels], check=True)

    for name in ("sh", "ldd", "dirname", "readlink", "uname", "grep"):  # for a bundle's trial
        (programs / name).symlink_to(shutil.which(name))

    def graft(*words):
        env = {"PATH": str(programs), "HOME": str(tmp_path), "LLAMA_ARG_THREADS": "1"}
        return json.loads(subprocess.check_output(["graft", *words], cwd=tmp_path, env=env))

    report = graft("demo", "out", "--json")
    assert report["passed"]
    assert Path(report["build"]["bin_dir"]).is_relative_to(tmp_path / "env")
    made = graft("pack", "out/sapling-merged.gguf", "bundle", "--json")
    assert {"bin/libggml-cpu-x64.so", "licenses/llama.cpp/tinyBLAS-LICENSE"} <= set(made["files"])
