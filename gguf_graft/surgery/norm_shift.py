"""Qwen stores each norm's weights less one. llama.cpp wants the one added, as MLX tools may have.

Only the values can tell which has happened: MLX tools differ in whether they touch a head at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding, Severity

Norms = Mapping[str, NDArray[Any]]

# Its mean is -0.7 to -0.4 as Qwen publishes it, and 0 in a head that has only been initialised.
_WITNESS = "nextn.enorm"
_STORED_BELOW, _SHIFTED_FROM, _SHIFTED_BELOW = 0.1, 0.15, 1.2
# Its mean is near 0 as published. Some tools shift the block's norms and miss the other three.
_BLOCK_WITNESS, _BLOCK_SHIFTED_FROM = "attn_norm", 0.7
_STRAY_NEGATIVES = 0.1


def _could_be_shifted(weights: NDArray[Any]) -> bool:
    return bool(weights.mean() >= _SHIFTED_FROM and np.mean(weights < 0) <= _STRAY_NEGATIVES)


def shifted_once(norms: Norms, from_mlx: bool, label: str) -> tuple[Norms, list[Finding]]:
    """The weights that multiply, by GGUF name, and a finding if they were stored that way."""
    wide = {name: weights.astype(np.float64) for name, weights in norms.items()}
    for name, weights in wide.items():
        if not np.isfinite(weights).all():
            message = f"{label}: the head's {name} holds values that are not finite"
            raise InputError(message, "The donor is damaged: use another.")
    mean = wide[_WITNESS].mean()
    evidence = f"the mean of {_WITNESS} is {mean:+.2f}"
    if mean < _STORED_BELOW:
        if not from_mlx or wide[_BLOCK_WITNESS].mean() < _BLOCK_SHIFTED_FROM:
            return {name: weights + 1 for name, weights in norms.items()}, []
        dissenter = _BLOCK_WITNESS
    else:
        dissenter = next((name for name in wide if not _could_be_shifted(wide[name])), "")
        if not dissenter and mean < _SHIFTED_BELOW:
            message = (
                f"the head's norms already include the +1, as in an MLX conversion ({evidence}), "
                "so it is not added again"
            )
            severity: Severity = "note" if from_mlx else "warning"
            return norms, [Finding(severity, "norms-already-shifted", label, message)]
    if dissenter not in ("", _WITNESS):
        evidence += f", but that of {dissenter} is {wide[dissenter].mean():+.2f}"
    raise InputError(
        f"{label}: cannot tell whether the head's norms already include the +1: {evidence}",
        "Take the head from the checkpoint that this one was converted from.",
    )
