"""The builds in the cache: which there are, which still serve, and removing them."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

import psutil

from gguf_graft import assets
from gguf_graft.engine.builds import SERVER, Manifest, read_manifest
from gguf_graft.engine.fork import find_build
from gguf_graft.engine.patches import patched_key, read_series
from gguf_graft.engine.sources import read_pin
from gguf_graft.errors import InputError, OutputError
from gguf_graft.host import cache

State = Literal["default", "current", "outdated", "custom", "unfinished"]


@dataclass(frozen=True)
class CachedBuild:
    """`default` is the one that commands take; `outdated` is of an earlier pin or patches."""

    name: str
    state: State
    label: str
    folder: Path
    size: int
    made: str
    has_server: bool


def list_builds() -> list[CachedBuild]:
    """Newest first."""
    root = cache.home() / "builds"
    folders = [path for path in root.glob("*") if path.is_dir() and not path.name.startswith(".")]
    default = find_build()
    pin = read_pin().key
    current = {patched_key(pin, ()), patched_key(pin, read_series(assets.PATCHES))}

    def state(folder: Path, manifest: Manifest | None) -> State:
        if manifest is None:
            return "unfinished"
        if default and default.bin_dir == folder.resolve():
            return "default"
        if manifest.source_key in current:
            return "current"
        return "custom" if manifest.kind == "custom" else "outdated"

    found = []
    for folder in sorted(folders, key=lambda path: -path.stat().st_mtime_ns):
        manifest = None
        with suppress(InputError):
            manifest = read_manifest(folder)
        found.append(
            CachedBuild(
                folder.name,
                state(folder, manifest),
                manifest.label if manifest else "no manifest",
                folder,
                sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir()),
                datetime.fromtimestamp(folder.stat().st_mtime).strftime("%Y-%m-%d %H:%M"),
                (folder / SERVER).is_file(),
            )
        )
    return found


def remove_builds(names: Sequence[str] = (), *, outdated: bool = False) -> list[CachedBuild]:
    """Remove the named builds, and with `outdated` all such. Nothing goes if one is refused."""
    known = {build.name: build for build in list_builds()}
    for name in set(names) - set(known):
        raise InputError(f"there is no build named {name!r}", "`graft builds` lists them.")
    doomed = [b for b in known.values() if b.name in names or (outdated and b.state == "outdated")]
    for process in psutil.process_iter(["exe"]):
        for build in doomed:
            if Path(process.info["exe"] or "").parent == build.folder.resolve():
                message = f"process {process.pid} is running from {build.name}"
                raise OutputError(message, "Stop it first.")
    for build in doomed:
        if build.folder.is_symlink():
            build.folder.unlink()
        else:
            shutil.rmtree(build.folder)
    return doomed
