"""SmolLM2 from the Hub, converted and quantised by upstream's own tools."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.builders import opt_in

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = 134_515_008

needed = opt_in("GRAFT_TEST_DOWNLOADS", "downloads SmolLM2 and needs the `models` extra")


def convert(build, folder: Path) -> tuple[Path, Path]:
    """The F16 and Q4_K_M files."""
    weights = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    f16, q4 = folder / "f16.gguf", folder / "q4.gguf"
    converter = [sys.executable, "-B", build.source_dir / "convert_hf_to_gguf.py"]
    quiet = {"check": True, "capture_output": True}
    subprocess.run([*converter, weights, "--outtype", "f16", "--outfile", f16], **quiet)
    subprocess.run([build.bin_dir / "llama-quantize", f16, q4, "Q4_K_M"], **quiet)
    return f16, q4
