"""Folders that go when their job ends, or, if it was killed, when the next one starts.

Such a folder is named `*.partial` and has a lock, which its process holds, and a mark, which is
made only once the lock is held. Nothing without that mark is ever cleared.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

SUFFIX, MARK = ".partial", "graft-scratch"


def lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / "lock", timeout=0)


def remove(folder: Path, lock: filelock.BaseFileLock) -> None:
    """The mark goes last, so that a removal that is cut short is finished by a later run."""
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (MARK, "lock"):
                path.unlink()
    lock.release()  # Windows cannot delete a file that is open
    shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    """Remove the marked folders in `parent` whose lock no process holds."""
    for folder in parent.glob(f"*{SUFFIX}"):
        with suppress(OSError):  # it is in use, or is another user's
            if (folder / MARK).is_file() and not folder.is_symlink():
                (lock := lock_of(folder)).acquire()
                remove(folder, lock)


@contextmanager
def scratch_folder(kind: str, parent: Path | None = None) -> Iterator[Path]:
    """An empty folder under `parent`, by default the system's temporary folder."""
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(parent)
    folder = Path(tempfile.mkdtemp(SUFFIX, f".graft-{kind}-", parent))
    lock = lock_of(folder)
    try:
        lock.acquire()
        (folder / MARK).touch()
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        remove(folder, lock)
