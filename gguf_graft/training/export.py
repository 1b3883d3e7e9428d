"""Trained weights as a head file, by way of a donor that `extract` can take them from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_graft.format.fields import Field, Metadata, ValueType
from gguf_graft.format.header import Header, TensorInfo, padded
from gguf_graft.format.types import BY_NAME, F16, F32, FILE_TYPE_KEY, FILE_TYPES, TensorType
from gguf_graft.storage import Model, open_model
from gguf_graft.storage.layout import rewrite
from gguf_graft.storage.plan import Plan
from gguf_graft.storage.writer import Target
from gguf_graft.surgery import layers, provenance, rotation
from gguf_graft.surgery.head import DRAFT_VOCABULARY, donor_name
from gguf_graft.training.weights import Floats, Tokens

RECORD_VERSION = 1


def write_donor(
    model: Model, weights: Mapping[str, Floats], vocabulary: Tokens | None, path: Path
) -> None:
    """The head alone, under the keys that `model` would have with it."""
    block, order = model.head.trunk_blocks, model.order
    tensors: list[tuple[str, TensorType, NDArray[Any]]] = []
    for name, array in weights.items():
        kind, stored = (F32, array) if array.ndim == 1 else (F16, array.astype(np.float16))
        tensors.append((f"{name}.weight", kind, stored))
    if vocabulary is not None:
        tensors.append((DRAFT_VOCABULARY, BY_NAME["I32"], vocabulary))
    rows, parts, offset = [], [], 0
    for name, kind, array in tensors:
        rows.append(TensorInfo(f"blk.{block}.{name}", array.shape[::-1], kind.id, offset))
        data = array.astype(array.dtype.newbyteorder(order), copy=False).tobytes()
        parts.append(data.ljust(padded(len(data), model.alignment), b"\0"))
        offset += len(parts[-1])
    header = Header(3, order, _keys(model), rows).encode()
    plan = Plan([header.ljust(padded(len(header), model.alignment), b"\0"), *parts])
    Target.of(path, [], force=True).write(plan)


def write_head(candidate: Path, record: Mapping[str, object], target: Target) -> int:
    """The head file, with the `record` of its training. Returns its size."""
    head = open_model(candidate)
    text = json.dumps({"version": RECORD_VERSION, **record}, separators=(",", ":"))
    told = Field.of(provenance.TRAINING, ValueType.STRING, text, head.order)
    plan = rewrite(head, head.metadata.updated(told))
    target.write(plan)
    return plan.size


def _keys(model: Model) -> Metadata:
    depth, order = model.head.trunk_blocks, model.order
    keys = layers.shrunk(model.metadata, depth, ()).without(prefix=rotation.PREFIX)
    # In a key that goes block by block, the head is like the trunk's widest.
    arrays = [
        field.with_value([*field.items, max(field.items)])
        for suffix in layers.PER_LAYER
        if (field := keys.get(model.key(suffix))) and field.count == depth
    ]
    return keys.without("general.quantized_by").updated(
        *arrays,
        Field.of(model.key(layers.BLOCK_COUNT), ValueType.UINT32, depth + 1, order),
        Field.of(model.key(layers.HEAD_COUNT), ValueType.UINT32, 1, order),
        Field.of(FILE_TYPE_KEY, ValueType.UINT32, FILE_TYPES[F16.name], order),
        Field.of(provenance.DONOR_NAME, ValueType.STRING, donor_name(model), order),
        Field.of(provenance.DONOR_SIZE, ValueType.UINT64, model.size, order),
    )
