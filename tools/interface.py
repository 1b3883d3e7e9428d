"""Everything that users can depend on, one line for each: flags, public names, fields and errors.

    python -m tools.interface > tests/samples/interface.txt

A test holds that no line of that file disappears. Write it again at a release.
"""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from typing import Any

import gguf_graft
from gguf_graft.cli import main


def _command_line() -> Iterator[str]:
    for path, command in main.commands():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield path
        for index, argument in enumerate(arguments):
            yield f"{path}: argument {index}{' (optional)' * (not argument.required)}"
        for option in (each for each in command.params if each not in arguments):
            value = "" if option.is_flag else f" VALUE, by default {option.default!r}"
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{path}: {flag}{value}{', repeated' * option.multiple}"
            if option.envvar:
                yield f"{path}: {option.opts[0]} from ${option.envvar}"
    for name, code in vars(main).items():
        if name.startswith("EXIT_"):
            yield f"{name} = {code}"


def _parameters(path: str, function: Any) -> Iterator[str]:
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else index
        yield f"{path}({place}: {each.name}{'=...' * (each.default is not each.empty)})"


def _records(hint: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(hint):
        yield hint
    for inner in typing.get_args(hint):
        yield from _records(inner)


def _fields(path: str, record: Any, around: tuple[Any, ...] = ()) -> Iterator[str]:
    """Down through the records within, since these are also the fields of --json."""
    hints = typing.get_type_hints(record)
    for field in dataclasses.fields(record):
        yield f"{path}.{field.name}"
        for inner in _records(hints[field.name]):
            if inner not in around:
                yield from _fields(f"{path}.{field.name}", inner, (*around, record))


def _library() -> Iterator[str]:
    for name in gguf_graft.__all__:
        found = getattr(gguf_graft, name)
        yield name
        if inspect.isclass(found) and issubclass(found, Exception):
            yield from (f"{name} is a {base.__name__}" for base in found.__mro__[1:-2])
            continue
        yield from _parameters(name, found)
        if dataclasses.is_dataclass(found):
            yield from _fields(name, found)
        for member, value in inspect.getmembers(found) if inspect.isclass(found) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}"
                yield from (_parameters(f"{name}.{member}", value) if callable(value) else ())


def _error_kinds(error: Any = gguf_graft.GraftError) -> Iterator[str]:
    kind = getattr(error, "kind", error.__name__)
    if not kind.startswith("_"):
        yield f"error kind {kind}"
    for inner in error.__subclasses__():
        yield from _error_kinds(inner)


def lines() -> list[str]:
    return list(dict.fromkeys([*_command_line(), *_library(), *sorted(_error_kinds())]))


if __name__ == "__main__":
    print(*lines(), sep="\n")
