"""Results as Markdown. Every number here is read from a result, and none is worked out anew."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from gguf_graft.results.files import Figure, Metric, Point
from gguf_graft.results.markdown import code, escaped, link, number, table
from gguf_graft.results.series import METRICS, Entry, Line, lines_of

_VERDICTS = {True: "passed", False: "**FAILED**", None: "-"}
_HASH_SHOWN = 12


def sections(entries: Sequence[Entry], charts: Mapping[Metric, str], level: int) -> Iterator[str]:
    """Blocks of Markdown, under headings of this `level`. `charts` has the images' paths."""
    mark = "#" * level
    for kind in dict.fromkeys(entry.result.kind for entry in entries):
        if figures := _figures([entry for entry in entries if entry.result.kind == kind]):
            yield from (f"{mark} {escaped(kind.capitalize())}", figures)
    if any(figure.error is not None for entry in entries for figure in entry.result.figures):
        yield "The number after ± is one standard error."
    for metric, lines in lines_of(entries).items():
        axes = METRICS[metric]
        yield from (f"{mark} {axes.title}", f"!{link(axes.title, charts[metric])}")
        yield f"In {axes.y}. Where there are several samples: the median, then their range."
        yield _curves(axes.x, lines)
    yield f"{mark} How each was measured"
    yield table(["Result", "Model", "Build", "Hardware", "Command"], map(_origin, entries))


def _figures(entries: Sequence[Entry]) -> str | None:
    columns = [{(f.name, f.unit): f for f in entry.result.figures} for entry in entries]
    rows = [
        [escaped(f"{name} ({unit})" if unit else name)]
        + [_figure(column.get((name, unit))) for column in columns]
        for name, unit in dict.fromkeys(key for column in columns for key in column)
    ]
    if any(entry.result.passed is not None for entry in entries):
        rows.insert(0, ["verdict", *(_VERDICTS[entry.result.passed] for entry in entries)])
    headings = ["", *(link(entry.label, entry.path) for entry in entries)]
    return table(headings, rows, numbers=True) if rows else None


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return number(None)
    shown = number(figure.value)
    if figure.error is not None:
        shown += f" ± {number(float(f'{figure.error:.2g}'))}"
    if figure.target:
        shown += f" ({'met' if figure.met else '**missed**'}: {escaped(figure.target)})"
    return shown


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
