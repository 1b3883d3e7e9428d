"""SmolLM2 from the Hub, converted and quantised by `graft convert`."""

from pathlib import Path

import gguf_graft as graft
from tests.builders import opt_in

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = 134_515_008

needed = opt_in("GRAFT_TEST_DOWNLOADS", "downloads SmolLM2")


def convert(build, folder: Path) -> tuple[Path, Path]:
    """The F16 and Q4_K_M files."""
    f16 = graft.convert(f"hf://{REPOSITORY}", folder / "f16.gguf", type="F16").output
    return f16, graft.convert(f16, folder / "q4.gguf", type="Q4_K_M", build=build).output
