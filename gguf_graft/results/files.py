"""The one file in which every measurement is saved: figures, raw samples, and what they are of."""

import json
import os
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, TypeAdapter

from gguf_graft import __version__
from gguf_graft.errors import InputError, OutputError
from gguf_graft.format.plain import jsonable
from gguf_graft.results.privacy import public_values, public_words, secrets_in
from gguf_graft.results.subject import ModelFile, Subject
from gguf_graft.storage.documents import encode_json, parse_json, read_document, read_text
from gguf_graft.storage.staging import check_target
from gguf_graft.storage.writer import write_bytes

RESULT_VERSION = 1

OTHER_SHAPE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What reading a result's `data` raises, if that is not the report of its kind."""

_HINT = "A measuring command saves one with --result FILE."

Metric = Literal["decode", "prefill", "first_token", "batch_cost"]
"""Tokens a second (the first two) or milliseconds by depth; single steps by batch width."""

Finite = Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Figure:
    """One headline number. A share has the unit `%`, and runs from 0 to 100."""

    name: str
    value: int | float | None
    unit: str = ""
    error: float | None = None
    """One standard error."""
    target: str | None = None
    """What a benchmark asks of the value, as in `>= 1.5`."""
    met: bool | None = None


@dataclass(frozen=True)
class Point:
    x: int
    samples: Annotated[list[Finite], Field(min_length=1)]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Curve:
    """A line for a chart. `variant` tells apart the lines of one result, as in `draft 2`."""

    metric: Metric
    points: list[Point]
    variant: str = ""


class Measured(Protocol):
    """A report, which is a dataclass. It may also have `curves()` and `passed`."""

    def figures(self) -> Sequence[Figure]: ...


@dataclass(frozen=True)
class Result:
    format: Literal["graft-result"]
    format_version: int
    kind: str
    """What was measured, usually the command's name."""
    label: str
    """Names this result in tables and charts."""
    created: str
    graft_version: str
    command: list[str]
    subject: Subject
    passed: bool | None = None
    """None for a measurement that is not a check."""
    figures: list[Figure] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    data: Any = None
    """The whole report, raw samples included."""

    def is_of(self, files: Sequence[ModelFile]) -> bool:
        """Whether the model among `files` is, by its hash, one that was measured."""
        measured, wanted = (
            {file.sha256 for file in side if file.role == "model"}
            for side in (self.subject.models, files)
        )
        return wanted <= measured and bool(wanted) and all(wanted)


def make_result(
    kind: str,
    subject: Subject,
    *,
    figures: Sequence[Figure] = (),
    curves: Sequence[Curve] = (),
    data: object = None,
    passed: bool | None = None,
    label: str | None = None,
    command: Sequence[str] = (),
) -> Result:
    """A result that holds no key and none of this machine's folders."""
    result = Result(
        format="graft-result",
        format_version=RESULT_VERSION,
        kind=kind,
        label=label or next((file.name.removesuffix(".gguf") for file in subject.models), kind),
        created=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        graft_version=__version__,
        command=public_words(command),
        subject=subject,
        passed=passed,
        figures=list(figures),
        curves=[curve for curve in curves if curve.points],
        data=data,
    )
    return TypeAdapter(Result).validate_python(public_values(jsonable(result), secrets_in(command)))


def result_of(
    kind: str,
    report: Measured,
    subject: Subject,
    *,
    label: str | None = None,
    command: Sequence[str] = (),
) -> Result:
    """The result of one of graft's own reports."""
    return make_result(
        kind,
        subject,
        figures=report.figures(),
        curves=getattr(report, "curves", tuple)(),
        data=report,
        passed=getattr(report, "passed", False if getattr(report, "failures", ()) else None),
        label=label,
        command=command,
    )


def check_result_path(path: Path, force: bool = False) -> None:
    """Refuse a place where no result can go. Even `force` replaces only another result."""
    check_target(path, [], force)
    if path.suffix.lower() == ".gguf":
        raise OutputError(f"{path} is a model's name", "A result is JSON: name it like probe.json.")
    if path.is_file() and path.stat().st_size:
        with suppress(InputError):
            if is_result(path):
                return
        hint = "Name another file, or delete that one yourself."
        raise OutputError(f"{path} exists, and is not a result", hint)


def is_result(path: Path) -> bool:
    """A damaged one is known by how it begins. Raises InputError for what is not text."""
    text = read_text(path, _HINT)
    try:
        return '"graft-result"' in text and json.loads(text)["format"] == "graft-result"
    except (ValueError, LookupError, TypeError, RecursionError):
        return '"graft-result"' in text[:256]


def save_result(result: Result, path: str | os.PathLike[str], *, force: bool = False) -> None:
    check_result_path(Path(path), force)
    write_bytes(Path(path), encode_json(result), force=force)


def load_result(path: str | os.PathLike[str]) -> Result:
    return read_document(
        Path(path), parse_json, Result, kind="a result", version=RESULT_VERSION, hint=_HINT
    )
