"""Lay tensors out behind a header, and give the plan of the whole file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gguf_graft.errors import InputError
from gguf_graft.format.fields import ByteOrder, Metadata
from gguf_graft.format.header import Header, TensorInfo, alignment_of, padded, parse
from gguf_graft.format.types import TensorType
from gguf_graft.storage.model import Model, Shard, Tensor
from gguf_graft.storage.plan import Part, Plan, Span, Transform


@dataclass(frozen=True)
class Margins:
    """What a file holds besides its header and tensors. Loaders ignore it; a hash does not."""

    lead: bytes = b""  # the padding after the header, if it is not all zeros
    short: int = 0  # at most this much of the final padding is left off
    trailer: Span | None = None  # what follows the final padding

    @classmethod
    def of(cls, shard: Shard) -> Margins:
        source = shard.source
        lead = source.read(
            shard.header_size, min(shard.data_start, source.size) - shard.header_size
        )
        last = max(shard.tensors, key=lambda tensor: tensor.start + tensor.size, default=None)
        content_end = last.start + last.size if last else shard.header_size
        end = padded(content_end, shard.alignment)
        short = max(end - source.size, 0)
        if short and source.size == content_end and (last is None or last.type.known):
            short = shard.alignment  # no padding at all, however much a changed file would need
        trailer = Span(source, end, source.size - end) if source.size > end else None
        return cls(lead if any(lead) else b"", short, trailer)


@dataclass(frozen=True)
class Conversion:
    """How one tensor becomes another type; `convert` is given whole blocks of both."""

    type: TensorType
    convert: Callable[[bytes], bytes]


@dataclass(frozen=True)
class Rows:
    """A matrix made of some rows of another, whose type is known."""

    matrix: Tensor
    indexes: Sequence[int]

    @property
    def row_size(self) -> int:
        return self.matrix.type.size_of(self.matrix.shape[0])

    @property
    def size(self) -> int:
        return self.row_size * len(self.indexes)

    def spans(self) -> Iterator[Span]:
        source, start, step = self.matrix.source, self.matrix.start, self.row_size
        return (Span(source, start + index * step, step) for index in self.indexes)


class Layout:
    """The data section of a file with the given metadata, built up tensor by tensor."""

    def __init__(self, version: int, order: ByteOrder, alignment: int) -> None:
        self.version, self.order, self.alignment = version, order, alignment
        self._rows: list[TensorInfo] = []
        self._parts: list[Part] = []
        self._size = 0
        self._final_padding = 0
        self.final_zeros = 0  # how much of that is our own filling, not copied from a source

    def _close(self, copied: Sequence[Span | Transform], content: int, known: bool) -> None:
        slot = padded(content, self.alignment)
        self.final_zeros = slot - sum(part.size for part in copied)
        self._parts += [*copied, bytes(self.final_zeros)]
        self._size += slot
        if slot:
            # A tensor of unknown type may end anywhere in the padding that was counted into it.
            self._final_padding = slot - content if known else self.alignment - 1

    def add(self, tensor: Tensor, name: str = "", conversion: Conversion | None = None) -> None:
        """Place one tensor next. A plain copy brings along as much of its padding as fits."""
        old = tensor.type
        new = conversion.type if conversion else old
        self._rows.append(TensorInfo(name or tensor.name, tensor.shape, new.id, self._size))
        if conversion:
            unit = max(old.block_size, new.block_size)
            span = Span(tensor.source, tensor.start, tensor.size)
            part = Transform(
                span, new.name, old.size_of(unit), new.size_of(unit), conversion.convert
            )
            self._close([part], part.size, True)
        else:
            copied = min(tensor.extent, padded(tensor.size, self.alignment))
            self._close([Span(tensor.source, tensor.start, copied)], tensor.size, old.known)

    def add_rows(self, name: str, rows: Rows) -> None:
        shape = (rows.matrix.shape[0], len(rows.indexes))
        self._rows.append(TensorInfo(name, shape, rows.matrix.type.id, self._size))
        self._close(list(rows.spans()), rows.size, True)

    def add_run(self, tensors: Sequence[Tensor], start: int) -> int:
        """Copy one source from `start` to the end of `tensors`, which keep their distances.

        Returns where the run ends in the source, padding included.
        """
        if not tensors:
            return start
        self._rows += [
            TensorInfo(tensor.name, tensor.shape, tensor.type.id, self._size + tensor.start - start)
            for tensor in tensors
        ]
        last = max(tensors, key=lambda tensor: tensor.start + tensor.size)
        content = last.start + last.size - start
        end = start + padded(content, self.alignment)
        run = Span(last.source, start, min(end, last.source.size) - start)
        self._close([run], content, last.type.known)
        return end

    def plan(self, metadata: Metadata, margins: Margins | None = None) -> Plan:
        margins = margins or Margins()
        header = Header(self.version, self.order, metadata, self._rows).encode()
        try:
            parse(header, "the output")  # nothing is written that could not be read back
        except InputError as error:
            raise InputError(error.message, "Shorten or delete keys with `graft edit`.") from None
        gap = -len(header) % self.alignment
        whole = Plan([header, margins.lead[:gap].ljust(gap, b"\0"), *self._parts])
        spare = self._final_padding if self._rows else gap
        parts = whole.between(0, whole.size - min(margins.short, spare)).parts
        return Plan([*parts, margins.trailer or b""])


def rewrite(
    model: Model, metadata: Metadata, conversions: Mapping[str, Conversion] | None = None
) -> Plan:
    """The model as one file with other metadata; all that need not change keeps its bytes."""
    layout = Layout(model.version, model.order, alignment_of(metadata, "the output"))
    first, *others = model.shards
    if others or conversions or layout.alignment != model.alignment:
        for name, tensor in model.tensors.items():
            layout.add(tensor, conversion=(conversions or {}).get(name))
    else:
        layout.add_run(first.tensors, first.data_start)
    return layout.plan(metadata, None if others else Margins.of(first))
