import itertools
import struct

import numpy as np
import pytest

from gguf_graft.format import ternary
from gguf_graft.format.types import PQ2_0, PTQ1_0, Q2_0

TYPES = (PTQ1_0, PQ2_0, Q2_0)


def q2_0(scale: float, codes) -> bytes:
    codes = (list(codes) * 64)[:64]
    packed = (
        sum(code << 2 * i for i, code in enumerate(codes[n : n + 4])) for n in range(0, 64, 4)
    )
    return struct.pack("<e", scale) + bytes(packed)


def test_every_ptq1_0_byte_decodes_as_the_format_says():
    def trit(byte, n):
        return (byte * 3**n % 256 * 3) >> 8

    for first in range(256):
        b = [(first + 7 * i) % 256 for i in range(26)]
        codes = [trit(b[m], n) for n in range(5) for m in range(16)]
        codes += [trit(b[16 + m], n) for n in range(5) for m in range(8)]
        codes += [trit(b[24 + h], n) for n in range(4) for h in range(2)]
        decoded = ternary.decode(bytes(b) + struct.pack("<e", 0.5), PTQ1_0)
        assert decoded.tolist() == [(code - 1) * 0.5 for code in codes]


def test_an_odd_number_of_q2_0_blocks_decodes():
    assert ternary.decode(q2_0(2, [0, 1, 2, 3]), Q2_0).tolist() == [-2, 0, 2, 4] * 16


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(TYPES, 2)))
def test_conversions_keep_every_weight(old, new):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0, 9, (500, 1)).astype(np.float16).astype(np.float32)
    weights = (rng.integers(-1, 2, (500, 128)) * scales).astype(np.float32)
    converted = ternary.convert(ternary.encode(weights, old), old, new)
    assert converted == ternary.encode(weights, new)
    assert np.array_equal(ternary.decode(converted, new), weights.ravel())


def test_big_endian_scales_stay_big_endian():
    block = struct.pack(">e", 0.25) + b"\x86" * 32
    converted = ternary.convert(block, PQ2_0, PTQ1_0, ">")
    assert converted[26:] == block[:2]
    assert ternary.decode(converted, PTQ1_0, ">").tolist() == [0.25, 0, -0.25, 0.25] * 32


@pytest.mark.parametrize(
    ("first", "second", "fits"),
    [
        ((1, [0, 1, 2]), (0, [0, 3]), (PTQ1_0, PQ2_0)),  # a scale of zero
        ((7, [1]), (1, [0, 1, 2]), (PTQ1_0, PQ2_0)),  # codes of zero
        ((1, [0, 1, 2]), (-1, [0, 2]), (PTQ1_0, PQ2_0)),  # opposite signs
        ((1, [1, 3]), (2, [0, 2]), (PTQ1_0, PQ2_0)),  # twice half the scale
        ((1, [0, 1, 2, 3]), (1, [0]), (PQ2_0,)),
        ((-1, [0, 1, 2, 3]), (2, [0, 1]), (PQ2_0,)),
        ((1, [0, 2]), (1.5, [0, 2]), ()),
        ((1, [0, 2]), (float("nan"), [0, 2]), ()),
    ],
)
@pytest.mark.parametrize("new", [PTQ1_0, PQ2_0], ids=lambda kind: kind.name)
def test_two_q2_0_blocks_join_exactly_when_their_values_allow(first, second, fits, new):
    data = 2 * q2_0(3, [2, 0]) + q2_0(*first) + q2_0(*second)
    if new in fits:
        converted = ternary.convert(data, Q2_0, new)
        assert np.array_equal(ternary.decode(converted, new), ternary.decode(data, Q2_0))
    else:
        with pytest.raises(ternary.NotRepresentable):
            ternary.convert(data, Q2_0, new)
