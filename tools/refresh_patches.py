"""Turn the series in patches/ into a git working tree, and that tree back into the series.

python tools/refresh_patches.py checkout TREE   # the pinned source, then one commit a patch
python tools/refresh_patches.py export TREE     # the commits since the tag `upstream`

Files that upstream lacks are kept whole, in patches/files/. The patches hold only the rest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gguf_graft import assets
from gguf_graft.engine.patches import OWN_FILES, read_series
from gguf_graft.engine.sources import fetch_source
from gguf_graft.engine.trees import source_files, sync_tree
from gguf_graft.errors import CheckFailed, GraftError, InputError
from gguf_graft.host import programs

BASE = "upstream"
COMMITTER = ("-c", "user.name=graft maintainers", "-c", "user.email=maintainers@graft.invalid")


def git(tree: Path, *arguments: str | Path, hint: str = "") -> str:
    ok, output = programs.git(tree, *COMMITTER, *arguments)
    if not ok:
        cause = programs.telling_line(output, "Patch failed", "fatal:", "error:")
        raise InputError(f"git {arguments[0]} failed in {tree}: {cause}", hint)
    return output


def checkout(tree: Path, patches: Path, source: str | None) -> None:
    if tree.exists() and any(tree.iterdir()):
        raise InputError(f"{tree} is not empty", "Name a new folder.")
    series = [patch for patch in read_series(patches) if not patch.name.startswith(OWN_FILES)]
    sync_tree(fetch_source(source).tree, tree)
    git(tree, "init", "--quiet")
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--quiet", "--message", BASE)
    git(tree, "tag", BASE)
    if (patches / OWN_FILES).is_dir():
        shutil.copytree(patches / OWN_FILES, tree, dirs_exist_ok=True)
        git(tree, "add", "--all", "--force")
        git(tree, "commit", "--quiet", "--allow-empty", "--message", "the fork's own files")
    hint = "Resolve it there, run `git am --continue`, then export."
    git(tree, "am", "--3way", "--keep-cr", *(patches / patch.name for patch in series), hint=hint)
    print(f"{tree}: {len(series)} patches on the tag {BASE}")


def export(tree: Path, patches: Path, check: bool) -> None:
    hint = f"Give a tree with the tag `{BASE}`, as made by `checkout`."
    git(tree, "rev-parse", "--verify", f"refs/tags/{BASE}", hint=hint)
    if any(tree.glob(".git/rebase-*")):
        raise InputError(f"{tree} is halfway through a rebase or `git am`", "Finish that first.")
    if git(tree, "status", "--porcelain").strip():
        print(f"note: uncommitted changes in {tree} are left out", file=sys.stderr)
    added = ("--name-only", "--no-renames", "--diff-filter=A", "-z")
    own = list(filter(None, git(tree, "diff", *added, f"refs/tags/{BASE}", "HEAD").split("\0")))
    # One of ours that has since been moved or removed belongs in no patch either.
    ever = git(tree, "log", "--format=", *added, f"refs/tags/{BASE}..").split("\0")
    with tempfile.TemporaryDirectory() as scratch:
        # Nothing that varies between clones goes in, so an unchanged patch keeps its bytes.
        style = ("--zero-commit", "--no-signature", "--no-numbered", "--abbrev=7")
        which = (f"refs/tags/{BASE}", "--", ".", *(f":(exclude,literal){n}" for n in ever if n))
        git(tree, "format-patch", *style, "--output-directory", scratch, *which)
        new = {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    for name in own:
        new[OWN_FILES + name] = subprocess.check_output(["git", "show", f"HEAD:{name}"], cwd=tree)
    if not new:
        raise InputError(f"{tree} has no commits since {BASE}", "Commit your changes first.")
    old = {file.name: file.read_bytes() for file in patches.glob("*.patch")}
    for file in source_files(patches / OWN_FILES):
        old[OWN_FILES + file.as_posix()] = (patches / OWN_FILES / file).read_bytes()
    changed = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    if check and changed:
        raise CheckFailed(f"out of date: {', '.join(changed)}", "Export without --check.")
    for name in changed:
        if name in new:
            (patches / name).parent.mkdir(parents=True, exist_ok=True)
            (patches / name).write_bytes(new[name])
        else:
            (patches / name).unlink()
        print("wrote" if name in new else "removed", name)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["checkout", "export"])
    parser.add_argument("tree", type=Path)
    parser.add_argument("--patches", type=Path, default=assets.PATCHES, help="the series' folder")
    parser.add_argument("--source", help="checkout: ARCHIVE, DIR or GIT_URL@REV, for a new pin")
    parser.add_argument("--check", action="store_true", help="export: only compare")
    options = parser.parse_args()
    os.environ["GIT_CONFIG_GLOBAL"] = os.devnull  # personal settings would change the format
    tree, patches = options.tree.resolve(), options.patches.resolve()
    try:
        if options.action == "checkout":
            checkout(tree, patches, options.source)
        else:
            export(tree, patches, options.check)
    except GraftError as error:
        print(f"error: {error.message}\nhint: {error.hint}", file=sys.stderr)
        return 1 if isinstance(error, CheckFailed) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
