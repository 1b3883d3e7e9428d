"""The trunk's embedding table and output matrix, as far as the head needs them. They stay fixed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gguf_graft.serving.memory.geometry import TABLE
from gguf_graft.storage import Model
from gguf_graft.training import weights
from gguf_graft.training.budget import TABLE_ON_CARD
from gguf_graft.training.corpus import Row
from gguf_graft.training.weights import Tokens


def token_counts(rows: Sequence[Row], vocabulary: int, *, replies_only: bool) -> Tensor:
    tokens = np.concatenate([row.tokens[row.reply if replies_only else 0 :] for row in rows])
    return torch.from_numpy(np.bincount(tokens, minlength=vocabulary))


def commonest(counts: Tensor, size: int, always: Sequence[int]) -> Tokens:
    """Ascending ids. Among equals the lower wins, since tokenizers list common pieces first."""
    scores = counts.cpu().numpy().copy()
    scores[list(always)] = scores.max() + 1
    return np.sort(np.argsort(-scores, kind="stable")[:size]).astype(np.int32)


class Rows:
    """Some rows of one of the model's tables, and where each token's is: -1 if it has none."""

    def __init__(
        self, model: Model, name: str, tokens: Tokens, device: torch.device, dtype: torch.dtype
    ) -> None:
        width, vocabulary = model.tensors[name].shape
        self.matrix = torch.empty((len(tokens), width), device=device, dtype=dtype)
        filled = 0
        for piece in weights.pieces(model, name, tokens):
            self.matrix[filled : filled + len(piece)] = torch.from_numpy(piece)
            filled += len(piece)
        self.index = torch.full((vocabulary,), -1, device=device)
        self.index[torch.from_numpy(tokens).to(device)] = torch.arange(len(tokens), device=device)


def embeddings(model: Model, rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> Rows:
    width, vocabulary = model.tensors[TABLE].shape
    used = np.flatnonzero(token_counts(rows, vocabulary, replies_only=False).numpy())
    is_small = len(used) * width * dtype.itemsize <= TABLE_ON_CARD
    place = device if is_small else torch.device("cpu")
    return Rows(model, TABLE, used.astype(np.int32), place, dtype)


def output(model: Model, tokens: Tokens, device: torch.device, dtype: torch.dtype) -> Rows:
    rows = Rows(model, weights.output_name(model), tokens, device, dtype)
    # Without their mean the rows give the same probabilities, from logits that 16 bits hold better.
    rows.matrix -= rows.matrix.mean(dim=0)
    return rows
