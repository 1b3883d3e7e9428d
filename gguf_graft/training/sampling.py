"""Drawing a token for each of many sequences, in one pass over their logits."""

from __future__ import annotations

import math

import numpy as np

from gguf_graft.training.weights import Floats, Tokens

_CANDIDATES = 64
_FOLD = 32
_LEAST_GROUPS = 1024


def sample(logits: Floats, temperatures: Floats, random: np.random.Generator) -> Tokens:
    """Top-k sampling, but for the rare token that shares a group with a likelier one.

    Sorting a whole vocabulary would take longer than the model's step. So the tokens are dealt
    into groups, and each group stands for its best.
    """
    count, size = logits.shape
    fold = math.gcd(size, _FOLD) if size >= _FOLD * _LEAST_GROUPS else 1
    folded = logits.reshape(count, fold, -1)
    best = folded.max(axis=1)
    kept = min(_CANDIDATES, best.shape[1])
    groups = np.argpartition(best, -kept, axis=1)[:, -kept:]
    noise = random.gumbel(size=groups.shape) * temperatures[:, None]
    rows = np.arange(count)
    group = groups[rows, (np.take_along_axis(best, groups, axis=1) + noise).argmax(axis=1)]
    tokens: Tokens = (folded[rows, :, group].argmax(axis=1) * best.shape[1] + group).astype(
        np.int32
    )
    return tokens
