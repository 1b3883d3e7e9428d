"""Rows of named values, from JSON, JSON Lines or CSV as people and spreadsheets save them."""

import csv
import io
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.storage.documents import read_text, reading

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how far down a header is looked for
_NO_DELIMITER = "\x1f"
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"|\[ *\n')


@dataclass(frozen=True)
class Record:
    """One row. Names are in lower case with underscores, and empty values are left out."""

    path: Path
    place: str
    fields: dict[str, Any]
    unread: dict[str, str]
    """The names that nothing has asked for yet, each as the file spells it."""

    def find(self, *names: str) -> str | None:
        """The first of `names` that has a value."""
        return next((name for name in names if name in self.fields), None)

    def get(self, *names: str) -> Any:
        """The value under the first of `names` that has one."""
        if (name := self.find(*names)) is None:
            return None
        self.unread.pop(name, None)
        return self.fields[name]

    def fault(self, cause: str, hint: str) -> InputError:
        return InputError(f"{self.path}, {self.place}: {cause}", hint)


def read_records(
    path: Path, names: Collection[str], hint: str, *, plain: bool = False
) -> list[Record]:
    """The rows of `path`. A table's header is the first row that has one of `names`.

    A bare string in JSON stands for a row with only the first of them. With `plain`, so does each
    line of a file that is neither JSON nor named as a table.
    """
    text, suffix = read_text(path, hint), path.suffix.lower()
    is_table = suffix in _TABLE_SUFFIXES
    is_json = suffix in _JSON_SUFFIXES or (not is_table and _JSON_START.match(text.lstrip()))
    rows = _json_rows if is_json else _plain_rows if plain and not is_table else _table_rows
    with reading(path, hint):
        found = rows(path, text, names, hint) if text.strip() else ()
        records = [_record(path, place, pairs, hint) for place, pairs in found]
    if not records:
        raise InputError(f"{path} has no rows", hint)
    return records


def note_unread(records: list[Record]) -> None:
    if names := {name: None for record in records for name in record.unread.values()}:
        _note(records[0].path, f"these columns are not used: {', '.join(names)}")


Pairs = Iterable[tuple[str, Any]]
Rows = Iterator[tuple[str, Pairs]]


def _note(path: Path, message: str) -> None:
    warnings.warn(f"{path}: {message}", stacklevel=1)


@lru_cache(1024)
def _name(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_") or text.strip()


def _record(path: Path, place: str, pairs: Pairs, hint: str) -> Record:
    record = Record(path, place, {}, {})
    for name, value in pairs:
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            continue  # pandas writes an empty value as NaN
        if record.fields.setdefault(_name(name), value) != value:
            raise record.fault(f"there are two values for {name!r}", hint)
        record.unread[_name(name)] = name.strip()
    return record


def _plain_rows(path: Path, text: str, names: Collection[str], hint: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", [(next(iter(names)), line)]


def _json_rows(path: Path, text: str, names: Collection[str], hint: str) -> Rows:
    values = list(_json_values(path, text, hint))
    if len(values) == 1 and isinstance(values[0][1], dict):
        values = _unwrapped(path, values[0][1], names) or values
    for place, value in values:
        if not isinstance(value, str | dict):
            raise InputError(f"{path}, {place}: expected an object, as in {{...}}", hint)
        yield place, value.items() if isinstance(value, dict) else [(next(iter(names)), value)]


def _json_values(path: Path, text: str, hint: str) -> Iterator[tuple[str, Any]]:
    """Values one after another, whether on lines of their own, indented, or inside one array."""

    def table(pairs: Pairs) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if name in found and found[name] != value:
                raise InputError(f"{path}, line {line}: there are two values for {name!r}", hint)
            found[name] = value
        return found

    text = text.rstrip()
    start = len(text) - len(text.lstrip())
    position, end = start, len(text)
    if text.startswith("[", start) and text.endswith("]"):
        position, end = start + 1, end - 1
    decode = json.JSONDecoder(strict=False, object_pairs_hook=table).raw_decode
    line, counted = 1, 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large").removesuffix(" at")
            within = getattr(error, "lineno", line)
            cause += f" (line {within})" * (within > line + 1)
            raise InputError(f"{path}, line {line}: not JSON: {cause}", hint) from None
        yield f"line {line}", value


def _unwrapped(path: Path, whole: dict[str, Any], names: Collection[str]) -> list[tuple[str, Any]]:
    """The rows in `{"data": [...]}`, or in a list for each column. Nothing if it is a row."""
    for key, value in whole.items():
        if (_name(key) in names and isinstance(value, str)) or _is_chat(key, value):
            return []
    lists = {key: items for key, items in whole.items() if isinstance(items, list) and items}
    named = [key for key in lists if _name(key) in names]
    keys = named or [key for key in lists if isinstance(lists[key][0], dict)] or list(lists)
    if not keys:
        return []
    items = lists[keys[0]]
    if named and not isinstance(items[0], dict):
        keys = [key for key in lists if len(lists[key]) == len(items)]
        items = [{key: lists[key][index] for key in keys} for index in range(len(items))]
    elif len(keys) > 1:
        message = f"{path} has more than one list that could hold the rows: {', '.join(keys)}"
        raise InputError(message, "Keep one of them in the file.")
    used = set(keys)
    if others := [key for key in whole if key not in used]:
        _note(path, f"these keys are not used: {', '.join(others)}")
    return [(f"item {number} of {keys[0]}", item) for number, item in enumerate(items, 1)]


def _is_chat(key: str, value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return _name(key) == "turns" or (isinstance(first, dict) and "role" in first)


def _table_rows(path: Path, text: str, names: Collection[str], hint: str) -> Rows:
    lines = io.StringIO(text).readlines()
    top, delimiter, header = _header(path, lines, names, hint)
    if any(re.search(r"\w", line) and not line.startswith("sep=") for line in lines[:top]):
        _note(path, f"the headings are on line {top + 1}, and what is above them is not used")
    headings = list(map(_name, header))
    header = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
    reader = csv.reader(lines[top + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = top + 2
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                message = f"{len(cells)} cells under {len(header)} headings"
                quote = f"Put a cell that holds {delimiter!r} in double quotes."
                raise InputError(f"{path}, line {line}: {message}", quote)
            is_header = len(cells) == len(header) and list(map(_name, cells)) == headings
            if "".join(cells).strip(_DELIMITERS + " \n\xa0`") and not is_header:
                yield f"line {line}", zip(header, cells, strict=False)
            line = top + 2 + reader.line_num
    except csv.Error as error:
        message = f"{path}, line {line}: a quoted cell does not end properly"
        hint = 'Put the whole cell in quotes, and write a quote inside it as "".'
        raise InputError(message, hint) from error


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
