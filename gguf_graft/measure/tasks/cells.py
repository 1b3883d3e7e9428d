"""The values in a task file's cells that are more than text: lists, and numeric answers."""

import ast
import json
import re
import warnings
from typing import Any

from gguf_graft.storage.records import Record

_LONGEST_ANSWER = 2000
_NUMBER = r"\$?[-+]?\d+(?:\.\d+)?\$?"
_EITHER = re.compile(rf"(?i)(?:either )?({_NUMBER}(?:(?:, |,? or ){_NUMBER})*,? or {_NUMBER})")
_BOTH = re.compile(
    r"(?i)(.+ or .+) \((?:both|either|all|any)\b[^\d()]*(?:accept|correct)[^\d()]*\)"
)
_ALSO = re.compile(rf"(?i)({_NUMBER}) \((?=or |.*also accepted)[a-z: ]*({_NUMBER})[a-z ]*\)")


def structure(record: Record, *names: str) -> Any:
    """A list or a table. In a CSV cell, it is written as JSON or as Python prints it."""
    value = record.get(*names)
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    if not re.search(r"""['"]\s+['"]""", value):  # as numpy prints; Python would join the strings
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
    raise record.fault(f"{names[0]} is not a list", 'Write it like ["one", "two"].')


def numbers(record: Record, answer: Any, hint: str) -> list[str]:
    """The answers that count: one, or several as in "080 or 081 (both were accepted)"."""
    _, marked, text = str(answer).rpartition("####")  # GSM8K puts the working before this mark
    text = text.replace(",", "") if marked else text
    if len(text) > _LONGEST_ANSWER:
        raise record.fault(f"the answer {text[:40]!r} is not a number", hint)
    words = " ".join(text.split()).removesuffix(".")
    parts = [text]
    if found := _ALSO.fullmatch(words):
        parts = list(found.groups())
    elif found := _BOTH.fullmatch(words) or _EITHER.fullmatch(words):
        parts = re.split(r"(?i),? or |(?<=\d), (?=\d+,? )", found[1])
        if found.re is _EITHER:
            message = f"{record.path}, {record.place}: any one of {words!r} counts as right"
            warnings.warn(message, stacklevel=1)
    return [_number(record, part, hint) for part in parts]


def _number(record: Record, text: str, hint: str) -> str:
    text = text.strip().strip("$").replace("\u2212", "-")
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # of any script
    if re.fullmatch(r"\([\d.]+\)|[\d.]+-", text):
        hint = "Write a negative number as -3, and any other without brackets."
        raise record.fault(f"the answer {text!r} could be read in more than one way", hint)
    if plain := re.fullmatch(r"\+?(-?)0*(\d+)(?:\.0*)?", text):
        return plain[1] + plain[2]
    if re.fullmatch(r"[-+]?\d+(?:[,'\s]\d+)+(?:\.\d+)?|[-+]?\d+(?:\.\d{3})+[,.]\d+", text):
        hint = "Write numbers with a decimal point and no separators, as in 1234.5."
        raise record.fault(f"the answer {text!r} could be read in more than one way", hint)
    if power := re.fullmatch(r"([-+]?[\d.]+)[eE]\+?(-?\d+)", text):
        return f"{power[1]} \\times 10^{{{int(power[2])}}}"
    if not re.search(r"\d|\\[a-z]", text) or re.search(r"(?<![\\A-Za-z{])[A-Za-z]{3}", text):
        raise record.fault(f"the answer {text[:40]!r} is not a number", hint)
    return text
