"""Reports as plain JSON values."""

import dataclasses
import enum
import math
import os
import re
from collections.abc import Mapping
from typing import Any

# Control codes, line separators, bidirectional overrides, and the surrogates that stand for
# bytes which are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def spelled(match: re.Match[str]) -> str:
    """A character as its escape. A surrogate that stands for a stray byte gives that byte."""
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()


def jsonable(value: object) -> Any:
    """Dataclasses, paths, enums and containers as strict JSON values; NaN becomes null."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: jsonable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return jsonable(value.value)
    if isinstance(value, Mapping):
        return {jsonable(str(key)): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, (str, os.PathLike)):
        return _SURROGATE.sub(spelled, os.fspath(value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
