"""A model's tensors as the plain numbers that its graph computes with."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gguf_graft.errors import InputError
from gguf_graft.format import values
from gguf_graft.serving.memory.geometry import OUTPUT, TABLE
from gguf_graft.storage import Model, Tensor
from gguf_graft.surgery import draft_vocabulary, rotation
from gguf_graft.surgery.head import head_tensors
from gguf_graft.training.shape import HeadShape

Floats = NDArray[np.float32]
Tokens = NDArray[np.int32]

_PIECE = 1 << 24  # weights decoded at once


def output_name(model: Model) -> str:
    return OUTPUT if OUTPUT in model.tensors else TABLE


def require_decoder(model: Model, name: str) -> values.Decoder:
    tensor = _tensor(model, name)
    decode = values.decoder(tensor.type, model.order)
    if decode is None:
        message = f"{model.label} stores {name} as {tensor.type.name}, which graft cannot decode"
        raise InputError(message, "Use a copy of the model in another type.")
    return decode


def pieces(model: Model, name: str, rows: Tokens | None = None) -> Iterator[Floats]:
    """All of a tensor's rows, or the ascending `rows`, some at a time: scaled, and not rotated."""
    tensor, decode = _tensor(model, name), require_decoder(model, name)
    width, count = tensor.shape[0], tensor.elements // tensor.shape[0]
    row_size, step = tensor.size // count, max(1, _PIECE // width)
    scale_name = name.removesuffix("weight") + "scale"
    scale = whole(model, scale_name) if name != scale_name and scale_name in model.tensors else 1
    is_rotated = name in rotation.rotated_names(model.metadata)
    for first in range(0, count, step):
        last = min(first + step, count)
        data = tensor.source.read(tensor.start + first * row_size, (last - first) * row_size)
        stored = np.frombuffer(data, np.uint8).reshape(-1, row_size)
        if rows is not None:
            stored = stored[rows[(first <= rows) & (rows < last)] - first]
        if len(stored):
            piece = decode(stored.tobytes()).astype(np.float32).reshape(-1, width) * scale
            yield _unrotated(piece, model) if is_rotated else piece


def whole(model: Model, name: str) -> Floats:
    return np.concatenate(list(pieces(model, name))).reshape(_tensor(model, name).shape[::-1])


def head_names(donor: Model, shape: HeadShape) -> dict[str, str]:
    """Where `donor` keeps each of the tensors of a head of this shape."""
    names = {name: f"blk.{donor.head.blocks[0]}.{name}.weight" for name in shape.tensors}
    for name, stored in list(names.items()):
        if name == "nextn.shared_head_norm" and stored not in donor.tensors:
            del names[name]  # such a head uses the trunk's norm
            continue
        require_decoder(donor, stored)
        if (found := donor.tensors[stored].shape[::-1]) != shape.tensors[name]:
            message = f"{donor.label}: {stored} is {list(found)}, not {list(shape.tensors[name])}"
            raise InputError(message, "Give --from a head that was made for this model.")
    return names


def draft_tokens(donor: Model) -> Tokens | None:
    """The short vocabulary of the head in `donor`, if it has one."""
    tensor = draft_vocabulary.listing(head_tensors(donor))
    if tensor is None:
        return None
    return np.sort(np.frombuffer(tensor.read(), f"{donor.order}i4").astype(np.int32))


def _tensor(model: Model, name: str) -> Tensor:
    if name not in model.tensors:
        raise InputError(f"{model.label} has no {name}", "`graft inspect` shows what it holds.")
    return model.tensors[name]


def _unrotated(rows: Floats, model: Model) -> Floats:
    """A stored row is the plain one times the signs, then the Hadamard matrix, block by block."""
    size = model.metadata.integer(rotation.BLOCK_SIZE) or 1
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    turned = (rows.reshape(-1, size) @ (matrix / np.float32(size**0.5))).reshape(rows.shape)
    signs = rotation.basis(model.metadata, rows.shape[1])[-1]
    return turned * np.array(signs or 1, np.float32)
