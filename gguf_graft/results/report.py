"""From result files to a folder with a page of tables and its charts."""

import re
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.errors import InputError, OutputError
from gguf_graft.results.fidelity import comparisons
from gguf_graft.results.files import Metric, Result, is_result, load_result
from gguf_graft.results.series import METRICS, entries_of, lines_of
from gguf_graft.results.tables import sections
from gguf_graft.storage.documents import encode_json
from gguf_graft.storage.plan import Plan
from gguf_graft.storage.source import Location
from gguf_graft.storage.writer import write

PAGE = "report.md"
OVERVIEW = "overview.svg"
COPIES = "report-data/"

_HEADLINE: tuple[Metric, ...] = ("decode", "batch_cost")


@dataclass(frozen=True)
class ReportFiles:
    page: Path
    charts: list[Path]
    markdown: str


def report(results: Iterable[Location], folder: Location, *, force: bool = False) -> ReportFiles:
    """Write the tables and charts of `results`, which are files or folders of them, to `folder`.

    Results from outside the folder are copied into it, so that no link leaves it.
    """
    found, place = read_results(results), Path(folder)
    if place.exists() and not place.is_dir():
        raise OutputError(f"{place} is not a folder", "Give --out a folder.")
    home = place.resolve()
    inside = {
        path: path.resolve().relative_to(home).as_posix()
        for path in found
        if path.resolve().is_relative_to(home)
    }
    linked: dict[str, Result] = {}
    for path, result in found.items():
        linked[inside.get(path) or free_name(COPIES, path.stem, [*linked, *inside.values()])] = (
            result
        )
    blocks, charts = render(linked, level=2)
    markdown = "\n\n".join(["# Results", *blocks]) + "\n"
    copies = {name: encode_json(linked[name]) for name in linked if name not in inside.values()}
    files = {PAGE: markdown.encode(), **charts, **copies}
    (place / COPIES if copies else place).mkdir(parents=True, exist_ok=True)
    write({place / name: Plan([files[name]]) for name in files}, inputs=list(found), force=force)
    return ReportFiles(place / PAGE, [place / name for name in charts], markdown)


def free_name(folder: str, stem: str, taken: Collection[str]) -> str:
    """A path for a result that is plain, and is none of `taken` on any file system."""
    name = folder + re.sub(r"[^\w.-]|^\.", "_", stem)
    while f"{name}.json".casefold() in map(str.casefold, taken):
        name += "_"
    return f"{name}.json"


def read_results(places: Iterable[Location]) -> dict[Path, Result]:
    """In the order given. Of a folder, those JSON files that are results."""
    paths: dict[Path, Path] = {}
    for place in map(Path, places):
        inside = list(_results_in(place)) if place.is_dir() else [place]
        if not inside:
            raise InputError(f"{place} holds no results", "Save some there with --result FILE.")
        for path in inside:
            paths.setdefault(path.resolve(), path)
    return {path: load_result(path) for path in paths.values()}


def _results_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        try:
            if path.suffix.lower() == ".json" and path.is_file() and is_result(path):
                yield path
        except InputError as error:
            warnings.warn(f"{error.message}; it is left out", stacklevel=1)


def render(
    results: Mapping[str, Result], *, level: int, images: str = ""
) -> tuple[list[str], dict[str, bytes]]:
    """Blocks of Markdown, and the charts by their paths, which start with `images`."""
    if not results:
        raise InputError("there are no results to report", "Save some with --result FILE.")
    entries = entries_of(results)
    lines = lines_of(entries)
    paths = {metric: f"{images}{METRICS[metric].name}.svg" for metric in lines}
    charts = {}
    if lines:
        from gguf_graft.results.charts import draw

        labels = list(dict.fromkeys(entry.label for entry in entries if entry.result.curves))
        charts = {paths[metric]: draw({metric: lines[metric]}, labels) for metric in lines}
        if set(_HEADLINE) <= set(lines):
            charts[images + OVERVIEW] = draw({name: lines[name] for name in _HEADLINE}, labels)
    plots: dict[Hashable, str] = {}
    for basis, rows in comparisons(entries).items():
        if len({point.size for _, point in rows}) > 1:
            from gguf_graft.results.charts import draw_fidelity

            plots[basis] = f"{images}fidelity{f'-{len(plots) + 1}' * bool(plots)}.svg"
            charts[plots[basis]] = draw_fidelity([point for _, point in rows])
    return list(sections(entries, paths, plots, level)), charts
