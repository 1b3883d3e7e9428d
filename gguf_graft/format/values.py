"""Tensor bytes as numbers, for every type that we or the gguf package can decode."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from gguf_graft.format import ternary
from gguf_graft.format.fields import ByteOrder
from gguf_graft.format.types import BF16, TERNARY, TensorType

Decoder = Callable[[bytes], NDArray[Any]]

_PLAIN = {"F16": "f2", "F32": "f4", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}


@cache
def decoder(kind: TensorType, order: ByteOrder) -> Decoder | None:
    """A function from whole blocks to a flat array of weights, if there is one."""
    if kind.name in _PLAIN:
        return lambda data: np.frombuffer(data, order + _PLAIN[kind.name])
    if kind is BF16:
        return lambda data: (np.frombuffer(data, f"{order}u2").astype(np.uint32) << 16).view("f4")
    if kind in TERNARY:
        return lambda data: ternary.decode(data, kind, order)

    def dequantize(data: bytes) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return gguf.dequantize(
                np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(kind.id)
            )

    try:
        dequantize(bytes(kind.block_bytes))
    except (ValueError, NotImplementedError):
        return None
    return dequantize if order == "<" else None


def quantize(values: NDArray[Any], kind: TensorType) -> bytes:
    """Round weights to one of the types that the gguf package can write."""
    with np.errstate(all="ignore"):
        return gguf.quantize(
            values.astype(np.float32), gguf.GGMLQuantizationType(kind.id)
        ).tobytes()
