"""A plan: the content of a file as a list of parts, whose sizes are known before any is read."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from gguf_graft.storage.source import CHUNK, Source

_WORKERS = min(os.cpu_count() or 1, 8)


@dataclass(frozen=True)
class Span:
    """Bytes copied from a source."""

    source: Source
    start: int
    size: int

    def stream(self) -> Iterator[bytes]:
        return self.source.stream(self.start, self.size)

    def contains(self, other: Span) -> bool:
        return self.start <= other.start and other.start + other.size <= self.start + self.size

    def batches(self, size: int) -> Iterator[bytes]:
        """The same bytes in pieces of exactly `size`, but for the last."""
        held = b""
        for chunk in self.stream():
            held += chunk
            whole = len(held) - len(held) % size
            yield from (held[start : start + size] for start in range(0, whole, size))
            held = held[whole:]
        if held:
            yield held


@dataclass(frozen=True)
class Transform:
    """A span passed through `convert`, which makes `unit_out` bytes of every `unit_in`."""

    span: Span
    name: str  # tells one conversion from another when a run resumes
    unit_in: int
    unit_out: int
    convert: Callable[[bytes], bytes]

    @property
    def size(self) -> int:
        return self.span.size // self.unit_in * self.unit_out

    def stream(self) -> Iterator[bytes]:
        units = max(1, CHUNK // max(self.unit_in, self.unit_out))
        pending: deque[Future[bytes]] = deque()
        with ThreadPoolExecutor(_WORKERS) as pool:
            for batch in self.span.batches(units * self.unit_in):
                pending.append(pool.submit(self.convert, batch))
                if len(pending) > 2 * _WORKERS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


@dataclass(frozen=True)
class HashSlot:
    """A place in the output for the sha256 of a source, in hex, known once that has been read."""

    offset: int
    source: Source


@dataclass(frozen=True)
class OutputSlot:
    """A place in the output for the sha256 of some of its own bytes, given as (start, size)."""

    offset: int
    ranges: Sequence[tuple[int, int]]


Part = bytes | Span | Transform


def size_of(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.size


def _cut(part: Part, start: int, end: int) -> Part:
    if isinstance(part, bytes):
        return part[start:end]
    if isinstance(part, Span):
        return Span(part.source, part.start + start, end - start)
    if start % part.unit_out or end % part.unit_out:
        raise ValueError("a transform can be cut only between its units")
    first, last = (edge // part.unit_out * part.unit_in for edge in (start, end))
    return replace(part, span=Span(part.span.source, part.span.start + first, last - first))


class Plan:
    """Parts in order. Spans that touch are joined, so a remote run of tensors is one request."""

    def __init__(
        self, parts: Iterable[Part], slots: Sequence[HashSlot] = (), own: OutputSlot | None = None
    ) -> None:
        self.parts: list[Part] = []
        self.slots, self.own = slots, own
        for part in filter(size_of, parts):
            last = self.parts[-1] if self.parts else None
            if (
                isinstance(part, Span)
                and isinstance(last, Span)
                and (part.source, part.start) == (last.source, last.start + last.size)
            ):
                self.parts[-1] = replace(last, size=last.size + part.size)
            else:
                self.parts.append(part)
        *self.offsets, self.size = itertools.accumulate(map(size_of, self.parts), initial=0)

    def between(self, start: int, end: int) -> Plan:
        """The plan of bytes `start` to `end` of this one's output."""
        return Plan(
            _cut(part, max(start - offset, 0), min(end - offset, size_of(part)))
            for offset, part in zip(self.offsets, self.parts, strict=True)
            if offset < end and start < offset + size_of(part)
        )

    def boundary_before(self, position: int) -> int:
        """The last place at or before `position` where the plan can be cut."""
        for offset, part in zip(self.offsets, self.parts, strict=True):
            if isinstance(part, Transform) and offset <= position < offset + part.size:
                return position - (position - offset) % part.unit_out
        return min(position, self.size)

    def stream(self) -> Iterator[bytes]:
        for part in self.parts:
            yield from [part] if isinstance(part, bytes) else part.stream()

    def spans(self) -> Iterator[Span]:
        """Everything that is read."""
        for part in self.parts:
            if not isinstance(part, bytes):
                yield part if isinstance(part, Span) else part.span

    def _remote_parts(self) -> Iterator[tuple[int, Span, str]]:
        for offset, part in zip(self.offsets, self.parts, strict=True):
            if isinstance(part, Span) and part.source.remote:
                yield offset, part, ""
            elif isinstance(part, Transform) and part.span.source.remote:
                yield offset, part.span, part.name

    def repeats(self) -> dict[int, int]:
        """For each remote part that the output already holds, its offset and that of the copy.

        A head of several blocks has the same embedding table in each, and a draft vocabulary has
        rows of the trunk's output matrix, but those bytes are fetched once.
        """
        fetched: dict[tuple[Source, str], list[tuple[int, Span]]] = {}
        found = {}
        for offset, span, name in self._remote_parts():
            earlier = fetched.setdefault((span.source, name), [])
            for at, first in earlier:
                if first == span or (not name and first.contains(span)):
                    found[offset] = at + span.start - first.start
                    break
            else:
                earlier.append((offset, span))
        return found

    @property
    def remote_size(self) -> int:
        repeats = self.repeats()
        return sum(span.size for offset, span, _ in self._remote_parts() if offset not in repeats)

    def fingerprint(self) -> str | None:
        """Equal in two runs only if the output is; None when a source cannot promise that."""
        if any(span.source.identity is None for span in self.spans()):
            return None
        digest = hashlib.sha256()
        for span in self.spans():
            digest.update(repr((span.source.identity, span.start, span.size)).encode())
        for part in self.parts:
            digest.update(repr((size_of(part), getattr(part, "name", ""))).encode())
            digest.update(part if isinstance(part, bytes) else b"")
        return digest.hexdigest()


class PlannedSource(Source):
    """The file that a plan would write, read without writing it."""

    def __init__(self, plan: Plan, like: Source) -> None:
        self.plan, self.size = plan, plan.size
        self.label, self.name, self.path, self.remote = (
            like.label,
            like.name,
            like.path,
            like.remote,
        )
        self.identity = plan.fingerprint()

    def stream(self, start: int, size: int) -> Iterator[bytes]:
        return self.plan.between(start, start + size).stream()
