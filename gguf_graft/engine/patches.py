"""A series of patches and new files, and the snapshot that it makes of a source."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.engine.sources import Source
from gguf_graft.engine.trees import source_files, sync_tree
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache
from gguf_graft.host.programs import git, telling_line
from gguf_graft.progress import SILENT, Observer

OWN_FILES = "files/"
"""The folder of a series that holds whole new files, each at its place in the tree."""


@dataclass(frozen=True)
class Patch:
    """A diff or, if its name begins with `OWN_FILES`, a new file."""

    name: str
    content: bytes


Series = tuple[Patch, ...]


def read_series(folder: Path) -> Series:
    """The folder's .patch and .diff files, in the order of their names; then its new files."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder", "--patches takes a folder of .patch files.")
    files = sorted(file for file in folder.iterdir() if file.suffix in {".patch", ".diff"})
    if not files:
        raise InputError(f"{folder} holds no .patch files", "To build without any, use --stock.")
    own = sorted(OWN_FILES + file.as_posix() for file in source_files(folder / OWN_FILES))
    names = [*(file.name for file in files), *own]
    return tuple(Patch(name, (folder / name).read_bytes()) for name in names)


def patched_key(source_key: str, series: Series) -> str:
    if not series:
        return source_key
    hashes = [hashlib.sha256(patch.content).hexdigest() for patch in series]
    places = [patch.name for patch in series if patch.name.startswith(OWN_FILES)]
    return cache.key(source_key, hashes + places)


def apply_series(source: Source, series: Series, observer: Observer = SILENT) -> Source:
    """A snapshot of `source` with every patch applied. `source` stays as it is."""
    patched = replace(source, key=patched_key(source.key, series))
    with cache.creating(patched.folder, observer) as scratch:
        if scratch:
            observer.progress("Patching", 0, len(series))
            sync_tree(source.folder, scratch)
            for done, patch in enumerate(series, 1):
                _apply(patch, scratch / source.tree.name, source.label)
                observer.progress("Patching", done, len(series))
    return patched


def _apply(patch: Patch, tree: Path, label: str) -> None:
    hint = "Give a series written for this source with --patches DIR, or none with --stock."
    if patch.name.startswith(OWN_FILES):
        place = tree / patch.name.removeprefix(OWN_FILES)
        if place.exists():
            raise BuildError(f"{patch.name} would replace a file that {label} has", hint)
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(patch.content)
        return
    ok, output = git(tree, "apply", "--verbose", "--whitespace=nowarn", "-", stdin=patch.content)
    if not ok or "Skipped patch" in output:
        cause = telling_line(output, "error: patch failed", "error:", "Skipped patch")
        raise BuildError(
            f"{patch.name} does not apply to {label}: {cause.removeprefix('error: ')}",
            hint,
        )
