"""How a head's outputs should move, so that its drafts are the model's next tokens.

The loss is cross-entropy against the model's whole distribution, which its hidden state gives
back. Logits are far larger than anything else, so they are made a few rows at a time, and their
gradient is written out in place of being traced.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gguf_graft.training.budget import LOGITS_AT_ONCE

# A draft counts only if it is the very token, so the target leans to the model's likeliest, and
# to those that the head already favours.
_TEMPERATURE = 0.7
_AGREEMENT = 0.5
# A draft after a miss is thrown away in serving. It keeps this share of its weight.
_AFTER_A_MISS = 0.5


@torch.no_grad()
def gradient(outputs: Tensor, states: Tensor, following: Tensor, matrix: Tensor) -> Tensor:
    """The gradient for `outputs`, which are [step, position, width], summed over positions.

    `states` are the model's at those positions. `following` holds the rows of the output `matrix`
    for the tokens that came next, or -1 for a token that the head cannot draft.
    """
    steps, size = len(outputs), max(1, LOGITS_AT_ONCE // (len(outputs) * len(matrix)))
    parts = []
    for first in range(0, len(states), size):
        part = slice(first, first + size)
        wanted = ((states[part] / _TEMPERATURE) @ matrix.T).softmax(-1)
        drafted = (outputs[:, part] @ matrix.T).softmax(-1)
        goes_on = torch.where(drafted.argmax(-1) == following[part], 1.0, _AFTER_A_MISS)
        weights = torch.ones_like(goes_on)
        for step in range(1, steps):
            weights[step] = (weights[step - 1] * goes_on[step - 1]).roll(1)
        weights *= following[part] >= 0
        both = drafted * wanted
        agreed = (both @ matrix).float() / both.sum(-1, True, dtype=torch.float32).clamp(min=1e-30)
        pull = (1 - _AGREEMENT) * (wanted @ matrix).float() + _AGREEMENT * agreed
        parts.append((((drafted @ matrix).float() - pull) * weights[..., None]).to(outputs.dtype))
    return torch.cat(parts, dim=1)
