"""A model as it is stored: one file or several shards, whose tensors are spans of sources."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.fields import ByteOrder, Metadata
from gguf_graft.format.header import (
    DAMAGED,
    INCOMPLETE,
    Header,
    TensorInfo,
    alignment_of,
    padded,
    read_header,
)
from gguf_graft.format.heads import ARCHITECTURE_KEY, HeadLocation, locate_head
from gguf_graft.format.types import OLD_PQ2_0, Q2_0, TensorType, tensor_type
from gguf_graft.storage.locations import open_source
from gguf_graft.storage.source import Location, Source

SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
SPLIT_PREFIX = "split."

_WHOLE_SET = "Keep all the shards of one model in one folder, under their original names."


@dataclass(frozen=True)
class Tensor:
    """`size` bytes from `start`; `extent` also counts whatever lies before the next tensor."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    source: Source
    start: int
    size: int
    extent: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def read(self) -> bytes:
        return self.source.read(self.start, self.size)


@dataclass(frozen=True)
class Shard:
    """One GGUF file."""

    source: Source
    header: Header
    header_size: int
    alignment: int
    tensors: Sequence[Tensor]

    @property
    def data_start(self) -> int:
        return padded(self.header_size, self.alignment)


class Model:
    """Shards joined: the first one's metadata without `split.*`, and every tensor by name."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        first = shards[0]
        self.shards = shards
        self.label = first.source.label
        self.version = first.header.version
        self.order: ByteOrder = first.header.order
        self.alignment = first.alignment
        self.metadata: Metadata = first.header.metadata
        if len(shards) > 1:
            self.metadata = self.metadata.without(prefix=SPLIT_PREFIX)
        self.architecture = self.metadata.string(ARCHITECTURE_KEY)
        # For a model that is read from another format: what its user should know of the reading,
        # and why a tensor that it has there is not among `tensors`.
        self.converted = False
        self.findings: Sequence[Finding] = ()
        self.unreadable: Mapping[str, str] = {}
        self.tensors: dict[str, Tensor] = {}
        for shard in shards:
            for tensor in shard.tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    message = f"{shard.source.label}: {tensor.name} is in an earlier shard too"
                    raise InputError(message, _WHOLE_SET)

    @property
    def sources(self) -> list[Source]:
        return [shard.source for shard in self.shards]

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @cached_property
    def head(self) -> HeadLocation:
        return locate_head(self.metadata, self.tensors)

    def key(self, suffix: str) -> str:
        """The full name of one of the architecture's keys, such as `block_count`."""
        return f"{self.architecture}.{suffix}"


def shard_name(stem: str, index: int, count: int) -> str:
    """The name that llama.cpp looks for; `index` counts from 0."""
    return f"{stem}-{index + 1:05}-of-{count:05}.gguf"


def open_model(location: Location) -> Model:
    """Read and check the headers of a local or remote model, given any one of its shards."""
    given = read_shard(open_source(location))
    count = given.header.metadata.integer("split.count") or 1
    if count <= 1:
        return Model([given])
    match = SHARD_NAME.fullmatch(given.source.name)
    if not match or int(match[3]) != count or not 1 <= int(match[2]) <= count:
        raise InputError(
            f"{given.source.label} is one of {count} shards, "
            f"but is not named like {shard_name('NAME', 0, count)}",
            _WHOLE_SET,
        )
    shards = []
    for index in range(count):
        name = shard_name(match[1], index, count)
        try:
            shard = given if name == given.source.name else read_shard(given.source.sibling(name))
        except InputError as error:
            message = f"shard {index + 1} of {count}: {error.message}"
            raise InputError(message, f"{error.hint} {_WHOLE_SET}") from None
        keys = shard.header.metadata
        place = (keys.integer("split.no"), keys.integer("split.count"), shard.header.order)
        if place != (index, count, given.header.order):
            message = f"{shard.source.label} is not shard {index + 1} of {count} of this model"
            raise InputError(message, _WHOLE_SET)
        shards.append(shard)
    model = Model(shards)
    promised = shards[0].header.metadata.integer("split.tensors.count")
    if promised not in (None, len(model.tensors)):
        message = f"{model.label}: the shards hold {len(model.tensors)} tensors, not {promised}"
        raise InputError(message, _WHOLE_SET)
    return model


def read_shard(source: Source) -> Shard:
    """Read one file's header, and check that each of its tensors is there in full."""
    header, header_size = read_header(source.read, source.size, source.label)
    alignment = alignment_of(header.metadata, source.label)
    data_start = padded(header_size, alignment)
    # An empty tensor shares its offset with the one that follows it.
    rows = sorted(header.tensors, key=lambda row: (row.offset, 0 not in row.shape))
    ends = [*(row.offset for row in rows[1:]), source.size - data_start]
    extents = {row.name: end - row.offset for row, end in zip(rows, ends, strict=False)}
    old_layout = _has_old_layout(rows, extents, alignment)
    tensors = {}
    for row in rows:
        kind, extent, elements = tensor_type(row.type_id), extents[row.name], math.prod(row.shape)
        if (
            kind is Q2_0
            and old_layout
            and _fits_old_layout(row, extent, alignment, row is rows[-1])
        ):
            kind = OLD_PQ2_0
        size = kind.size_of(elements) if kind.known else max(extent, min(elements, 1))
        if row.offset % alignment:
            message = f"{source.label}: {row.name} is not aligned to {alignment} bytes"
            raise InputError(message, DAMAGED)
        if size > extent and row is not rows[-1]:
            raise InputError(f"{source.label}: {row.name} overlaps the next tensor", DAMAGED)
        if size > extent:
            missing = size - extent
            amount = "1 byte is" if missing == 1 else f"{missing:,} bytes are"
            raise InputError(
                f"{source.label} is cut short: {'' if kind.known else 'at least '}{amount} missing",
                INCOMPLETE,
            )
        start = data_start + row.offset
        tensors[row.name] = Tensor(row.name, row.shape, kind, source, start, size, extent)
    in_table_order = [tensors[row.name] for row in header.tensors]
    return Shard(source, header, header_size, alignment, in_table_order)


def _fits_old_layout(row: TensorInfo, extent: int, alignment: int, is_last: bool) -> bool:
    whole_blocks = row.shape[0] % OLD_PQ2_0.block_size == 0
    return whole_blocks and (is_last or extent == padded(_size_as(OLD_PQ2_0, row), alignment))


def _has_old_layout(rows: Sequence[TensorInfo], extents: dict[str, int], alignment: int) -> bool:
    """Whether id 42 means 34 bytes per 128 weights here: such tensors are too small for Q2_0."""
    candidates = [row for row in rows if row.type_id == Q2_0.id]
    # The last tensor of a file that was cut short is too small as well, so others decide first.
    for row in [row for row in candidates if row is not rows[-1]] or candidates:
        old = _size_as(OLD_PQ2_0, row)
        extent = extents[row.name]
        if extent < _size_as(Q2_0, row) and extent in (old, padded(old, alignment)):
            return True
    return False


def _size_as(kind: TensorType, row: TensorInfo) -> int:
    return kind.size_of(math.prod(row.shape))
