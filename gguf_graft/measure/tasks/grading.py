"""Whether one answer is right."""

import importlib
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from gguf_graft.errors import InputError
from gguf_graft.extras import require_extra
from gguf_graft.measure.tasks.answers import Answer
from gguf_graft.measure.tasks.problems import Problem

Outcome = Literal["correct", "wrong", "unreadable", "empty", "cut_off"]

_LIBRARIES = {"numeric": ["math_verify"], "choice": [], "instructions": ["langdetect", "nltk"]}
_SECONDS = 10  # for SymPy, which an answer such as 9^9^9 would keep busy for ever
_DRESSING = r"(?:[\s*_$:({\[]|\\(?:boxed|text|textbf|mathrm|mathbf)\b|\\\(){0,200}"
_STATED = re.compile(
    r"(?:(?i:answer|(?:correct|right|best|final) (?:choice|option))"
    rf"[*_]*(?:\s+(?i:is)\b|\s*:)|(?=\\boxed)){_DRESSING}"
    rf"(?:(?i:option|choice)\s+\(?)?([A-Z])(?![\w'])(?![*)]*\s*(?:or|and|/)\s*[*(]*[A-Z]\b)"
)
_WORD = re.compile(r"[AI] [a-z]")  # the article or the pronoun, not a choice
_ALONE = re.compile(rf"{_DRESSING}([A-Z])(?:[*_]*[).:\]][^\n]*|[\s*_$}}]*)")


@dataclass(frozen=True)
class Grade:
    outcome: Outcome
    strict: tuple[bool, ...] = ()
    loose: tuple[bool, ...] = ()
    """For each instruction, whether it was followed."""


def check_libraries(problems: Iterable[Problem]) -> None:
    modules = {name for problem in problems for name in _LIBRARIES[problem.kind]}
    require_extra("eval", "scoring these problems", *sorted(modules))


def check_answers(problems: Iterable[Problem]) -> None:
    """Refuse an expected answer that is no formula, against which every reply would be wrong."""
    for problem in problems:
        for answer in (problem.answer, *problem.alternatives):
            is_formula = problem.kind == "numeric" and not answer.isdecimal()
            if is_formula and all(isinstance(part, str) for part in _expected(answer)):
                message = f"problem {problem.id}: the answer {answer[:40]!r} cannot be scored"
                raise InputError(message, "Write it as a number, or as LaTeX such as \\frac{1}{2}.")


def grade(problem: Problem, answer: Answer, tokens: int | None = None) -> Grade:
    """With `tokens`, as if that had been the limit. An unfinished answer is never right."""
    _, closed, text = answer.text.rpartition("</think>")
    text = "" if not closed and text.lstrip().startswith("<think>") else text.strip()
    unmet = (False,) * len(problem.instructions)
    if answer.finish_reason == "length" or (tokens and (answer.tokens or 0) > tokens):
        return Grade("cut_off", unmet, unmet)
    if not text:
        return Grade("empty", unmet, unmet)
    if problem.kind == "instructions":
        strict = tuple(instruction.is_followed(text) for instruction in problem.instructions)
        loose = tuple(instruction.is_loosely_followed(text) for instruction in problem.instructions)
        return Grade("correct" if all(strict) else "wrong", strict, loose)
    right = (_is_right_choice if problem.kind == "choice" else _is_right_number)(problem, text)
    return Grade("unreadable" if right is None else "correct" if right else "wrong")


def _is_right_choice(problem: Problem, text: str) -> bool | None:
    """The last letter that is stated as the answer; or a reply that is only one choice."""
    stated = [found[1] for found in _STATED.finditer(text) if not _WORD.match(text, found.start(1))]
    if not stated and (alone := _ALONE.fullmatch(text)):
        stated = [alone[1]]
    if not stated or stated[-1] not in problem.letters:
        return None
    return stated[-1] in problem.answer


def _is_right_number(problem: Problem, text: str) -> bool | None:
    library: Any = importlib.import_module("math_verify")
    last_box = text.rfind("\\boxed")
    found = library.parse(text[max(last_box, 0) :], parsing_timeout=_patience())
    if not found:
        return None
    return any(
        library.verify(_expected(answer), found, timeout_seconds=_patience())
        for answer in (problem.answer, *problem.alternatives)
    )


def _expected(answer: str) -> list[Any]:
    """SymPy's reading of the whole answer, if it has one, and then its spelling."""
    library: Any = importlib.import_module("math_verify")
    whole = [library.LatexExtractionConfig()]
    return list(library.parse(f"${answer}$", whole, parsing_timeout=_patience()))


def _patience() -> int | None:
    """The library's time limit is an alarm signal, which only the main thread can set."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
