"""What commands print: results on stdout, progress and errors on stderr, file text made inert."""

from __future__ import annotations

import io
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer

from gguf_graft.findings import Finding, raise_first
from gguf_graft.format.plain import UNPRINTABLE, jsonable, spelled

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
INPUT_HELP = "A path, a recipe, hf://OWNER/REPO:QUANT, a link, or a name from `graft list`."

_SEVERAL_LINES = ("Ambiguous", "BuildError", "CheckFailed", "ServerError")
_LOG_INTERVAL = 10.0

Report = TypeVar("Report")

_json_printed = False
_arguments: Sequence[str] | None = None


def begin(arguments: Sequence[str] | None = None) -> None:
    """Prepare for one command: a stream that cannot encode a character escapes it."""
    global _json_printed, _arguments
    _json_printed, _arguments = False, arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # On Windows, a pipe would otherwise get a code page that lacks most letters.
            encoding = "utf-8" if sys.platform == "win32" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def command_line() -> list[str]:
    """The running command, as it was typed."""
    return ["graft", *(sys.argv[1:] if _arguments is None else _arguments)]


def safe(text: object) -> str:
    """`text` on one line, with everything that a terminal would act on spelled out."""
    return UNPRINTABLE.sub(spelled, str(text))


def inert(text: str) -> str:
    """The same, but with its line breaks and tabs."""
    return UNPRINTABLE.sub(lambda found: found[0] if found[0] in "\n\t" else spelled(found), text)


def text(piece: str) -> None:
    """Print a part of a result, such as a model's reply, and add nothing."""
    print(inert(piece), end="", flush=True)


def line(text: object = "") -> None:
    """Print one line of a result."""
    print(safe(text), flush=True)


def block(text: str, indent: str = "") -> None:
    """Print several lines of a result, such as a model's reply."""
    for part in text.expandtabs(4).split("\n"):
        line(indent + part)


def note(text: object) -> None:
    """Print one line that is not part of the result."""
    print(safe(text), file=sys.stderr, flush=True)


def findings(found: Iterable[Finding], *, are_result: bool = False) -> None:
    """Print findings: on stdout where they are what was asked for, otherwise on stderr."""
    for finding in found:
        (line if are_result else note)(f"{finding.severity}: {finding.message}")


def table(rows: Iterable[Sequence[object]], align: str = "") -> None:
    """Print aligned columns; `align` holds `<` or `>` for each, and defaults to `<`."""
    cells = [[safe(cell) for cell in row] for row in rows]
    columns = range(max(map(len, cells), default=0))
    widths = [max(len(row[i]) for row in cells if i < len(row)) for i in columns]
    sides = align.ljust(len(widths), "<")
    for row in cells:
        line("  ".join(f"{cell:{sides[i]}{widths[i]}}" for i, cell in enumerate(row)).rstrip())


def size(count: float) -> str:
    """A byte count in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def print_json(result: object) -> None:
    """Print the command's one JSON object."""
    global _json_printed
    _json_printed = True
    print(json.dumps(jsonable(result), indent=2), flush=True)


def finish(report: Report, show: Callable[[Report], None], as_json: bool) -> None:
    """Print the whole report, and only then fail if it did."""
    (print_json if as_json else show)(report)
    raise_first(getattr(report, "failures", []))


def print_error(kind: str, message: str, hint: str, as_json: bool) -> None:
    """Print a cause and a hint; under --json also as the one object, unless that is out."""
    # Only these list several failures or quote a log; elsewhere a newline came from a file.
    first, *rest = message.split("\n") if kind in _SEVERAL_LINES else [message]
    note(f"error: {first}")
    for more in rest:
        note(f"  {more}")
    if hint:
        note(f"hint: {hint}")
    if as_json and not _json_printed:
        print_json({"error": {"kind": kind, "message": message, "hint": hint}})


@contextmanager
def progress(label: str, *, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`: a bar on a terminal, otherwise a line every ten seconds."""
    if not sys.stderr.isatty():
        began = last = time.monotonic()
        first: int | None = None  # a resumed job does not begin at 0

        def log(done: int, total: int) -> None:
            nonlocal first, last
            first = done if first is None else first
            if time.monotonic() - last >= _LOG_INTERVAL:
                last = time.monotonic()
                amounts = (size(done), size(total)) if in_bytes else (done, total)
                text = "{}: {} of {}".format(label, *amounts)
                if first < done < total:
                    rate = (done - first) / (last - began)
                    text += f", {size(rate)}/s" * in_bytes
                    text += f", {duration((total - done) / rate)} left"
                note(text)

        yield log
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
        bars.TransferSpeedColumn() if in_bytes else bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    # A step of a build can take minutes, so its pace is judged over a long while.
    period = 30 if in_bytes else 3600
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=period,
    ) as bar:
        task = bar.add_task(safe(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
