"""A run's answers, kept in a JSON Lines file that grows by one answer at a time."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, TypeVar

import filelock
from pydantic import Field, TypeAdapter

from gguf_graft.errors import InputError, OutputError
from gguf_graft.format.plain import jsonable
from gguf_graft.measure.tasks.problems import Problem
from gguf_graft.results.subject import Subject
from gguf_graft.storage.documents import check_size, parse_document, read_text, reading
from gguf_graft.storage.writer import write_bytes

ANSWERS_VERSION = 2
LARGEST_FILE = 2 << 30
LONGEST_LINE = 256 << 20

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
    """The bytes of the file that hold whole lines. A crash may have left half of another.

    It is 0 for a file that another program has saved in its own way."""


def version_for(problems: list[Problem]) -> int:
    """The oldest format that holds them, so that an older graft reads what it can score."""
    return 2 if any(problem.alternatives for problem in problems) else 1


def load_run(path: str | os.PathLike[str]) -> Run:
    """graft's own bytes are read a line at a time, since they may end within a character."""
    source = Path(path)
    with reading(path, _HINT):
        check_size(path, source.stat().st_size, LARGEST_FILE, _HINT)
        with source.open("rb") as file:
            if file.peek(2).startswith(b'{"'):
                return _read_run(file, path)
        return replace(_read_run(io.BytesIO(read_text(source, _HINT).encode()), path), size=0)


def _read_run(file: BinaryIO, path: object) -> Run:
    def read_line(number: int) -> bytes:
        line = file.readline(LONGEST_LINE + 1)
        check_size(f"{path}, line {number}", len(line), LONGEST_LINE, _HINT)
        return line

    def parse(shape: TypeAdapter[T], line: bytes, number: int) -> T:
        try:
            return parse_document(line, shape, ANSWERS_VERSION if number == 1 else None, path)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: not saved answers: {error}", _HINT) from None

    line = read_line(1)
    heading = parse(TypeAdapter(Heading), line, 1)
    answers: dict[tuple[str, int], Answer] = {}
    size, shape, number = len(line), TypeAdapter(Answer), 1
    while line := read_line(number := number + 1):
        try:
            answer = parse(shape, line, number) if line.strip() else None
        except InputError:
            if line.endswith(b"\n"):
                raise
            break
        if answer:
            answers.setdefault((answer.problem, answer.sample), answer)
        size += len(line)
    return Run(heading, answers, size)


class AnswerLog:
    """A run that is being added to."""

    def __init__(self, path: Path, run: Run) -> None:
        self._path, self.run = path, run
        if not run.size:
            lines = map(_line, (run.heading, *run.answers.values()))
            write_bytes(path, b"".join(lines), force=True)
            return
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
                line = _line(heading)
                check_size("the set of problems", len(line), LONGEST_LINE, "Split the task file.")
                write_bytes(path, line)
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
