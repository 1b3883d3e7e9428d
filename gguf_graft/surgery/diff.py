"""What differs between two models, and by how much."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Model, Tensor, open_model
from gguf_graft.surgery import rotation
from gguf_graft.surgery.distance import Distance, measure
from gguf_graft.surgery.inspect import TensorSummary
from gguf_graft.surgery.keys import Change, KeyChange, key_changes


@dataclass(frozen=True)
class Movement:
    """How far weights moved. `relative_l2` is |B - A| / |A|, and None if A is all zeros."""

    relative_l2: float | None
    largest: float
    weights: int
    changed: int
    not_finite: int  # changed weights that are NaN or infinite on one side; not in the distances

    @classmethod
    def of(cls, distance: Distance, weights: int) -> Movement:
        changed, not_finite = distance.changed, distance.not_finite
        return cls(distance.relative_l2, distance.largest, weights, changed, not_finite)


@dataclass(frozen=True)
class TensorChange:
    name: str
    change: Change
    before: TensorSummary | None
    after: TensorSummary | None
    movement: Movement | None = None  # None where the weights were not or could not be compared


@dataclass(frozen=True)
class DiffReport:
    different: bool
    keys: Sequence[KeyChange]
    tensors: Sequence[TensorChange]
    equal_tensors: int  # read in full and found equal
    unread_tensors: int  # alike in name, shape and type, but not read
    movement: Movement | None  # over all the changed tensors that could be measured
    findings: Sequence[Finding]


class _Journal:
    """The tensors compared so far, so that a remote diff that was killed need not start again."""

    def __init__(self, folder: Path | None, a: Model, b: Model) -> None:
        sources = [*a.sources, *b.sources]
        identities = [source.identity for source in sources]
        self.known: dict[str, Distance] = {}
        self._path = None
        if folder and all(identities) and any(source.remote for source in sources):
            self._path = folder / f"{hashlib.sha256(repr(identities).encode()).hexdigest()}.jsonl"
            with suppress(OSError):
                for line in self._path.read_bytes().splitlines():
                    with suppress(ValueError, TypeError):  # a kill may have cut this line short
                        name, sums = json.loads(line)
                        self.known[name] = Distance(**sums)

    def add(self, name: str, distance: Distance) -> None:
        self.known[name] = distance
        if self._path:
            with suppress(OSError):  # without it the diff still works; it only cannot resume
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a") as file:
                    file.write("\n" + json.dumps([name, asdict(distance)]))

    def close(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.unlink()


def _bases(model: Model) -> Callable[[Tensor], object]:
    rotated, by_width = rotation.rotated_names(model.metadata), {}

    def basis(tensor: Tensor) -> object:
        if tensor.name not in rotated:
            return None
        if (width := (*tensor.shape, 1)[0]) not in by_width:
            by_width[width] = rotation.basis(model.metadata, width)
        return by_width[width]

    return basis


def _distances(
    a: Model, b: Model, names: Sequence[str], journal: _Journal, progress: Progress | None
) -> dict[str, Distance]:
    total, done = sum(a.tensors[name].size for name in names), 0
    our_basis, their_basis = _bases(a), _bases(b)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    for name in names:
        ours, theirs, before = a.tensors[name], b.tensors[name], done
        if name not in journal.known:
            distance = measure(
                ours,
                theirs,
                (a.order, b.order),
                comparable=our_basis(ours) == their_basis(theirs),
                slack=max(a.alignment, b.alignment),
                advance=advance,
            )
            journal.add(name, distance)
        advance(before + ours.size - done)
    journal.close()
    return {name: journal.known[name] for name in names}


def _overall(parts: Sequence[tuple[Distance, int]]) -> Movement | None:
    if not parts:
        return None
    distances = [distance for distance, _ in parts]
    whole = Distance(
        changed=sum(d.changed for d in distances),
        not_finite=sum(d.not_finite for d in distances),
        largest=max(d.largest for d in distances),
        squared_difference=sum(d.squared_difference for d in distances),
        squared_norm=sum(d.squared_norm for d in distances),
    )
    return Movement.of(whole, sum(weights for _, weights in parts))


def diff(
    a: Location,
    b: Location,
    *,
    only: Sequence[str] = (),
    headers_only: bool = False,
    resume_dir: Path | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Keys and tensors added, removed or changed from `a` to `b`. Order and padding do not count.

    `only` keeps to the tensors that match one of these shell patterns; `headers_only` reads no
    weights. With a `resume_dir`, a remote diff that was interrupted continues where it stopped.
    """
    first, second = open_model(a), open_model(b)
    names = list(first.tensors | second.tensors)
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in names):
            message = f"no tensor of either model matches {pattern}"
            raise InputError(message, "`graft inspect --tensors` lists their names.")
    names = [n for n in names if not only or any(fnmatchcase(n, pattern) for pattern in only)]
    pairs = {name: (first.tensors.get(name), second.tensors.get(name)) for name in names}
    alike = [name for name, (old, new) in pairs.items() if old and new and old.shape == new.shape]
    journal = _Journal(resume_dir, first, second)
    distances = {} if headers_only else _distances(first, second, alike, journal, progress)

    changes, measured, opaque = [], [], []
    for name, (old, new) in pairs.items():
        before, after = (TensorSummary.of(tensor) if tensor else None for tensor in (old, new))
        if old is None or new is None:
            changes.append(TensorChange(name, "removed" if old else "added", before, after))
            continue
        distance, movement = distances.get(name), None
        if (old.shape, old.type) == (new.shape, new.type):
            swapped = first.order != second.order and distance and distance.measured
            if distance is None or distance.same_bytes or (swapped and not distance.changed):
                continue
        if distance and distance.measured:
            movement = Movement.of(distance, old.elements)
            measured.append((distance, old.elements))
        elif distance:
            opaque.append(name)
        changes.append(TensorChange(name, "changed", before, after, movement))

    findings = []
    if opaque:
        message = (
            f"{len(opaque)} changed tensors have no distance: their type cannot be decoded, "
            "or they are stored in different rotations"
        )
        findings.append(Finding("note", "not-measured", opaque[0], message))
    if (first.order, first.version) != (second.order, second.version):
        message = "the files differ in byte order or GGUF version, which is not counted"
        findings.append(Finding("note", "container", second.label, message))
    keys, unchanged = key_changes(first.metadata, second.metadata), len(names) - len(changes)
    return DiffReport(
        different=bool(keys or changes),
        keys=keys,
        tensors=changes,
        equal_tensors=0 if headers_only else unchanged,
        unread_tensors=unchanged if headers_only else 0,
        movement=_overall(measured),
        findings=findings,
    )
