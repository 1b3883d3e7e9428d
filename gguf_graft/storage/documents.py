"""Text as people save it, and versioned TOML and JSON documents that are checked on the way in."""

import codecs
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import CharsetMatch, from_bytes
from pydantic import TypeAdapter, ValidationError

from gguf_graft.errors import InputError
from gguf_graft.format.plain import jsonable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

parse_toml: Callable[[str], Any] = tomllib.loads
parse_json: Callable[[str], Any] = json.loads

LARGEST_TEXT = 256 << 20

# Bytes that decode at rank 0 are certain. At the others they must also look like text.
_RANKS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
_MOST_CHAOS = 0.5  # a short French or arithmetical line reaches 0.4, and Cyrillic starts at 0.7


def read_text(path: Path, hint: str, limit: int = LARGEST_TEXT) -> str:
    """Unicode in any of its encodings, or Windows-1252. Every line ends in a line feed."""
    with reading(path, hint):
        return decode_text(_content(path, hint, limit), path, hint)


def decode_text(data: bytes, name: object, hint: str) -> str:
    return re.sub(r"\r\n?", "\n", str(_decoded(data, name, hint))).lstrip("\ufeff")


def encoding_of(path: Path, hint: str, limit: int = LARGEST_TEXT) -> str:
    """Python's name for the encoding in which `read_text` reads `path`."""
    with reading(path, hint):
        found = _decoded(_content(path, hint, limit), path, hint)
    return codecs.lookup(found.encoding).name + "-sig" * (found.bom and found.encoding == "utf_8")


@contextmanager
def reading(path: object, hint: str) -> Iterator[None]:
    """What the system refuses while `path` is read becomes an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", hint) from error
    except MemoryError:
        raise InputError(f"{path} does not fit in memory", "Give a part of it.") from None


def check_size(name: object, size: int, limit: int, hint: str) -> None:
    if size > limit:
        raise InputError(f"{name} is too large: the limit is {limit >> 20:,} MiB", hint)


def _content(path: Path, hint: str, limit: int) -> bytes:
    size = path.stat().st_size
    check_size(path, size, limit, hint)
    with path.open("rb") as file:
        data = file.read(size or limit + 1)  # a pipe states no size
    check_size(path, len(data), limit, hint)
    return data


def _decoded(data: bytes, name: object, hint: str) -> CharsetMatch:
    readings = from_bytes(data, cp_isolation=[*_RANKS], threshold=inf, preemptive_behaviour=False)
    # The library's own first choice garbles about one UTF-8 file in sixty.
    best = min(readings, key=lambda r: ("\0" in str(r), _RANKS[r.encoding]), default=None)
    if best is None or "\0" in str(best) or (_RANKS[best.encoding] and best.chaos > _MOST_CHAOS):
        cause = (
            "not text: it has NUL bytes" if b"\0" in data else "neither Unicode nor Windows-1252"
        )
        raise InputError(f"{name} is {cause}", f"Save it as UTF-8. {hint}")
    if best.encoding == "cp1252":
        warnings.warn(f"{name} is not Unicode, so it is read as Windows-1252", UnicodeWarning, 1)
    elif _RANKS[best.encoding]:
        warnings.warn(f"{name} has NUL bytes, so it is read as UTF-16", UnicodeWarning, 1)
    return best


def read_document(
    path: Path,
    parse: Callable[[str], Any],
    shape: type[T],
    *,
    kind: str,
    version: int,
    hint: str,
    limit: int = LARGEST_TEXT,
) -> T:
    """Read `path` as a `shape`, whose format is at `version` today. `kind` names it in errors."""
    text = read_text(path, hint, limit)
    try:
        with reading(path, hint):
            return parse_document(text, TypeAdapter(shape), version, path, parse)
    except ValueError as error:
        raise InputError(f"{path} is not {kind}: {error}", hint) from error


def parse_document(
    text: str | bytes,
    shape: TypeAdapter[T],
    version: int | None,
    name: object,
    parse: Callable[[Any], Any] = parse_json,
) -> T:
    """ValueError says how it is damaged. A newer one is not damaged, and raises InputError.

    `version` is None for a line within a file whose first line states it.
    """
    try:
        fields = parse(text)
        written = fields.get("format_version") if isinstance(fields, dict) else None
        if version and not (isinstance(written, int) and written > 0):
            raise ValueError("it has no format_version" + " of 1 or more" * (written is not None))
        if version and written and written > version:
            raise InputError(f"{name} has a newer format ({written})", "Upgrade graft.")
        return shape.validate_python(fields)
    except ValidationError as error:
        raise ValueError(first_fault(error, "" if parse is parse_json else str(text))) from error
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def first_fault(error: ValidationError, toml: str = "") -> str:
    """Where and why a value was refused; with the line, if the `toml` it came from shows that."""
    first = error.errors()[0]
    cause = "unknown key" if first["type"] == "unexpected_keyword_argument" else first["msg"]
    where = ".".join(map(str, first["loc"]))
    fault = f"{where}: " * bool(where) + cause.removeprefix("Value error, ")
    position = None
    for step in first["loc"]:
        if isinstance(step, int):  # the place of a table in an array of tables
            tables = [table.start() for table in re.finditer(r"(?m)^[ \t]*\[\[", toml)]
            position = tables[step] if step < len(tables) else position
        else:
            name = re.compile(rf"(?im)^[^#\n=]*?(?<![\w-]){re.escape(step)}\"?[ \t]*[=.\]]")
            found = name.search(toml, position or 0)
            position = found.start() if found else position
    line = None if position is None else toml.count("\n", 0, position) + 1
    return f"{fault} (at line {line})" if line else fault


def encode_json(document: object) -> bytes:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(jsonable(document), indent=2, ensure_ascii=False)
    numbers = re.compile(r"\[\n(?: +(?:[-+.\de]+|null),?\n)+ *\]")
    return (numbers.sub(lambda found: json.dumps(json.loads(found[0])), text) + "\n").encode()
