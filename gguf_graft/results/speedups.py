"""What a result says that drafting does to the speed."""

import statistics
from collections.abc import Iterable
from contextlib import suppress

from gguf_graft.results.files import OTHER_SHAPE, Result


def typical(values: Iterable[float | None]) -> float | None:
    """The geometric mean, so that the mean of some ratios is the ratio of the means."""
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def is_loss(speedup: float | None) -> bool:
    """As it is shown, with two decimals."""
    return speedup is not None and round(speedup, 2) < 1


def times(speedup: float) -> str:
    return f"{speedup:.2f}\N{MULTIPLICATION SIGN}"


def speedup_of(result: Result) -> float | None:
    """Of a probe, over its prompts or depths; of a tuning, that of its best way to draft."""
    data = result.data
    with suppress(*OTHER_SHAPE):
        if result.kind == "probe":
            return typical(case["speedup"] for case in data["prompts"] + data.get("depths", []))
        if result.kind == "tune":
            ways = [t for t in data["trials"] if t["drafting"]["draft"] or t["drafting"]["lookup"]]
            return max(float(trial["speedup"]) for trial in ways if trial["speedup"])
    return None


def measured_speedups(results: Iterable[Result]) -> list[float]:
    """Simulated acceptance says nothing of a head, so it is left out."""
    return [
        s for result in results if (s := speedup_of(result)) and not result.data.get("simulated")
    ]
