"""Fidelity results as points, one for each candidate, grouped by what may be compared."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf_graft.results.files import OTHER_SHAPE
from gguf_graft.results.markdown import size
from gguf_graft.results.series import Entry, stem_of

CHART = "KL divergence against size"


@dataclass(frozen=True)
class Point:
    name: str
    size: int
    kl: float
    interval: tuple[float, float]
    passed: bool | None
    cells: dict[str, str]
    """Its row of the table. They hold only numbers."""
    basis: str
    """What it was compared with, and on what, as plain text."""
    text_sha256: str

    @classmethod
    def of(cls, report: Any, known_size: int = 0) -> "Point":
        """From one candidate's report as JSON, which in an older result has no size."""
        kl, bits = float(report["kl"]["value"]), report.get("bits_per_weight")
        margin = 2 * max(report["kl"]["error"] or 0, report["kl"]["window_error"] or 0)
        low, high, count = max(0, kl - margin), kl + margin, int(report.get("size") or known_size)
        cells = {
            "Size": size(count),
            "Bits a weight": f"{bits:.2f}" if bits else "",
            "Mean KL (95% interval)": f"{kl:.3g} ({low:.3g} to {high:.3g})",
            "Top-1 agreement": f"{report['agreement']['value']:.1%}",
            "Perplexity": f"{report['candidate_perplexity']['value']:.3f}",
        }
        basis = (
            f"The reference is {Path(report['reference']['model']).name}, with a perplexity of "
            f"{report['reference_perplexity']['value']:.3f}. {report['tokens']:,} tokens of "
            f"{report['text']} were scored, in windows of {report['window']:,}."
        )
        if report.get("own_replies"):
            basis += " Perplexity on such a text is lower than on one that people wrote."
        name, digest = stem_of(Path(report["candidate"]["model"]).name), str(report["text_sha256"])
        return cls(name, count, kl, (low, high), report["passed"], cells, basis, digest)


def points_of(entry: Entry) -> list[Point]:
    """None unless it is a fidelity report. A lone candidate goes by the result's label."""
    result = entry.result
    with suppress(*OTHER_SHAPE):
        if result.kind == "fidelity" and "candidates" in result.data:
            return [Point.of(report) for report in result.data["candidates"]]
        if result.kind == "fidelity":
            count = sum(file.size or 0 for file in result.subject.models if file.role == "model")
            return [replace(Point.of(result.data, count), name=entry.label)]
    return []


def comparisons(entries: Sequence[Entry]) -> dict[Hashable, list[tuple[Entry, Point]]]:
    """Those with one reference and one text belong together, whichever results they are in."""
    groups: dict[Hashable, list[tuple[Entry, Point]]] = {}
    for entry in entries:
        reference = [f.sha256 for f in entry.result.subject.models if f.role == "reference"]
        for point in points_of(entry):
            key = (*reference, point.text_sha256, point.basis)
            groups.setdefault(key, []).append((entry, point))
    return groups
