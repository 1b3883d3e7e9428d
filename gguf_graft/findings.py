"""The one shape in which checks, audits and diagnoses say what they found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One observation. `code` is stable, for scripts; `subject` is a file, key or tensor."""

    severity: Severity
    code: str
    subject: str
    message: str
