"""Describe a model from its headers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format import ollama
from gguf_graft.format.fields import Field, Scalar
from gguf_graft.format.heads import HeadState
from gguf_graft.format.types import FILE_TYPE_KEY, FILE_TYPES
from gguf_graft.storage import Location, Model, Tensor, open_model
from gguf_graft.surgery import draft_vocabulary, health, provenance, rotation, stock
from gguf_graft.surgery.head import EMBED_TOKENS, SHARED_HEAD, head_tensors
from gguf_graft.surgery.keys import KeySummary

_TRAINING_DEPTH = 8
# llama.cpp's names for the values of `general.file_type`. A test holds them to the gguf package's.
_MIXES = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M "
    "Q6_K IQ2_XXS IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M "
    "BF16 - - - TQ1_0 TQ2_0 MXFP4_MOE NVFP4 Q1_0"
)
_QUANTS: dict[int | None, str] = {
    **{number: name for number, name in enumerate(_MIXES.split()) if name != "-"},
    **{number: name for name, number in FILE_TYPES.items()},
}
_NOT_SHOWN = (
    *(provenance.TOKEN_CHECKSUMS, provenance.TRAINING),
    *(provenance.TRUNK_LAYOUT, provenance.TRUNK_KEYS, provenance.TYPES),
)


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
    draft_vocabulary: int | None = None  # the tokens that it can draft, if not all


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
    needs_fork: Sequence[str] = ()  # what stock llama.cpp cannot run in it; empty if nothing
    training: Mapping[str, object] | None = None  # as `graft train` recorded it
    context_length: int | None = None
    quant: str | None = None  # as the file states it, such as Q4_K_M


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
    if not model.head.blocks and ollama.has_head(model.metadata, model.tensors):
        sizes = [t.size for t in model.tensors.values() if t.name.startswith(ollama.HEAD_PREFIX)]
        return HeadSummary("ollama", (), len(sizes), sum(sizes), False, False)
    tensors = head_tensors(model)
    embeds, shared = (
        any(table in t.name for t in tensors) for table in (EMBED_TOKENS, SHARED_HEAD)
    )
    size = sum(tensor.size for tensor in tensors)
    listed = draft_vocabulary.listing(tensors)
    drafted = listed.elements if listed else None
    head = model.head
    return HeadSummary(head.state, head.blocks, len(tensors), size, embeds, shared, drafted)


def _is_shallow(value: object, depth: int = _TRAINING_DEPTH) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(depth and _is_shallow(item, depth - 1) for item in inner)


def _training(model: Model) -> tuple[Mapping[str, object] | None, list[Finding]]:
    if provenance.TRAINING not in model.metadata:
        return None, []
    try:
        record = json.loads(model.metadata.string(provenance.TRAINING) or "")
    except (ValueError, RecursionError):
        record = None
    if isinstance(record, dict) and _is_shallow(record):
        return record, []
    message = f"{provenance.TRAINING} is damaged: it is no JSON object of plain facts"
    return None, [Finding("warning", "damaged-training", provenance.TRAINING, message)]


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
    needs = stock.fork_needs(found.metadata, found.tensors.values())
    training, damage = _training(found)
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
            if key.startswith(provenance.PREFIX) and key not in _NOT_SHOWN
        },
        metadata={key: KeySummary.of(field) for key, field in found.metadata.items()},
        tensors=[TensorSummary.of(t) for t in found.tensors.values()] if tensors else None,
        findings=[
            *health.foreign_findings(found),
            *health.type_findings(found),
            *health.head_findings(found),
            *health.layout_findings(found),
            *damage,
            *stock.findings(needs, found.label),
        ],
        needs_fork=[need.code for need in needs],
        training=training,
        context_length=found.metadata.integer(found.key("context_length")),
        quant=_QUANTS.get(found.metadata.integer(FILE_TYPE_KEY)),
    )


def read_key(model: Location, key: str) -> Field:
    """One key, whole."""
    found = open_model(model)
    if key not in found.metadata:
        near = [name for name in found.metadata if key.lower() in name.lower()][:3]
        near = near or get_close_matches(key, found.metadata)
        hint = f"Did you mean {' or '.join(near)}?" if near else "--keys lists them."
        raise InputError(f"{found.label} has no key {key}", hint)
    return found.metadata[key]
