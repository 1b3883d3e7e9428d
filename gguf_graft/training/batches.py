"""Rows of the corpus as padded arrays, in an order that a seed decides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gguf_graft.training.corpus import Row

_ALIGNMENT = 16  # of a batch's length, for attention's kernels
_SORTED_TOGETHER = 32  # batches


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int64]
    states: NDArray[np.float16]
    positions: NDArray[np.int64]
    scored: NDArray[np.int64]
    """The places, counted through all rows, that a reply's token follows."""
    size: int
    """The tokens that are not padding."""


def batches(
    rows: Sequence[Row], size: int, context: int, random: np.random.Generator
) -> Iterator[Batch]:
    """Batches of at most `size` places, for ever. Rows of like length go together."""
    pool = max(1, _SORTED_TOGETHER * size * len(rows) // sum(len(row.tokens) for row in rows))
    while True:
        order = random.permutation(len(rows))
        for first in range(0, len(rows), pool):
            waiting = sorted((rows[i] for i in order[first : first + pool]), key=_length)
            groups = []
            while waiting:
                count = max(1, size // _length(waiting[-1]))
                groups.append(waiting[-count:])
                del waiting[-count:]
            for index in random.permutation(len(groups)):
                yield _padded(groups[index], size, context, random)


def _length(row: Row) -> int:
    return -(-len(row.tokens) // _ALIGNMENT) * _ALIGNMENT


def _padded(rows: Sequence[Row], size: int, context: int, random: np.random.Generator) -> Batch:
    length = min(_length(rows[-1]), size // _ALIGNMENT * _ALIGNMENT)
    tokens = np.zeros((len(rows), length), np.int64)
    states = np.zeros((*tokens.shape, rows[0].states.shape[1]), np.float16)
    positions = np.tile(np.arange(length), (len(rows), 1))
    scored, total = [], 0
    for index, row in enumerate(rows):
        skipped = max(0, len(row.tokens) - length)
        count = len(row.tokens) - skipped
        tokens[index, :count], states[index, :count] = row.tokens[skipped:], row.states[skipped:]
        scored.append(index * length + np.arange(max(row.reply - skipped - 1, 0), count - 1))
        total += count
        # Rows are short, and a head that has met no far token attends wildly to them. So in half
        # of the rows, the positions jump once.
        if context > length and random.random() < 0.5:
            jump = int((context - length) ** random.random() ** 0.5)
            positions[index, random.integers(count // 2 + 1) :] += jump
    return Batch(tokens, states, positions, np.concatenate(scored), total)
