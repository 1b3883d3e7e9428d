"""Tensor types and their sizes.

The table is kept here because the gguf package lacks the ternary types and takes longer to
import than a header takes to read. A test holds the two in agreement.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorType:
    """A storage type: `block_bytes` for every `block_size` weights, both 0 when unknown."""

    id: int
    name: str
    block_size: int
    block_bytes: int

    @property
    def known(self) -> bool:
        return self.block_size > 0

    def size_of(self, elements: int) -> int:
        """The bytes that hold `elements` weights of a known type."""
        return elements // self.block_size * self.block_bytes


_TYPES = [
    TensorType(0, "F32", 1, 4),
    TensorType(1, "F16", 1, 2),
    TensorType(2, "Q4_0", 32, 18),
    TensorType(3, "Q4_1", 32, 20),
    TensorType(6, "Q5_0", 32, 22),
    TensorType(7, "Q5_1", 32, 24),
    TensorType(8, "Q8_0", 32, 34),
    TensorType(9, "Q8_1", 32, 36),
    TensorType(10, "Q2_K", 256, 84),
    TensorType(11, "Q3_K", 256, 110),
    TensorType(12, "Q4_K", 256, 144),
    TensorType(13, "Q5_K", 256, 176),
    TensorType(14, "Q6_K", 256, 210),
    TensorType(15, "Q8_K", 256, 292),
    TensorType(16, "IQ2_XXS", 256, 66),
    TensorType(17, "IQ2_XS", 256, 74),
    TensorType(18, "IQ3_XXS", 256, 98),
    TensorType(19, "IQ1_S", 256, 50),
    TensorType(20, "IQ4_NL", 32, 18),
    TensorType(21, "IQ3_S", 256, 110),
    TensorType(22, "IQ2_S", 256, 82),
    TensorType(23, "IQ4_XS", 256, 136),
    TensorType(24, "I8", 1, 1),
    TensorType(25, "I16", 1, 2),
    TensorType(26, "I32", 1, 4),
    TensorType(27, "I64", 1, 8),
    TensorType(28, "F64", 1, 8),
    TensorType(29, "IQ1_M", 256, 56),
    TensorType(30, "BF16", 1, 2),
    TensorType(34, "TQ1_0", 256, 54),
    TensorType(35, "TQ2_0", 256, 66),
    TensorType(39, "MXFP4", 32, 17),
    TensorType(40, "NVFP4", 64, 36),
    TensorType(41, "Q1_0", 128, 18),
    TensorType(42, "Q2_0", 64, 18),
    TensorType(43, "F8_E4M3", 1, 1),
    TensorType(142, "PQ2_0", 128, 34),
    TensorType(143, "PTQ1_0", 128, 28),
]
BY_ID = {kind.id: kind for kind in _TYPES}
BY_NAME = {kind.name: kind for kind in _TYPES}

F32, F16, BF16 = BY_NAME["F32"], BY_NAME["F16"], BY_NAME["BF16"]
Q2_0, PQ2_0, PTQ1_0 = BY_NAME["Q2_0"], BY_NAME["PQ2_0"], BY_NAME["PTQ1_0"]
# Older Prism files store PQ2_0's blocks under Q2_0's id. Only the offsets tell them apart.
OLD_PQ2_0 = TensorType(Q2_0.id, "PQ2_0_OLD", PQ2_0.block_size, PQ2_0.block_bytes)
TERNARY = (PTQ1_0, PQ2_0, Q2_0, OLD_PQ2_0)

FILE_TYPE_KEY = "general.file_type"
# Its value in a file that is mostly of one type.
FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "Q2_0": 41, "PQ2_0": 141, "PTQ1_0": 143}


def tensor_type(type_id: int) -> TensorType:
    """The type with this id; an id that is not in the table gives an unknown type."""
    return BY_ID.get(type_id) or TensorType(type_id, f"TYPE_{type_id}", 0, 0)
