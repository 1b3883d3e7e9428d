"""The wheel, made from the source distribution and installed far from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Run a program of a new environment, which borrows only the dependencies from this one."""
    folder = tmp_path_factory.mktemp("wheel")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command) -> str:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    venv.create(folder / "env", symlinks=True)
    programs = folder / "env/bin"
    [wheel] = folder.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", "--no-deps", "--no-index", wheel)
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(programs / "python", "-c", "from gguf_graft import assets; print(assets.PATCHES)")
    assert Path(where.strip()).is_relative_to(packages.resolve())
    return lambda *arguments: run(programs / "graft", *arguments)


def test_it_carries_the_same_pin_and_patches(installed, fork):
    assert json.loads(installed("build-fork", "--cpu", "--json"))["bin_dir"] == str(fork.bin_dir)


def test_a_release(installed, fork):
    """It needs the recipes, the models, the patches and the licences that the wheel carries."""
    model = json.loads(installed("recipe", "run", "sapling", "--json"))["model"]
    installed("pack", model, "release", "--server", fork.bin_dir)
    report = json.loads(installed("audit", "release", "--json"))
    assert (report["passed"], report["bundle"]) == (True, "full")
    assert {"licenses/graft/NOTICE", "source/upstream.toml"} <= set(report["verified"])


def test_the_demo(installed, fork):
    report = json.loads(installed("demo", "out", "--server", fork.bin_dir, "--json"))
    assert report["passed"]
    assert report["extract"]["sha256"].startswith("0483da52bcba7c32")
    assert report["merge"]["sha256"].startswith("d4108701d20c9978")
    assert report["verify"]["sha256"].startswith("7c3aa790cdb74907")
    assert "def " in report["serve"]["reply"]
    assert report["probe"]["acceptance"] >= 0.5
    [drafted] = report["identity"]["drafted"]
    assert (report["identity"]["prompts"], drafted["identical"]) == (10, 20)
    assert drafted["acceptance"] >= 0.4
