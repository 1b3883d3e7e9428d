"""Whether a folder is still the bundle that was made. Nothing in it is run."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from gguf_graft.bundle import validation as names
from gguf_graft.bundle.validation import BUNDLE_VERSION, Validation, by_model
from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.host.linking import needs_of
from gguf_graft.results.files import RESULT_VERSION, Result
from gguf_graft.storage.checksums import SUMS, Sums, check_sums, read_sums
from gguf_graft.storage.documents import parse_document
from gguf_graft.storage.folders import Folder

T = TypeVar("T")

_OF_A_DOWNLOAD = (".git/", ".gitattributes", ".cache/huggingface/")


def is_bundle(place: Path | str) -> bool:
    """By either of two marks, so that a bundle which has lost one is still held to its rules."""
    folder = Folder(place)
    if b'"graft-bundle"' in (folder.read(names.VALIDATION) or b""):
        return True
    return {names.VALIDATION, names.NOTICE} <= set((read_sums(folder) or Sums()).hashes)


def read_validation(folder: Folder) -> Validation | Finding:
    return _read(folder, names.VALIDATION, Validation, BUNDLE_VERSION)


def unlisted(folder: Path) -> list[str]:
    """The files that SHA256SUMS does not name."""
    listed = {SUMS, *(read_sums(Folder(folder)) or Sums()).hashes}
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in files} - listed)


def edited(folder: Path) -> list[str]:
    """The files that have changed, of all but the weights and the programs."""
    sums = read_sums(Folder(folder)) or Sums()
    texts = [n for n in sums.hashes if not (n.endswith(".gguf") or n.startswith(names.PROGRAMS))]
    faults = check_sums(Folder(folder), sums, texts)[1]
    return [fault.subject for fault in faults if fault.code == "checksum-mismatch"]


def bundle_faults(folder: Folder, found: Validation) -> Iterator[Finding]:
    """All but the hashes themselves, which the audit checks against SHA256SUMS."""
    sums = read_sums(folder)
    if sums is None:
        yield Finding("error", "missing-file", SUMS, f"the bundle has no {SUMS}")
        return
    needed = [names.VALIDATION, names.CARD, names.NOTICE, *found.results]
    if found.platform:
        needed += [found.platform.launcher, found.platform.server, f"{names.SOURCE}upstream.toml"]
        needed += [f"{names.SOURCE}patches/{name}" for name in found.platform.build.patches]
    else:
        needed.append(names.RECIPE)
    for name in needed:
        if name not in sums.hashes:
            yield Finding("error", "no-checksum", name, f"{name} is not in {SUMS}")
    for file in found.shipped:
        if sums.hashes.get(file.name) != file.sha256:
            message = f"{SUMS} and {names.VALIDATION} disagree on {file.name}"
            yield Finding("error", "other-model", file.name, message)
    yield from _result_faults(folder, found)
    if isinstance(folder.place, Path):
        if not (found.platform and found.platform.is_windows):
            yield from _library_faults(folder.place)
        for name in unlisted(folder.place):
            message = f"{name} is not in {SUMS}"
            if name.startswith(names.PROGRAMS):
                yield Finding("error", "unlisted-file", name, f"{message}, and could be loaded")
            elif name not in needed and not name.startswith(_OF_A_DOWNLOAD):
                yield Finding("warning", "unlisted-file", name, message)


def _result_faults(folder: Folder, found: Validation) -> Iterator[Finding]:
    for name in found.results:
        result = _read(folder, name, Result, RESULT_VERSION)
        if isinstance(result, Finding):
            yield result
        elif not any(map(result.is_of, by_model(found.models, "model"))):
            yield Finding("error", "other-model", name, f"{name} was measured on another model")
        elif result.passed is False:
            yield Finding("warning", "failed-result", name, f"the check in {name} failed")


def _library_faults(folder: Path) -> Iterator[Finding]:
    files = sorted(filter(Path.is_file, (folder / names.PROGRAMS).glob("*")))
    wanted: set[str] = set()
    for path in files:
        try:
            wanted.update(needs_of(path).to_ship)
        except InputError as error:
            yield Finding("error", "bad-library", names.PROGRAMS + path.name, error.message)
    for name in sorted(wanted - {path.name for path in files}):
        message = f"the server needs {name}, which is not in {names.PROGRAMS}"
        yield Finding("error", "missing-library", names.PROGRAMS + name, message)


def _read(folder: Folder, name: str, shape: type[T], version: int) -> T | Finding:
    """A damaged file is a fault of the bundle. A newer one is only beyond this graft."""
    data = folder.read(name)
    if data is None:
        return Finding("error", "missing-file", name, f"the bundle has no {name}")
    try:
        return parse_document(data, TypeAdapter(shape), version, name)
    except ValueError as error:
        return Finding("error", "damaged", name, f"{name} is damaged: {error}")
