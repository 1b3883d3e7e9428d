"""The one place where plans are carried out: written to files, or only hashed."""

from __future__ import annotations

import hashlib
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.errors import OutputError
from gguf_graft.progress import Progress
from gguf_graft.storage.plan import Plan, Span, size_of
from gguf_graft.storage.source import Location, Source, is_address
from gguf_graft.storage.staging import StagedFile, check_target

_HASH_BACKLOG = 16


@dataclass(frozen=True)
class Written:
    sha256: str  # of the output; empty unless asked for
    slots: Sequence[str]  # what went into the plan's hash slots


class _Work:
    """One job's progress, and its hashing thread: sha256 runs while the next chunk is moved."""

    def __init__(self, total: int, progress: Progress | None, pool: ThreadPoolExecutor) -> None:
        self._total, self._progress, self._pool = total, progress, pool
        self._done = 0
        self._backlog: deque[Future[None]] = deque()

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, self._total)

    def submit(self, update: Callable[[bytes], None], chunk: bytes) -> None:
        self._backlog.append(self._pool.submit(update, chunk))
        self.wait(_HASH_BACKLOG)

    def wait(self, left: int = 0) -> None:
        while len(self._backlog) > left:
            self._backlog.popleft().result()


class _Hash:
    """The sha256 of bytes that pass by. With a source, it reads for itself those that did not."""

    def __init__(self, work: _Work, source: Source | None = None) -> None:
        self._work, self._source = work, source
        self._digest = hashlib.sha256()
        self._position = 0

    def _add(self, chunk: bytes) -> None:
        self._work.submit(self._digest.update, chunk)
        self._position += len(chunk)

    def _catch_up(self, position: int) -> None:
        if self._source and position > self._position:
            for chunk in self._source.stream(self._position, position - self._position):
                self._add(chunk)

    def watch(self, chunks: Iterable[bytes], start: int) -> Iterator[bytes]:
        self._catch_up(start)
        for chunk in chunks:
            if new := chunk[self._position - start :]:
                self._add(new)
            start += len(chunk)
            yield chunk

    def finish(self) -> str:
        self._catch_up(self._source.size if self._source else 0)
        self._work.wait()
        return self._digest.hexdigest()


def _counted(chunks: Iterable[bytes], work: _Work) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk
        work.advance(len(chunk))


def _drain(chunks: Iterable[bytes]) -> None:
    deque(chunks, maxlen=0)


def _fill(file: StagedFile, plan: Plan, kept: int, hash_output: bool, work: _Work) -> Written:
    hashes = {slot.source: _Hash(work, slot.source) for slot in plan.slots}
    whole = _Hash(work)

    # What an earlier run wrote is hashed from the disk, not fetched again.
    earlier = plan.between(0, kept)
    for offset, part in zip(earlier.offsets, earlier.parts, strict=True):
        if isinstance(part, Span) and part.source in hashes:
            _drain(hashes[part.source].watch(file.stream(offset, size_of(part)), part.start))
    if hash_output:
        _drain(whole.watch(file.stream(0, kept), 0))
    work.advance(kept)

    def remaining() -> Iterator[bytes]:
        rest, repeats = plan.between(kept, plan.size), plan.repeats()
        for offset, part in zip(rest.offsets, rest.parts, strict=True):
            if kept + offset in repeats:
                yield from file.stream(repeats[kept + offset], size_of(part))
            elif isinstance(part, Span) and part.source in hashes:
                yield from hashes[part.source].watch(part.stream(), part.start)
            else:
                yield from Plan([part]).stream()

    file.append(_counted(whole.watch(remaining(), kept) if hash_output else remaining(), work))
    slots = [hashes[slot.source].finish() for slot in plan.slots]
    for slot, digest in zip(plan.slots, slots, strict=True):
        file.overwrite(slot.offset, digest.encode())
    if plan.own:  # read back from the disk, so that nothing is fetched twice
        own = _Hash(work)
        _drain(own.watch((chunk for run in plan.own.ranges for chunk in file.stream(*run)), 0))
        file.overwrite(plan.own.offset, own.finish().encode())
    return Written(whole.finish() if hash_output else "", slots)


def check_space(folder: Path, size: int) -> None:
    """`folder` need not exist yet."""
    place = folder.absolute()
    free = shutil.disk_usage(next(filter(Path.exists, (place, *place.parents)))).free
    if size > free:
        raise OutputError(
            f"{folder} has {free:,} bytes free, and the output needs {size:,}",
            f"Free {size - free:,} bytes there, or write elsewhere.",
        )


@dataclass(frozen=True)
class Target:
    """A place that is safe to write to."""

    path: Path
    inputs: Sequence[Path]
    force: bool

    @classmethod
    def of(cls, output: Location, inputs: Iterable[Source], force: bool) -> Target:
        if is_address(output):
            raise OutputError("the output must be a local file", "Give its path last.")
        target = cls(Path(output), [source.path for source in inputs if source.path], force)
        with _reporting(target.path):
            check_target(target.path, target.inputs, force)
        return target

    def write(self, plan: Plan, progress: Progress | None = None) -> Written:
        return write({self.path: plan}, inputs=self.inputs, force=self.force, progress=progress)[0]


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror or error}",
            "Check the folder's free space and permissions, or write elsewhere.",
        ) from None


def write(
    plans: Mapping[Path, Plan],
    *,
    inputs: Sequence[Path],
    force: bool = False,
    progress: Progress | None = None,
    accept: Callable[[Sequence[str]], bool] | None = None,
) -> list[Written]:
    """Write files in one folder, and give them their names only when all are on the disk.

    With `accept`, the outputs are hashed, and kept only if it approves of the hashes.
    """
    first = next(iter(plans))
    with _reporting(first), ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        work = _Work(sum(plan.size for plan in plans.values()), progress, pool)
        jobs = []
        for path, plan in plans.items():
            check_target(path, inputs, force)
            fingerprint = plan.fingerprint() if plan.remote_size else None
            file = stack.enter_context(StagedFile(path, fingerprint))
            file.keep(kept := plan.boundary_before(file.resumable_size()))
            jobs.append((file, plan, kept))
        check_space(first.parent, sum(plan.size - kept for _, plan, kept in jobs))
        results = [_fill(*job, accept is not None, work) for job in jobs]
        if accept is None or accept([result.sha256 for result in results]):
            for path in plans:
                check_target(path, inputs, force)  # a file may have appeared there meanwhile
            for file, _, _ in jobs:
                file.publish()
        return results


def write_bytes(path: Path, content: bytes, *, force: bool = False) -> None:
    write({path: Plan([content])}, inputs=[], force=force)


def sha256_of(plans: Sequence[Plan], progress: Progress | None = None) -> list[str]:
    """The hash of each file that `plans` would write."""
    with ThreadPoolExecutor(1) as pool:
        work = _Work(sum(plan.size for plan in plans), progress, pool)
        digests = []
        for plan in plans:
            digest = _Hash(work)
            _drain(_counted(digest.watch(plan.stream(), 0), work))
            digests.append(digest.finish())
        return digests
