"""A large card held to 24 multiprocessors: nearer to a 12 GB one, but with its own memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from gguf_graft.engine.backends import nvcc
from gguf_graft.host.programs import capture
from tools.engine.lab import Lab


@contextmanager
def small_card(lab: Lab) -> Iterator[None]:
    """For every program that is started within."""
    library = lab.folder / "small-card.so"
    headers = nvcc.choose_toolkit(nvcc.find_toolkits(), ()).nvcc.parents[1] / "include"
    source = Path(__file__).with_suffix(".c")
    ok, output = capture(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library, "-ldl"])
    if not ok:
        raise RuntimeError(f"{source.name} does not compile:\n{output}")
    with patch.dict(os.environ, LD_PRELOAD=str(library)):
        yield
