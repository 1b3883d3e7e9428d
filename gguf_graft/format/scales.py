"""Where each type keeps its floating-point numbers, and whether any of them is NaN or infinite."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gguf_graft.format.fields import ByteOrder
from gguf_graft.format.types import TensorType

# The width in bytes, and the bits that are all set in a number which is not finite.
_FLOATS = {
    "F16": (2, 0x7C00),
    "BF16": (2, 0x7F80),
    "F32": (4, 0x7F80_0000),
    "F64": (8, 0x7FF0 << 48),
    "F8_E4M3": (1, 0x7F),
    "F8_E5M2": (1, 0x7C),
    "F8_E8M0": (1, 0xFF),
}
# The blocks that do not simply begin with one F16 scale.
_SCALES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q8_1", "Q4_K", "Q5_K"), ("F16", (0, 2))),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0", "PTQ1_0"), ("F16", (-2,))),
    "Q2_K": ("F16", (-4, -2)),
    "Q8_K": ("F32", (0,)),
    "MXFP4": ("F8_E8M0", (0,)),
    "NVFP4": ("F8_E4M3", (0, 1, 2, 3)),
    "IQ1_M": ("F16", ()),  # one scale, in the top four bits of each of its last four words
}


@dataclass(frozen=True)
class Floats:
    """Numbers of type `kind`, at `offsets` in every block of `block` bytes."""

    kind: str
    block: int
    offsets: tuple[int, ...] = (0,)
    order: ByteOrder = "<"

    @classmethod
    def plain(cls, kind: str, order: ByteOrder = "<") -> Floats | None:
        """A tensor of nothing but such numbers. None for an integer or unknown type."""
        return cls(kind, _FLOATS[kind][0], (0,), order) if kind in _FLOATS else None

    @classmethod
    def of(cls, kind: TensorType, order: ByteOrder) -> Floats | None:
        if kind.block_size <= 1:
            return cls.plain(kind.name, order)
        number, offsets = _SCALES.get(kind.name, ("F16", (0,)))
        return cls(number, kind.block_bytes, tuple(at % kind.block_bytes for at in offsets), order)

    def not_finite(self, blocks: bytes) -> int:
        width, mask = _FLOATS[self.kind]
        words = np.frombuffer(blocks, f"{self.order}u{width}").reshape(-1, self.block // width)
        if self.offsets:
            columns = [words[:, at // width] for at in self.offsets]
        else:
            columns = [np.bitwise_or.reduce(words[:, -4:] >> 12 << np.arange(0, 16, 4), axis=1)]
        return sum(int(np.count_nonzero(column & mask == mask)) for column in columns)
