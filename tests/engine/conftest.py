import shutil
import subprocess
from pathlib import Path

import pytest

from gguf_graft.engine.builds import open_build
from tools.engine.lab import Lab


@pytest.fixture(scope="session")
def stock_server(fork, stock, tmp_path_factory):
    """The fork's programs on the stock libllama and ggml, which compute all logits."""
    folder = tmp_path_factory.mktemp("stock") / "bin"
    shutil.copytree(fork.bin_dir, folder, symlinks=True)
    for library in (*stock.bin_dir.glob("libggml*"), *stock.bin_dir.glob("libllama.*")):
        shutil.copy(library, folder / library.name)
    return open_build(folder)


@pytest.fixture(scope="session")
def lab(fork, stock_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    yield Lab(fork, stock_server, folder)
    shutil.rmtree(folder)


@pytest.fixture
def linked(fork, tmp_path):
    """Compile one of this folder's C++ programs against the fork's ggml."""

    def link(name):
        ggml, program = fork.source_dir / "ggml", tmp_path / name
        command = ["c++", Path(__file__).with_name(f"{name}.cpp"), "-o", program]
        command += [f"-I{ggml / 'include'}", f"-I{ggml / 'src'}", f"-L{fork.bin_dir}"]
        subprocess.run([*command, "-lggml-base", "-lggml-cpu"], check=True)
        return program

    return link
