"""Charts as SVG: the same bytes for the same results, on a light or a dark page."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from gguf_graft.results import fidelity
from gguf_graft.results.files import Metric
from gguf_graft.results.markdown import printable
from gguf_graft.results.series import METRICS, Line, distinct

# There is no background, so each of these has a contrast above 3 on white and on near-black.
INK = "#767d86"
COLOURS = ("#2f81f7", "#d96a0b", "#22a04a", "#a371f7", "#db4d9a", "#12999e")

_MARKERS = "osD^vP"
_DASHES = ("-", "--", ":", "-.")
_LONGEST_NAME = 56
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "graft",
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 12,
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "grid.alpha": 0.25,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "grid.color"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), INK),
}


def draw(panels: Mapping[Metric, Sequence[Line]], labels: Sequence[str]) -> bytes:
    """The panels side by side. A result's place among `labels` gives its colour in every chart."""

    def fill(figure: Figure) -> None:
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (metric, lines) in zip(row, panels.items(), strict=True):
            _panel(axes, metric, lines, labels)

    return _svg(5 * len(panels), fill)


def draw_fidelity(points: Sequence[fidelity.Point]) -> bytes:
    """KL against size, each point named and with its interval."""

    def fill(figure: Figure) -> None:
        axes = figure.subplots()
        for point, name in zip(points, distinct([point.name for point in points]), strict=True):
            low, high = point.interval
            bar = [[point.kl - low], [high - point.kl]]
            axes.errorbar(point.size, point.kl, bar, fmt="o", color=COLOURS[0], capsize=3)
            place = point.size, point.kl
            axes.annotate(_short(name), place, (8, 0), textcoords="offset points", va="center")
        lowest = min(point.interval[0] for point in points)
        if 0 < 10 * lowest < max(point.kl for point in points):
            axes.set_yscale("log")
            if 1000 * lowest > max(point.kl for point in points):  # or one power of ten may be all
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(bottom=0)
        axes.set(title=fidelity.CHART, xlabel="file size", ylabel="mean KL, lower is closer")
        axes.margins(x=0.15, y=0.15)
        axes.grid(axis="y")
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(EngFormatter("B"))

    return _svg(6.5, fill)


def _svg(width: float, fill: Callable[[Figure], None]) -> bytes:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's fonts draw the text
        figure = Figure(figsize=(width, 3.2))
        figure.subplots_adjust(left=0.1, right=0.98, wspace=0.22)
        fill(figure)
        image = io.BytesIO()
        unstamped = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(
            image, format="svg", transparent=True, bbox_inches="tight", metadata=unstamped
        )
    return b"\n".join(line.strip() for line in image.getvalue().splitlines()) + b"\n"


def _panel(axes: Any, metric: Metric, lines: Sequence[Line], labels: Sequence[str]) -> None:
    variants = list(dict.fromkeys(line.variant for line in lines))
    drawn = []
    for line in lines:
        place = labels.index(line.entry.label)
        colour, xs = COLOURS[place % len(COLOURS)], [point.x for point in line.points]
        drawn += axes.plot(
            xs,
            [point.median for point in line.points],
            color=colour,
            marker=_MARKERS[(place + place // len(COLOURS)) % len(_MARKERS)],
            markersize=4.5,
            linewidth=2,
            linestyle=_DASHES[variants.index(line.variant) % len(_DASHES)],
            clip_on=False,
        )
        if any(len(point.samples) > 1 for point in line.points):
            ranges = ([end(point.samples) for point in line.points] for end in (min, max))
            axes.fill_between(xs, *ranges, color=colour, alpha=0.18, linewidth=0)
    names = METRICS[metric]
    axes.set(xlabel=names.x, ylabel=names.y)
    axes.set_title(names.title, pad=22)
    hardware = "; ".join(dict.fromkeys(line.entry.hardware for line in lines))
    axes.text(0, 1.035, _short(hardware), transform=axes.transAxes, fontsize=9.5)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend = [_short(line.name) for line in lines]
    axes.legend(drawn, legend, loc="upper left", bbox_to_anchor=(-0.03, -0.18), handlelength=3)


def _short(text: str) -> str:
    """Cut in the middle, since names tend to differ at their ends."""
    shown, half = printable(text), _LONGEST_NAME // 2
    return shown if len(shown) <= _LONGEST_NAME else f"{shown[: half - 1]}…{shown[-half:]}"
