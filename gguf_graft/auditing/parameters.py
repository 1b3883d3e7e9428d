"""What a model's headers say that it holds, in terms that suit both GGUF and safetensors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gguf_graft.findings import Finding
from gguf_graft.format.heads import split_name
from gguf_graft.format.scales import Floats
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.plan import Span
from gguf_graft.storage.source import Source
from gguf_graft.surgery import health
from gguf_graft.surgery.head import DRAFT_VOCABULARY, EMBED_TOKENS, SHARED_HEAD
from gguf_graft.surgery.zeros import Rows

PARTS = ("trunk", "embeddings", "output", "head", "vision", "audio", "buffers")

_LOADER_NAME_LIMIT = 63
_GGUF_PARTS = {
    "buffers": r"rope_(freqs|factors)",
    "embeddings": r"(per_layer_)?token_embd\.|position_embd\.|token_types\.",
    "output": r"output\.",
    "head": r"mtp\.|nextn\.",
    "audio": r"a\.|mm\.a\.",
    "vision": r"v\.|mm\.|resampler\.",
}


@dataclass(frozen=True)
class Item:
    """One stored tensor. Scales, indexes and buffers have elements but stand for no weights."""

    name: str
    part: str
    scheme: str
    elements: int
    span: Span
    floats: Floats | None
    weights: int
    repeated: bool = False
    """Its weights are a second copy of a table, so they are not parameters again."""
    rows: Rows | None = None
    """None if it may be all zeros."""


@dataclass(frozen=True)
class Inventory:
    format: str
    sources: list[Source]
    items: list[Item]
    findings: list[Finding]
    model: Model | None = None
    """If it is a GGUF."""


@dataclass(frozen=True)
class Count:
    """Bits per weight counts scales and indexes too, but not buffers such as attention masks."""

    name: str
    parameters: int
    stored_elements: int
    size: int
    bits_per_weight: float | None

    @classmethod
    def of(cls, name: str, items: list[Item]) -> Count:
        size, weights = sum(item.span.size for item in items), sum(item.weights for item in items)
        parameters = sum(item.weights for item in items if not item.repeated)
        elements = sum(item.elements for item in items)
        bits = 8 * sum(item.span.size for item in items if item.part != "buffers")
        return cls(name, parameters, elements, size, bits / weights if weights else None)


def gguf_inventory(model: Model) -> Inventory:
    findings = [*health.type_findings(model), *health.structure_findings(model), *_faults(model)]
    items = [_item(tensor, model) for tensor in model.tensors.values()]
    return Inventory("gguf", model.sources, items, findings, model)


def _item(tensor: Tensor, model: Model) -> Item:
    name = tensor.name
    part = next((part for part, start in _GGUF_PARTS.items() if re.match(start, name)), "trunk")
    if split_name(name)[0] in model.head.blocks:
        part = "head"
    module, _, leaf = name.rpartition(".")
    scaled = model.tensors.get(f"{module}.weight") if leaf in ("scale", "input_scale") else None
    is_scale = scaled is not None and scaled.type.name in ("NVFP4", "F8_E4M3")
    is_weight = not (is_scale or part == "buffers" or name.endswith(DRAFT_VOCABULARY))
    return Item(
        name,
        part,
        (scaled if scaled and is_scale else tensor).type.name,
        tensor.elements,
        Span(tensor.source, tensor.start, tensor.size),
        Floats.of(tensor.type, model.order),
        weights=tensor.elements if is_weight else 0,
        repeated=model.head.has_trunk and (EMBED_TOKENS in name or SHARED_HEAD in name),
        rows=Rows.of(tensor) if is_weight else None,
    )


def _faults(model: Model) -> Iterator[Finding]:
    """What graft can read, but llama.cpp's loader would refuse."""
    for shard in model.shards:
        position = shard.data_start
        for tensor in shard.tensors:
            if tensor.start != position:
                message = f"{tensor.name} does not start where the tensor before it ends"
                yield Finding("error", "gap", tensor.name, message)
                break
            position += tensor.size + -tensor.size % shard.alignment
        else:
            if (extra := shard.source.size - position) > 0:
                message = f"{shard.source.name} has {extra:,} bytes after its last tensor"
                yield Finding("note", "trailing-bytes", shard.source.name, message)
    for name in model.tensors:
        if len(name.encode(errors="replace")) > _LOADER_NAME_LIMIT:
            yield Finding("error", "long-name", name, f"the name {name} is too long for llama.cpp")
    if not model.tensors:
        yield Finding("warning", "no-tensors", model.label, "the file has no tensors")
