"""The folder in which a run keeps its work, so that the same command can take it up again."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import filelock

from gguf_graft.errors import InputError, OutputError
from gguf_graft.storage.documents import encode_json, parse_json, read_document

WORK_VERSION = 1
SHARDS = "[0-9]*-*.npz"


@dataclass(frozen=True)
class Purpose:
    """What the work was done for. The replies depend on the first two, the checkpoint on all."""

    model: str
    prompts: str
    start: str | None
    draft_vocabulary: int


@dataclass(frozen=True)
class _Record:
    purpose: Purpose
    seconds: float


@dataclass(frozen=True)
class Work:
    folder: Path

    @property
    def start(self) -> Path:
        """The head that training began from, if any."""
        return self.folder / "start.gguf"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def donor(self) -> Path:
        """The trained head in 16 bits, under the model's keys."""
        return self.folder / "donor.gguf"

    @property
    def has_replies(self) -> bool:
        return any(self.folder.glob(SHARDS))

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("[0-9]*.np[yz]"))

    @contextmanager
    def opened(self, purpose: Purpose, rank: int) -> Iterator[Clock]:
        """Hold this process's part of the folder, whose work must have been for `purpose`."""
        record = self.folder / f"run-{rank}.json"
        if (
            self.folder.exists()
            and any(self.folder.iterdir())
            and not any(self.folder.glob("run-*"))
        ):
            raise OutputError(f"{self.folder} holds files that are not graft's", "Move it away.")
        self.folder.mkdir(exist_ok=True)
        try:
            lock = filelock.FileLock(record.with_suffix(".lock"), timeout=0).acquire()
        except filelock.Timeout:
            message = f"another graft is training in {self.folder}"
            raise OutputError(message, "Wait for it, or choose another output.") from None
        with lock:
            for partial in self.folder.glob(f"{rank}-*.partial"):
                partial.unlink(missing_ok=True)
            clock = Clock(record, purpose, self._spent(record, purpose))
            clock.note()
            yield clock

    def remove(self) -> None:
        """For the first process, which waits for any other that is still leaving the folder."""
        for lock in list(self.folder.glob("run-[1-9]*.lock")):
            with filelock.FileLock(lock):
                pass
        shutil.rmtree(self.folder, ignore_errors=True)

    def _spent(self, record: Path, purpose: Purpose) -> float:
        if not (record.exists() and self.has_replies):
            return 0
        delete = f"Delete {self.folder} to begin again, or choose another output."
        earlier = read_document(
            record, parse_json, _Record, kind="a run's record", version=WORK_VERSION, hint=delete
        )
        for name, given in asdict(purpose).items():
            is_of_replies = name in ("model", "prompts")
            if given != getattr(earlier.purpose, name) and (
                is_of_replies or self.checkpoint.exists()
            ):
                what = {"model": "model", "prompts": "--prompts", "start": "--from"}
                raise InputError(
                    f"{self.folder} holds a run with another {what.get(name, '--draft-vocab')}",
                    "Give what that run was given, to resume it. "
                    + (
                        delete
                        if is_of_replies
                        else f"Or delete {self.checkpoint}; the replies stay."
                    ),
                )
        return earlier.seconds


class Clock:
    """The time that a run has taken, over all the commands that have worked on it."""

    def __init__(self, record: Path, purpose: Purpose, earlier: float) -> None:
        self._record, self._purpose = record, purpose
        self.earlier = earlier
        self._zero = time.time() - earlier

    @property
    def spent(self) -> float:
        return time.time() - self._zero

    def at(self, seconds: float) -> float:
        """The moment at which the run will have taken `seconds`."""
        return self._zero + seconds

    def count(self, seconds: float) -> None:
        """Add time that passed before the clock was made."""
        self._zero -= seconds

    def note(self) -> None:
        record = asdict(_Record(self._purpose, round(self.spent, 1)))
        with replacing(self._record) as file:
            file.write(encode_json({"format_version": WORK_VERSION, **record}))


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only when it is whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror or error}",
            "Free some space there and run the same command again; it resumes.",
        ) from error
    finally:
        partial.unlink(missing_ok=True)
