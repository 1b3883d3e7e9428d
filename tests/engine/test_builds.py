import json
import subprocess
from dataclasses import asdict

import pytest

from gguf_graft.engine.builds import MANIFEST, Manifest
from gguf_graft.engine.fork import choose_build
from gguf_graft.progress import Observer


@pytest.mark.parametrize(
    ("listed", "devices"),
    [
        ("CUDA0: NVIDIA RTX 3060 (12044 MiB, 11800 MiB free)", ["CUDA0: NVIDIA RTX 3060"]),
        ("(none)", []),
    ],
)
def test_a_cuda_build_that_finds_no_card_says_that_it_runs_on_the_cpu(
    programs, home, listed, devices
):
    server = programs("build/llama-server", f"echo 'Available devices:'; echo '  {listed}'")
    manifest = Manifest("pin", "0" * 12, [], [], ["llama-server"], ["86"], "13.0", None)
    server.with_name(MANIFEST).write_text(json.dumps({"format_version": 1, **asdict(manifest)}))
    supplied = home / "cuda/13.0/nvidia/cu13/lib"
    supplied.mkdir(parents=True)
    (supplied / "libcublas.so.13").touch()
    notes, observer = [], Observer()
    observer.note = notes.append

    build = choose_build(server.parent, observer=observer)
    assert build.devices() == devices
    assert any("Running on the CPU" in note for note in notes) == (not devices)
    assert str(supplied) in build.environment()["LD_LIBRARY_PATH"].split(":")


def test_a_build_loads_no_library_from_the_current_folder(fork, tmp_path):
    (tmp_path / "libstdc++.so.6").write_text("not a library")
    done = subprocess.run([fork.server, "--version"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
