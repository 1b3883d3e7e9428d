"""Describe a model from its headers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gguf_graft.findings import Finding
from gguf_graft.format.fields import Scalar
from gguf_graft.format.heads import HeadState
from gguf_graft.storage import Location, Model, Tensor, open_model
from gguf_graft.surgery import health, provenance, rotation
from gguf_graft.surgery.head import EMBED_TOKENS, SHARED_HEAD, head_tensors
from gguf_graft.surgery.keys import KeySummary


@dataclass(frozen=True)
class TensorSummary:
    name: str
    type: str
    shape: Sequence[int]
    size: int
    file: str
    offset: int  # from the start of that file

    @classmethod
    def of(cls, tensor: Tensor) -> TensorSummary:
        name, file = tensor.name, tensor.source.name
        return cls(name, tensor.type.name, tensor.shape, tensor.size, file, tensor.start)


@dataclass(frozen=True)
class TypeSummary:
    type: str
    tensor_count: int
    parameters: int
    size: int


@dataclass(frozen=True)
class HeadSummary:
    state: HeadState
    blocks: Sequence[int]
    tensor_count: int
    size: int
    embed_tokens: bool
    shared_head: bool


@dataclass(frozen=True)
class RotationSummary:
    block_size: int | None
    matrices: int
    embedding_table: bool


@dataclass(frozen=True)
class InspectReport:
    files: Sequence[str]
    size: int
    gguf_version: int
    byte_order: Literal["little", "big"]
    alignment: int
    kind: Literal["model", "head", "sidecar"]
    architecture: str | None
    name: str | None
    trunk_blocks: int
    tensor_count: int
    parameters: int
    types: Sequence[TypeSummary]
    head: HeadSummary
    rotation: RotationSummary | None
    provenance: Mapping[str, Scalar | Sequence[Scalar]]
    metadata: Mapping[str, KeySummary]
    tensors: Sequence[TensorSummary] | None
    findings: Sequence[Finding]


def _types(model: Model) -> list[TypeSummary]:
    groups: dict[str, list[Tensor]] = {}
    for tensor in model.tensors.values():
        groups.setdefault(tensor.type.name, []).append(tensor)
    summaries = [
        TypeSummary(name, len(group), sum(t.elements for t in group), sum(t.size for t in group))
        for name, group in groups.items()
    ]
    return sorted(summaries, key=lambda summary: -summary.size)


def _head(model: Model) -> HeadSummary:
    tensors = head_tensors(model)
    embeds, shared = (
        any(table in t.name for t in tensors) for table in (EMBED_TOKENS, SHARED_HEAD)
    )
    size = sum(tensor.size for tensor in tensors)
    return HeadSummary(model.head.state, model.head.blocks, len(tensors), size, embeds, shared)


def _rotation(model: Model) -> RotationSummary | None:
    keys = model.metadata
    if not rotation.fields(keys):
        return None
    matrices, tables = keys.strings(rotation.MATRICES), keys.strings(rotation.TABLES)
    return RotationSummary(keys.integer(rotation.BLOCK_SIZE), len(matrices), bool(tables))


def inspect(model: Location, *, tensors: bool = False) -> InspectReport:
    """Architecture, sizes by type, head, rotation, provenance; with `tensors`, the whole table."""
    found = open_model(model)
    types = _types(found)
    kind: Literal["model", "head", "sidecar"] = "model"
    if found.head.blocks and not found.head.has_trunk:
        kind = "sidecar" if "token_embd.weight" in found.tensors else "head"
    return InspectReport(
        files=[source.label for source in found.sources],
        size=found.size,
        gguf_version=found.version,
        byte_order="little" if found.order == "<" else "big",
        alignment=found.alignment,
        kind=kind,
        architecture=found.architecture,
        name=found.metadata.string("general.name"),
        trunk_blocks=found.head.trunk_blocks,
        tensor_count=len(found.tensors),
        parameters=sum(summary.parameters for summary in types),
        types=types,
        head=_head(found),
        rotation=_rotation(found),
        provenance={
            key: field.value
            for key, field in found.metadata.items()
            if key.startswith(provenance.PREFIX)
            and key not in (provenance.TOKEN_CHECKSUMS, provenance.TRUNK_LAYOUT)
        },
        metadata={key: KeySummary.of(field) for key, field in found.metadata.items()},
        tensors=[TensorSummary.of(t) for t in found.tensors.values()] if tensors else None,
        findings=[*health.type_findings(found), *health.head_findings(found)],
    )
