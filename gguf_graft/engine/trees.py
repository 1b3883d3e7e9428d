"""Source trees compared and copied by content."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gguf_graft.host import cache

# llama.cpp's `.git` in the pinned archive is a dangling pointer, on which ninja loops for ever.
_NOT_SOURCE = {".git", "__pycache__"}


def source_files(root: Path) -> Iterator[Path]:
    """The files under `root`, relative to it, without git's data or anyone's build folder."""
    home = cache.home()
    for name, folders, files in os.walk(root):
        here = Path(name)
        folders[:] = sorted(
            folder
            for folder in folders
            if folder not in _NOT_SOURCE
            and here / folder != home
            and not (here / folder / "CMakeCache.txt").exists()
        )
        links = [folder for folder in folders if (here / folder).is_symlink()]
        for file in sorted({*files, *links} - _NOT_SOURCE):
            yield (here / file).relative_to(root)


def tree_key(root: Path) -> str:
    def content(path: Path) -> str:
        return str(path.readlink()) if path.is_symlink() else cache.sha256_of(path)

    return cache.key([(file.as_posix(), content(root / file)) for file in source_files(root)])


def sync_tree(source: Path, target: Path) -> None:
    """Make `target` equal `source`. Only files that differ get a new modification time."""
    wanted = list(source_files(source))
    for stale in set(source_files(target)).difference(wanted):
        (target / stale).unlink()
    filecmp.clear_cache()
    for file in wanted:
        old, new = target / file, source / file
        if old.is_symlink() or new.is_symlink():
            if old.is_symlink() and new.is_symlink() and old.readlink() == new.readlink():
                continue
        elif old.is_file() and filecmp.cmp(old, new, shallow=False):
            continue
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
        old.unlink(missing_ok=True)
        old.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(new, old, follow_symlinks=False)
