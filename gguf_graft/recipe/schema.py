"""Recipes: a model's inputs, the steps that make it, their hashes, and how to serve it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, WrapValidator

RECIPE_VERSION = 1
CONVERTING_VERSION = 2
"""Adds checkpoints and the convert step. Other recipes stay at 1, which every graft reads."""
CHAT_VERSION = 3
"""Adds match_keys, projector, no_thinking and serve.min_p."""

CacheType = Literal["f16", "q8_0", "q4_0"]

ROLES = ("input", "source", "donor", "model", "trunk", "head")


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,150}(?<![ .])", name):
        raise ValueError(f"{name!r} is not a plain name; a recipe writes only in its own folder")
    return name


def _model_name(name: str) -> str:
    if not _file_name(name).endswith(".gguf"):
        raise ValueError(f"{name!r} does not end in .gguf")
    return name


def _inner_path(name: str) -> str:
    return "/".join(map(_file_name, name.split("/")))


Output = Annotated[str, AfterValidator(_model_name)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Table:
    __pydantic_config__: ClassVar[ConfigDict] = {"extra": "forbid"}


@dataclass(frozen=True)
class Fingerprint(_Table):
    size: Annotated[int, Field(gt=0)]
    sha256: Sha256


@dataclass(frozen=True)
class RecipeInput(Fingerprint):
    location: str
    """An address, with its revision if it is the Hub's; or a path from the recipe's folder."""


@dataclass(frozen=True)
class RecipeCheckpoint(_Table):
    """A repository on the Hub, or a folder. The converter is shown these files and no others."""

    location: str
    files: dict[Annotated[str, AfterValidator(_inner_path)], Fingerprint]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


@dataclass(frozen=True)
class Convert(_Table):
    action: Literal["convert"]
    source: str
    output: Output
    type: str | None = None
    weights_sha256: Sha256 | None = None
    """Of the tensors and the vocabulary. With it, the other keys may differ from those expected."""


@dataclass(frozen=True)
class Fetch(_Table):
    action: Literal["fetch"]
    input: str
    output: Output


@dataclass(frozen=True)
class Extract(_Table):
    action: Literal["extract"]
    donor: str
    output: Output
    embed_tokens: bool = True
    shared_head: bool = False
    sidecar: bool = False
    quant: str | None = None
    reference_layout: bool = False


@dataclass(frozen=True)
class Merge(_Table):
    action: Literal["merge"]
    trunk: str
    head: str
    output: Output
    embed_tokens: bool = False
    replace: bool = False
    reference_layout: bool = False


@dataclass(frozen=True)
class FormatMerge(Merge):
    """A merge that names the graft format to write. One that names none writes format 1.

    It is a class apart so that the other merges keep their keys in a folder's journal.
    """

    graft_format: Literal[1, 2] = 1


@dataclass(frozen=True)
class Repack(_Table):
    action: Literal["repack"]
    model: str
    output: Output
    to: str


@dataclass(frozen=True)
class Edit(_Table):
    action: Literal["edit"]
    model: str
    output: Output
    set: dict[str, str | bool | int | float] = field(default_factory=dict)
    delete: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verify(_Table):
    """Checks that `model` without its head is `trunk`, which is compared by hash and not read."""

    action: Literal["verify"]
    model: str
    trunk: str
    output: ClassVar[None] = None


Step = Convert | Fetch | Extract | Merge | Repack | Edit | Verify


def _step(value: Any, read: Callable[[Any], Step]) -> Step:
    names_format = isinstance(value, dict) and "graft_format" in value
    return TypeAdapter(FormatMerge).validate_python(value) if names_format else read(value)


def sources_of(step: Step) -> list[str]:
    """The inputs and earlier steps whose files `step` reads."""
    roles = ("model",) if isinstance(step, Verify) else ROLES
    return [getattr(step, role) for role in roles if hasattr(step, role)]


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
    min_p: float | None = None


@dataclass(frozen=True)
class NoThinking(_Table):
    """The sampling that replaces `serve`'s while thinking is off, under the API's names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None


@dataclass(frozen=True)
class Recipe(_Table):
    format_version: int
    name: Annotated[str, AfterValidator(_file_name)]
    description: str = ""
    match: dict[str, str | int] = field(default_factory=dict)
    """Metadata by which a model is recognised as this recipe's."""
    inputs: dict[str, RecipeInput] = field(default_factory=dict)
    steps: dict[str, Annotated[Step, Field(discriminator="action"), WrapValidator(_step)]] = field(
        default_factory=dict
    )
    expected: dict[str, Fingerprint] = field(default_factory=dict)
    """What each step's output must be."""
    serve: Serving = Serving()
    checkpoints: dict[str, RecipeCheckpoint] = field(default_factory=dict)
    match_keys: list[str] = field(default_factory=list)
    """Keys that the model must have as well, whatever their values."""
    projector: str | None = None
    """The location of the projector that `--mmproj auto` takes."""
    no_thinking: NoThinking | None = None

    def __post_init__(self) -> None:
        converts = any(isinstance(step, Convert) for step in self.steps.values())
        if (converts or self.checkpoints) and self.format_version < CONVERTING_VERSION:
            raise ValueError(f"converting needs format_version = {CONVERTING_VERSION}")
        for name in self.checkpoints.keys() & {*self.inputs, *self.steps}:
            raise ValueError(f"checkpoints.{name}: an input or a step has that name too")
        known, outputs = set(self.inputs), set()
        for name, step in self.steps.items():
            for source in [*sources_of(step), *([step.trunk] if isinstance(step, Verify) else [])]:
                if source in self.checkpoints and not isinstance(step, Convert):
                    raise ValueError(f"steps.{name}: only a convert step can read {source!r}")
                if source not in known and source not in self.checkpoints:
                    raise ValueError(f"steps.{name}: {source!r} is no input and no earlier file")
            if isinstance(step, Fetch) and step.input not in self.inputs:
                raise ValueError(f"steps.{name}: {step.input!r} is not an input")
            if name in known:
                raise ValueError(f"steps.{name}: an input has that name too")
            if step.output:
                if step.output.casefold() in outputs:
                    raise ValueError(f"steps.{name}: an earlier step writes {step.output} too")
                known.add(name)
                outputs.add(step.output.casefold())
        # A misspelt name would leave a step unchecked without a word.
        for name in self.expected if self.steps else ():
            if name not in known - set(self.inputs):
                raise ValueError(f"expected.{name}: no step of that name writes a file")

    @property
    def needs_chat_version(self) -> bool:
        has_more = self.match_keys or self.projector or self.no_thinking
        return bool(has_more) or self.serve.min_p is not None

    def pin(self, name: str) -> Fingerprint | None:
        """The size and hash that the input or step called `name` must have, if they are given."""
        step = self.steps.get(name)
        found = self.inputs.get(step.input if isinstance(step, Fetch) else name)
        return Fingerprint(found.size, found.sha256) if found else self.expected.get(name)

    def loose_origins(self, name: str) -> set[str]:
        """The conversions behind `name`, itself included, that may write other bytes."""
        if (step := self.steps.get(name)) is None:
            return set()
        own = {name} if isinstance(step, Convert) and step.weights_sha256 else set()
        return own.union(*map(self.loose_origins, sources_of(step)))
