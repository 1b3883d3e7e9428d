"""Which of a head's tensors may be stored in fewer bits, and how."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format import values
from gguf_graft.format.types import BY_NAME, TensorType
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.layout import Conversion

QUANTS = ("Q8_0", "Q4_0")

# Small or delicate tensors, some of which llama.cpp can use only as floats or integers.
_KEPT = ("norm", "conv", "ffn_gate_inp", "tid2eid", "hc_", "indexer", "_ape")


def _requantize(tensor: Tensor, decode: values.Decoder, kind: TensorType, data: bytes) -> bytes:
    weights = decode(data)
    if not np.isfinite(weights).all():
        message = f"{tensor.source.label}: {tensor.name} holds values that are not finite"
        raise InputError(message, "The donor is damaged: use another.")
    return values.quantize(weights, kind)


def requantized(
    donor: Model, tensors: Sequence[Tensor], quant: str
) -> tuple[dict[str, Conversion], list[Finding]]:
    """A conversion for each matrix that `quant` makes smaller."""
    if quant.upper() not in QUANTS:
        raise InputError(f"cannot quantise a head to {quant}", f"Use {' or '.join(QUANTS)}.")
    if donor.order != "<":
        raise InputError(f"cannot quantise {donor.label}: it is big-endian", "Leave out --quant.")
    kind = BY_NAME[quant.upper()]
    conversions, findings, small = {}, [], 0
    for tensor in tensors:
        name = tensor.name
        is_matrix = len(tensor.shape) > 1 and name.endswith(".weight")
        if (
            not is_matrix
            or tensor.shape[0] % kind.block_size
            or any(part in name for part in _KEPT)
        ):
            continue
        if tensor.size <= kind.size_of(tensor.elements):
            small += 1
        elif decode := values.decoder(tensor.type, donor.order):
            conversions[name] = Conversion(kind, partial(_requantize, tensor, decode, kind))
        else:
            message = f"{name} stays {tensor.type.name}, which graft cannot decode"
            findings.append(Finding("warning", "not-requantized", name, message))
    if small:
        message = f"{small} matrices keep their types, which are already no larger than {kind.name}"
        findings.append(Finding("note", "already-small", donor.label, message))
    return conversions, findings
