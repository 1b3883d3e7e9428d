"""Rows of named values, from JSON, JSON Lines or CSV as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.storage.documents import read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how far down a header is looked for
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Record:
    """One row. Names are in lower case with underscores, and empty values are left out."""

    path: Path
    line: int
    fields: dict[str, Any]

    def get(self, *names: str) -> Any:
        """The value under the first of `names` that has one."""
        return next((self.fields[name] for name in names if name in self.fields), None)

    def fault(self, cause: str, hint: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}", hint)


def read_records(path: Path, names: Collection[str], hint: str) -> list[Record]:
    """The rows of `path`. A table's header is the first row that has one of `names`.

    A bare string in JSON stands for a row with only the first of them.
    """
    text, suffix = read_text(path, hint), path.suffix.lower()
    is_json = suffix in JSON_SUFFIXES or (
        suffix not in TABLE_SUFFIXES and text.lstrip().startswith(("{", "["))
    )
    rows = _json_rows if is_json else _table_rows
    records = []
    for line, pairs in rows(path, text, names, hint) if text.strip() else ():
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if value is None or (isinstance(value, str) and not value.strip()):
                continue
            if fields.setdefault(_name(name), value) != value:
                raise InputError(f"{path}, line {line}: there are two values for {name!r}", hint)
        records.append(Record(path, line, fields))
    if not records:
        raise InputError(f"{path} has no rows", hint)
    return records


Rows = Iterator[tuple[int, list[tuple[str, Any]]]]


def _name(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


def _json_rows(path: Path, text: str, names: Collection[str], hint: str) -> Rows:
    """Values one after another, whether on lines of their own, indented, or inside one array."""
    text = text.rstrip()
    start = len(text) - len(text.lstrip())
    position, end = start, len(text)
    if text.startswith("[", start) and text.endswith("]"):
        position, end = start + 1, end - 1
    decode, line, counted = json.JSONDecoder(strict=False).raw_decode, 1, 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large").removesuffix(" at")
            raise InputError(f"{path}, line {line}: not JSON: {cause}", hint) from None
        if isinstance(value, str):
            value = {next(iter(names)): value}
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}: expected an object, as in {{...}}", hint)
        yield line, list(value.items())


def _table_rows(path: Path, text: str, names: Collection[str], hint: str) -> Rows:
    lines = io.StringIO(text).readlines()
    top, delimiter, header = _header(path, lines, names, hint)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines[top + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = top + 2
    try:
        for cells in reader:
            filled = "".join(cells).strip()
            if "".join(cells[len(header) :]).strip():
                message = f"{len(cells)} cells under {len(header)} headings"
                quote = f"Put a cell that holds {delimiter!r} in double quotes."
                raise InputError(f"{path}, line {line}: {message}", quote)
            if filled and list(map(_name, cells)) != list(map(_name, header)):
                yield line, [pair for pair in zip(header, cells, strict=False) if _name(pair[0])]
            line = top + 2 + reader.line_num
    except csv.Error as error:
        message = f"{path}, line {line}: a quoted cell does not end properly ({error})"
        raise InputError(message, 'Write a quote inside a quoted cell as "".') from None


def _header(
    path: Path, lines: list[str], names: Collection[str], hint: str
) -> tuple[int, str, list[str]]:
    """The header's line, the delimiter that gives it the most cells, and those cells."""
    found = []
    for index, line in enumerate(lines[:_TITLE_ROWS]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            if any(_name(cell) in names for cell in cells):
                found.append((index, delimiter, cells))
        if found:
            return max(found, key=lambda header: len(header[2]))
    raise InputError(f"{path}, line 1: there is no column called {' or '.join(names)}", hint)
