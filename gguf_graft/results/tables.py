"""Results as Markdown: a section for each kind, a row for each model."""

import shlex
from collections.abc import Hashable, Iterator, Mapping, Sequence

from gguf_graft.results import fidelity
from gguf_graft.results.files import Metric, Point
from gguf_graft.results.markdown import code, escaped, link, number, table
from gguf_graft.results.series import METRICS, Entry, Line, lines_of
from gguf_graft.results.summaries import KINDS, Row, figures_row, rows_of, verdict

_HASH_SHOWN = 12


def sections(
    entries: Sequence[Entry],
    charts: Mapping[Metric, str],
    plots: Mapping[Hashable, str],
    level: int,
) -> Iterator[str]:
    """Blocks of Markdown, under headings of this `level`.

    `charts` has the paths of the curves' images, and `plots` those of fidelity's comparisons.
    """
    mark = "#" * level
    for kind in dict.fromkeys([*KINDS, *(entry.result.kind for entry in entries)]):
        chosen = [entry for entry in entries if entry.result.kind == kind]
        if chosen and kind in KINDS:
            yield from (f"{mark} {KINDS[kind].title}", KINDS[kind].meaning)
            yield from _measurement(chosen, plots)
        elif figures := _benchmark(chosen):
            yield from (f"{mark} {escaped(kind.capitalize())}", figures)
    for metric, lines in lines_of(entries).items():
        axes = METRICS[metric]
        yield from (f"{mark} {axes.title}", f"!{link(axes.title, charts[metric])}")
        yield f"In {axes.y}. Where there are several samples: the median, then their range."
        yield _curves(axes.x, lines)
    yield f"{mark} How each was measured"
    yield table(["Result", "Model", "Build", "Hardware", "Command"], map(_origin, entries))


def _measurement(entries: Sequence[Entry], plots: Mapping[Hashable, str]) -> Iterator[str]:
    for key, points in fidelity.comparisons(entries).items():
        yield _models(
            [(link(p.name, entry.path), p.cells | verdict(p.passed)) for entry, p in points]
        )
        yield escaped(points[0][1].basis)
        if key in plots:
            yield f"!{link(fidelity.CHART, plots[key])}"
    others = [entry for entry in entries if not fidelity.points_of(entry)]
    if rows := [(link(e.label, e.path), row) for e in others for row in rows_of(e.result)]:
        yield _models(rows)


def _models(rows: Sequence[tuple[str, Row]]) -> str:
    """A column that no row fills is left out."""
    headings = dict.fromkeys(heading for _, row in rows for heading in row)
    filled = [heading for heading in headings if any(row.get(heading) for _, row in rows)]
    filled.sort(key=lambda heading: heading == "Verdict")
    cells = ([name, *(row.get(heading) or "-" for heading in filled)] for name, row in rows)
    return table(["Model", *filled], cells, numbers=True)


def _benchmark(entries: Sequence[Entry]) -> str | None:
    """Of a kind that is not a command's. It may have dozens of figures, so those are the rows."""
    columns = [verdict(entry.result.passed) | figures_row(entry.result) for entry in entries]
    names = dict.fromkeys(name for column in columns for name in column if column[name])
    rows = [[name, *(column.get(name) or "-" for column in columns)] for name in names]
    headings = ["", *(link(entry.label, entry.path) for entry in entries)]
    return table(headings, rows, numbers=True) if rows else None


def _curves(x_name: str, lines: Sequence[Line]) -> str:
    columns = [{point.x: point for point in line.points} for line in lines]
    rows = [
        [number(x), *(_point(column.get(x)) for column in columns)]
        for x in sorted({x for column in columns for x in column})
    ]
    headings = [x_name, *(link(line.name, line.entry.path) for line in lines)]
    return table(headings, rows, numbers=True)


def _point(point: Point | None) -> str:
    if point is None or len(point.samples) == 1:
        return number(point.median if point else None)
    return f"{number(point.median)} ({number(min(point.samples))} to {number(max(point.samples))})"


def _origin(entry: Entry) -> list[str]:
    result, subject = entry.result, entry.result.subject
    models = [
        f"{f'{escaped(file.role)}: ' * (file.role != 'model')}{escaped(file.name)} "
        + (code(file.sha256[:_HASH_SHOWN]) if file.sha256 else "(not hashed)")
        for file in subject.models
    ]
    build = escaped(subject.build.label) if subject.build else "-"
    return [
        link(f"{result.kind}: {entry.label}", entry.path),
        "; ".join(models) or "-",
        build + ", not batch-invariant" * (subject.invariant is False),
        escaped(entry.hardware) if subject.hardware else "-",
        code(shlex.join(result.command)) if result.command else "-",
    ]
