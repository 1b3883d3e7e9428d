"""Versioned TOML and JSON documents, read into dataclasses and checked on the way in."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from gguf_graft.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

parse_toml: Callable[[str], Any] = tomllib.loads
parse_json: Callable[[str], Any] = json.loads


def read_document(
    path: Path, parse: Callable[[str], Any], shape: type[T], *, kind: str, version: int, hint: str
) -> T:
    """Read `path` as a `shape`, whose format is at `version` today. `kind` names it in errors."""
    try:
        fields = parse(path.read_text(encoding="utf-8-sig"))
        written = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(written, int) or written < 1:
            raise ValueError("it has no format_version")
        if written > version:
            raise InputError(f"{path} is {kind} of a newer format ({written})", "Upgrade graft.")
        return TypeAdapter(shape).validate_python(fields)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", hint) from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = "unknown key" if first["type"] == "unexpected_keyword_argument" else first["msg"]
        raise InputError(f"{path} is not {kind}: {where}: {cause}", hint) from error
    except ValueError as error:
        raise InputError(f"{path} is not {kind}: {error}", hint) from error
