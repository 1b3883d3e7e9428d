"""Problems, read from the files in which AIME, GPQA, IFEval and their like are published."""

import ast
import hashlib
import json
import os
import re
import string
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from gguf_graft.measure.tasks.instructions import Instruction
from gguf_graft.storage.records import Record, read_records

Kind = Literal["numeric", "choice", "instructions"]

_QUESTION = ("problem", "question", "prompt", "input")
_ANSWER = ("answer", "correct_answer", "final_answer", "answerkey", "answer_key", "target")
_ID = ("id", "key", "record_id", "question_id", "problem_id", "problem_idx", "unique_id")
_CATEGORY = ("category", "high_level_domain", "subject", "domain", "problem_type", "topic", "year")
_HINT = (
    "A row needs `problem` and `answer`; `question`, `choices` and `answer`; GPQA's columns; "
    "or `prompt`, `instruction_id_list` and `kwargs`."
)
_NUMERIC = "{}\n\nWork it out step by step, and give the final answer as \\boxed{{...}}."
_CHOICE = '{}\n\n{}\n\nThink it through, then end with the line "Answer: X", where X is a letter.'


@dataclass(frozen=True)
class Problem:
    id: str
    kind: Kind
    prompt: str
    """All that the model is sent."""
    answer: str = ""
    """A number, or the right letter; two letters if two choices have the same right text."""
    letters: str = ""
    instructions: list[Instruction] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        """The same for the same problem in any file."""
        asked = [self.prompt, self.answer, [(i.id, i.arguments) for i in self.instructions]]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


def read_problems(file: str | os.PathLike[str]) -> list[Problem]:
    """The rows of a JSON Lines, JSON or CSV file. Their columns say what kind each one is."""
    problems = []
    seen: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for number, record in enumerate(read_records(Path(file), _QUESTION, _HINT), 1):
        problem = _problem(record)
        name = str(number if record.get(*_ID) is None else record.get(*_ID)).strip()
        seen[name] += 1  # sets that were joined, such as AIME I and II, repeat their numbers
        category = record.get(*_CATEGORY)
        given = [] if category is None else category if isinstance(category, list) else [category]
        names = [str(item).strip() for item in given]
        names = [spellings.setdefault(text.casefold(), text) for text in names]
        problems.append(
            replace(
                problem,
                id=name if seen[name] == 1 else f"{name} ({seen[name]})",
                categories=names or problem.categories,
            )
        )
    return problems


def _problem(record: Record) -> Problem:
    question = record.get(*_QUESTION)
    if not isinstance(question, str):
        raise record.fault("there is no question, or it is not text", _HINT)
    question = question.strip()
    if "instruction_id_list" in record.fields:
        return _instructions(record, question)
    answer = record.get(*_ANSWER)
    if answer is None or isinstance(answer, bool | list | dict):
        raise record.fault("there is no answer, or it is not one value", _HINT)
    if wrong := _columns(record, r"incorrect_answer_?\d+"):
        # The right answer always comes first in the file. This order is the same on every run.
        choices = sorted(
            [str(answer).strip(), *wrong],
            key=lambda text: hashlib.sha256(json.dumps([question, text]).encode()).digest(),
        )
        return _choice(record, question, choices, choices.index(str(answer).strip()))
    listed = _structure(record, "choices", "options")
    labels = listed.get("label") if isinstance(listed, dict) else None
    texts = listed.get("text") if isinstance(listed, dict) else listed
    if listed is not None and not isinstance(texts, list):
        raise record.fault("the choices are not a list", _HINT)
    if choices := [str(text).strip() for text in texts or _lettered(record)]:
        right = _position(record, answer, choices, labels, is_list=listed is not None)
        return _choice(record, question, choices, right)
    return Problem("", "numeric", _NUMERIC.format(question), _number(record, answer))


def _columns(record: Record, pattern: str) -> list[str]:
    names = sorted(name for name in record.fields if re.fullmatch(pattern, name))
    return [str(record.fields[name]).strip() for name in names]


def _lettered(record: Record) -> list[Any]:
    cells = [record.get(x, f"option_{x}", f"choice_{x}") for x in string.ascii_lowercase[:10]]
    choices = [cell for cell in cells if cell is not None]
    if cells[: len(choices)] != choices:
        raise record.fault("one of the choices is empty", "Fill it in, or move the others up.")
    return choices


def _structure(record: Record, *names: str) -> Any:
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


def _position(record: Record, answer: Any, choices: list[str], labels: Any, is_list: bool) -> int:
    """Which choice `answer` means: by a label, a letter, its text, or an index from 0."""
    text = str(answer).strip()
    if isinstance(labels, list) and text in labels[: len(choices)]:
        return labels.index(text)
    letter = re.fullmatch(r"\(?([A-Za-z])[).]?", text)
    if letter and (index := ord(letter[1].upper()) - ord("A")) < len(choices):
        return index
    is_index = is_list and text.isdecimal() and len(text) < 3 and int(text) < len(choices)
    if is_index and (isinstance(answer, int) or text not in choices):
        return int(text)
    if text in choices and not (is_index and choices.index(text) != int(text)):
        return choices.index(text)
    cause = "could be an index or a choice's text" if is_index else "is none of the choices"
    raise record.fault(f"the answer {text!r} {cause}", "Give the right choice's letter.")


def _choice(record: Record, question: str, choices: list[str], right: int) -> Problem:
    if not 2 <= len(choices) <= len(string.ascii_uppercase):
        raise record.fault(f"there are {len(choices)} choices", "Give 2 to 26.")
    lettered = dict(zip(string.ascii_uppercase, choices, strict=False))
    lines = "\n".join(f"{letter}) {text}" for letter, text in lettered.items())
    answer = "".join(letter for letter, text in lettered.items() if text == choices[right])
    return Problem("", "choice", _CHOICE.format(question, lines), answer, "".join(lettered))


def _number(record: Record, answer: Any) -> str:
    _, marked, text = str(answer).rpartition("####")  # GSM8K puts the working before this mark
    text = text.strip().strip("$").replace("\u2212", "-")
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # of any script
    text = text.replace(",", "") if marked else text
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
        raise record.fault(f"the answer {text[:40]!r} is not a number", _HINT)
    return text


def _instructions(record: Record, prompt: str) -> Problem:
    ids = _structure(record, "instruction_id_list")
    if not isinstance(ids, list) or not ids:
        raise record.fault("instruction_id_list is not a list of instructions", _HINT)
    tables = _structure(record, "kwargs") or [{}] * len(ids)
    if not isinstance(tables, list) or [type(table) for table in tables] != [dict] * len(ids):
        raise record.fault("kwargs does not have one table for each instruction", _HINT)
    try:
        # The Hub's copy lists every argument for every instruction, most of them as null.
        instructions = [
            Instruction(str(name), {k: v for k, v in table.items() if v is not None})
            for name, table in zip(ids, tables, strict=True)
        ]
    except ValueError as error:
        raise record.fault(str(error), "graft checks the 25 instructions of IFEval.") from None
    families = sorted({instruction.id.partition(":")[0] for instruction in instructions})
    return Problem("", "instructions", prompt, instructions=instructions, categories=families)
