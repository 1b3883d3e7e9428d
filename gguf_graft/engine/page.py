"""Upstream's chat page, made from a source's own `ui/` for the server to embed."""

import os
import re
import shutil
from pathlib import Path

from gguf_graft.engine.sources import Source
from gguf_graft.engine.trees import sync_tree, tree_key
from gguf_graft.errors import BuildError
from gguf_graft.host import cache
from gguf_graft.host.programs import capture, outside_git, telling_line
from gguf_graft.progress import Observer

APP = Path("ui/apps/chat")
LICENCES = "chat-page-licences.txt"

_OLDEST_NODE = (20, 19)
_MINUTES = 20


def chat_page(source: Source, observer: Observer) -> Path | None:
    """A folder with `dist` and `LICENCES`. None, with a note, if it cannot be made here."""
    if not (source.tree / APP / "package-lock.json").is_file():
        return None
    folder = cache.home() / "pages" / tree_key(source.tree / APP.parts[0])
    if not folder.is_dir() and os.environ.get("GRAFT_CHAT_PAGE") == "0":
        return None
    try:
        with cache.creating(folder, observer) as scratch:
            if scratch:
                _make(source, scratch, observer)
    except BuildError as error:
        observer.note(f"The server gets no chat page: {error.message}. {error.hint}")
        return None
    return folder


def _make(source: Source, folder: Path, observer: Observer) -> None:
    npm, app = _npm(), folder / APP
    observer.progress("Making the chat page")
    sync_tree(source.tree / APP.parts[0], folder / APP.parts[0])
    install = ["ci", "--ignore-scripts", "--engine-strict=false", "--no-audit", "--no-fund"]
    for words in (install, ["run", "build"]):
        ok, output = capture([npm, *words], cwd=app, env=outside_git(app), timeout=_MINUTES * 60)
        if not ok:
            cause = telling_line(output, "Error", "npm error")
            raise BuildError(f"npm {words[0]} failed: {cause}", "`graft build-fork` tries again.")
    (app / "dist").rename(folder / "dist")
    (folder / LICENCES).write_bytes(_licences(app))
    shutil.rmtree(folder / APP.parts[0])


def _npm() -> str:
    npm, said = shutil.which("npm"), capture(["node", "--version"], timeout=60)[1]
    version = re.match(r"v(\d+)\.(\d+)", said)
    if not (npm and version and (int(version[1]), int(version[2])) >= _OLDEST_NODE):
        wanted = "it needs Node.js {}.{} or newer, with npm".format(*_OLDEST_NODE)
        raise BuildError(wanted, "Install that, and run `graft build-fork`.")
    return npm


def _licences(app: Path) -> bytes:
    """Its own, and those of every package that it was made with, each text once."""
    owners = {(app / "LICENSE").read_bytes(): ["Llama Chat"]}
    packages = app / "node_modules"
    for pattern in ("*/[Ll][Ii][Cc][Ee][Nn]*", "@*/*/[Ll][Ii][Cc][Ee][Nn]*"):
        for file in filter(Path.is_file, sorted(packages.glob(pattern))):
            name = file.parent.relative_to(packages).as_posix()
            owners.setdefault(file.read_bytes(), []).append(name)
    return b"\n".join(f"== {', '.join(of)} ==\n\n".encode() + text for text, of in owners.items())
