"""The results of one report, under names that tell them apart, and the lines that they give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gguf_graft.results.files import Metric, Point, Result


@dataclass(frozen=True)
class Axes:
    name: str
    title: str
    x: str
    y: str


_DEPTH = "tokens already in context"
METRICS: dict[Metric, Axes] = {
    "decode": Axes("speed", "Decoding speed by depth", _DEPTH, "tokens a second"),
    "batch_cost": Axes("batch-cost", "Cost by batch width", "tokens in the batch", "single steps"),
    "prefill": Axes("prefill", "Prefill speed by depth", _DEPTH, "tokens a second"),
    "first_token": Axes("first-token", "Time to the first token by depth", _DEPTH, "milliseconds"),
}


@dataclass(frozen=True)
class Entry:
    path: str
    """Where the report's reader finds the result."""
    label: str
    result: Result

    @property
    def hardware(self) -> str:
        subject = self.result.subject
        if subject.hardware is None:
            return "unknown hardware"
        is_served = bool(subject.models) and subject.invariant is None
        is_anothers = is_served and not subject.hardware.devices
        return subject.hardware.summary + ", GPU not known" * is_anothers


@dataclass(frozen=True)
class Line:
    entry: Entry
    variant: str
    points: list[Point]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.entry.label, self.variant]))


def entries_of(results: Mapping[str, Result]) -> list[Entry]:
    """Results that would share a table or a chart, and have one label, get numbers after it."""
    entries = []
    seen: Counter[tuple[str, str]] = Counter()
    for path, result in results.items():
        places = {(result.label, place) for place in (result.kind, *_metrics(result))}
        count = 1 + max(seen[place] for place in places)
        for place in places:
            seen[place] = count
        label = result.label if count == 1 else f"{result.label} ({count})"
        if any(flag.startswith("--spec-synth") for flag in result.subject.flags):
            label += ", simulated acceptance"
        entries.append(Entry(path, label, result))
    return entries


def lines_of(entries: Sequence[Entry]) -> dict[Metric, list[Line]]:
    """For each metric that any result has."""
    found = {
        metric: [
            Line(entry, curve.variant, sorted(curve.points, key=lambda point: point.x))
            for entry in entries
            for curve in entry.result.curves
            if curve.metric == metric and curve.points
        ]
        for metric in METRICS
    }
    return {metric: lines for metric, lines in found.items() if lines}


def _metrics(result: Result) -> list[str]:
    return [curve.metric for curve in result.curves]
