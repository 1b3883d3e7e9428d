"""Turn `KEY[:TYPE]` and a value, often typed at a shell, into a field of the right stored type."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from gguf_graft.errors import InputError
from gguf_graft.format.fields import (
    FLOATS,
    ByteOrder,
    Field,
    Metadata,
    Scalar,
    Value,
    ValueType,
    to_bytes,
)
from gguf_graft.storage.documents import decode_text

_TYPES = {kind.name: kind for kind in ValueType if kind is not ValueType.ARRAY}
_INTEGERS = (
    (ValueType.UINT32, range(2**32)),
    (ValueType.INT32, range(-(2**31), 2**31)),
    (ValueType.UINT64, range(2**64)),
)
_HINT = "To store another type, write KEY:TYPE=VALUE, such as KEY:STRING=1.0 or KEY:INT32[]=[1,2]."


def _split(name: str, metadata: Metadata) -> tuple[str, ValueType | None, bool]:
    """The key, any type that follows it, and whether that type is an array."""
    key, colon, suffix = name.rpartition(":")
    if not colon or name in metadata:
        return name, None, False
    kind = _TYPES.get(suffix.upper().removesuffix("[]"))
    if kind is None:
        raise InputError(f"{name}: {suffix} is not a type", f"The types are {', '.join(_TYPES)}.")
    return key, kind, suffix.endswith("[]")


def _literal(text: str) -> object:
    """The number, truth value or JSON list that `text` spells, or else `text`."""
    bare = text.strip()
    try:
        value = json.loads(bare.lower() if bare.lower() in ("true", "false") else bare)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, (int, float, list)) else text


def _inferred(items: Sequence[object]) -> ValueType:
    """The type in which llama.cpp keeps such values."""
    if all(isinstance(item, bool) for item in items):
        return ValueType.BOOL
    integers = [item for item in items if isinstance(item, int)]
    if len(integers) == len(items):
        fitting = (
            kind for kind, span in _INTEGERS if min(integers) in span and max(integers) in span
        )
        return next(fitting, ValueType.INT64)
    return ValueType.STRING if isinstance(items[0], str) else ValueType.FLOAT32


def _checked(key: str, kind: ValueType, item: object) -> Scalar:
    if kind is ValueType.STRING:
        if isinstance(item, str):
            return item
    elif kind is ValueType.BOOL:
        if item in (True, False):
            return bool(item)
    elif kind in FLOATS and isinstance(item, str):
        try:
            return float(item)  # spellings that JSON lacks, such as .5 and inf
        except ValueError:
            pass
    elif isinstance(item, (int, float)) and not isinstance(item, bool):
        if kind in FLOATS or isinstance(item, int):
            return item
        if math.isfinite(item) and item.is_integer() and abs(item) < 2**53:
            return int(item)
    raise InputError(f"{key} holds {kind.name}, and {str(item)[:80]!r} is not one", _HINT)


def assigned(
    name: str, value: Value, metadata: Metadata, order: ByteOrder, from_file: bool
) -> Field:
    """The field for `name`. A value `from_file` is decoded, and for a new key is a string."""
    key, kind, is_array = _split(name, metadata)
    if not key:
        raise InputError("a key cannot be empty", "Write KEY=VALUE.")
    if from_file and isinstance(value, str):
        value = decode_text(to_bytes(value), f"the file for {key}", "--set-file takes a text file.")
    explicit = kind is not None
    if not explicit and key in metadata:
        kind, is_array = metadata[key].type, metadata[key].count is not None
    if kind is None and from_file:
        kind = ValueType.STRING
    is_text = kind is ValueType.STRING and not is_array
    parsed = _literal(value) if isinstance(value, str) and not is_text else value
    many = isinstance(parsed, (list, tuple))
    items: Sequence[object] = parsed if isinstance(parsed, (list, tuple)) else [parsed]
    # A stored scalar may become an array: that is how GGUF gives each layer its own value.
    if (is_array and not many) or (many and not is_array and (explicit or is_text)):
        shape = "a JSON list, such as [1, 2]" if is_array else "one value, not a list"
        raise InputError(f"{key} takes {shape}", _HINT)
    if kind is None and not items:
        raise InputError(f"{key}: an empty list does not show its type", _HINT)
    kind = _inferred(items) if kind is None else kind
    checked = [_checked(key, kind, item) for item in items]
    return Field.of(key, kind, checked if many else checked[0], order)
