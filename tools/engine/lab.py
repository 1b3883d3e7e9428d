"""What the sections share: two builds, and model files made on demand."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from gguf_graft import assets, merge
from gguf_graft.engine.builds import Build
from tools.engine.blocks import write_blocks
from tools.sapling.export import PLAIN, ROTATED, write_random
from tools.sapling.shapes import BONSAI_2, BONSAI_2_5, Shape

ROOT = Path(__file__).resolve().parents[2]
SLICE = dataclasses.replace(BONSAI_2, blocks=4, vocab=4096)


def made_up_prompt(length: int) -> list[int]:
    """Token ids that every model here has."""
    return [3 + index * 7919 % 4000 for index in range(length)]


def chunked_delta_net() -> AbstractContextManager[object]:
    """Programs started within read prompts with the kernel that an RTX 3060 takes."""
    return patch.dict(os.environ, GGML_CUDA_GDN_MMA="1")


def run_tool(
    build: Build, name: str, *arguments: object, invariant: bool = True
) -> "subprocess.CompletedProcess[str]":
    """Run one of a build's programs, which must succeed."""
    command = [str(build.bin_dir / name), *map(str, arguments)]
    env = build.environment(invariant=invariant)
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done


def run_module(build: Build, module: str, *arguments: object) -> str:
    """Run a module in a Python of its own, which can load the build's libraries."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    env = build.environment()
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@dataclass(frozen=True)
class Lab:
    fork: Build
    stock: Build
    folder: Path

    def sapling(self, kind: str) -> Path:
        """The Sapling trunk. Other types than its three are converted from the Q2_0 one."""
        if kind in ROTATED:
            return ROOT / "models" / f"sapling-trunk-{kind}.gguf"
        return self._converted(self.sapling("Q2_0"), "sapling", kind)

    def sapling_graft(self, kind: str) -> Path:
        path = self.folder / f"sapling-graft-{kind}.gguf"
        if not path.exists():
            merge(self.sapling(kind), assets.SAPLING_DONOR, path)
        return path

    def slice(self, kind: str) -> Path:
        """Four blocks and a head at the 27B's widths, with a small vocabulary."""
        if kind not in ROTATED + PLAIN:
            return self._converted(self.slice("Q8_0"), "slice", kind)
        return self._random(f"slice-{kind}", kind, SLICE)

    def full(self, kind: str) -> Path:
        """Bonsai 2.5's shape, with its head."""
        return self._random(f"27b-2.5-{kind}", kind, BONSAI_2_5)

    def full_pair(self) -> list[Path]:
        """The same weights for stock and for the fork."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self.full, ("Q2_0", "PTQ1_0")))

    def exact_slice(self) -> Path:
        """The ternary slice's own weights as F32, which need no rounding of activations."""
        return self._converted(self.slice("Q2_0"), "slice-ternary", "F32")

    def ordinary(self, kind: str, shape: Shape) -> Path:
        """Random blocks of an ordinary quantised type, with no head."""
        name = f"ordinary-{shape.blocks}x{shape.embd}-{kind}"
        return self._made(name, lambda path: write_blocks(path, kind, shape))

    def _random(self, name: str, kind: str, shape: Shape) -> Path:
        return self._made(name, lambda path: write_random(path, kind, shape, head=True))

    def _converted(self, source: Path, name: str, kind: str) -> Path:
        quantize = ("llama-quantize", "--allow-requantize", source)
        return self._made(f"{name}-{kind}", lambda path: run_tool(self.fork, *quantize, path, kind))

    def _made(self, name: str, write: Callable[[Path], object]) -> Path:
        path, partial = self.folder / f"{name}.gguf", self.folder / f"{name}.partial"
        if not path.exists():
            write(partial)
            partial.replace(path)
        return path
