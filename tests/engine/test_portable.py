"""Gathering a CUDA build's libraries, on small ones that are linked as the real ones are."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gguf_graft.bundle.licensing import Licensing
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import portable_cpu_libraries
from gguf_graft.engine.portable import portable_runtime
from gguf_graft.errors import BuildError, InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bundles are for Linux")


def link(path: Path, *needed: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = ["-shared", f"-Wl,-soname,{path.name}"] if ".so" in path.name else []
    paths = [f"-Wl,-rpath,{library.parent}" for library in needed]
    command = ["cc", "-o", path, *kind, *paths, "-Wl,--no-as-needed", *needed, "-x", "c", "-"]
    subprocess.run(command, input=b"int main(void) { return 0; }", check=True)
    return path


def test_cuda_is_carried_with_its_licence_and_the_driver_is_not(fork, tmp_path):
    toolkit = tmp_path / "cuda/targets/x86_64-linux/lib"
    driver = link(tmp_path / "driver/libcuda.so.1")
    inner = link(toolkit / "libcublasLt.so.0")
    libraries = [link(toolkit / "libcublas.so.0", inner), link(tmp_path / "other/libother.so.1")]
    backend = link(tmp_path / "bin/libggml-cuda.so.1", driver, *libraries)
    manifest = replace(fork.manifest, cuda_release="0.0", processor_key=None, chat_page=False)
    build = Build(link(tmp_path / "bin/llama-server", backend), manifest)
    (tmp_path / "cuda/EULA.txt").write_text("NVIDIA's terms")
    driver.unlink()

    runtime = portable_runtime(build)
    assert runtime.borrowed == ["libcublas.so.0", "libcublasLt.so.0", "libother.so.1"]
    assert set(runtime.files) == {*runtime.borrowed, "llama-server", backend.name}
    assert (runtime.driver, runtime.glibc[0]) == (["libcuda.so.1"], 2)
    licensing = Licensing()
    licensing.add_runtime(runtime)
    assert licensing.files["licenses/cuda/EULA.txt"] == b"NVIDIA's terms"
    assert [finding.subject for finding in licensing.findings] == ["libother.so.1"]

    inner.unlink()
    with pytest.raises(BuildError, match=r"needs libcublasLt\.so\.0"):
        portable_runtime(build)


def test_flags_that_tune_everything_are_refused(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O2 -march=native")
    with pytest.raises(InputError, match="CXXFLAGS tunes"):
        portable_cpu_libraries(())


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs dpkg")
def test_a_packaged_toolkit_has_its_licence_elsewhere(fork, tmp_path, monkeypatch):
    library = link(tmp_path / "local/cuda/targets/x86_64-linux/lib/libcublas.so.0")
    manifest = replace(fork.manifest, cuda_release="0.0", processor_key=None, chat_page=False)
    runtime = portable_runtime(Build(link(tmp_path / "bin/llama-server", library), manifest))
    unpackaged = Licensing()
    unpackaged.add_runtime(runtime)
    assert [finding.subject for finding in unpackaged.findings] == [library.name]

    terms, database = tmp_path / "copyright", tmp_path / "dpkg"
    terms.write_text("NVIDIA's terms")
    (database / "info").mkdir(parents=True)
    (database / "info/libcublas-0.list").write_text(f"{library}\n{terms}\n")
    (database / "status").write_text(
        "Package: libcublas-0\nStatus: install ok installed\nVersion: 0\nArchitecture: all\n"
        "Maintainer: none\nDescription: none\n"
    )
    monkeypatch.setenv("DPKG_ADMINDIR", str(database))
    packaged = Licensing()
    packaged.add_runtime(runtime)
    assert (packaged.files["licenses/cuda/copyright"], packaged.findings) == (b"NVIDIA's terms", [])
