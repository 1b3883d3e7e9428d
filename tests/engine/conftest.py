import shutil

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
