"""A run's answers, kept in a JSON Lines file that grows by one answer at a time."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import filelock
from pydantic import Field, TypeAdapter

from gguf_graft.errors import InputError, OutputError
from gguf_graft.format.plain import jsonable
from gguf_graft.measure.tasks.problems import Problem
from gguf_graft.results.subject import Subject
from gguf_graft.storage.documents import parse_document
from gguf_graft.storage.writer import write_bytes

ANSWERS_VERSION = 1

_HINT = "`graft eval` writes such a file."

T = TypeVar("T")


@dataclass(frozen=True)
class Sampling:
    """How answers are drawn. None leaves a value to the server."""

    tokens: int = 4096
    seed: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    thinking: bool | None = None


@dataclass(frozen=True)
class Heading:
    """The first line: all that is needed to score the answers without the task file."""

    format: Literal["graft-answers"]
    format_version: int
    tasks: str
    subject: Subject
    sampling: Sampling
    problems: list[Problem]


@dataclass(frozen=True)
class Answer:
    problem: str
    sample: Annotated[int, Field(ge=0)]
    tokens: int | None
    """Thinking included. None if the server does not count them."""
    finish_reason: str
    text: str
    reasoning: str = ""


@dataclass(frozen=True)
class Run:
    heading: Heading
    answers: dict[tuple[str, int], Answer] = field(default_factory=dict)
    size: int = 0
    """The bytes of the file that hold whole lines. A crash may have left half of another."""


def load_run(path: str | os.PathLike[str]) -> Run:
    def parse(shape: TypeAdapter[T], line: bytes, number: int) -> T:
        try:
            return parse_document(line, shape, ANSWERS_VERSION if number == 1 else None, path)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: not saved answers: {error}", _HINT) from None

    try:
        with Path(path).open("rb") as file:
            heading = parse(TypeAdapter(Heading), file.readline(1 << 30), 1)
            answers: dict[tuple[str, int], Answer] = {}
            size, shape = file.tell(), TypeAdapter(Answer)
            for number, line in enumerate(file, 2):
                try:
                    answer = parse(shape, line, number) if line.strip() else None
                except InputError:
                    if line.endswith(b"\n"):
                        raise
                    break
                if answer:
                    answers.setdefault((answer.problem, answer.sample), answer)
                size += len(line)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", _HINT) from None
    return Run(heading, answers, size)


class AnswerLog:
    """A run that is being added to."""

    def __init__(self, path: Path, run: Run) -> None:
        self._path, self.run = path, run
        with path.open("r+b") as file:
            file.truncate(run.size)
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")

    def add(self, answer: Answer) -> None:
        with self._path.open("ab") as file:
            file.write(_line(answer))
            file.flush()
            os.fsync(file.fileno())
        self.run.answers[answer.problem, answer.sample] = answer


@contextmanager
def answer_log(path: Path, heading: Heading) -> Iterator[AnswerLog]:
    """Start a run at `path`, or go on with the one there if it is the same run."""
    lock_path = path.with_name(f".{path.name}.lock")
    if not path.parent.is_dir():
        raise OutputError(f"{path.parent} is not a folder", "Create it, or write elsewhere.")
    try:
        lock = filelock.FileLock(lock_path).acquire(timeout=0)
    except filelock.Timeout:
        raise OutputError(f"another graft is writing {path}", "Wait for it.") from None
    with lock:
        try:
            if not path.exists():
                write_bytes(path, _line(heading))
            run = load_run(path)
            if changed := _change(run.heading, heading):
                raise OutputError(
                    f"{path} holds another run: {changed}",
                    "Name a new file with --answers, or delete that one to start again.",
                )
            yield AnswerLog(path, run)
        finally:
            if os.name == "posix":  # elsewhere the lock removes its own file
                lock_path.unlink(missing_ok=True)


def _change(old: Heading, new: Heading) -> str | None:
    def models(heading: Heading) -> list[str]:
        return [file.sha256 or file.name for file in heading.subject.models]

    def server(heading: Heading) -> object:
        """Without the model's name and the context, which may change between two sittings."""
        flags = re.sub(r"(^|\0)-[mc]\0[^\0]*", "", "\0".join(heading.subject.flags))
        return heading.subject.build, flags, heading.subject.invariant

    for name, value in vars(old.sampling).items():
        if getattr(new.sampling, name) != value:
            return f"it has {name} {value}, not {getattr(new.sampling, name)}"
    if [(p.id, p.key) for p in old.problems] != [(p.id, p.key) for p in new.problems]:
        return "its problems differ"
    if models(old) != models(new):
        return "its model differs"
    return "its build or server settings differ" if server(old) != server(new) else None


def _line(value: object) -> bytes:
    return json.dumps(jsonable(value), ensure_ascii=False).encode() + b"\n"
