"""A folder under construction: hidden beside its target until all of it is on the disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gguf_graft.progress import Progress
from gguf_graft.storage.checksums import SUMS, encode_sums
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.source import LocalSource
from gguf_graft.storage.temporary import scratch_folder
from gguf_graft.storage.writer import write


class Assembly:
    """Files are hashed as they are written. None is a link, since uploads do not keep those."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.hashes: dict[str, str] = {}

    def add(
        self,
        name: str,
        content: bytes | Path,
        *,
        executable: bool = False,
        progress: Progress | None = None,
    ) -> str:
        """Give the new file's sha256."""
        if isinstance(content, Path):
            source = LocalSource(content)
            plan = Plan([Span(source, 0, source.size)])
        else:
            plan = Plan([content])
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        [written] = write({path: plan}, inputs=[], progress=progress, accept=lambda _: True)
        if executable:
            path.chmod(0o755)
        self.hashes[name] = written.sha256
        return written.sha256


@contextmanager
def assembling(target: Path, check: Callable[[], None]) -> Iterator[Assembly]:
    """On success, the files and their SHA256SUMS become `target`. Otherwise it stays as it was.

    `check` raises if what is at `target` must be kept. It runs again just before the exchange.
    """
    check()
    with scratch_folder("pack", target.parent) as hidden:
        new, old = hidden / "new", hidden / "old"
        assembly = Assembly(new, hidden)
        yield assembly
        assembly.add(SUMS, encode_sums(assembly.hashes))
        check()
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
