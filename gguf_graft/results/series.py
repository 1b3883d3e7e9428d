"""The results of one report, under names that tell them apart, and the lines that they give."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from gguf_graft.results.files import Metric, Point, Result
from gguf_graft.storage.model import SHARD_NAME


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


def stem_of(file: str) -> str:
    """A model's name, which all of its shards share."""
    return shard[1] if (shard := SHARD_NAME.fullmatch(file)) else file.removesuffix(".gguf")


def distinct(names: Sequence[str]) -> list[str]:
    """Each without the words that all begin and end with: `m-Q8_0-MTP` may become `Q8_0`."""
    words = [re.split(r"([-. ])", name) for name in names]
    start, end = (
        len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))
        for rows in (words, [each[::-1] for each in words])
    )
    short = ["".join(each[start : len(each) - end]).strip("-. ") for each in words]
    return short if all(short) and len(set(short)) == len(short) else list(names)


def _metrics(result: Result) -> list[str]:
    return [curve.metric for curve in result.curves]
