"""A row's choices, and which of them its answer means."""

import hashlib
import json
import re
import string
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gguf_graft.measure.tasks.cells import structure
from gguf_graft.storage.records import Record

_LETTERS = string.ascii_lowercase
_WRONG = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)_?\d+")
_COLUMN = re.compile(r"(?:(?:option|choice|answer)_?)?([a-r])|(?:option|choice|ending)_?(\d\d?)")
_LETTER = re.compile(r"\(?([A-Za-z])(?:[).]?|[).:]\s*(.+))", re.DOTALL)
_POINTERS = ("answerkey", "answer_key", "answer_index", "answer_idx")  # never the choice's text
_SPELLED = "answer_text"  # never anything else
_LABEL, _TEXT, _FROM_0, _FROM_1 = (
    "a choice's label",
    "a choice's text",
    "an index",
    "an index from 1",
)
_HINT = "Give the right choice's letter."


@dataclass(frozen=True)
class Choices:
    record: Record
    texts: list[str]
    answer: str
    readings: dict[str, str]
    """Each way in which the answer can be taken, and the text of the choice that it then means."""
    is_list: bool = False


def choices_of(record: Record, question: str, column: str, answer: Any) -> Choices | None:
    """None for a row that has no choices. Its `answer` comes from `column`."""
    answer = str(answer).strip()
    wrong = [record.get(name) for name in record.fields if _WRONG.fullmatch(name)]
    wrong = wrong or structure(record, "incorrect_answers", "distractors")
    if wrong:
        # The right answer always comes first in the file. This order is the same on every run.
        texts = sorted(
            [answer, *_texts(record, wrong)],
            key=lambda text: hashlib.sha256(json.dumps([question, text]).encode()).digest(),
        )
        return Choices(record, texts, answer, {})
    labels, listed = _listed(record)
    if not listed:
        labels, listed = _columns(record)
    if not (texts := _texts(record, listed)):
        return None
    readings = _readings(answer, texts, labels)
    if column == _SPELLED:
        readings = {way: text for way, text in readings.items() if way == _TEXT}
    elif column in _POINTERS and len(readings) > 1:
        readings.pop(_TEXT, None)
    if not readings:
        raise record.fault(f"the answer {answer[:40]!r} is none of the choices", _HINT)
    return Choices(record, texts, answer, readings, is_list=not labels)


def settle(rows: Sequence[Choices]) -> list[str]:
    """The text of each row's right choice. A way of reading that fits every row rules."""
    fitting = [set(row.readings) for row in rows if row.readings]
    shared = set.intersection(*fitting) if fitting else set()
    taken = [_ways(row, shared) if row.readings else set() for row in rows]
    if {_FROM_0} in taken and not any(row.answer in ("0", "0.0") for row in rows):
        message = "no answer shows whether the choices count from 0 or 1, so they count from 0"
        warnings.warn(f"{rows[0].record.path}: {message}", stacklevel=1)
    return [
        r.readings[min(ways)] if ways else r.answer for r, ways in zip(rows, taken, strict=True)
    ]


def _ways(row: Choices, shared: set[str]) -> set[str]:
    """The readings of this row that stand. They all mean the same choice."""
    ways = shared or set(row.readings)
    if _LABEL in ways:
        ways = ways - {_FROM_0, _FROM_1}
    elif not shared or _TEXT in ways or (row.is_list and _FROM_0 in ways):
        ways = ways - {_FROM_1}  # it takes a whole file to show that
    if not ways:
        cause = f"the answer {row.answer!r} counts from 1, and those of other rows do not"
        raise row.record.fault(cause, _HINT)
    meant = {way: text for way, text in row.readings.items() if way in ways}
    if len(set(meant.values())) > 1:
        texts = " or ".join(repr(text[:40]) for text in meant.values())
        raise row.record.fault(
            f"the answer {row.answer!r} is ambiguous: as {' or '.join(meant)}, it means {texts}",
            f"Give letters in a column called answer_key, or texts in one called {_SPELLED}.",
        )
    return ways


def _readings(answer: str, texts: list[str], labels: list[str]) -> dict[str, str]:
    places = {}
    bare = re.sub(r"(?<=\d)\.0$", "", answer).casefold()  # as pandas writes a whole number
    letters = labels if "".join(labels).isalpha() else list(_LETTERS)
    if bare in labels:
        places[_LABEL] = labels.index(bare)
    elif (letter := _LETTER.fullmatch(answer)) and letter[1].lower() in letters:
        place = letters.index(letter[1].lower())
        if letter[2] in (None, *texts[place : place + 1]):
            places[_LABEL] = place
    if re.fullmatch(r"\d\d?", bare):
        places |= {_FROM_0: int(bare), _FROM_1: int(bare) - 1}
    readings = {way: texts[place] for way, place in places.items() if 0 <= place < len(texts)}
    alike = {text for text in texts if text.casefold().removesuffix(".0") == bare}
    if answer in texts:
        readings[_TEXT] = answer
    elif len(alike) == 1 and _LABEL not in readings:
        readings[_TEXT] = alike.pop()
    return readings


def _texts(record: Record, values: Any) -> list[str]:
    if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
        raise record.fault("the choices are not a list of texts", 'Write them like ["one", "two"].')
    while values and values[-1] is None:  # the Hub pads each row to the longest
        values.pop()
    if None in values:
        raise record.fault("one of the choices is empty", "Fill it in, or move the others up.")
    return [str(value).strip() for value in values]


def _listed(record: Record) -> tuple[list[str], Any]:
    """The labels, if there are any, and the choices that one column holds."""
    listed = structure(record, "choices", "options", "answer_choices", "endings")
    labels: Any = []
    if isinstance(listed, dict) and "text" in listed:
        labels, listed = listed.get("label"), listed["text"]
    elif isinstance(listed, dict):
        labels = sorted(listed, key=lambda label: (len(label), label.casefold()))
        listed = [listed[label] for label in labels]
    elif isinstance(listed, list) and all(isinstance(x, dict) and "text" in x for x in listed):
        labels, listed = [x["label"] for x in listed if "label" in x], [x["text"] for x in listed]
    labels = labels if isinstance(labels, list) else []
    return [str(label).strip(" ().").casefold() for label in labels], listed


def _columns(record: Record) -> tuple[list[str], list[Any]]:
    """The same, from `A`, `B` and so on, or from `option1`, `option2` and so on."""
    found = [match for name in record.fields if (match := _COLUMN.fullmatch(name))]
    numbered = {str(int(match[2])): match[0] for match in found if match[2]}
    names = numbered or {match[1]: match[0] for match in found}
    series = [str(n) for n in range("0" not in names, 100)] if numbered else _LETTERS
    labels = list(takewhile(names.__contains__, series))
    # A lone `n` or `k` is some other column, but a `C` without a `B` follows an empty cell.
    if any(numbered or label < "k" or names[label] != label for label in names.keys() - labels):
        raise record.fault("one of the choices is empty", "Fill it in, or move the others up.")
    return labels, [record.get(names[label]) for label in labels]
