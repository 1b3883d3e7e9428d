"""The header of a safetensors file: an 8-byte length, then JSON that places every tensor."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.format.header import DAMAGED, INCOMPLETE

_LARGEST_HEADER = 100_000_000  # the format's own limit
_BITS = {
    "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BOOL": 8, "U8": 8, "I8": 8, "F8_E4M3": 8, "F8_E5M2": 8,
    "F8_E8M0": 8, "U16": 16, "I16": 16, "F16": 16, "BF16": 16, "U32": 32, "I32": 32, "F32": 32,
    "U64": 64, "I64": 64, "F64": 64, "C64": 64,
}  # fmt: skip


@dataclass(frozen=True)
class Entry:
    """One tensor: `size` bytes from `start`, which counts from the beginning of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def refuse_pointer(lead: bytes, label: str) -> None:
    if lead.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer", "Fetch the file with `git lfs pull`.")


def read_entries(read: Callable[[int, int], bytes], size: int, label: str) -> list[Entry]:
    """The tensors in file order. Every byte of the file must belong to exactly one."""
    return read_table(read, size, label)[0]


def read_table(read: Callable[[int, int], bytes], size: int, label: str) -> tuple[list[Entry], str]:
    """The tensors, and the framework that the file says wrote it."""
    lead = read(0, min(size, 64))
    length = int.from_bytes(lead[:8], "little")
    refuse_pointer(lead, label)
    if lead[8:9] != b"{" or length > _LARGEST_HEADER:
        raise InputError(f"{label} is not a safetensors file", DAMAGED)
    if 8 + length > size:
        raise InputError(f"{label} is cut short inside its header", INCOMPLETE)
    try:
        table = json.loads(read(8, length), object_pairs_hook=_without_repeats)
        notes = table.pop("__metadata__", None)
        entries = [_entry(name, row, 8 + length) for name, row in table.items()]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} has a damaged header: {error}", DAMAGED) from None

    entries.sort(key=lambda entry: (entry.start, entry.size))
    position = 8 + length
    for entry in entries:
        if entry.start != position:
            fault = "overlaps the tensor before it" if entry.start < position else "follows a gap"
            raise InputError(f"{label}: {entry.name} {fault}", DAMAGED)
        position += entry.size
    if position > size:
        raise InputError(f"{label} is cut short by {position - size:,} byte(s)", INCOMPLETE)
    if position < size:
        raise InputError(f"{label} has {size - position:,} byte(s) after its last tensor", DAMAGED)
    return entries, str(notes.get("format", "")) if isinstance(notes, dict) else ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key} appears twice")
        table[key] = value
    return table


def _entry(name: str, row: Any, data_start: int) -> Entry:
    try:
        dtype, shape, (start, end) = str(row["dtype"]), tuple(row["shape"]), row["data_offsets"]
    except (TypeError, KeyError, ValueError):
        raise ValueError(f"{name} needs a dtype, a shape and two data_offsets") from None
    counts = (*shape, start, end)
    if len(shape) > 16 or not all(type(n) is int and 0 <= n < 2**63 for n in counts) or end < start:
        raise ValueError(f"{name} has an impossible shape or offsets")
    entry = Entry(name, dtype, shape, data_start + start, end - start)
    if dtype in _BITS and entry.elements * _BITS[dtype] != 8 * entry.size:
        raise ValueError(f"{name} has {entry.size:,} bytes, which is not {dtype} {list(shape)}")
    return entry
