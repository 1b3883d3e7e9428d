"""The options shared by the commands that run a model."""

import re
from typing import Annotated

import typer

from gguf_graft.errors import InputError

Ctx = Annotated[int | None, typer.Option("--ctx", metavar="N", help="Context, in tokens.")]
Draft = Annotated[
    int | None,
    typer.Option("--draft", metavar="N", help="Tokens to draft at each step; 0 turns it off."),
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
ServerArgs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- ARGS]", help="More arguments for llama-server."),
]

_LONGEST_RANGE = 64


def numbers(option: str, texts: list[str] | None) -> list[int]:
    """Lists such as `1-3,7` and `0,32k`, where k is 1024."""
    found: list[int] = []
    for word in (word.strip() for text in texts or [] for word in text.lower().split(",")):
        span = re.fullmatch(r"(\d+)-(\d+)", word)
        if span and 0 <= int(span[2]) - int(span[1]) < _LONGEST_RANGE:
            found += range(int(span[1]), int(span[2]) + 1)
        elif single := re.fullmatch(r"(\d{1,7})(k?)", word):
            found.append(int(single[1]) * (1024 if single[2] else 1))
        else:
            hint = "Give numbers and short ranges, as in 1-3,7 or 0,32k."
            raise InputError(f"{option} cannot be {word!r}", hint)
    return list(dict.fromkeys(found))


def refuse(reason: str, given: dict[str, object]) -> None:
    """An option that would be ignored is an error."""
    for option, value in given.items():
        if value is not None and value is not False and value != []:
            raise InputError(f"{option} does not apply {reason}", "Leave it out.")
