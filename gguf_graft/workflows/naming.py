"""The one way from a name to a model: a path, a recipe, an address, or something pulled.

A plain path must not pay for importing the Hub's client, so that waits until it is needed.
"""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from gguf_graft.errors import InputError
from gguf_graft.progress import SILENT, Observer
from gguf_graft.storage import open_model
from gguf_graft.storage.source import is_address

if TYPE_CHECKING:
    from gguf_graft.workflows.pulling import Absent


def find(name: str, observer: Observer = SILENT, *, renew: bool = False) -> Path | Absent:
    """The file, or the way to get it. `renew` asks again for what has been pulled before."""
    if not is_address(name) and Path(name).is_file() and not own_recipe(name):
        return Path(name)
    from gguf_graft.recipe.catalog import shipped_recipes
    from gguf_graft.workflows import pulled, pulling

    if is_address(name):
        return pulling.find_address(name, observer, renew=renew)
    if name.lower() in shipped_recipes() or own_recipe(name):
        return pulling.find_recipe(name, observer, renew=renew)
    if os.path.lexists(name):
        return Path(name)  # whoever opens it says what it is
    if path := pulled.find_pulled(name):
        origins = [model.origin for model in pulled.list_models() if model.path == path]
        is_renewed = renew and origins and is_address(origins[0])
        return pulling.find_address(origins[0], observer, renew=True) if is_renewed else path
    hint = pulling.near_names(name)
    if not hint and (Path(name).name != name or name.lower().endswith(".gguf")):
        return Path(name)
    raise InputError(
        f"cannot read {name}: no file, recipe or pulled model has that name",
        hint or "Check the path. `graft list` and `graft recipe list` show the names.",
    )


def fetch(name: str, observer: Observer = SILENT, *, renew: bool = False) -> str:
    """The path of a whole model, which is downloaded or made if need be."""
    found = find(name, observer, renew=renew)
    return os.fspath(found if isinstance(found, Path) else found.pull())


def locate(name: str, observer: Observer = SILENT, *, folders: bool = False) -> str:
    """A path or an address, for what reads by ranges. Nothing is downloaded.

    With `folders`, a folder or a repository stands for itself, as a checkpoint or a bundle does.
    """
    if is_address(name):
        from gguf_graft.workflows.choices import Wanted

        wanted = Wanted.parse(name)
        if not wanted or wanted.is_file or (folders and not wanted.quant):
            return name
    elif folders and Path(name).is_dir():
        return name
    found = find(name, observer)
    if isinstance(found, Path):
        return name if found == Path(name) else os.fspath(found)
    if found.address is None:
        raise not_pulled(name)
    return found.address


def not_pulled(name: str) -> InputError:
    return InputError("the model is not here yet", f"`graft pull {quoted(name, 'URL')}` gets it.")


def quoted(name: str, instead: str) -> str:
    """`name` for a suggested command, unless it is a URL that may hold a secret."""
    return shlex.quote(instead if re.match(r"\w+://([^/]*@|.*\?)", name) else name)


def own_recipe(name: str) -> str | None:
    """The recipe file that `name` is, or that the folder `name` holds."""
    if is_address(name):
        return None
    path = Path(name, "recipe.toml") if Path(name).is_dir() else Path(name)
    return str(path) if path.suffix.lower() == ".toml" and path.is_file() else None


def projector_for(model: str, recipe: str | None) -> str:
    """The location of the projector in `recipe`, or in the one that knows `model`."""
    from gguf_graft.recipe.catalog import load_recipe, recipe_for, recipe_path

    known = load_recipe(recipe) if recipe else recipe_for(open_model(model).metadata)
    if not (known and known.projector):
        hint = "Give --mmproj the path or the address of its mmproj file."
        raise InputError("no recipe names a projector for this model", hint)
    if is_address(known.projector):
        return known.projector
    return str(recipe_path(recipe or known.name).parent / known.projector)


def url_of(target: str) -> str | None:
    """`target` as a server's address, if it is one. `host:port` will do."""
    if target.partition("?")[0].lower().endswith(".gguf"):
        return None
    if target.startswith(("http://", "https://")):
        from gguf_graft.workflows.choices import Wanted

        return None if Wanted.parse(target) else target
    host, _, port = target.partition("/")[0].rpartition(":")
    return f"http://{target}" if host and port.isdecimal() and not Path(target).exists() else None
