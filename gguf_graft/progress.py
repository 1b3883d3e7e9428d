"""How long jobs say what they are doing, since the library never prints."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the bytes done so far and the bytes in all."""


class Observer:
    """Hears notes and progress. This base ignores them; override what you want to show."""

    def note(self, text: str) -> None:
        """Something that the user should know, such as a fallback that was taken."""

    def progress(self, label: str, done: int = 0, total: int | None = None) -> None:
        """The job named `label` is `done` steps into `total`, which may be unknown."""


SILENT = Observer()


def in_megabytes(observer: Observer, label: str) -> Progress:
    return lambda done, total: observer.progress(f"{label} (MB)", done // 10**6, total // 10**6)
