"""`--result FILE`, which every measuring command takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gguf_graft.cli import output
from gguf_graft.errors import InputError

if TYPE_CHECKING:
    from gguf_graft.results.files import Measured, Result
    from gguf_graft.results.subject import Subject

ResultOption = Annotated[
    Path | None,
    typer.Option("--result", metavar="FILE", help="Save a JSON result, for `graft report`."),
]
LabelOption = Annotated[
    str | None,
    typer.Option("--label", metavar="TEXT", help="The result's name in tables and charts."),
]


@dataclass(frozen=True)
class Saver:
    """Made before the measurement, so that a bad path is refused before any time is spent."""

    path: Path | None
    label: str | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.path:
            from gguf_graft.results.files import check_result_path

            check_result_path(self.path, self.force)
        elif self.label:
            raise InputError("--label names a saved result", "Add --result FILE.")

    def save(self, kind: str, report: Measured, subject: Callable[[], Subject]) -> None:
        """Save `report`, passed or not. `subject` hashes the model, so it is called only then."""
        from gguf_graft.results.files import result_of

        self.keep(lambda typed: result_of(kind, report, subject(), label=self.label, command=typed))

    def keep(self, result: Callable[[list[str]], Result]) -> None:
        """Save what `result` makes of the command line."""
        if self.path:
            from gguf_graft.results.files import save_result

            save_result(result(output.command_line()), self.path, force=self.force)
            output.note(f"Saved the result in {self.path}")
