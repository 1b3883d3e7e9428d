"""The model's replies with their hidden states, in shards on disk.

A shard is two files: the states, which are mapped and not read, and then the tokens. It counts
once the second has its name.
"""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from gguf_graft.training.ranks import Ranks
from gguf_graft.training.weights import Tokens
from gguf_graft.training.work import SHARDS, replacing

_HELD_OUT = 24


@dataclass(frozen=True)
class Row:
    """One conversation. `states[i]` is the model's last hidden state after `tokens[i]`."""

    tokens: Tokens
    states: NDArray[np.float16]
    reply: int
    """Where the reply begins."""

    @property
    def prompt(self) -> list[int]:
        return list(self.tokens[: self.reply].tolist())

    @property
    def key(self) -> int:
        """The same for rows with the same prompt."""
        return zlib.crc32(self.tokens[: self.reply].tobytes())


def write_shard(folder: Path, ranks: Ranks, rows: Sequence[Row]) -> None:
    stem = folder / f"{ranks.rank}-{time.time_ns()}-{os.getpid()}"
    with replacing(stem.with_suffix(".npy")) as file:
        np.save(file, np.concatenate([row.states for row in rows]))
    with replacing(stem.with_suffix(".npz")) as file:
        np.savez(
            file,
            tokens=np.concatenate([row.tokens for row in rows]),
            lengths=[len(row.tokens) for row in rows],
            replies=[row.reply for row in rows],
        )


def read_rows(folder: Path, ranks: Ranks) -> list[Row]:
    """This process's share of the rows. A shard that a power cut damaged is left out."""
    rows = []
    for path in sorted(folder.glob(SHARDS)):
        try:
            if int(path.name.partition("-")[0]) % ranks.count != ranks.rank:
                continue
            states = np.asarray(np.load(path.with_suffix(".npy"), mmap_mode="r"))
            with np.load(path) as shard:
                tokens, lengths, replies = shard["tokens"], shard["lengths"], shard["replies"]
        except (OSError, ValueError, EOFError, BadZipFile):
            continue
        ends = np.cumsum(lengths)
        for start, end, reply in zip(ends - lengths, ends, replies.tolist(), strict=True):
            rows.append(Row(tokens[start:end], states[start:end], reply))
    return rows


def token_count(rows: Sequence[Row]) -> int:
    return sum(len(row.tokens) for row in rows)


def held_out(rows: Sequence[Row]) -> list[Row]:
    """One row for each of a few prompts, chosen by their hashes. The head never sees those."""
    distinct = {row.key: row for row in rows}
    count = min(_HELD_OUT, max(len(distinct) // 8, len(distinct) > 1))
    return [distinct[key] for key in sorted(distinct)[:count]]
