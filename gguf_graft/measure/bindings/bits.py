"""How two sets of logits differ, to the bit."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BitDifference:
    """A row is one token's logits."""

    rows: int
    differing_rows: int
    differing_values: int
    differing_bits: int
    max_difference: float
    top_token_changes: int


def compare_bits(expected: NDArray[np.float32], actual: NDArray[np.float32]) -> BitDifference:
    flipped = expected.view(np.uint32) ^ actual.view(np.uint32)
    differs = flipped != 0
    return BitDifference(
        rows=len(expected),
        differing_rows=int(differs.any(axis=1).sum()),
        differing_values=int(differs.sum()),
        differing_bits=int(np.unpackbits(flipped[differs].view(np.uint8)).sum()),
        max_difference=float(np.abs(expected[differs] - actual[differs]).max(initial=0)),
        top_token_changes=int((expected.argmax(axis=1) != actual.argmax(axis=1)).sum()),
    )
