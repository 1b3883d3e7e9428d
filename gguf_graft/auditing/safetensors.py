"""The inventory of a safetensors pack: its shards, its index and its config.json."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gguf_graft.auditing.parameters import Inventory, Item
from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.safetensors import Entry, read_entries
from gguf_graft.format.scales import Floats
from gguf_graft.format.schemes import (
    BESIDE_PACKED,
    SIDE_TENSORS,
    Config,
    Uncounted,
    Unsound,
    packing,
)
from gguf_graft.storage.checkpoint import CONFIG, read_json
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.plan import Span
from gguf_graft.storage.source import Source
from gguf_graft.surgery.zeros import Rows

_PARTS = {
    "buffers": r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$|\.running_(mean|var)$"
    r"|num_batches_tracked$",
    "head": r"(^|\.)(mtp|mtp_layers|nextn)\.",
    "vision": r"(^|\.)(visual|vision_\w+|multi_modal_projector|mm_projector|embed_vision)\.",
    "audio": r"(^|\.)(audio_\w+|embed_audio)\.",
    "output": r"(^|\.)(lm_head|embed_out)\.|^(output|head)\.",
    "embeddings": r"(^|\.)(embed_tokens\w*|wte|wpe|embed_in|shared|embed_positions|^embed"
    r"|(tok|word|position|token_type)_embeddings)\.\w+$",
}
_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.([0-9]{1,6})\.")
_SAME_FAULT_LIMIT = 10
_SMALLEST_MATRIX = 1 << 16  # gates and routers below this may start as zeros, and stay so


def pack_inventory(folder: Folder, sources: list[Source], index: dict[str, Any]) -> Inventory:
    config = read_json(folder, CONFIG)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"] | config
    with ThreadPoolExecutor(8) as pool:
        tables = list(
            pool.map(lambda file: read_entries(file.read, file.size, file.label), sources)
        )
    homes: dict[str, Source] = {}
    modules: dict[str, dict[str, Entry]] = {}
    for source, entries in zip(sources, tables, strict=True):
        for entry in entries:
            if homes.setdefault(entry.name, source) is not source:
                message = f"{entry.name} is in both {homes[entry.name].name} and {source.name}"
                raise InputError(message, "Keep the shards of one model in a folder.")
            joined = re.fullmatch(r"(.+)_(blocks|scales)", entry.name)
            module, leaf = joined.groups() if joined else entry.name.rpartition(".")[::2]
            modules.setdefault(module, {})[leaf] = entry

    def read(entry: Entry) -> bytes:
        return homes[entry.name].read(entry.start, entry.size)

    items, faults, uncounted = [], [], []
    for name, module in modules.items():
        try:
            packed = packing(name, module, config, read)
        except Uncounted as cause:
            packed = None
            uncounted.append(f"{name} {cause}")
        except Unsound as fault:
            packed = None
            faults.append(Finding("error", "unsound-module", name, f"{name} {fault}"))
        for leaf, entry in module.items():
            part, scheme, weights = _part(entry, config), entry.dtype, entry.elements
            if packed and leaf == packed.leaf:
                scheme, weights = packed.scheme, packed.weights
            elif leaf in SIDE_TENSORS or (packed and leaf in BESIDE_PACKED) or part == "buffers":
                scheme, weights = packed.scheme if packed else scheme, 0
            floats = Floats.plain(entry.dtype)
            if packed and packed.scheme == "MXFP4" and entry.dtype == "U8" and not weights:
                floats = Floats.plain("F8_E8M0")
            span = Span(homes[entry.name], entry.start, entry.size)
            repeated = _is_repeated(entry.name, part, config)
            is_matrix = weights and len(entry.shape) > 1 and entry.size >= _SMALLEST_MATRIX
            row = max(1, entry.size // math.prod(entry.shape[:-1])) if is_matrix else 0
            rows = Rows(entry.name, span, row) if row else None
            counts = entry.elements, span, floats, weights
            items.append(Item(entry.name, part, scheme, *counts, repeated, rows))
    if uncounted:
        message = f"{len(uncounted):,} modules are counted as stored, not unpacked: {uncounted[0]}"
        faults.append(Finding("warning", "uncounted", folder.label, message))
    if len(faults) > _SAME_FAULT_LIMIT:
        message = f"{len(faults) - _SAME_FAULT_LIMIT:,} more modules could not be counted"
        faults[_SAME_FAULT_LIMIT:] = [Finding("error", "unsound-module", folder.label, message)]
    faults += [*_against_index(items, index), *_against_config(items, config)]
    return Inventory("safetensors", sources, items, faults)


def _depth(config: Config) -> int:
    depth = config.get("num_hidden_layers", config.get("n_layer"))
    return depth if type(depth) is int else 0


def _part(entry: Entry, config: Config) -> str:
    part = next((part for part, mark in _PARTS.items() if re.search(mark, entry.name)), "trunk")
    if part == "buffers" and entry.name.endswith(".bias") and len(entry.shape) == 1:
        return "trunk"  # a true bias, not an attention mask
    layer = _LAYER.search(entry.name)
    beyond = layer and int(layer[1]) >= _depth(config) and config.get("num_nextn_predict_layers")
    return "head" if beyond and part in ("trunk", "embeddings", "output") else part


def _is_repeated(name: str, part: str, config: Config) -> bool:
    if part == "head":
        return bool(re.search(r"\.(embed_tokens|shared_head\.head)\.", name))
    return part == "output" and config.get("tie_word_embeddings") is True and name[-5:] != ".bias"


def _against_index(items: list[Item], index: dict[str, Any]) -> Iterator[Finding]:
    if not index:
        return
    places, found = index["weight_map"], {item.name: item.span.source.name for item in items}
    if wrong := [name for name in places if places[name].rpartition("/")[2] != found.get(name)]:
        message = f"{len(wrong):,} tensors are not where the index says, first {wrong[0]}"
        yield Finding("error", "index-mismatch", wrong[0], message)
    if extra := [name for name in found if name not in places]:
        message = f"{len(extra):,} tensors are not in the index, first {extra[0]}"
        yield Finding("warning", "not-in-index", extra[0], message)
    claims = index.get("metadata")
    actual = {
        "total_parameters": sum(item.weights for item in items if not item.repeated),
        "total_size": sum(item.span.size for item in items),
    }
    for key, value in actual.items():
        if isinstance(claims, dict) and claims.get(key, value) != value:
            message = f"the index claims a {key} of {claims[key]}, but the tensors give {value}"
            yield Finding("warning", "false-claim", key, message)


def _against_config(items: list[Item], config: Config) -> Iterator[Finding]:
    trunk = (_LAYER.search(item.name) for item in items if item.part == "trunk")
    stored = {int(layer[1]) for layer in trunk if layer}
    layers = range(min(_depth(config), 10_000) if stored else 0)
    if missing := [layer for layer in layers if layer not in stored]:
        message = f"{len(missing)} of {len(layers)} layers have no tensors, first {missing[0]}"
        yield Finding("error", "missing-blocks", f"layers.{missing[0]}", message)
