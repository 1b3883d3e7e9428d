"""Truncate and mutate GGUF files: each must work, or give a one-line error with a hint.

    python -m tools.fuzz_header [--cases N] [--seed N] [--keep DIR] [FILE ...]

The seeds are the small files in tests/samples/surgery unless others are given. Every mutant is
parsed; one that parses must re-encode to its own bytes, and then goes through the commands.
"""

from __future__ import annotations

import argparse
import random
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import gguf_graft as graft
from gguf_graft.storage import open_model

SAMPLES = Path(__file__).resolve().parent.parent / "tests" / "samples" / "surgery"
EDGES = [0, 1, 2, 3, 4, 5, 8, 9, 12, 13, 42, 63, 64, 142, 143, 156, 255, 2**16, 2**22, 2**30]
EDGES += [2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**63, 2**64 - 1]


def mutate(data: bytes, header_size: int, rng: random.Random) -> bytes:
    mutant = bytearray(data)
    # Most of a header is text, so aim at what follows a key or a name: its type, count or shape.
    ends = [match.end() for match in re.finditer(rb"[a-z_.0-9]{6,}", data[:header_size])]
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        aimed = rng.choice([4, *ends]) + rng.choice((0, 4, 4, 8, 12, 16, 20, 24))
        at = min(aimed if rng.random() < 0.6 else rng.randrange(header_size), len(mutant))
        match rng.randrange(8):
            case 0:
                del mutant[rng.choice((at, rng.randrange(len(data)))) :]
            case 1:
                del mutant[at : at + rng.randint(1, 40)]
            case 2:
                start = rng.randrange(header_size)
                mutant[at:at] = data[start : start + rng.randint(1, 40)]
            case 3:
                mutant[at : at + 1] = rng.randbytes(1)
            case 4:
                mutant[at : at + 1] = bytes(b ^ 1 << rng.randrange(8) for b in mutant[at : at + 1])
            case _:
                width = rng.choice((1, 4, 8))
                mutant[at : at + width] = rng.choice(EDGES).to_bytes(8, "little")[:width]
    return bytes(mutant)


def refused(action: Callable[[], object]) -> bool:
    """Whether `action` gave a clear error. Any other exception is a finding, and escapes."""
    try:
        action()
    except graft.GraftError as error:
        assert error.message and error.hint, "an error without a cause or a hint"
        return True
    return False


def exercise(path: Path, seed: Path) -> str:
    """Run one file through everything that reads a model, and check the laws that must hold."""
    if refused(lambda: open_model(path)):
        return "refused"
    data, shard, out = path.read_bytes(), open_model(path).shards[0], path.with_name("out.gguf")
    assert shard.header.encode() == data[: shard.header_size], "the header does not re-encode"
    graft.edit(path, out, force=True)
    assert out.read_bytes() == data, "an empty edit changed the file"
    graft.inspect(path, tensors=True)
    graft.diff(seed, path)
    refused(lambda: graft.extract(path, out, force=True))
    refused(lambda: graft.extract(path, out, sidecar=True, quant="Q4_0", force=True))
    refused(lambda: graft.strip(path, out, force=True))
    refused(lambda: graft.repack(path, out, to="PTQ1_0", force=True))
    for trunk, head in ((path, SAMPLES / "head-v1.gguf"), (SAMPLES / "trunk.gguf", path)):
        with suppress(graft.InputError):
            graft.merge(trunk, head, out, replace=True, force=True)
            if not open_model(trunk).head.blocks:
                assert not refused(lambda t=trunk: graft.strip(out, against=t)), "no round trip"
    return "worked"


def fuzz(seeds: Sequence[Path], cases: int, seed: int, keep: Path | None = None) -> Counter[str]:
    originals = [
        (path, path.read_bytes(), open_model(path).shards[0].header_size) for path in seeds
    ]
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mutant.gguf"
        for case in range(cases):
            rng = random.Random(f"{seed} {case}")
            original, data, header_size = rng.choice(originals)
            path.write_bytes(mutant := mutate(data, header_size, rng))
            try:
                outcomes[exercise(path, original)] += 1
            except Exception:
                outcomes["FAILED"] += 1
                print(f"case {case}, from {original.name}:", file=sys.stderr)
                traceback.print_exc(limit=-3)
                if keep:
                    keep.mkdir(parents=True, exist_ok=True)
                    (keep / f"case-{seed}-{case}.gguf").write_bytes(mutant)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the files that fail")
    args = parser.parse_args()
    started = time.monotonic()
    outcomes = fuzz(args.files or sorted(SAMPLES.glob("*.gguf")), args.cases, args.seed, args.keep)
    print(f"{dict(outcomes)} in {time.monotonic() - started:.0f} s")
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
