"""A model's logits on fixed text, from a child process that runs a build's bindings."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gguf_graft.engine.builds import Build
from gguf_graft.host import machine
from gguf_graft.measure.prompts import filler
from tools.engine.lab import run_module

Logits = NDArray[np.float32]


def logits(
    build: Build, model: Path, *, tokens: int, width: int, cache: str = "f16", gpu_layers: int = -1
) -> Logits:
    """Decode `tokens` tokens, `width` at a time, and keep up to the last 8 rows of each batch."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "logits.npy")
        run_module(build, "tools.engine.logits", model, out, cache, tokens, width, gpu_layers)
        return np.load(out)


def relative_error(reference: Logits, found: Logits) -> float:
    return float(np.linalg.norm(found - reference) / np.linalg.norm(reference))


def mean_kl(reference: Logits, found: Logits) -> float:
    def log_softmax(rows: Logits) -> NDArray[np.float64]:
        wide = rows.astype(np.float64)
        return wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)

    p, q = log_softmax(reference), log_softmax(found)
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def _child(model: str, out: str, cache: str, tokens: int, width: int, gpu_layers: int) -> None:
    from gguf_graft.measure.bindings.decoder import MAX_WIDTH, Engine

    window = 512  # what Sapling was trained on
    kept = min(width, MAX_WIDTH)
    engine = Engine(model, cache, cache, max(1, machine.usable_cores() // 2), gpu_layers)
    text = engine.tokenize(filler(0, tokens))[:tokens]
    rows = []
    with engine.sequence(window) as decoder:
        for start in range(0, tokens, width):
            if decoder.position + width > window:
                decoder.return_to_mark()
            decoder.decode(text[start : start + width], outputs=kept)
            rows += [decoder.logits(row) for row in range(-kept, 0)]
    np.save(out, np.stack(rows))


if __name__ == "__main__":
    _child(sys.argv[1], sys.argv[2], sys.argv[3], *map(int, sys.argv[4:]))
