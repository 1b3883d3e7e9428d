"""An output under construction: hidden beside its target until it is whole and on the disk."""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from gguf_graft.errors import OutputError
from gguf_graft.storage import temporary
from gguf_graft.storage.source import CHUNK, SourceChanged

_SYNC_INTERVAL = 0.1


def check_target(path: Path, inputs: Iterable[Path], force: bool) -> None:
    """Refuse a path that cannot be written, or whose replacement would lose something."""
    if not path.parent.is_dir():
        raise OutputError(f"{path.parent} is not a folder", "Create it, or write elsewhere.")
    if path.exists() and any(path.samefile(other) for other in inputs):
        raise OutputError(
            f"the output {path} is one of the inputs",
            "Name a new file last. For a split model give one shard, not all of them.",
        )
    if path.exists() and not path.is_file():
        raise OutputError(f"{path} is not a regular file", "Give the name of a file to write.")
    if os.path.lexists(path) and not force:
        raise OutputError(f"{path} already exists", "Add --force to replace it.")


def _folder_for(target: Path) -> Path:
    # The checksum keeps long names apart once they are cut to fit the file system's limit.
    checksum = zlib.crc32(os.fsencode(target.name))
    return target.with_name(f".{target.name[:48]}.{checksum:08x}{temporary.SUFFIX}")


def staged_size(target: Path) -> int:
    """The bytes that an interrupted write of `target` has left on the disk."""
    try:
        return (_folder_for(target) / "data").stat().st_size
    except OSError:
        return 0


class StagedFile:
    """A context in which to write one file. Leaving it without `publish` leaves the target alone.

    With a fingerprint, progress is recorded, and a later run with the same one resumes,
    whatever ended this one. Without, it is a scratch folder like any other.
    """

    def __init__(self, target: Path, fingerprint: str | None) -> None:
        self.target, self._fingerprint = target, fingerprint
        self._folder = _folder_for(target)
        self._data, self._checkpoint = self._folder / "data", self._folder / "checkpoint"
        self._lock = temporary.lock_of(self._folder)
        self._written = 0
        self._sync_error: OSError | None = None

    def __enter__(self) -> StagedFile:
        temporary.clear_abandoned(self._folder.parent)
        self._folder.mkdir(exist_ok=True)
        # A downloaded folder could bring such a link along, to have some other file overwritten.
        if any(path.is_symlink() for path in (self._folder, *self._folder.iterdir())):
            raise OutputError(f"{self._folder} is a link, or holds one", "Delete it.")
        try:
            self._lock.acquire()
        except filelock.Timeout:
            message = f"another graft is writing {self.target}"
            raise OutputError(message, "Wait for it, or write elsewhere.") from None
        if not self._fingerprint:
            (self._folder / temporary.MARK).touch()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not isinstance(error, SourceChanged) and self.resumable_size():
            self._lock.release()
        else:
            temporary.remove(self._folder, self._lock)

    def resumable_size(self) -> int:
        """How many bytes of this same output are known to be on the disk."""
        try:
            fingerprint, size = self._checkpoint.read_text().split()
            held = self._data.stat().st_size
            return int(size) if fingerprint == self._fingerprint and 0 <= int(size) <= held else 0
        except (OSError, ValueError):
            return 0

    def keep(self, size: int) -> None:
        """Drop all but the first `size` bytes."""
        self._record(size)
        with self._data.open("ab") as file:
            file.truncate(size)
        self._written = size

    def stream(self, start: int, size: int) -> Iterator[bytes]:
        with self._data.open("rb") as file:
            file.seek(start)
            for offset in range(0, size, CHUNK):
                yield file.read(min(CHUNK, size - offset))

    def _record(self, size: int) -> None:
        if self._fingerprint:
            # In place and of one length, so that it can still be written when the disk is full.
            self._checkpoint.touch()
            with self._checkpoint.open("r+b") as file:
                file.write(f"{self._fingerprint} {size:020}".encode())
        else:
            self._checkpoint.unlink(missing_ok=True)

    def _sync_behind(self, descriptor: int, stop: threading.Event) -> None:
        """Keep the disk busy while the writer works, so that little is left to flush at the end."""
        synced = self._written
        try:
            while not stop.wait(_SYNC_INTERVAL):
                if (written := self._written) > synced:
                    os.fsync(descriptor)
                    self._record(synced := written)
        except OSError as error:
            self._sync_error = error  # the system reports a failed write-back only once

    def append(self, chunks: Iterable[bytes]) -> None:
        stop = threading.Event()
        with self._data.open("ab") as file:
            syncer = threading.Thread(
                target=self._sync_behind, args=(file.fileno(), stop), daemon=True
            )
            try:
                syncer.start()
                for chunk in chunks:
                    file.write(chunk)
                    file.flush()
                    self._written += len(chunk)
            finally:
                stop.set()
                os.fsync(file.fileno())
                if syncer.is_alive():  # Ctrl-C may have come before it started
                    syncer.join()
                if self._sync_error:
                    raise self._sync_error
                self._record(self._written)

    def overwrite(self, offset: int, data: bytes) -> None:
        with self._data.open("r+b") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def publish(self) -> None:
        self._data.replace(self.target)
        with contextlib.suppress(OSError):  # not every system can sync a folder
            descriptor = os.open(self.target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
