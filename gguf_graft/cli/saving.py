"""`--result FILE`, which every measuring command takes, and how such a command ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.errors import InputError

if TYPE_CHECKING:
    from gguf_graft.results.files import Measured

Report = TypeVar("Report", bound="Measured")


@dataclass(frozen=True)
class Saver:
    """Made before the measurement, so that a bad path is refused before any time is spent."""

    result: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a JSON result, for `graft report`.")
    ] = None
    label: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The result's name in tables and charts.")
    ] = None
    force: output.ForceOption = False
    as_json: output.JsonOption = False

    def __post_init__(self) -> None:
        if self.result:
            from gguf_graft.results.files import check_result_path

            check_result_path(self.result, self.force)
        elif self.label:
            raise InputError("--label names a saved result", "Add --result FILE.")

    def finish(
        self,
        kind: str,
        report: Report,
        subject: Callable[[], graft.Subject],
        show: Callable[[Report], None],
    ) -> None:
        """Save `report`, passed or not, and show it."""
        self.keep(
            lambda line: graft.result_of(kind, report, subject(), label=self.label, command=line)
        )
        output.finish(report, show, self.as_json)

    def keep(self, result: Callable[[list[str]], graft.Result]) -> None:
        """Save what `result` makes of the command line."""
        if self.result:
            graft.save_result(result(output.command_line()), self.result, force=self.force)
            output.note(f"Saved the result in {self.result}")
