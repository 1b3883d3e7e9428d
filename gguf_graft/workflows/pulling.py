"""Finding a model that is not a file at hand, and bringing it here."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gguf_graft.errors import CheckFailed
from gguf_graft.host import cache
from gguf_graft.progress import Observer, in_megabytes
from gguf_graft.recipe.catalog import load_recipe, shipped_recipes
from gguf_graft.recipe.schema import Merge, Recipe, RecipeInput
from gguf_graft.storage import open_model, repository
from gguf_graft.storage.hub import HubFile, open_file, parse_place
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.source import TransferError, is_address
from gguf_graft.storage.writer import write
from gguf_graft.workflows import pulled
from gguf_graft.workflows.choices import Ambiguous, Wanted, choose, name_of
from gguf_graft.workflows.recipe import RecipeRun


@dataclass(frozen=True)
class Absent:
    """A model that is not here yet."""

    pull: Callable[[], Path]
    address: str | None = None
    """Where it can be read by ranges. None for one that a recipe has to make."""
    trunk: str | None = None
    """For such a one, the address of its trunk, which tells roughly what memory it takes."""


def find_address(address: str, observer: Observer, *, renew: bool) -> Path | Absent:
    """What is here is taken without a request, unless `renew`."""
    with suppress(Ambiguous):  # the Hub has the whole choice
        if not renew and (path := pulled.find_pulled(address)):
            return path
    if (wanted := Wanted.parse(address)) is None:
        return Absent(partial(_pull_url, address, observer), address)
    try:
        pinned, listed = repository.list_folder(wanted.place)
    except TransferError:
        if not renew and (path := pulled.find_pulled(address, loosely=True)):
            return path
        raise
    sizes = {wanted.place.beside(name).file: size for name, size in listed.items()}
    files = {replace(pinned, file=file): sizes[file] for file in choose(wanted, sizes)}
    first = next(iter(files))
    repository.check_access(first)

    def pull() -> Path:
        progress = in_megabytes(observer, f"Fetching {name_of(first.file)}")
        path = repository.download(files, progress)[0]
        # Asked for by a branch's name, the cache learns its commit, for a run offline.
        repository.download({replace(first, revision=wanted.place.revision): 0}, lambda *_: None)
        return path

    return Absent(pull, str(first)) if renew or not all(f.in_cache() for f in files) else pull()


def find_recipe(name: str, observer: Observer, *, renew: bool) -> Path | Absent:
    """A shipped recipe's model is kept in the caches; another's where `recipe run` puts it."""
    recipe, is_shipped = load_recipe(name), name.lower() in shipped_recipes()
    if is_shipped and not renew:
        # A file gets its name only once it is verified, so it is not hashed at each start.
        if (made_here := Path(recipe.name, pulled.output_of(recipe))).is_file():
            return made_here
        if path := pulled.find_pulled(recipe.name):
            return path
    if is_shipped and (pin := pulled.published(recipe)):
        repository.check_access(pin[0])
        return Absent(partial(_pull_published, *pin, observer), str(pin[0]))

    folder = pulled.recipe_folder(recipe.name) if is_shipped else None
    run = RecipeRun(name, folder, force=is_shipped, observer=observer)

    def pull() -> Path:
        for step in run.steps():
            for finding in step.findings:
                if finding.severity != "note":
                    observer.note(f"{finding.severity}: {finding.message}")
        return run.model

    if not run.addresses:
        return pull()
    for place in filter(None, map(parse_place, run.addresses)):
        if place.file.endswith(".gguf"):
            repository.check_access(place)
    return Absent(pull, trunk=_trunk_of(recipe))


def _trunk_of(recipe: Recipe) -> str | None:
    names = [step.trunk for step in recipe.steps.values() if isinstance(step, Merge)]
    places = (recipe.inputs[name].location for name in names if name in recipe.inputs)
    return next(filter(is_address, places), None)


def _pull_published(file: HubFile, wanted: RecipeInput, observer: Observer) -> Path:
    def check(found: str) -> None:
        if found != wanted.sha256:
            message = f"{file} has sha256 {found}, but the recipe expects {wanted.sha256}"
            raise CheckFailed(message, f"If it is damaged, `graft rm {file}` removes it.")

    if stated := open_file(file).stated_sha256:  # the download is held to this
        check(stated)
    progress = in_megabytes(observer, f"Fetching {name_of(file.file)}")
    [path] = repository.download({file: wanted.size}, progress)
    if not stated:
        observer.progress(f"Hashing {path.name}")
        check(cache.sha256_of(path))
    return path


def _pull_url(url: str, observer: Observer) -> Path:
    folder, sources = pulled.url_folder(url), open_model(url).sources
    plans = {}
    for source in sources:
        name = re.sub(r"^\W+|[^\w.+-]", "", posixpath.basename(source.name)) or "model"
        plans[folder / f"{name.removesuffix('.gguf')}.gguf"] = Plan([Span(source, 0, source.size)])
    folder.mkdir(parents=True, exist_ok=True)
    progress = in_megabytes(observer, f"Fetching {name_of(sources[0].name)}")
    write(plans, inputs=[], force=True, progress=progress)
    return next(iter(plans))


def near_names(name: str) -> str:
    """What a name that is nothing's may have been meant as, as a hint; or nothing."""
    folder = Path(name).parent
    known = [*shipped_recipes(), *(model.name for model in pulled.list_models())]
    stems = {path.stem: str(path) for path in folder.glob("*.gguf")}
    names = {each: each for each in known if folder == Path()}
    hint = pulled.suggestion(Path(name).name.removesuffix(".gguf"), names | stems)
    is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(:[\w.-]+)?", name)
    if is_repository and not folder.is_dir():
        hint = f"For the Hub's, write hf://{name}"
    return hint.strip()
