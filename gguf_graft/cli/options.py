"""The arguments and options that commands share, and how a model's name is resolved."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from gguf_graft.cli.output import INPUT_HELP
from gguf_graft.cli.saving import Saver
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError
from gguf_graft.workflows.options import Launch

_LONGEST_RANGE = 64


def token_count(text: str) -> int:
    """A number such as `8192` or `64k`, where k is 1024."""
    if found := re.fullmatch(r"(\d{1,8})(k?)", text.strip().lower().replace(",", "")):
        return int(found[1]) * (1024 if found[2] else 1)
    raise typer.BadParameter(f"{text!r} is not a number of tokens, such as 8192 or 64k")


def memory_size(text: str) -> int:
    """Cards are sold in binary units, so 12G, 12GB and 12GiB are the same; a bare 12 is too."""
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(?:([gm])i?b?)?", text.strip().lower())
    if not found or not float(found[1]):
        raise typer.BadParameter(f"{text!r} is not a size, such as 12G or 11500M")
    unit = found[2] or ("g" if float(found[1]) < 1024 else "m")
    return int(float(found[1]) * (1 << (30 if unit == "g" else 20)))


def _margin(text: str) -> int:
    return 0 if text.strip() == "0" else memory_size(text)


def located(name: str, *, folders: bool = False) -> str:
    """Where to read the model called `name`, by ranges. `folders` admits a checkpoint."""
    from gguf_graft.workflows.naming import locate

    with watching() as watcher:
        return locate(name, watcher, folders=folders)


def fetched(name: str) -> str:
    """The path of the model called `name`, whole. `Launch.settings` does this by itself."""
    from gguf_graft.workflows.naming import fetch

    with watching() as watcher:
        return fetch(name, watcher)


def model_names(incomplete: str) -> list[str]:
    """For a shell's completion. It lists files by itself, but only where no name matches."""
    from gguf_graft.recipe.catalog import shipped_recipes
    from gguf_graft.workflows.pulled import list_models

    known = {*shipped_recipes(), *(model.name for model in list_models())}
    names = {name for name in known if name.startswith(incomplete)}
    files = (path.name for path in Path().iterdir() if path.suffix == ".gguf" or path.is_dir())
    names |= {name for name in files if names and name.startswith(incomplete)}
    return sorted(name for name in names if re.fullmatch(r"\w[\w.+-]*", name))


def model_argument(metavar: str, text: str = "") -> Any:
    """`text` says what the model is for."""
    told = f"{text} {INPUT_HELP}".strip()
    return typer.Argument(metavar=metavar, help=told, autocompletion=model_names)


Model = Annotated[str, model_argument("MODEL")]
Target = Annotated[str, model_argument("MODEL|URL", "A running server, or a model.")]
ServedCtx = Annotated[
    int | None,
    typer.Option(
        "--ctx",
        "-c",
        metavar="N",
        parser=token_count,
        envvar="CONTEXT",
        help="Context: 8192, or 64k. By default, the longest that fits on the card.",
    ),
]
Margin = Annotated[
    int | None,
    typer.Option(
        metavar="SIZE",
        parser=_margin,
        help="Leave this much of the card free. By default 512M beside a desktop, or else 0.",
    ),
]
DraftLengths = Annotated[
    list[str] | None,
    typer.Option("--draft", metavar="LIST", help="Draft lengths, such as 3 or 1-7 or 1,4."),
]
Invariant = Annotated[
    bool,
    typer.Option(
        "--invariant/--no-invariant", help="Give a token the same logits in any batch of up to 32."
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
Tokens = Annotated[int, typer.Option(metavar="N", help="The longest reply.")]
NoFit = Annotated[
    bool, typer.Option("--no-fit", help="Neither choose the context nor check the memory.")
]
Think = Annotated[
    bool | None,
    typer.Option(
        "--think/--no-think", help="Think before replying. By default, as the model does."
    ),
]


def _option(kind: Any, metavar: str, text: str, **more: Any) -> object:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=text, **more)]


_LAUNCH: dict[str, object] = {
    "server_args": Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGS]", help="More arguments for llama-server."),
    ],
    "ctx": _option(int, "N", "Context: 8192, or 64k.", parser=token_count),
    "draft": _option(
        int, "N", "Draft N tokens at each step; 0 for none. By default, as many as pay."
    ),
    "draft_model": _option(
        str, "FILE", "Draft with this sidecar head, DFlash or EAGLE-3 drafter, or small model."
    ),
    "lookup": _option(int, "N", "Also draft N tokens by n-gram lookup."),
    "mmproj": _option(str, "FILE", "The projector, to take images; `auto` for the recipe's."),
    "cache_type": _option(str, "TYPE", "f16, q8_0 or q4_0, for both caches."),
    "recipe": _option(
        str,
        "NAME|FILE",
        "Take the settings from this recipe. By default, from the one that knows the model.",
    ),
    "rpc": _option(list[str], "HOST:PORT,...", "Share the model among these workers."),
    "invariant": Invariant,
    "margin": None,
    "server": ServerPath,
    "stock": Stock,
}


def grouped(**changed: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the fields of `Launch` and `Saver` as options, in place of those parameters.

    `changed` gives an option another annotation, or None to leave it out.
    """
    hints = _LAUNCH | get_type_hints(Saver, include_extras=True) | changed
    kind = inspect.Parameter.KEYWORD_ONLY

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters: list[inspect.Parameter] = []
        groups: dict[str, tuple[Any, list[str]]] = {}
        for name, own in inspect.signature(command, eval_str=True).parameters.items():
            if own.annotation not in (Launch, Saver):
                parameters.append(own.replace(kind=kind))
                continue
            shown = [field for field in fields(own.annotation) if hints[field.name]]
            groups[name] = own.annotation, [field.name for field in shown]
            parameters += (
                inspect.Parameter(f.name, kind, default=f.default, annotation=hints[f.name])
                for f in shown
            )

        @functools.wraps(command)
        def run(**given: Any) -> None:
            for name, (group, members) in groups.items():
                given[name] = group(**{member: given.pop(member) for member in members})
            command(**given)

        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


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
