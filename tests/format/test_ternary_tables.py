import numpy as np
import pytest

from gguf_graft.format import ternary
from gguf_graft.format.ternary_tables import from_two_bits, to_two_bits
from gguf_graft.format.types import PQ2_0, PTQ1_0, Q2_0

pytestmark = pytest.mark.parametrize("kind", [PQ2_0, Q2_0], ids=lambda kind: kind.name)


def test_every_byte_in_every_place_keeps_its_weights(kind):
    rng = np.random.default_rng(0)
    blocks = np.stack([rng.permutation(256) for _ in range(28)], axis=1).astype(np.uint8)
    blocks[:, 26:] = rng.uniform(0.5, 2, (256, 1)).astype("<f2").view(np.uint8)
    weights = ternary.decode(blocks.tobytes(), PTQ1_0)
    converted = to_two_bits(blocks.tobytes(), kind)
    assert converted == ternary.encode(weights, kind)
    assert from_two_bits(converted, kind) == ternary.encode(weights, PTQ1_0)


@pytest.mark.parametrize("place", [0, 63, 64, 127])
def test_twice_the_scale_is_left_to_the_general_path(kind, place):
    weights = np.resize(np.float32([-1, 0, 1]), 128)
    weights[place] = 2
    assert from_two_bits(ternary.encode(weights, kind), kind) is None
