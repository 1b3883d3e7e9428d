"""Problems, read from the files in which AIME, GPQA, IFEval and their like are published."""

import hashlib
import json
import os
import string
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from gguf_graft.measure.prompt_files import in_context
from gguf_graft.measure.tasks.cells import numbers, structure
from gguf_graft.measure.tasks.choices import Choices, choices_of, settle
from gguf_graft.measure.tasks.instructions import Instruction
from gguf_graft.storage.records import Record, note_unread, read_records

Kind = Literal["numeric", "choice", "instructions"]

_QUESTION = ("problem", "question", "prompt", "input", "instruction", "query", "sentence")
_ANSWER = ("answer", "correct_answer", "final_answer", "answerkey", "answer_key", "target")
_CHOSEN = ("answer_text", "answer_index", "answer_idx", "correct", "gold", "label")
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
    alternatives: list[str] = field(default_factory=list)
    """Other numbers that count as right."""

    @property
    def key(self) -> str:
        """The same for the same problem in any file."""
        asked: list[object] = [
            self.prompt,
            self.answer,
            [(i.id, i.arguments) for i in self.instructions],
        ]
        asked += self.alternatives
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


def read_problems(file: str | os.PathLike[str]) -> list[Problem]:
    """The rows of a JSON Lines, JSON or CSV file. Their columns say what kind each one is."""
    records = read_records(Path(file), _QUESTION, _HINT)
    rows = [_row(record) for record in records]
    right = iter(settle([row[1] for row in rows if isinstance(row, tuple)]))
    problems: dict[str, Problem] = {}
    seen: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for number, (record, row) in enumerate(zip(records, rows, strict=True), 1):
        problem = row if isinstance(row, Problem) else _choice(*row, next(right))
        name = unique = str(number if record.get(*_ID) is None else record.get(*_ID)).strip()
        while unique in problems:  # sets that were joined, such as AIME I and II, repeat numbers
            seen[name] += 1
            unique = f"{name} ({seen[name] + 1})"
        category = record.get(*_CATEGORY)
        given = [] if category is None else category if isinstance(category, list) else [category]
        names = [str(item).strip() for item in given]
        names = [spellings.setdefault(text.casefold(), text) for text in names]
        problems[unique] = replace(problem, id=unique, categories=names or problem.categories)
    note_unread(records)
    return list(problems.values())


def _row(record: Record) -> Problem | tuple[str, Choices]:
    """A question with choices is no problem yet, since other rows may settle its answer."""
    question = record.get(*_QUESTION)
    if not isinstance(question, str):
        raise record.fault("there is no question, or it is not text", _HINT)
    question = in_context(record, question)
    if "instruction_id_list" in record.fields:
        return _instructions(record, question)
    column = record.find(*_ANSWER, *_CHOSEN) or ""
    answer = record.get(column)
    if isinstance(answer, list) and len(answer) == 1:
        [answer] = answer
    if answer is None or isinstance(answer, bool | list | dict):
        raise record.fault("there is no answer, or it is not one value", _HINT)
    if choices := choices_of(record, question, column, answer):
        return question, choices
    if column in _CHOSEN:
        raise record.fault(f"there is no answer, and no choices for `{column}` to name", _HINT)
    first, *others = numbers(record, answer, _HINT)
    return Problem("", "numeric", _NUMERIC.format(question), first, alternatives=others)


def _choice(question: str, choices: Choices, right: str) -> Problem:
    if not 2 <= len(choices.texts) <= len(string.ascii_uppercase):
        raise choices.record.fault(f"there are {len(choices.texts)} choices", "Give 2 to 26.")
    lettered = dict(zip(string.ascii_uppercase, choices.texts, strict=False))
    lines = "\n".join(f"{letter}) {text}" for letter, text in lettered.items())
    answer = "".join(letter for letter, text in lettered.items() if text == right)
    return Problem("", "choice", _CHOICE.format(question, lines), answer, "".join(lettered))


def _instructions(record: Record, prompt: str) -> Problem:
    ids = structure(record, "instruction_id_list")
    if not isinstance(ids, list) or not ids:
        raise record.fault("instruction_id_list is not a list of instructions", _HINT)
    tables = structure(record, "kwargs") or [{}] * len(ids)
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
