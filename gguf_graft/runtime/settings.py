"""From a model, its recipe and the user's choices to llama-server's arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import cast, get_args

from gguf_graft.errors import InputError
from gguf_graft.runtime.observer import SILENT, Observer
from gguf_graft.runtime.recipes import CacheType, Serving, load_recipe, recipe_for
from gguf_graft.storage import open_model
from gguf_graft.storage.source import is_address

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8899
MAX_INVARIANT_DRAFT = 7

_MEASURING_CTX = 8192
_DRAFTER_OPTIONS = ("--spec-", "-md", "--model-draft", "-hfd")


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

    def with_draft(self, draft: int) -> "ServeSettings":
        if draft < 0:
            raise InputError(f"cannot draft {draft} tokens", "Give --draft 0 or more.")
        if draft and not self.has_head:
            raise InputError(
                f"{self.model} has no head to draft with",
                "Graft one on with `graft merge`; `graft inspect` shows what the file holds.",
            )
        return replace(self, serving=replace(self.serving, draft=draft))

    def sized_for(self, reply_tokens: int) -> "ServeSettings":
        """No more context than the built-in prompts need, which leaves memory for long drafts."""
        ctx = min(self.serving.ctx, max(_MEASURING_CTX, 2 * reply_tokens))
        return replace(self, serving=replace(self.serving, ctx=ctx))

    def plain(self) -> "ServeSettings":
        """The baseline: no drafting, also none that the user's own arguments ask for."""
        kept, dropping = [], False
        for word in self.server_args:
            if word.startswith("-"):
                dropping = word.startswith(_DRAFTER_OPTIONS)
            if not dropping:
                kept.append(word)
        return replace(self.with_draft(0), server_args=tuple(kept))

    def given(self, *names: str) -> str | None:
        """The value that the user's own arguments give to an option, by any of its names."""
        pairs = pairwise(self.server_args)
        return next((value for name, value in reversed(list(pairs)) if name in names), None)

    def arguments(self, host: str = LOOPBACK, port: int = DEFAULT_PORT) -> list[str]:
        serving = self.serving
        keys = self.given("-ctk", "--cache-type-k") or serving.cache_type
        values = self.given("-ctv", "--cache-type-v") or serving.cache_type
        options: dict[str, object] = {
            "-m": self.model,
            "--host": host,
            "--port": port,
            "-ngl": serving.gpu_layers,
            "-fa": "on",
            "-c": serving.ctx,
            "-np": 1,  # more slots share a cache, and change the attention kernel
            "-ctk": keys,
            "-ctv": values,
            "--temp": serving.temperature,
            "--top-p": serving.top_p,
            "--top-k": serving.top_k,
            "--reasoning-effort": serving.reasoning_effort,
        }
        if serving.draft:
            options |= {"--spec-type": "draft-mtp", "--spec-draft-n-max": serving.draft}
            options |= {"-ctkd": keys, "-ctvd": values}
        pairs = [(name, str(value)) for name, value in options.items() if value is not None]
        return [*(word for pair in pairs for word in pair), "--jinja", *self.server_args]


def serve_settings(
    model: str | os.PathLike[str],
    *,
    ctx: int | None = None,
    draft: int | None = None,
    cache_type: str | None = None,
    recipe: str | Path | None = None,
    invariant: bool = True,
    server_args: Sequence[str] = (),
    observer: Observer = SILENT,
) -> ServeSettings:
    """The settings of `recipe`, or of the one that knows `model`, with the given ones on top."""
    if is_address(os.fspath(model)):
        raise InputError(f"{model} is not a local file", "Download it, and give its path.")
    if server_args and not server_args[0].startswith("-"):
        raise InputError(
            f"unexpected argument {server_args[0]!r}",
            "Give one model. Options for llama-server go after `--`.",
        )
    if ctx is not None and ctx < 1:
        raise InputError(f"a context of {ctx} tokens holds nothing", "Give --ctx 1 or more.")
    if cache_type is not None and cache_type.lower() not in get_args(CacheType):
        kinds = ", ".join(get_args(CacheType))
        raise InputError(f"{cache_type!r} is not a cache type", f"Choose from {kinds}.")

    opened = open_model(Path(model))
    if not opened.head.has_trunk:
        raise InputError(
            f"{model} is not a whole model",
            "If it is a head, graft it onto its trunk with `graft merge TRUNK HEAD OUT`.",
        )
    if opened.head.state in ("missing", "inconsistent"):
        observer.note(f"The head of {model} is {opened.head.state}; see `graft inspect`")
    chosen = load_recipe(recipe) if recipe else recipe_for(opened.metadata)
    serving = chosen.serve if chosen else Serving()
    trained = opened.metadata.integer(opened.key("context_length")) or serving.ctx
    serving = replace(
        serving,
        ctx=ctx or min(serving.ctx, trained),
        cache_type=cast(CacheType, (cache_type or serving.cache_type).lower()),
    )
    has_head = opened.head.state == "present"
    settings = ServeSettings(
        Path(opened.label).absolute(),  # the first shard, whichever was named
        serving,
        chosen.name if chosen else None,
        has_head,
        invariant,
        tuple(server_args),
    )
    if draft is None:
        draft = serving.draft if has_head else 0
    if invariant and draft > MAX_INVARIANT_DRAFT:
        observer.note(f"Drafts of more than {MAX_INVARIANT_DRAFT} tokens may change the output")
    return settings.with_draft(draft)
