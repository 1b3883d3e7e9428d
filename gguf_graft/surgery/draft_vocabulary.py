"""A head that drafts only some tokens: its list of them, and its rows of the output matrix."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gguf_graft.findings import Finding
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.fields import ByteOrder
from gguf_graft.format.heads import split_name
from gguf_graft.format.types import BY_NAME
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.layout import Rows
from gguf_graft.storage.plan import Plan
from gguf_graft.surgery import rotation
from gguf_graft.surgery.head import (
    DRAFT_VOCABULARY,
    SHARED_HEAD,
    head_tensors,
    table_origin,
    table_tensors,
)
from gguf_graft.surgery.vocabulary import vocabulary_of

_ID = BY_NAME["I32"]
_TABLE = f"{SHARED_HEAD}.weight"


@dataclass(frozen=True)
class DraftTable:
    """The output matrix of a head, cut from the trunk's."""

    name: str
    rows: Rows
    scales: Sequence[Tensor]
    is_rotated: bool


def _named(tensors: Sequence[Tensor], suffix: str) -> Tensor | None:
    return next((tensor for tensor in tensors if split_name(tensor.name)[1] == suffix), None)


def listing(tensors: Sequence[Tensor]) -> Tensor | None:
    """The `d2t` among a head's tensors."""
    return _named(tensors, DRAFT_VOCABULARY)


def _ids(listed: Tensor, order: ByteOrder) -> Sequence[int]:
    return struct.unpack(f"{order}{listed.elements}i", listed.read())


def _matrix(model: Model) -> Tensor | None:
    return model.tensors.get(f"{table_origin(model, SHARED_HEAD)}.weight")


def _listing_fault(model: Model, listed: Tensor) -> str | None:
    rules = ARCHITECTURES.get(model.architecture or "")
    if not (rules and rules.draft_vocabulary):
        return f"is not read in a {model.architecture} head"
    if listed.type != _ID or len(listed.shape) != 1 or not listed.elements:
        return f"is {listed.type.name} {list(listed.shape)}, and must be one row of {_ID.name} ids"
    matrix, vocabulary = _matrix(model), vocabulary_of(model)
    size = matrix.shape[-1] if matrix else vocabulary.size if vocabulary else 2**31
    if listed.elements > size:
        return f"lists {listed.elements:,} tokens, and the vocabulary has only {size:,}"
    counts = Counter(_ids(listed, model.order))
    for token, count in counts.items():
        if not 0 <= token < size:
            return f"lists token {token}, and the vocabulary runs from 0 to {size - 1}"
        if count > 1:
            return f"lists token {token} more than once"
    return None


def _cutting_fault(trunk: Model) -> str | None:
    matrix = _matrix(trunk)
    if matrix is None or len(matrix.shape) != 2:
        return f"needs rows of the output matrix, which {trunk.label} does not have"
    if not matrix.type.known or matrix.shape[0] % matrix.type.block_size:
        return f"needs rows of {matrix.name}, which graft cannot cut from {matrix.type.name}"
    return None


def faults(model: Model, tensors: Sequence[Tensor], *, merging: bool) -> Iterator[Finding]:
    """Of the head made of `tensors`, in `model` or, with `merging`, about to be."""
    if (listed := listing(tensors)) is None:
        return
    fault = _listing_fault(model, listed)
    if table := _named(tensors, _TABLE):
        if not fault and table.shape[1:] != listed.shape:
            fault = f"lists {listed.elements:,} tokens, and {table.name} is {list(table.shape)}"
    elif merging:
        fault = fault or _cutting_fault(model)
    elif _matrix(model):  # only a head file may leave the table to a merge
        fault = fault or f"has no {_TABLE} beside it"
    if fault:
        yield Finding("error", "draft-vocabulary", listed.name, f"{listed.name} {fault}")


def _cut(trunk: Model, listed: Tensor) -> DraftTable:
    matrix, *scales = table_tensors(trunk, SHARED_HEAD)
    stem = listed.name.removesuffix(DRAFT_VOCABULARY) + SHARED_HEAD
    return DraftTable(
        f"{stem}.weight",
        Rows(matrix, _ids(listed, trunk.order)),
        [replace(scale, name=f"{stem}.{scale.name.rpartition('.')[2]}") for scale in scales],
        matrix.name in rotation.rotated_names(trunk.metadata),
    )


def missing_table(trunk: Model, tensors: Sequence[Tensor]) -> DraftTable | None:
    """What a merge must add to a head that has no `faults`."""
    listed = listing(tensors)
    return _cut(trunk, listed) if listed and not _named(tensors, _TABLE) else None


def spare_tensors(grafted: Model) -> list[str]:
    """The last tensors of the head, if they are just what a merge would add in their absence."""
    tensors = head_tensors(grafted)
    listed = listing(tensors)
    if not listed or _listing_fault(grafted, listed) or _cutting_fault(grafted):
        return []
    table = _cut(grafted, listed)
    names = [table.name, *(scale.name for scale in table.scales)]
    last = tensors[-len(names) :]
    if [tensor.name for tensor in last] != names or last[0].type != table.rows.matrix.type:
        return []
    made = [b"".join(Plan(table.rows.spans()).stream()), *(scale.read() for scale in table.scales)]
    return names if made == [tensor.read() for tensor in last] else []
