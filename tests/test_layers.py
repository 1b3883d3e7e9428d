"""The contracts in pyproject.toml can fail. `lint-imports` holds the package to them."""

import shutil
import subprocess
from pathlib import Path

from gguf_graft.host.programs import find_program

ROOT = Path(__file__).parents[1]
WRONG = {
    "host/cache.py": "from gguf_graft.surgery import merge",
    "storage/source.py": "from .hub import open_address",
    "engine/fork.py": "import rich.table",
    "serving/server.py": "import torch",
}


def test_each_wrong_import_is_caught(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    package = shutil.copytree(ROOT / "gguf_graft", tmp_path / "gguf_graft")
    for name, line in WRONG.items():
        with (package / name).open("a") as file:
            file.write(f"def later():\n    {line}\n")
    done = subprocess.run([find_program("lint-imports")], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1 and b"0 kept, 4 broken" in done.stdout
