"""Move ternary tensors from one block layout to another without changing a weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format import ternary
from gguf_graft.format.fields import ByteOrder
from gguf_graft.format.types import (
    FILE_TYPE_KEY,
    FILE_TYPES,
    PQ2_0,
    PTQ1_0,
    Q2_0,
    TERNARY,
    TensorType,
)
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Tensor, open_model
from gguf_graft.storage.layout import Conversion, rewrite
from gguf_graft.storage.writer import Target
from gguf_graft.surgery import health, provenance

TARGETS = {kind.name: kind for kind in (PTQ1_0, PQ2_0, Q2_0)}


@dataclass(frozen=True)
class RepackReport:
    output: Path
    size: int
    input_size: int
    type: str
    converted: int  # tensors
    findings: Sequence[Finding]


def _refusal(tensor: Tensor, new: TensorType, reason: object) -> InputError:
    return InputError(
        f"{tensor.source.label}: {tensor.name} cannot become {new.name} without loss: {reason}",
        f"Keep it as {tensor.type.name}; Q2_0 can hold any of these types.",
    )


def _convert(tensor: Tensor, new: TensorType, order: ByteOrder, data: bytes) -> bytes:
    try:
        return ternary.convert(data, tensor.type, new, order)
    except ternary.NotRepresentable as error:
        raise _refusal(tensor, new, error) from None


def repack(
    model: Location,
    output: Location,
    *,
    to: str,
    force: bool = False,
    progress: Progress | None = None,
) -> RepackReport:
    """Write `model` with its ternary tensors as PTQ1_0, PQ2_0 or Q2_0, or refuse if any weight
    would change."""
    new = TARGETS.get(to.upper())
    if new is None:
        raise InputError(f"cannot repack to {to}", f"Use one of {', '.join(TARGETS)}.")
    found = open_model(model)
    target = Target.of(output, found.sources, force)
    tensors = [tensor for tensor in found.tensors.values() if tensor.type in TERNARY]
    if not tensors:
        raise InputError(
            f"{found.label} has no {', '.join(TARGETS)} tensors",
            "Repacking never rounds; to quantise a model, use llama-quantize.",
        )
    conversions = {}
    for tensor in tensors:
        if tensor.shape[0] % new.block_size:
            reason = f"its rows of {tensor.shape[0]} are not a multiple of {new.block_size}"
            raise _refusal(tensor, new, reason)
        if tensor.type is not new:
            conversions[tensor.name] = Conversion(new, partial(_convert, tensor, new, found.order))
    metadata = found.metadata
    if conversions and metadata.integer(FILE_TYPE_KEY) in [FILE_TYPES[name] for name in TARGETS]:
        metadata = metadata.updated(metadata[FILE_TYPE_KEY].with_value(FILE_TYPES[new.name]))
    findings = [f for f in health.type_findings(found) if f.code != "old-prism-layout"]
    plan = rewrite(found, metadata, conversions)
    target.write(plan, progress)
    findings += provenance.stale_hash(found) if conversions else []
    return RepackReport(target.path, plan.size, found.size, new.name, len(conversions), findings)
