"""Faults of one model that its header and a few small tensors show."""

from __future__ import annotations

from collections.abc import Iterator

from gguf_graft.findings import Finding
from gguf_graft.format import ollama
from gguf_graft.format.heads import MARKER
from gguf_graft.format.types import BF16, F16, F32, OLD_PQ2_0, PQ2_0, TERNARY
from gguf_graft.storage import Model, Tensor
from gguf_graft.surgery import draft_vocabulary, layers, rotation, shared_layout
from gguf_graft.surgery.head import head_tensors

NOT_CHECKED = "not-checked"

_SAMPLE = 4096


def not_checked(topic: str, what: str) -> Finding:
    return Finding("note", NOT_CHECKED, topic, what)


def structure_findings(model: Model) -> Iterator[Finding]:
    """Where the keys and the tensors disagree about the head."""
    head, key = model.head, model.key(layers.HEAD_COUNT)
    count = model.metadata.integer(model.key(layers.BLOCK_COUNT))
    declared = model.metadata.integer(key)
    claim = f"block_count is {count} and {key} is {'absent' if declared is None else declared}"
    if head.state == "missing":
        message = f"the head is missing: {claim}, but block {head.trunk_blocks} has no tensors"
        yield Finding("warning", "missing-head", key, message)
    elif head.state == "inconsistent":
        blocks = ", ".join(map(str, head.blocks))
        found = f"the head's tensors are in block {blocks}" if blocks else f"no block has {MARKER}"
        message = f"keys and tensors disagree: {claim}, but {found}"
        yield Finding("warning", "head-keys-disagree", key, message)


def layout_findings(model: Model) -> list[Finding]:
    """What the fork's loader would refuse in the head that a model has."""
    head = head_tensors(model)
    return [
        *shared_layout.faults(model, head),
        *draft_vocabulary.faults(model, head, merging=False),
    ]


def foreign_findings(model: Model) -> list[Finding]:
    obstacle = ollama.obstacle(model.metadata, model.tensors)
    message = f"{obstacle}. {ollama.WAY_OUT}"
    return [Finding("warning", "ollama-layout", model.label, message)] if obstacle else []


def type_findings(model: Model) -> Iterator[Finding]:
    types = {tensor.type for tensor in model.tensors.values()}
    if OLD_PQ2_0 in types:
        message = (
            "type id 42 holds the older Prism layout (34 bytes per 128 weights), which llama.cpp "
            f"would take for Q2_0; `graft repack --to {PQ2_0.name}` converts it"
        )
        yield Finding("warning", "old-prism-layout", model.label, message)
    ternary = [kind.name for kind in TERNARY if kind in types]
    if ternary and not rotation.fields(model.metadata):
        message = (
            f"{' and '.join(ternary)} tensors without {rotation.PREFIX}* keys: if the weights "
            "are stored rotated, the file may load and print garbage"
        )
        yield Finding("warning", "ternary-without-rotation", model.label, message)
    for kind in sorted(types, key=lambda kind: kind.id):
        if not kind.known:
            message = f"tensor type {kind.id} is unknown; its sizes are taken from the offsets"
            yield Finding("note", "unknown-type", kind.name, message)


def _all_negative(tensor: Tensor, model: Model) -> bool:
    width = tensor.type.block_bytes
    sign_bytes = tensor.read()[width - 1 if model.order == "<" else 0 :: width]
    return min(sign_bytes, default=0) >= 0x80


def _all_zero(tensor: Tensor) -> bool:
    if not tensor.size or any(tensor.source.read(tensor.start, min(tensor.size, _SAMPLE))):
        return False
    chunks = tensor.source.stream(tensor.start, tensor.size)
    return all(chunk.count(0) == len(chunk) for chunk in chunks)


def weight_findings(model: Model) -> Iterator[Finding]:
    """Signs that a well-formed head will never have a draft accepted."""
    for tensor in head_tensors(model):
        is_norm = tensor.name.endswith("norm.weight") and len(tensor.shape) == 1
        if is_norm and tensor.type in (F32, F16, BF16) and _all_negative(tensor, model):
            message = (
                f"every weight of {tensor.name} is negative: its conversion probably skipped "
                "the +1 shift of norm weights, and few drafts will be accepted"
            )
            yield Finding("warning", "negative-norm", tensor.name, message)
        if tensor.name.endswith(MARKER) and _all_zero(tensor):
            message = f"{tensor.name} is all zeros: this head is dead"
            yield Finding("warning", "dead-head", tensor.name, message)


def head_findings(model: Model) -> list[Finding]:
    return [*structure_findings(model), *weight_findings(model)]
