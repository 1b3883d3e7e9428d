"""How far the weights of one tensor are from another's, read once and in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gguf_graft.format.fields import ByteOrder
from gguf_graft.format.values import Decoder, decoder
from gguf_graft.storage import Tensor
from gguf_graft.storage.plan import Span

_BATCH = 1 << 18  # weights; a multiple of every block size
# Most tensors turn out equal, so equal bytes wait undecoded, up to this many.
_UNDECODED_BYTES = 64 << 20


@dataclass
class Distance:
    """Sums over the weights of two tensors. Those that are not finite are only counted."""

    same_bytes: bool = True
    measured: bool = True
    changed: int = 0
    not_finite: int = 0  # among the changed
    largest: float = 0.0
    squared_difference: float = 0.0
    squared_norm: float = 0.0  # of the first tensor

    @property
    def relative_l2(self) -> float | None:
        if not self.squared_difference:
            return 0.0
        return math.sqrt(self.squared_difference / self.squared_norm) if self.squared_norm else None

    def add(self, first: Decoder, ours: bytes, second: Decoder, theirs: bytes) -> None:
        with np.errstate(all="ignore"):
            a, b = first(ours), second(theirs)
            differs = (a != b) & ((a == a) | (b == b))
            a, b = a.astype(np.float64), b.astype(np.float64)
            finite = np.isfinite(a) & np.isfinite(b)
            if not finite.all():
                self.not_finite += int(np.count_nonzero(differs & ~finite))
                a, b = a[finite], b[finite]
            step = np.abs(a - b)
            self.changed += int(np.count_nonzero(differs))
            self.largest = max(self.largest, float(step.max(initial=0)))
            self.squared_difference += float(np.square(step).sum())
            self.squared_norm += float(np.square(a).sum())


def _batches(tensor: Tensor, size: int) -> Iterator[bytes]:
    step = tensor.type.size_of(_BATCH) if tensor.type.known else _BATCH
    return Span(tensor.source, tensor.start, size).batches(step)


def _bytes_only(a: Tensor, b: Tensor, slack: int, advance: Callable[[int], None]) -> Distance:
    """The size of an unknown type includes its padding, which may differ by up to `slack`."""
    size = min(a.size, b.size)
    same = a.type == b.type and abs(a.size - b.size) < slack
    for ours, theirs in zip(_batches(a, size), _batches(b, size), strict=True) if same else ():
        advance(len(ours))
        if not (same := ours == theirs):
            break
    return Distance(same_bytes=same, measured=False)


def measure(
    a: Tensor,
    b: Tensor,
    orders: tuple[ByteOrder, ByteOrder],
    *,
    comparable: bool,
    slack: int,
    advance: Callable[[int], None],
) -> Distance:
    """Compare two tensors of one shape: by value if `comparable` and decodable, else by byte."""
    first, second = decoder(a.type, orders[0]), decoder(b.type, orders[1])
    if not (first and second and comparable):
        return _bytes_only(a, b, slack, advance)
    distance = Distance(same_bytes=a.type == b.type and orders[0] == orders[1])
    waiting: list[tuple[bytes, bytes]] = []
    for ours, theirs in zip(_batches(a, a.size), _batches(b, b.size), strict=True):
        advance(len(ours))
        distance.same_bytes = distance.same_bytes and ours == theirs
        waiting.append((ours, ours if distance.same_bytes else theirs))
        while waiting and (not distance.same_bytes or len(waiting) * len(ours) > _UNDECODED_BYTES):
            ours, theirs = waiting.pop(0)
            distance.add(first, ours, second, theirs)
    return distance
