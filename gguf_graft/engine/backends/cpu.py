"""What graft asks of a back end. The answers here are the CPU's, which every build has."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.findings import Item
from gguf_graft.host.machine import GIB, Card
from gguf_graft.progress import Observer


@dataclass(frozen=True)
class Target:
    """What to compile for. `release` is the toolkit's, and `portable` is for other processors."""

    flags: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    release: str | None = None
    portable: bool = False


class Backend:
    name = "cpu"
    compiler_memory = 1.5 * GIB  # for its largest file
    keeps_promise = True
    """Whether all of the fork's promise of exact replies is made here."""
    replay_source = "src/llama-delta-steps.cpp"
    """The fork's file with which a delta net's tokens are undone here by replay."""
    has_scratch = False
    """Whether attention works in memory of its own, outside the compute buffer."""

    def cards(self) -> list[Card]:
        """Those that its driver reports."""
        return []

    def detect(self, observer: Observer) -> Target | None:
        """What suits this machine. None if that has no card or no compiler for it."""
        observer.note("This build is for the CPU")
        return Target()

    def made(self, target: Target) -> bool:
        return True

    def runs_here(self, target: Target) -> bool:
        return True

    def label(self, target: Target) -> str:
        return "CPU"

    def requirement(self, target: Target) -> str:
        """A sentence for a bundle's card."""
        return "It runs on the CPU."

    def libraries(self, target: Target) -> list[Path]:
        """The folders that graft installed for it, which the loader must be told of."""
        return []

    def licence(self, library: Path) -> tuple[str, list[Path]] | None:
        """The terms and their texts, if the library is one of its own."""
        return None

    def overhead(self, *, started: bool) -> int:
        """What a process takes of each card beside its buffers, or once `started` has yet to."""
        return 0

    def may_be_shared(self) -> bool:
        """Whether a display or another program may take more of a card later."""
        return True

    def reads_ternary(self) -> bool:
        """Whether the fork has kernels for PTQ1_0 and PQ2_0 on this machine's cards."""
        return True

    def attends_directly(self) -> bool:
        """Whether the fork reads a quantised cache here with no copy of it."""
        return False

    def examine(self) -> Iterator[Item]:
        """Its rows in `graft doctor`."""
        yield from ()


CPU = Backend()
