"""From a model, its recipe and the user's choices to llama-server's arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast, get_args

from gguf_graft.errors import InputError
from gguf_graft.format.architectures import known_of
from gguf_graft.progress import SILENT, Observer
from gguf_graft.recipe.catalog import load_recipe, recipe_for
from gguf_graft.recipe.schema import CacheType, Serving
from gguf_graft.serving.arguments import Arguments, option_name
from gguf_graft.serving.drafters import Drafter, check_projector, detect_drafter, location_of
from gguf_graft.storage import Location, Model, open_model
from gguf_graft.storage.source import is_address

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8899
MAX_INVARIANT_DRAFT = 31
LONGEST_HEAD_DRAFT = 7  # that graft chooses: beyond it, hardly a token is accepted

_MEASURING_CTX = 8192
_DRAFTER_DRAFT = 3  # llama-server's own default
_LOOKUP_MATCH = 3  # the tokens that must recur before what followed them is drafted


@dataclass(frozen=True)
class ServeSettings:
    """Everything that decides how one model is served."""

    model: Path
    serving: Serving
    recipe: str | None = None
    has_head: bool = False
    invariant: bool = True
    server_args: tuple[str, ...] = ()
    """The user's own arguments. They come last, so they win."""
    drafter: Drafter | None = None
    lookup: int = 0
    """Tokens to draft from an earlier occurrence of the last few, ahead of any head."""
    mmproj: str | None = None
    rpc: tuple[str, ...] = ()
    allow_no_key: bool = False
    """Whether it may listen beyond loopback without an API key."""
    ctx_is_chosen: bool = False
    drafting_is_chosen: bool = False
    """These two mark what the user asked for, which `serve` does not choose for them."""
    adaptive: bool = False
    """The server chooses each round's draft. `serving.draft` and `lookup` are then its limits."""
    architecture: str | None = None
    margin: int | None = None
    """The bytes of a card to leave free. None leaves that to graft."""
    keep_bytes: int = 0
    keep_folder: Path | None = None
    """How much of its conversations the server saves to disk, and where, if not in the cache."""

    @cached_property
    def own(self) -> Arguments:
        """`server_args`, parsed."""
        return Arguments.parse(self.server_args)

    @property
    def drafts(self) -> bool:
        """Whether anything drafts, also by the user's own arguments."""
        return bool(self.serving.draft or self.lookup) or self.own.drafts

    @property
    def has_own_drafter(self) -> bool:
        return self.own.drafts

    @property
    def simulated(self) -> bool:
        return self.own.simulates

    @property
    def cache_types(self) -> tuple[str, str]:
        """For keys and for values."""
        keys, values = self.own.value("--cache-type-k"), self.own.value("--cache-type-v")
        return keys or self.serving.cache_type, values or self.serving.cache_type

    @property
    def draft_cache_types(self) -> tuple[str, str]:
        keys, values = self.own.value("--spec-draft-type-k"), self.own.value("--spec-draft-type-v")
        return keys or self.cache_types[0], values or self.cache_types[1]

    @property
    def gpu_layers(self) -> int | None:
        """How many of the last layers are on the card, the output being one. None for all."""
        if self.own.value("--device") == "none":
            return 0
        if self.own.has("--gpu-layers"):
            return self.own.count("--gpu-layers")
        layers = self.serving.gpu_layers
        return None if layers is None or layers < 0 else layers

    @property
    def kept_off_card(self) -> bool:
        return self.gpu_layers == 0

    @property
    def slots(self) -> int:
        return self.own.count("--parallel") or 1

    @property
    def streams(self) -> int:
        """The parts into which the context is divided: one for each slot, unless they share it."""
        return 1 if self.own.switch("--kv-unified") else self.slots

    @property
    def can_share(self) -> bool:
        """Whether the fork could give several slots one context, each as if it were alone."""
        own = self.own
        shifts = own.switch("--context-shift") or own.reuses_chunks
        is_unusual = own.value("--split-mode") == "tensor" or own.has("--embedding", "--embeddings")
        is_exact = self.invariant and own.flash_attention and not (shifts or is_unusual)
        return bool(is_exact) and known_of(self.architecture).shares_context

    @property
    def shares(self) -> bool:
        """Whether it is asked to."""
        return self.can_share and self.streams == 1 and 1 < self.slots <= MAX_INVARIANT_DRAFT + 1

    @property
    def threads(self) -> int | None:
        return self.own.count("--threads", "LLAMA_ARG_THREADS") or None

    @property
    def api_key_file(self) -> str | None:
        return self.own.value("--api-key-file", "LLAMA_ARG_API_KEY_FILE")

    def with_ctx(self, ctx: int) -> "ServeSettings":
        return replace(self, serving=replace(self.serving, ctx=ctx))

    def with_slots(self, slots: int) -> "ServeSettings":
        """That many, in one context, unless the user's own arguments say otherwise."""
        asked = ("--parallel", str(slots), "--kv-unified")
        return replace(self, server_args=(*asked, *self.server_args))

    def with_draft(self, draft: int) -> "ServeSettings":
        if draft < 0:
            raise InputError(f"cannot draft {draft} tokens", "Give --draft 0 or more.")
        if draft and not (self.has_head or self.drafter):
            raise InputError(
                f"{self.model} has no head to draft with",
                "Graft one on with `graft merge`, or give --draft-model.",
            )
        if self.drafter and draft > (longest := self.drafter.longest or draft):
            raise InputError(
                f"{self.drafter.location} cannot draft {draft} tokens",
                f"Give --draft {longest} or less.",
            )
        return replace(self, serving=replace(self.serving, draft=draft))

    def sized_for(self, reply_tokens: int) -> "ServeSettings":
        """No more context than the built-in prompts need, which leaves memory for long drafts."""
        if self.ctx_is_chosen:
            return self
        return self.with_ctx(min(self.serving.ctx, max(_MEASURING_CTX, 2 * reply_tokens)))

    def plain(self) -> "ServeSettings":
        """The baseline: no drafting, also none that the user's own arguments ask for."""
        kept = self.own.without(lambda name: name.startswith("--spec-"))
        return replace(self.with_draft(0), lookup=0, adaptive=False, server_args=kept)

    def given(self, *names: str) -> str | None:
        """The value that the user's own arguments give to an option, by any of its names."""
        return next(filter(None, (self.own.value(option_name(name)) for name in names)), None)

    def arguments(self, host: str = LOOPBACK, port: int | str = DEFAULT_PORT) -> list[str]:
        serving = self.serving
        keys, values = self.cache_types
        options: dict[str, object] = {
            "-m": self.model,
            "--mmproj": self.mmproj,
            "--rpc": ",".join(self.rpc) or None,
            "--host": host,
            "--port": port,
            "-ngl": serving.gpu_layers,
            "-fa": "on",
            "-c": serving.ctx,
            "-np": 1,
            "-ctk": keys,
            "-ctv": values,
            "--temp": serving.temperature,
            "--top-p": serving.top_p,
            "--top-k": serving.top_k,
            "--min-p": serving.min_p,
            "--reasoning-effort": serving.reasoning_effort,
        }
        kinds = ["ngram-simple"] if self.lookup and not self.adaptive else []
        if serving.draft:
            kinds.append(self.drafter.spec_type if self.drafter else "draft-mtp")
        options["--spec-type"] = ",".join(kinds) or None
        if serving.draft:
            options["-md"] = self.drafter and self.drafter.location
            options |= {"--spec-draft-n-max": serving.draft, "-ctkd": keys, "-ctvd": values}
        if self.adaptive:
            options["--spec-lookup-n-max"] = self.lookup
        elif self.lookup:  # the server never drafts fewer tokens than it matched
            options["--spec-ngram-simple-size-n"] = min(_LOOKUP_MATCH, self.lookup)
            options["--spec-ngram-simple-size-m"] = self.lookup
        pairs = [(name, str(value)) for name, value in options.items() if value is not None]
        switches = [*["--spec-auto"] * self.adaptive, "--jinja"]
        return [*(word for pair in pairs for word in pair), *switches, *self.server_args]


def serve_settings(
    model: Location,
    *,
    ctx: int | None = None,
    draft: int | None = None,
    draft_model: Location | None = None,
    lookup: int | None = None,
    mmproj: Location | None = None,
    cache_type: str | None = None,
    recipe: str | Path | None = None,
    rpc: Sequence[str] = (),
    invariant: bool = True,
    server_args: Sequence[str] = (),
    allow_no_key: bool = False,
    margin: int | None = None,
    opened: dict[str, Model] | None = None,
    observer: Observer = SILENT,
) -> ServeSettings:
    """The settings of `recipe`, or of the one that knows `model`, with the given ones on top.

    With `opened`, which collects the headers that are read, the files may be remote.
    """
    own = Arguments.parse(server_args)
    own.refuse_secrets()
    _check_numbers(ctx, lookup, cache_type)

    def read(location: Location) -> Model:
        if opened is None and is_address(os.fspath(location)):
            raise InputError(f"{location} is not a local file", "Download it, and give its path.")
        found = open_model(location)
        if opened is not None:
            opened[location_of(found)] = found
        return found

    target = read(model)
    if not target.head.has_trunk or target.architecture in ("dflash", "eagle3"):
        raise InputError(
            f"{model} is not a whole model",
            "Graft a head onto its trunk with `graft merge TRUNK HEAD OUT`; "
            "give a drafter to --draft-model, and a projector to --mmproj.",
        )
    if target.head.state in ("missing", "inconsistent"):
        observer.note(f"The head of {model} is {target.head.state}; see `graft inspect`")
    drafter = detect_drafter(read(draft_model), target) if draft_model else None
    projector = read(mmproj) if mmproj else None
    if projector:
        check_projector(projector)

    chosen = load_recipe(recipe) if recipe else recipe_for(target.metadata)
    serving = chosen.serve if chosen else Serving()
    is_own_recipe = recipe is not None and Path(recipe).is_file()
    stated = target.metadata.integer(target.key("context_length"))
    trained = stated or serving.ctx
    serving = replace(
        serving,
        ctx=ctx or min(serving.ctx, trained),
        cache_type=cast(CacheType, (cache_type or serving.cache_type).lower()),
    )
    settings = ServeSettings(
        Path(location_of(target)),
        serving,
        chosen.name if chosen else None,
        target.head.state == "present",
        invariant,
        tuple(server_args),
        drafter,
        lookup or 0,
        location_of(projector) if projector else None,
        tuple(rpc),
        allow_no_key,
        ctx_is_chosen=ctx is not None or is_own_recipe,
        drafting_is_chosen=draft is not None or lookup is not None or is_own_recipe,
        architecture=target.architecture,
        margin=margin,
    )
    if settings.slots > 1 and settings.can_share and own.switch("--kv-unified") is None:
        settings = replace(settings, server_args=("--kv-unified", *server_args))
    if own.has("--ctx-size"):
        settings = replace(
            settings.with_ctx(own.count("--ctx-size") or trained), ctx_is_chosen=True
        )
    if stated and settings.serving.ctx > stated * settings.slots and not own.stretches:
        observer.note(f"The context is cut to the trained length, {stated:,} tokens a request")
        others = settings.own.without(lambda name: name == "--ctx-size")
        settings = replace(settings.with_ctx(stated * settings.slots), server_args=others)
    if draft is None and drafter and drafter.kind != "sidecar":
        draft = min(drafter.longest or _DRAFTER_DRAFT, _DRAFTER_DRAFT)
    elif draft is None:
        draft = serving.draft if settings.has_head or drafter else 0
    if invariant and max(draft, settings.lookup) > MAX_INVARIANT_DRAFT:
        observer.note(f"Drafts of more than {MAX_INVARIANT_DRAFT} tokens may change the output")
    return settings.with_draft(draft)


def _check_numbers(ctx: int | None, lookup: int | None, cache_type: str | None) -> None:
    if ctx is not None and ctx < 1:
        raise InputError(f"a context of {ctx} tokens holds nothing", "Give --ctx 1 or more.")
    if lookup is not None and lookup < 0:
        raise InputError(f"cannot look up {lookup} tokens", "Give --lookup 0 or more.")
    if cache_type is not None and cache_type.lower() not in get_args(CacheType):
        kinds = ", ".join(get_args(CacheType))
        raise InputError(f"{cache_type!r} is not a cache type", f"Choose from {kinds}.")
