"""Sources of bytes, and the one kind that lies on this machine."""

from __future__ import annotations

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from gguf_graft.errors import InputError

Location = str | os.PathLike[str]

CHUNK = 1 << 20

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)


class TransferError(InputError):
    """A server kept failing. What has been fetched so far is still good."""


class Unavailable(InputError):
    """A server would not give a file, which says nothing about the file itself."""


class NotFound(Unavailable):
    """A server has no such file."""


class SourceChanged(InputError):
    """What has been read so far is of a file that no longer exists."""


SourceChanged.kind = InputError.kind


class Source(ABC):
    """A fixed run of bytes. One that changes while it is in use raises SourceChanged."""

    label: str  # how messages name it; never holds a password or a signed query
    name: str  # its file name
    size: int
    identity: str | None = None  # the same in a later run only if the bytes are
    path: Path | None = None
    stated_sha256: str | None = None  # what its server says of it, which nothing has checked
    permalink: str | None = None  # an address that names its revision, if its server has those
    remote = False

    @abstractmethod
    def stream(self, start: int, size: int) -> Iterator[bytes]:
        """Exactly `size` bytes from `start`, in chunks of at most CHUNK."""

    def read(self, start: int, size: int) -> bytes:
        return b"".join(self.stream(start, size))

    def sibling(self, name: str) -> Source:
        """The file called `name` in the same folder."""
        raise InputError(f"{self.label} has no folder in which to find {name}")


class LocalSource(Source):
    """A file, opened read-only for each read, so that nothing is left to close."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.label, self.name = path, str(path), path.name
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise InputError(f"{path} is {kind}", "Give the path of a .gguf file.")
        self.size, self.identity = status.st_size, self._identify(status)

    @staticmethod
    def _identify(status: os.stat_result) -> str:
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"

    def _unreadable(self, error: Exception) -> InputError:
        reason = getattr(error, "strerror", None) or error
        return InputError(
            f"cannot read {self.path}: {reason}", "Check the path and its permissions."
        )

    def stream(self, start: int, size: int) -> Iterator[bytes]:
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(start)
                while size:
                    chunk = file.read(min(size, CHUNK))
                    if not chunk or self._identify(os.fstat(file.fileno())) != self.identity:
                        raise SourceChanged(
                            f"{self.path} changed while it was being read",
                            "Wait for whatever is writing it to finish, then run this again.",
                        )
                    size -= len(chunk)
                    yield chunk
        except OSError as error:
            raise self._unreadable(error) from None

    def sibling(self, name: str) -> Source:
        return LocalSource(self.path.with_name(name))


def is_address(location: Location) -> bool:
    """Whether `location` names something on a server."""
    return (
        isinstance(location, str)
        and bool(_ADDRESS.match(location))
        and not os.path.lexists(location)
    )
