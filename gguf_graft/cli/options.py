"""The options shared by the commands that run a model."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from gguf_graft.errors import InputError

if TYPE_CHECKING:
    from gguf_graft.engine.builds import Build
    from gguf_graft.progress import Observer
    from gguf_graft.serving.settings import ServeSettings

_LONGEST_RANGE = 64


def token_count(text: str) -> int:
    """A number such as `8192` or `64k`, where k is 1024."""
    if found := re.fullmatch(r"(\d{1,8})(k?)", text.strip().lower().replace(",", "")):
        return int(found[1]) * (1024 if found[2] else 1)
    raise typer.BadParameter(f"{text!r} is not a number of tokens, such as 8192 or 64k")


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file.")]
Target = Annotated[
    str, typer.Argument(metavar="MODEL|URL", help="A GGUF file, or a running server.")
]
Ctx = Annotated[
    int | None,
    typer.Option("--ctx", metavar="N", parser=token_count, help="Context: 8192, or 64k."),
]
ServedCtx = Annotated[
    int | None,
    typer.Option(
        "--ctx",
        metavar="N",
        parser=token_count,
        envvar="CONTEXT",
        help="Context: 8192, or 64k. By default, the longest that fits on the card.",
    ),
]
Draft = Annotated[
    int | None,
    typer.Option("--draft", metavar="N", help="Tokens to draft at each step; 0 turns it off."),
]
DraftLengths = Annotated[
    list[str] | None,
    typer.Option("--draft", metavar="LIST", help="Draft lengths, such as 3 or 1-7 or 1,4."),
]
DraftModel = Annotated[
    str | None,
    typer.Option(
        "--draft-model",
        metavar="FILE",
        help="Draft with this sidecar head, DFlash or EAGLE-3 drafter, or small model.",
    ),
]
Lookup = Annotated[
    int | None,
    typer.Option("--lookup", metavar="N", help="Also draft N tokens by n-gram lookup."),
]
Mmproj = Annotated[
    str | None, typer.Option("--mmproj", metavar="FILE", help="The projector, to take images.")
]
CacheType = Annotated[
    str | None,
    typer.Option("--cache-type", metavar="TYPE", help="f16, q8_0 or q4_0, for both caches."),
]
Recipe = Annotated[
    str | None,
    typer.Option(
        "--recipe",
        metavar="NAME|FILE",
        help="Take the settings from this recipe. By default, from the one that knows the model.",
    ),
]
Rpc = Annotated[
    list[str] | None,
    typer.Option("--rpc", metavar="HOST:PORT,...", help="Share the model among these workers."),
]
Invariant = Annotated[
    bool,
    typer.Option(
        "--invariant/--no-invariant", help="Give a token the same logits in any batch of up to 8."
    ),
]
ServerPath = Annotated[
    str | None,
    typer.Option("--server", metavar="PATH", help="Use this llama-server, or this build folder."),
]
Stock = Annotated[bool, typer.Option("--stock", help="Use the build without graft's patches.")]
ServedModel = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="With a URL that serves several: which."),
]
ServerArgs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- ARGS]", help="More arguments for llama-server."),
]


@dataclass(frozen=True)
class Launch:
    """How to start a server. `launching` turns these fields into a command's options."""

    server_args: ServerArgs = None
    ctx: Ctx = None
    draft: Draft = None
    draft_model: DraftModel = None
    lookup: Lookup = None
    mmproj: Mmproj = None
    cache_type: CacheType = None
    recipe: Recipe = None
    rpc: Rpc = None
    invariant: Invariant = True
    server: ServerPath = None
    stock: Stock = False

    def settings(self, model: str, observer: Observer, **more: Any) -> ServeSettings:
        from gguf_graft.serving.rpc import find_workers
        from gguf_graft.serving.settings import serve_settings

        return serve_settings(
            model,
            ctx=self.ctx,
            draft=self.draft,
            draft_model=self.draft_model,
            lookup=self.lookup,
            mmproj=self.mmproj,
            cache_type=self.cache_type,
            recipe=self.recipe,
            rpc=find_workers(self.rpc or ()),
            invariant=self.invariant,
            server_args=self.server_args or (),
            observer=observer,
            **more,
        )

    def build(self, observer: Observer) -> Build:
        from gguf_graft.engine.fork import choose_build

        return choose_build(self.server, stock=self.stock, observer=observer)

    def refuse(self, reason: str, *, but: tuple[str, ...] = ()) -> None:
        """Refuse whichever of these options were given."""
        names = {"server_args": "a further argument", "invariant": "--no-invariant"}
        for field in fields(self):
            if field.name not in but and getattr(self, field.name) not in (field.default, []):
                refuse(reason, {names.get(field.name, f"--{field.name.replace('_', '-')}"): True})


def launching(**changed: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the options of `Launch` in place of its parameter `launch`.

    `changed` gives an option another annotation, or None to leave it out.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        hints = get_type_hints(Launch, include_extras=True) | changed
        kind = inspect.Parameter.KEYWORD_ONLY
        shared = {
            field.name: inspect.Parameter(field.name, kind, default=field.default, annotation=hint)
            for field in fields(Launch)
            if (hint := hints[field.name])
        }
        parameters: list[inspect.Parameter] = []
        for name, own in inspect.signature(command, eval_str=True).parameters.items():
            parameters += shared.values() if name == "launch" else [own.replace(kind=kind)]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            launch = Launch(**{name: given.pop(name) for name in shared})
            command(launch=launch, **given)

        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


def url_of(target: str) -> str | None:
    """`target` as a server's address, if it is one. `host:port` will do."""
    if target.partition("?")[0].lower().endswith(".gguf"):
        return None
    if target.startswith(("http://", "https://")):
        return target
    host, _, port = target.partition("/")[0].rpartition(":")
    return f"http://{target}" if host and port.isdecimal() and not Path(target).exists() else None


def numbers(option: str, texts: list[str] | None) -> list[int]:
    """Lists such as `1-3,7` and `0,32k`, where k is 1024."""
    found: list[int] = []
    for word in (word.strip() for text in texts or [] for word in text.lower().split(",")):
        span = re.fullmatch(r"(\d+)-(\d+)", word)
        if span and 0 <= int(span[2]) - int(span[1]) < _LONGEST_RANGE:
            found += range(int(span[1]), int(span[2]) + 1)
        elif re.fullmatch(r"\d{1,7}k?", word):
            found.append(token_count(word))
        else:
            hint = "Give numbers and short ranges, as in 1-3,7 or 0,32k."
            raise InputError(f"{option} cannot be {word!r}", hint)
    return list(dict.fromkeys(found))


def refuse(reason: str, given: dict[str, object]) -> None:
    """An option that would be ignored is an error."""
    for option, value in given.items():
        if value is not None and value is not False and value != []:
            raise InputError(f"{option} does not apply {reason}", "Leave it out.")
