"""Metadata fields. Each keeps the bytes that it was read from, and decodes them on demand."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gguf_graft.errors import InputError

ByteOrder = Literal["<", ">"]
Scalar = bool | int | float | str
Value = Scalar | Sequence[Scalar]


class ValueType(enum.IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


STRUCT_CODES = {
    kind: code for kind, code in zip(ValueType, "BbHhIif?  Qqd", strict=True) if code != " "
}
FLOATS = (ValueType.FLOAT32, ValueType.FLOAT64)


def to_text(raw: bytes | bytearray) -> str:
    """Decode UTF-8; any other byte survives as a surrogate, which `to_bytes` turns back."""
    return raw.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def pack_string(text: str, order: ByteOrder) -> bytes:
    raw = to_bytes(text)
    return struct.pack(f"{order}Q", len(raw)) + raw


@dataclass(frozen=True)
class Field:
    """A key and its value. `type` is that of the items when `count` says it is an array."""

    key: str
    type: ValueType
    count: int | None
    raw: bytes
    order: ByteOrder

    @classmethod
    def of(cls, key: str, kind: ValueType, value: Value, order: ByteOrder = "<") -> Field:
        """A new field: an array of `kind` if `value` is a sequence, otherwise one `kind`."""
        if isinstance(value, (int, float, str)):
            items, count = [value], None
        else:
            items, count = list(value), len(value)
        try:
            if kind is ValueType.STRING:
                raw = b"".join(pack_string(str(item), order) for item in items)
            else:
                raw = struct.pack(f"{order}{len(items)}{STRUCT_CODES[kind]}", *items)
        except UnicodeEncodeError:
            raise InputError(
                f"{key}: the text is not valid Unicode", "Check its escapes."
            ) from None
        except (struct.error, OverflowError):
            raise InputError(
                f"{key}: {str(value)[:80]} does not fit the type {kind.name}",
                "Use a value that fits, or a wider type.",
            ) from None
        return cls(key, kind, count, raw, order)

    def with_value(self, value: Value) -> Field:
        """The same key and stored type, holding `value`."""
        return Field.of(self.key, self.type, value, self.order)

    @property
    def type_name(self) -> str:
        return self.type.name if self.count is None else f"{self.type.name}[]"

    @cached_property
    def items(self) -> Sequence[Scalar]:
        """The decoded items; a scalar has one."""
        return self.first(1 if self.count is None else self.count)

    def first(self, count: int) -> Sequence[Scalar]:
        """Up to `count` items, without decoding the rest."""
        count = min(count, 1 if self.count is None else self.count)
        if self.type is not ValueType.STRING:
            return struct.unpack_from(f"{self.order}{count}{STRUCT_CODES[self.type]}", self.raw)
        length_at = struct.Struct(f"{self.order}Q").unpack_from
        strings, end = [], 0
        for _ in range(count):
            start = end + 8
            end = start + length_at(self.raw, end)[0]
            strings.append(to_text(self.raw[start:end]))
        return strings

    @property
    def value(self) -> Scalar | list[Scalar]:
        return self.items[0] if self.count is None else list(self.items)

    def encode(self) -> bytes:
        if self.count is None:
            kind = struct.pack(f"{self.order}I", self.type)
        else:
            kind = struct.pack(f"{self.order}IIQ", ValueType.ARRAY, self.type, self.count)
        return pack_string(self.key, self.order) + kind + self.raw


class Metadata(Mapping[str, Field]):
    """Fields by key, in file order. The typed getters give None for a value of another kind."""

    def __init__(self, fields: Iterable[Field] = ()) -> None:
        self._fields = {field.key: field for field in fields}

    def __getitem__(self, key: str) -> Field:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def _scalar(self, key: str) -> Scalar | None:
        field = self._fields.get(key)
        return field.items[0] if field and field.count is None else None

    def string(self, key: str) -> str | None:
        value = self._scalar(key)
        return value if isinstance(value, str) else None

    def integer(self, key: str) -> int | None:
        value = self._scalar(key)
        return value if isinstance(value, int) and not isinstance(value, bool) else None

    def strings(self, key: str) -> list[str]:
        """The strings under `key`, whether it holds one or an array; none otherwise."""
        return [item for item in self._items(key) if isinstance(item, str)]

    def integers(self, key: str) -> list[int]:
        """The integers under `key`, whether it holds one or an array; none otherwise."""
        return [item for item in self._items(key) if isinstance(item, int)]

    def _items(self, key: str) -> Sequence[Scalar]:
        return self._fields[key].items if key in self._fields else ()

    def updated(self, *fields: Field) -> Metadata:
        """With `fields` in place of those that have their keys, and otherwise at the end."""
        return Metadata([*self.values(), *fields])

    def without(self, *keys: str, prefix: str | None = None) -> Metadata:
        return Metadata(
            field
            for key, field in self.items()
            if key not in keys and not (prefix and key.startswith(prefix))
        )
