"""PTQ1_0 to and from the two-bit layouts by table, two bytes at a time, with no weight unpacked.

Scales move as raw bytes, so byte order does not matter.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from gguf_graft.format.types import Q2_0, TensorType

Table = NDArray[np.uint64]

_PTQ1_0_WORDS, _TAIL, _SCALE = 14, 12, 13
# For each 8 bytes of PTQ1_0, the words of 8 two-bit codes that hold their five trits.
_SOURCES = (range(0, 10, 2), range(1, 10, 2), range(10, 15))


def _layout(kind: TensorType) -> tuple[list[int], list[int]]:
    """Which 16-bit words of 128 weights hold scales, and which hold codes."""
    scales = [0, 9] if kind is Q2_0 else [0]
    return scales, [word for word in range(16 + len(scales)) if word not in scales]


@cache
def _trits(stride: int, count: int) -> Table:
    """For two PTQ1_0 bytes, the codes of their first trits, then `stride` bits on their second."""
    byte = np.arange(256, dtype=np.uint64)
    one = np.sum([(byte * 3**n % 256 * 3 >> 8) << stride * n for n in range(count)], axis=0)
    return np.ravel(one[None, :] | one[:, None] << 2)


@cache
def _spread() -> Table:
    """For 8 two-bit codes, each in a byte of its own."""
    word = np.arange(1 << 16, dtype=np.uint64)
    return np.asarray(np.sum([(word >> 2 * n & 3) << 8 * n for n in range(8)], axis=0))


def _stored(numbers: Table) -> Table:
    """Each byte, a number of five trits, as PTQ1_0 stores it."""
    wide = numbers.view(np.uint8).astype(np.uint16)
    wide <<= 8
    wide += 242
    wide //= 243
    return wide.astype(np.uint8).view(np.uint64)


@cache
def _tails() -> Table:
    """For a block's last 8 codes, its two bytes of four trits."""
    pairs = [(_spread() >> 16 * n & 0xFFFF) * 3 ** (4 - n) for n in range(4)]
    return _stored(np.sum(pairs, axis=0))


def to_two_bits(data: bytes, kind: TensorType) -> bytes:
    scales, codes = _layout(kind)
    source = np.frombuffer(data, "<u2").reshape(-1, _PTQ1_0_WORDS).T
    words = np.empty((source.shape[1], len(scales) + len(codes)), "<u2")
    out, table = words.view(np.uint8), _trits(8, 5)
    for quad in range(6):
        found = table.take(source[2 * quad + 1], mode="wrap")
        found <<= 4
        found |= table.take(source[2 * quad], mode="wrap")
        trits = found.astype("<u8", copy=False).view(np.uint8).reshape(-1, 8)
        for trit, word in enumerate(_SOURCES[quad // 2]):
            out[:, 2 * codes[word] + quad % 2] = trits[:, trit]
    words[:, codes[-1]] = _trits(4, 4).take(source[_TAIL], mode="wrap")
    for word in scales:
        words[:, word] = source[_SCALE]
    return words.tobytes()


def from_two_bits(data: bytes, kind: TensorType) -> bytes | None:
    """None if a code stands for twice the scale, or 128 weights have two scales."""
    scales, codes = _layout(kind)
    words = np.frombuffer(data, "<u2").reshape(-1, len(scales) + len(codes))
    threes = words >> 1
    threes &= words
    threes &= 0x5555
    for word in scales:
        threes[:, word] = 0
    if threes.max(initial=0) or (words[:, 0] != words[:, scales[-1]]).any():
        return None
    blocks = np.empty(len(words), [("trits", "<u8", 3), ("tail", "<u2"), ("scale", "<u2")])
    for index, (first, *rest) in enumerate(_SOURCES):
        numbers = _spread().take(words[:, codes[first]], mode="wrap")
        for word in rest:
            numbers *= 3
            numbers += _spread().take(words[:, codes[word]], mode="wrap")
        blocks["trits"][:, index] = _stored(numbers)
    blocks["tail"] = _tails().take(words[:, codes[-1]], mode="wrap")
    blocks["scale"] = words[:, 0]
    return blocks.tobytes()
