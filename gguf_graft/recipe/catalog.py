"""Finding a recipe, by its name, its path or the model that it makes; reading and writing one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf_graft import assets
from gguf_graft.errors import InputError
from gguf_graft.format.fields import Metadata
from gguf_graft.format.plain import jsonable
from gguf_graft.recipe.schema import CHAT_VERSION, ROLES, Recipe
from gguf_graft.storage.documents import parse_toml, read_document

_LARGEST = 1 << 20
_METADATA_TABLES = ("match", "set")  # their keys are a model's, in which letter case counts
_WORDS = ("action", "cache_type", "sha256", "weights_sha256", *ROLES)


def shipped_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in assets.RECIPES.glob("*.toml")))


def recipe_path(name: str | Path) -> Path:
    """The file of a shipped recipe, of the one in a folder, or else `name` itself."""
    path = shipped_recipes().get(str(name).lower(), Path(name))
    return path / "recipe.toml" if path.is_dir() else path


def load_recipe(name: str | Path) -> Recipe:
    """A shipped recipe by its name, or any other by its path."""
    recipe = read_document(
        recipe_path(name),
        lambda text: _in_lower_case(parse_toml(text)),
        Recipe,
        kind="a recipe",
        version=CHAT_VERSION,
        hint=f"Give {', '.join(shipped_recipes())} or a TOML file; "
        "`graft recipe show sapling --toml` prints one.",
        limit=_LARGEST,
    )
    if recipe.needs_chat_version and recipe.format_version < CHAT_VERSION:
        message = f"{name} has keys that format {recipe.format_version} lacks"
        raise InputError(message, f"Write format_version = {CHAT_VERSION}.")
    return recipe


def encode_recipe(recipe: Recipe) -> bytes:
    import tomli_w

    def filled(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: filled(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value not in (None, {}, "") and (value or key != "match_keys")
        }

    if recipe.needs_chat_version:
        recipe = replace(recipe, format_version=CHAT_VERSION)
    return tomli_w.dumps(filled(jsonable(recipe))).encode()


def recipe_for(metadata: Metadata) -> Recipe | None:
    """The shipped recipe that recognises this model; of several, the one that asks the most."""
    knowing = [
        recipe
        for recipe in map(load_recipe, shipped_recipes())
        if recipe.match
        and all(key in metadata for key in (*recipe.match, *recipe.match_keys))
        and all(metadata[key].value == value for key, value in recipe.match.items())
    ]
    return max(knowing, key=lambda recipe: len(recipe.match) + len(recipe.match_keys), default=None)


def _in_lower_case(table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower()
        if key in lowered:
            raise ValueError(f"{written} is given twice")
        if key == "files" and _is_table_of_tables(value):  # under the names of files
            value = {name: _in_lower_case(file) for name, file in value.items()}
        elif isinstance(value, dict) and key not in _METADATA_TABLES:
            value = _in_lower_case(value)
        lowered[key] = value.lower() if key in _WORDS and isinstance(value, str) else value
    return lowered


def _is_table_of_tables(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(inner, dict) for inner in value.values())
