"""The size of a compute buffer: ggml's graph allocator, replayed on the sizes of tensors.

Adding up what is alive at the worst moment would miss the holes that the allocator leaves.
"""

from __future__ import annotations

from bisect import insort
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Role = Literal["new", "in place", "view", "input", "lookup"]

_ALIGNMENT = 128


@dataclass(eq=False)
class Node:
    """A tensor of `size` bytes. An input or a lookup is made on the host, anything else not."""

    size: int
    sources: Sequence[Node] = ()
    role: Role = "new"
    is_output: bool = False

    @property
    def owner(self) -> Node:
        return self.sources[0].owner if self.role == "view" else self


class Graph:
    """Nodes in the order in which they run."""

    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}

    def expand(self, *nodes: Node) -> None:
        """Add `nodes`, each after whatever it needs."""
        for node in nodes:
            if node not in self.nodes:
                self.expand(*node.sources)
                self.nodes[node] = None

    def buffers(self, *, on_card: bool) -> tuple[int, int]:
        """The bytes of the compute buffers on the card and on the host."""
        inputs = [node for node in self.nodes if node.role == "input"]
        lookups = [node for node in self.nodes if node.role == "lookup"]
        steps = [node for node in self.nodes if node.role not in ("input", "lookup")]
        if not on_card:
            return 0, _replay(inputs, [*lookups, *steps])
        # The card gets copies of what it reads from the host before its first step.
        made_on_host = {*inputs, *lookups}
        copies = {source: None for node in steps for source in node.sources}
        card = _replay([node for node in copies if node in made_on_host], steps)
        return card, sum(node.size for node in made_on_host)


class _Arena:
    """Best fit among the holes, the last of equals first; otherwise the open end."""

    def __init__(self) -> None:
        self.holes: list[tuple[int, int]] = []
        self.end = self.peak = 0

    def take(self, size: int) -> int:
        fitting = [hole for hole in reversed(self.holes) if hole[1] >= size]
        if not fitting:
            self.end += size
            self.peak = max(self.peak, self.end)
            return self.end - size
        start, room = hole = min(fitting, key=lambda hole: hole[1])
        self.holes.remove(hole)
        if room > size:
            insort(self.holes, (start + size, room - size))
        return start

    def give(self, start: int, size: int) -> None:
        for hole in list(self.holes):
            if sum(hole) == start or hole[0] == start + size:
                self.holes.remove(hole)
                start, size = min(start, hole[0]), size + hole[1]
        if start + size == self.end:
            self.end = start
        else:
            insort(self.holes, (start, size))


def _replay(first: Iterable[Node], steps: Sequence[Node]) -> int:
    arena = _Arena()
    readers = Counter(source for node in steps for source in node.sources)
    views = Counter(node.owner for node in steps if node.role == "view")
    places = {node: arena.take(_padded(node)) for node in first}

    def release(node: Node) -> None:
        if node in places and not (readers[node] or views[node] or node.is_output):
            arena.give(places.pop(node), _padded(node))

    def is_spare(source: Node, node: Node) -> bool:
        alone = readers[source] == 1 and not views[source] and not source.is_output
        return alone and source in places and source.size == node.size

    for node in steps:
        if node.role != "view":
            spare = (s for s in node.sources if node.role == "in place" and is_spare(s, node))
            reused = next(spare, None)
            places[node] = places.pop(reused) if reused else arena.take(_padded(node))
        for source in node.sources:
            readers[source] -= 1
            if source.role == "view" and not readers[source]:
                views[source.owner] -= 1
            release(source.owner)
    return arena.peak


def _padded(node: Node) -> int:
    return node.size + -node.size % _ALIGNMENT
