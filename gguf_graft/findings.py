"""What checks, audits and diagnoses found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gguf_graft.errors import CheckFailed

REPORT_VERSION = 1

Severity = Literal["error", "warning", "note"]
Health = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """One observation. `code` is stable, for scripts; `subject` is a file, key or tensor."""

    severity: Severity
    code: str
    subject: str
    message: str
    hint: str = ""


@dataclass(frozen=True)
class Item:
    """One row of `graft doctor`, which also lists what is well."""

    subject: str
    health: Health
    found: str
    advice: str = ""


def failed(code: str, message: str, hint: str) -> Finding:
    """Why a check as a whole does not hold."""
    return Finding("error", code, "", message, hint)


def raise_first(failures: Sequence[Finding]) -> None:
    if failures:
        raise CheckFailed("\n".join(failure.message for failure in failures), failures[0].hint)
