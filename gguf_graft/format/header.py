"""The GGUF header codec. For every header that it accepts, `parse(b).encode() == b`."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gguf_graft.errors import InputError
from gguf_graft.format.fields import (
    STRUCT_CODES,
    ByteOrder,
    Field,
    Metadata,
    ValueType,
    pack_string,
    to_text,
)
from gguf_graft.format.types import tensor_type

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

# Each is well above what real models need, and is checked before anything is allocated.
MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 15
MAX_STRINGS = 1 << 21
MAX_NAME_BYTES = 1 << 10
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = 1 << 22

# Reads double from the first size to the second, so a remote header is overshot by little.
FIRST_READ, LARGEST_READ = 32 << 10, 4 << 20

DAMAGED = "The file is damaged or is not a model: download or convert it again."
INCOMPLETE = "The download or copy is incomplete: resume or repeat it."

# By the first bytes of a file that is often mistaken for a GGUF.
_CONVERT = "Convert the model's checkpoint with `graft convert`."
_OTHER_FORMATS = {
    (b"lmgg", b"fmgg", b"tjgg", b"algg"): ("in GGML's format from before GGUF", _CONVERT),
    (b"PK\x03\x04",): ("a zip archive, such as a PyTorch checkpoint", f"Unpack it. {_CONVERT}"),
    (b"\x80\x02", b"\x80\x04"): ("a pickle, such as a PyTorch checkpoint", _CONVERT),
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"7z\xbc\xaf"): ("compressed", "Unpack it."),
    (b"MZqFpD", b"\x7fELF"): ("a program", "A llamafile holds its GGUF, which `unzip` takes out."),
}


class Unsupported(InputError):
    """A file that may well be sound, in a form that graft does not read."""


Unsupported.kind = InputError.kind


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment


@dataclass(frozen=True)
class TensorInfo:
    """A row of the tensor table. `shape[0]` is the row length; `offset` is in the data section."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int

    def encode(self, order: ByteOrder) -> bytes:
        layout = f"{order}I{len(self.shape)}QIQ"
        rest = struct.pack(layout, len(self.shape), *self.shape, self.type_id, self.offset)
        return pack_string(self.name, order) + rest


@dataclass(frozen=True)
class Header:
    version: int
    order: ByteOrder
    metadata: Metadata
    tensors: Sequence[TensorInfo]

    def encode(self) -> bytes:
        """The header's bytes, without the padding that precedes the data section."""
        counts = struct.pack(
            f"{self.order}IQQ", self.version, len(self.tensors), len(self.metadata)
        )
        fields = (field.encode() for field in self.metadata.values())
        return b"".join([MAGIC, counts, *fields, *(row.encode(self.order) for row in self.tensors)])


def alignment_of(metadata: Metadata, name: str) -> int:
    field = metadata.get(ALIGNMENT_KEY)
    if field is None:
        return DEFAULT_ALIGNMENT
    value = metadata.integer(ALIGNMENT_KEY)
    if (
        field.type is not ValueType.UINT32
        or not value
        or value & (value - 1)
        or value > MAX_ALIGNMENT
    ):
        raise InputError(
            f"{name}: {ALIGNMENT_KEY} must be one UINT32 power of two, at most {MAX_ALIGNMENT:,}",
            DAMAGED,
        )
    return value


def parse(data: bytes, name: str = "header") -> Header:
    """The header at the start of `data`."""
    return read_header(lambda start, size: data[start : start + size], len(data), name)[0]


def read_header(read: Callable[[int, int], bytes], size: int, name: str) -> tuple[Header, int]:
    """The header of a file of `size` bytes and its length; `read(start, size)` fetches bytes."""
    reader = _Reader(read, size, name)
    return reader.header(), reader.position


def _not_gguf(start: bytes, size: int, name: str) -> InputError:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        real = re.search(rb"\nsize (\d{1,19})", text)
        missing = f": {int(real[1]):,} bytes are missing" if real else ""
        return InputError(
            f"{name} is a Git LFS pointer, not the model{missing}",
            "Run `git lfs pull`, or give the file's hf:// address.",
        )
    if text.startswith(b"<"):
        return InputError(
            f"{name} is an HTML or XML page of {size:,} bytes, not a GGUF file",
            "The download gave an error or login page: use the direct link or an hf:// address.",
        )
    if not size:
        return InputError(f"{name} is empty", INCOMPLETE)
    if not any(start):
        return InputError(f"{name} starts with only zeros: nothing was written there", INCOMPLETE)
    for marks, (what, hint) in _OTHER_FORMATS.items():
        if start.startswith(marks) and start[8:10] != b'{"':
            return Unsupported(f"{name} is {what}, not a GGUF file", hint)
    if text.startswith(b"{") and start[8:10] != b'{"':
        return InputError(
            f"{name} is JSON, not a GGUF file: {to_text(start[:80])!r}",
            "It may be a server's error, or Ollama's manifest, which names the model's blob.",
        )
    if start[8:10] == b'{"':
        return Unsupported(
            f"{name} is a safetensors file, not a GGUF file",
            "Convert the model with llama.cpp's convert_hf_to_gguf.py.",
        )
    return InputError(f"{name} is not a GGUF file: it starts with {start[:4]!r}", DAMAGED)


class _Reader:
    """A cursor over the start of a file, which fetches more of it only when needed."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, name: str) -> None:
        self.read, self.size, self.name = read, size, name
        self.buffer = bytearray(read(0, min(size, FIRST_READ)))
        self.position = 0
        self.order: ByteOrder = "<"
        self.string_count = 0

    def bad(self, problem: str) -> InputError:
        return InputError(f"{self.name}: {problem}", DAMAGED)

    def limit(self, what: str, value: int, most: int) -> None:
        if value > most:
            raise self.bad(f"{what} is {value:,}, above the limit of {most:,}")

    def reach(self, end: int) -> None:
        if end <= len(self.buffer):
            return
        self.limit("the header's size in bytes", end, MAX_HEADER_BYTES)
        if end > self.size:
            raise InputError(
                f"{self.name} is cut short inside its header: "
                f"at least {end - self.size:,} bytes are missing",
                INCOMPLETE,
            )
        while (held := len(self.buffer)) < end:
            self.buffer += self.read(held, min(held, LARGEST_READ, self.size - held))

    def skip(self, count: int) -> int:
        start = self.position
        self.reach(start + count)
        self.position += count
        return start

    def numbers(self, codes: str) -> tuple[int, ...]:
        layout = self.order + codes
        return struct.unpack_from(layout, self.buffer, self.skip(struct.calcsize(layout)))

    def identifier(self, what: str) -> str:
        (length,) = self.numbers("Q")
        self.limit(f"the length of a {what}", length, MAX_NAME_BYTES)
        if not length and self.buffer.startswith(bytes(64), self.position):
            start = len(self.buffer[: self.position].rstrip(b"\0"))
            message = (
                f"{self.name}: a {what} is empty, for there are only zeros from byte {start:,}"
            )
            raise InputError(message, INCOMPLETE)
        if not length:
            raise self.bad(f"a {what} is empty")
        return to_text(self.buffer[self.skip(length) : self.position])

    def skip_strings(self, count: int) -> None:
        self.string_count += count
        self.limit("the number of strings", self.string_count, MAX_STRINGS)
        length_at, buffer = struct.Struct(f"{self.order}Q").unpack_from, self.buffer
        position, last = self.position, len(buffer) - 8
        for _ in range(count):
            if position > last:
                self.reach(position + 8)
                last = len(buffer) - 8
            position += 8 + length_at(buffer, position)[0]
        self.skip(position - self.position)

    def field(self) -> Field:
        key = self.identifier("key")
        (kind,), count = self.numbers("I"), None
        if kind == ValueType.ARRAY:
            kind, count = self.numbers("IQ")
        if kind == ValueType.ARRAY:
            message = f"{self.name}: {key} is an array of arrays, which llama.cpp does not load"
            raise Unsupported(message, "Write the file without that key.")
        if kind > ValueType.FLOAT64:
            raise self.bad(f"{key} has the unknown value type {kind}")
        start, items = self.position, 1 if count is None else count
        if kind == ValueType.STRING:
            self.skip_strings(items)
        else:
            self.skip(items * struct.calcsize(self.order + STRUCT_CODES[ValueType(kind)]))
        raw = bytes(memoryview(self.buffer)[start : self.position])
        return Field(key, ValueType(kind), count, raw, self.order)

    def tensor(self) -> TensorInfo:
        name = self.identifier("tensor name")
        (rank,) = self.numbers("I")
        self.limit(f"the number of dimensions of {name}", rank, MAX_DIMENSIONS)
        *shape, type_id, offset = self.numbers(f"{rank}QIQ")
        self.limit(f"the number of weights in {name}", math.prod(n or 1 for n in shape), 2**63 - 1)
        kind, row = tensor_type(type_id), shape[0] if shape else 1
        if kind.known and row % kind.block_size:
            raise self.bad(
                f"{name} has rows of {row}, not a multiple of {kind.name}'s {kind.block_size}"
            )
        return TensorInfo(name, tuple(shape), type_id, offset)

    def unique(self, what: str, names: list[str]) -> None:
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise self.bad(f"the {what} {name} appears twice")
            seen.add(name)

    def header(self) -> Header:
        if not self.size or not MAGIC.startswith(self.buffer[:4]):
            raise _not_gguf(bytes(self.buffer[:1024]), self.size, self.name)
        self.skip(len(MAGIC))
        if self.buffer[4:6] == b"\0\0":
            self.order = ">"
        version, tensor_count, key_count = self.numbers("IQQ")
        if version not in (2, 3):
            problem = f"GGUF version {version} is not supported, only 2 and 3"
            if version in (1, 4):
                hint = _CONVERT if version == 1 else "Upgrade graft."
                raise Unsupported(f"{self.name}: {problem}", hint)
            raise self.bad(problem)
        self.limit("the number of keys", key_count, MAX_KEYS)
        self.limit("the number of tensors", tensor_count, MAX_TENSORS)
        fields = [self.field() for _ in range(key_count)]
        self.unique("key", [field.key for field in fields])
        tensors = tuple(self.tensor() for _ in range(tensor_count))
        self.unique("tensor", [tensor.name for tensor in tensors])
        self.limit("the header's size in bytes", self.position, MAX_HEADER_BYTES)
        return Header(version, self.order, Metadata(fields), tensors)
