"""The ternary block layouts: PTQ1_0, PQ2_0 and Q2_0. A code `t` stands for `(t - 1) * scale`.

Everything here works on groups of 128 weights (one block, or two of Q2_0) with one group in each
*column*, so that every numpy operation runs along a contiguous row.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_graft.format.fields import ByteOrder
from gguf_graft.format.ternary_tables import from_two_bits, to_two_bits
from gguf_graft.format.types import PTQ1_0, Q2_0, TensorType

GROUP = 128
_HALF = GROUP // 2
# PTQ1_0's three runs: first byte, bytes, first weight, trits in each byte.
_RUNS = ((0, 16, 0, 5), (16, 8, 80, 5), (24, 2, 120, 4))

Bytes = NDArray[np.uint8]


class Groups(NamedTuple):
    codes: Bytes  # 128 rows
    scales: NDArray[np.uint16]  # 2 rows, the bits of each half's float16


class NotRepresentable(ValueError):
    """A group holds values that the wanted type cannot store."""


def _unpack(data: bytes, kind: TensorType, order: ByteOrder) -> Groups:
    width = kind.size_of(GROUP)
    blocks = np.frombuffer(data, np.uint8).reshape(-1, width)
    rows = blocks.T.copy()
    codes = np.empty((GROUP, len(blocks)), np.uint8)
    if kind is PTQ1_0:
        scale_words = [13, 13]
        for byte, count, weight, trits in _RUNS:
            rest = rows[byte : byte + count]
            for first in range(weight, weight + trits * count, count):
                # (rest * 3) >> 8, without leaving eight bits
                high, higher = (rest > 85).view(np.uint8), (rest > 170).view(np.uint8)
                np.add(high, higher, out=codes[first : first + count])
                rest *= 3
    else:
        scale_words = [0, 9] if kind is Q2_0 else [0, 0]
        packed = np.delete(rows, (0, 1, 18, 19), axis=0) if kind is Q2_0 else rows[2:]
        for place in range(4):
            np.bitwise_and(packed >> 2 * place, 3, out=codes[place::4])
    words = blocks.view(f"{order}u2")
    return Groups(codes, np.stack([words[:, word] for word in scale_words]).astype(np.uint16))


def _pack(groups: Groups, kind: TensorType, order: ByteOrder) -> bytes:
    codes, scales = groups
    blocks = np.empty((codes.shape[1], kind.size_of(GROUP)), np.uint8)
    words = blocks.view(f"{order}u2")
    if kind is PTQ1_0:
        words[:, 13] = scales[0]
        for byte, count, weight, trits in _RUNS:
            number = np.zeros((count, len(blocks)), np.uint8)
            for place, first in enumerate(range(weight, weight + trits * count, count)):
                number += codes[first : first + count] * np.uint8(3 ** (4 - place))
            blocks[:, byte : byte + count] = ((number.astype(np.uint16) * 256 + 242) // 243).T
        return blocks.tobytes()
    packed = codes[0::4] + codes[1::4] * 4 + codes[2::4] * 16 + codes[3::4] * 64
    words[:, 0] = scales[0]
    if kind is Q2_0:
        words[:, 9] = scales[1]
        blocks[:, 2:18], blocks[:, 20:] = packed[:16].T, packed[16:].T
    else:
        blocks[:, 2:] = packed.T
    return blocks.tobytes()


def _values(groups: Groups) -> NDArray[np.float32]:
    scales = np.repeat(groups.scales.view(np.float16).astype(np.float32), _HALF, axis=0)
    with np.errstate(invalid="ignore"):
        return (groups.codes.astype(np.float32) - 1) * scales


def _fit(values: NDArray[np.float32], kind: TensorType) -> Groups:
    """One scale for each group, and codes that give back exactly `values`."""
    top = 1 if kind is PTQ1_0 else 2  # the two-bit types also have a code for twice the scale
    peak = np.abs(values).max(axis=0)
    fitted = Groups(np.empty(values.shape, np.uint8), np.empty((2, len(peak)), np.uint16))
    left = np.ones(len(peak), bool)
    with np.errstate(all="ignore"):
        for factor in (1, 0.5, -0.5)[: 2 * top - 1]:
            scale = (peak * factor).astype(np.float16)
            steps = np.nan_to_num(values / scale.astype(np.float32)).round().clip(-1, top)
            exact = left & (steps * scale.astype(np.float32) == values).all(axis=0)
            fitted.codes[:, exact] = steps[:, exact] + 1
            fitted.scales[:, exact] = scale.view(np.uint16)[exact]
            left &= ~exact
            if not left.any():
                return fitted
    levels = np.unique(values[:, left.argmax()])
    raise NotRepresentable(
        f"128 weights that must share one scale hold {', '.join(f'{v:.4g}' for v in levels[:8])}"
    )


def encode(values: NDArray[np.float32], kind: TensorType) -> bytes:
    """Pack weights that are already ternary in groups of 128; nothing is rounded."""
    return _pack(_fit(np.ascontiguousarray(values.reshape(-1, GROUP).T), kind), kind, "<")


def decode(data: bytes, kind: TensorType, order: ByteOrder = "<") -> NDArray[np.float32]:
    """The weights of whole blocks, in order."""
    count = len(data) // kind.block_bytes * kind.block_size
    whole_groups = data + bytes(-len(data) % kind.size_of(GROUP))
    return _values(_unpack(whole_groups, kind, order)).T.reshape(-1)[:count]


def convert(data: bytes, old: TensorType, new: TensorType, order: ByteOrder = "<") -> bytes:
    """The same weights in another layout, or NotRepresentable."""
    if old is PTQ1_0 and new is not PTQ1_0:
        return to_two_bits(data, new)
    if old is not PTQ1_0 and new is PTQ1_0 and (direct := from_two_bits(data, old)):
        return direct
    codes, scales = groups = _unpack(data, old, order)
    if new is not Q2_0:
        awkward = scales[0] != scales[1]
        if new is PTQ1_0:
            awkward |= codes.max(axis=0, initial=0) > 2
        if awkward.any():
            values = _values(Groups(codes[:, awkward], scales[:, awkward]))
            codes[:, awkward], scales[:, awkward] = _fit(values, new)
    return _pack(groups, new, order)
