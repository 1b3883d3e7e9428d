"""What checks, audits and diagnoses found, and why a check failed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gguf_graft.errors import CheckFailed

REPORT_VERSION = 1

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One observation. `code` is stable, for scripts; `subject` is a file, key or tensor."""

    severity: Severity
    code: str
    subject: str
    message: str


@dataclass(frozen=True)
class Failure:
    code: str
    message: str
    hint: str


def raise_first(failures: Sequence[Failure]) -> None:
    if failures:
        raise CheckFailed("\n".join(failure.message for failure in failures), failures[0].hint)
