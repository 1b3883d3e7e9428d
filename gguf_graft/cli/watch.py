"""Showing a long job's notes and progress on stderr."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gguf_graft.cli import output
from gguf_graft.progress import Observer

_MEGABYTES = " (MB)"  # ends the labels of `in_megabytes`


class Watcher(Observer):
    """One bar at a time; a step of unknown length is one line."""

    def __init__(self) -> None:
        self._bar = ExitStack()
        self._label = ""
        self._update: Callable[[int, int], None] | None = None

    def note(self, text: str) -> None:
        self.clear()
        output.note(text)

    def progress(self, label: str, done: int = 0, total: int | None = None) -> None:
        if total is None:
            self.note(f"{label}...")
            return
        unit = 10**6 if label.endswith(_MEGABYTES) else 1
        if self._update is None or label != self._label:
            self.clear()
            bar = output.progress(label.removesuffix(_MEGABYTES), in_bytes=unit > 1)
            self._label, self._update = label, self._bar.enter_context(bar)
        self._update(done * unit, total * unit)

    def clear(self) -> None:
        self._bar.close()
        self._update = None


@contextmanager
def watching() -> Iterator[Watcher]:
    watcher = Watcher()
    try:
        yield watcher
    finally:
        watcher.clear()
