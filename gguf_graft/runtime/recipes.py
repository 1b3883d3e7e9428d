"""Recipes: a model's inputs, the hashes that they should give, and how to serve it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field

from gguf_graft import assets
from gguf_graft.format.fields import Metadata
from gguf_graft.runtime.documents import parse_toml, read_document

RECIPE_VERSION = 1

CacheType = Literal["f16", "q8_0", "q4_0"]


class _Table:
    __pydantic_config__: ClassVar[ConfigDict] = {"extra": "forbid"}


@dataclass(frozen=True)
class Fingerprint(_Table):
    size: int
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


@dataclass(frozen=True)
class RecipeInput(Fingerprint):
    location: str


@dataclass(frozen=True)
class Serving(_Table):
    """The defaults suit a model that graft knows nothing about. None leaves it to the server.

    A recipe holds values, never server arguments, which could open ports and write files.
    """

    ctx: Annotated[int, Field(gt=0)] = 16384
    cache_type: CacheType = "f16"
    draft: Annotated[int, Field(ge=0)] = 1
    gpu_layers: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class Recipe(_Table):
    format_version: int
    name: str
    description: str = ""
    match: dict[str, str | int] = field(default_factory=dict)
    """Metadata by which a model is recognised as this recipe's."""
    inputs: dict[str, RecipeInput] = field(default_factory=dict)
    expected: dict[str, Fingerprint] = field(default_factory=dict)
    serve: Serving = Serving()


def load_recipe(name: str | Path) -> Recipe:
    """A shipped recipe by its name, or any other by its path."""
    shipped = _shipped()
    return read_document(
        shipped.get(str(name), Path(name)),
        parse_toml,
        Recipe,
        kind="a recipe",
        version=RECIPE_VERSION,
        hint=f"Give {', '.join(shipped)} or a TOML file like those in {assets.RECIPES}.",
    )


def recipe_for(metadata: Metadata) -> Recipe | None:
    """The shipped recipe that recognises this model."""
    for recipe in map(load_recipe, _shipped()):
        if recipe.match and all(
            key in metadata and metadata[key].value == value for key, value in recipe.match.items()
        ):
            return recipe
    return None


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(assets.RECIPES.glob("*.toml"))}
