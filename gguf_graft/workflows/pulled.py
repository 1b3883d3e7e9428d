"""The models that are on this machine: in the Hub's cache, and in graft's for recipes and URLs."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.host import cache
from gguf_graft.recipe.catalog import load_recipe, shipped_recipes
from gguf_graft.recipe.schema import Fetch, Recipe, RecipeInput
from gguf_graft.storage import repository
from gguf_graft.storage.hub import HubFile, parse_address
from gguf_graft.storage.model import SHARD_NAME
from gguf_graft.storage.source import is_address
from gguf_graft.workflows.choices import Ambiguous, Wanted, models_in, name_of


@dataclass(frozen=True)
class PulledModel:
    name: str
    origin: str
    """Its address on the Hub, or else `recipe` or `URL`."""
    path: Path
    """Of a split model, the first shard."""
    size: int
    modified: str
    complete: bool
    """False if shards are missing."""


@dataclass(frozen=True)
class _Held:
    name: str
    origin: str
    files: list[Path]
    place: HubFile | None = None  # at its commit
    refs: frozenset[str] = frozenset()

    @property
    def model(self) -> PulledModel:
        stats, shard = [f.stat() for f in self.files], SHARD_NAME.fullmatch(self.files[0].name)
        time = datetime.fromtimestamp(stats[0].st_mtime).astimezone().isoformat(" ", "seconds")
        size, count = sum(stat.st_size for stat in stats), int(shard[3]) if shard else 1
        return PulledModel(self.name, self.origin, self.files[0], size, time, len(stats) == count)

    @property
    def identity(self) -> object:
        """The same for the copies of one file in several revisions."""
        return replace(self.place, revision="") if self.place else self.files[0]

    def is_named(self, name: str, loosely: bool) -> bool:
        if not is_address(name):
            return name.lower() in (self.name.lower(), self.files[0].name.lower())
        if not ((wanted := Wanted.parse(name)) and self.place):
            return self.files[0].parent == url_folder(name)
        asked, place = wanted.place, self.place
        # A commit that `main` has moved on from has no name, and serves until the next pull.
        return (
            (asked.kind, asked.repo.lower()) == (place.kind, place.repo.lower())
            and asked.revision in (place.revision, *(self.refs or ["main"]))
            and wanted.means(place.file, loosely=loosely)
        )


def recipe_folder(name: str) -> Path:
    return cache.home() / "models" / "recipes" / name


def url_folder(url: str) -> Path:
    return cache.home() / "models" / "urls" / cache.key(url)


def output_of(recipe: Recipe) -> str:
    return [step.output for step in recipe.steps.values() if step.output][-1]


def published(recipe: Recipe) -> tuple[HubFile, RecipeInput] | None:
    """The Hub's file that is the model, if fetching it is all that the recipe does."""
    match list(recipe.steps.values()):
        case [Fetch(input=name)] if file := parse_address(recipe.inputs[name].location):
            return file, recipe.inputs[name]
    return None


def list_models() -> list[PulledModel]:
    """What `pull` or any other program has put in the caches, newest first."""
    models = {held.files[0].resolve(): held.model for held in reversed(_scan())}
    return sorted(models.values(), key=lambda model: model.modified, reverse=True)


def find_pulled(name: str, *, loosely: bool = False) -> Path | None:
    """The whole model that `name` means, if it is here."""
    whole = (held.files[0] for held in _copies(name, loosely) if held.model.complete)
    return next(whole, None)


def remove_model(name: str) -> int:
    """Delete a pulled model, and give the bytes freed. No file outside the caches is touched."""
    copies = _copies(name, loosely=False) or _copies(name, loosely=True)
    if on_hub := [file for held in copies if held.place for file in held.files]:
        return repository.remove_cached(on_hub)
    # With its folder go the files that led to it, and what an interrupted pull has left.
    folder = recipe_folder(name.lower()) if name.lower() in shipped_recipes() else url_folder(name)
    folder = copies[0].files[0].parent if copies else folder
    if not folder.is_dir():
        hint = suggestion(name, {held.name: held.name for held in _scan()})
        raise InputError(f"no pulled model is called {name}", f"{hint}`graft list` shows them.")
    freed = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    shutil.rmtree(folder)
    return freed


def suggestion(name: str, known: Mapping[str, str]) -> str:
    """A sentence with the values whose keys are near `name`, or nothing."""
    spellings = {key.lower(): value for key, value in known.items()}
    near = get_close_matches(name.lower(), spellings, 3, 0.7)
    near += [each for each in spellings if len(name) > 2 and name.lower() in each]
    names = [spellings[each] for each in dict.fromkeys(near)][:3]
    return f"Did you mean {' or '.join(names)}? " if names else ""


def _copies(name: str, loosely: bool) -> list[_Held]:
    found = [held for held in _scan() if held.is_named(name, loosely)]
    if len({held.identity for held in found}) > 1:
        rows = sorted({held.origin if held.place else str(held.files[0]) for held in found})
        raise Ambiguous("\n".join([f"{name} is {len(rows)} pulled models:", *rows]), "Name one.")
    return found


def _scan() -> list[_Held]:
    """Of two revisions of a file, the one on `main` comes first, and then the newer."""
    recipes = list(map(load_recipe, shipped_recipes()))
    found = list(_on_hub(recipes))
    for recipe in recipes:
        if (path := recipe_folder(recipe.name) / output_of(recipe)).is_file():
            found.append(_Held(recipe.name, "recipe", [path]))
    for folder in url_folder("").parent.glob("*"):
        for files in models_in(path.name for path in folder.glob("*")):
            found.append(_Held(name_of(files[0]), "URL", [folder / file for file in files]))
    return sorted(found, key=lambda held: ("main" in held.refs, held.model.modified), reverse=True)


def _on_hub(recipes: list[Recipe]) -> Iterator[_Held]:
    pins = {recipe.name: pin for recipe in recipes if (pin := published(recipe))}
    snapshots: dict[tuple[HubFile, frozenset[str]], dict[str, Path]] = {}
    for file, refs, path in repository.cached_files():
        snapshots.setdefault((replace(file, file=""), refs), {})[file.file] = path
    for (snapshot, refs), paths in snapshots.items():
        revision = "main" if "main" in refs else min(refs, default=snapshot.revision)
        for files in models_in(paths):
            place, blob = replace(snapshot, file=files[0]), paths[files[0]].resolve().name
            # The cache keeps bytes under their hash, so a recipe knows its file from any revision.
            names = (name for name, (at, pin) in pins.items() if at == place or pin.sha256 == blob)
            name, origin = next(names, name_of(files[0])), str(replace(place, revision=revision))
            yield _Held(name, origin, [paths[file] for file in files], place, refs)
