"""The folder that holds downloads, sources, work trees and builds."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from gguf_graft.progress import Observer
from gguf_graft.storage.temporary import scratch_folder


def home() -> Path:
    """`GRAFT_HOME`, or else the platform's cache folder."""
    chosen = os.environ.get("GRAFT_HOME") or platformdirs.user_cache_dir("graft")
    return Path(chosen).expanduser().resolve()


def key(*parts: object) -> str:
    """A short name that changes whenever one of the JSON-like `parts` does."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def locked(path: Path, observer: Observer) -> Iterator[None]:
    """Keep other graft processes away from `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        observer.note(f"Waiting for another graft that is working in {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def creating(folder: Path, observer: Observer) -> Iterator[Path | None]:
    """Give a scratch folder that becomes `folder` on success, or None if `folder` exists."""
    with locked(folder, observer):
        if folder.is_dir():
            yield None
            return
        with scratch_folder("cache", folder.parent) as scratch:
            yield scratch
            scratch.rename(folder)
