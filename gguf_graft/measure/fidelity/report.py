"""How far one model's predictions lie from another's, when both are made to read the same text."""

import heapq
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf_graft.engine.builds import Build
from gguf_graft.errors import CheckFailed, InputError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.host import cache
from gguf_graft.measure.bindings.library import run_job
from gguf_graft.measure.fidelity.divergence import Estimate, Mean, Quantiles
from gguf_graft.measure.fidelity.forcing import LARGEST_TEXT, TEXT_HINT
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.files import Figure
from gguf_graft.results.subject import Setup, Subject, model_files
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import open_model
from gguf_graft.storage.documents import encoding_of
from gguf_graft.storage.temporary import scratch_folder
from gguf_graft.storage.writer import check_space

_JOBS = "gguf_graft.measure.fidelity.forcing"
SPOOL_LIMIT = 8 << 30  # of the reference's logits on disk at once; then the models take turns

_QUANTILES = {"median": 0.5, "90%": 0.9, "99%": 0.99, "99.9%": 0.999}
_MAX_BATCH = 512


@dataclass(frozen=True)
class Reading:
    """The text is cut into windows, and the second half of each is scored."""

    text: Path
    window: int = 512
    windows: int | None = None
    """Read only this many."""
    batch: int = _MAX_BATCH

    def __post_init__(self) -> None:
        if self.window < 8 or not 1 <= self.batch <= _MAX_BATCH or (self.windows or 1) < 1:
            hint = f"Give --window 8 or more, --windows 1 or more, and --batch 1 to {_MAX_BATCH}."
            raise InputError("there would be nothing to score", hint)

    @property
    def scored(self) -> int:
        return self.window - 1 - self.window // 2

    def encoding(self) -> str:
        """Also refuses a file that is not text, before any model is loaded."""
        return encoding_of(self.text, TEXT_HINT, LARGEST_TEXT)


@dataclass(frozen=True)
class Miss:
    """A place where the two favour different tokens. Both probabilities are of the reference's."""

    position: int
    context: str
    reference_token: str
    candidate_token: str
    reference_probability: float
    candidate_probability: float
    kl: float


@dataclass(frozen=True)
class FidelityReport:
    passed: bool | None
    """None unless a limit was given."""
    failures: list[Finding]
    reference: Setup
    candidate: Setup
    text: str
    text_sha256: str
    window: int
    batch: int
    tokens: int
    """Those that were scored."""
    kl: Estimate
    kl_quantiles: dict[str, Estimate]
    kl_max: float
    agreement: Estimate
    reference_perplexity: Estimate
    candidate_perplexity: Estimate
    perplexity_ratio: Estimate
    miss_count: int
    misses: list[Miss]
    """Those with the largest KL."""
    by_window: dict[str, list[float]]
    format_version: int = REPORT_VERSION

    def estimates(self) -> list[tuple[str, Estimate, str]]:
        """Each with its name and unit."""
        share = self.agreement
        percent = Estimate(
            100 * share.value, *(e and 100 * e for e in (share.error, share.window_error))
        )
        return [
            ("mean KL", self.kl, "nats"),
            *((f"{name} KL", found, "nats") for name, found in self.kl_quantiles.items()),
            ("largest KL", Estimate(self.kl_max, None), "nats"),
            ("top-1 agreement", percent, "%"),
            ("reference perplexity", self.reference_perplexity, ""),
            ("candidate perplexity", self.candidate_perplexity, ""),
            ("perplexity ratio", self.perplexity_ratio, ""),
        ]

    def figures(self) -> list[Figure]:
        rows = [Figure(name, e.value, unit, e.larger_error) for name, e, unit in self.estimates()]
        return [*rows, Figure("tokens scored", self.tokens)]


def check_vocabularies(reference: str | os.PathLike[str], candidate: str | os.PathLike[str]) -> int:
    """The number of tokens that the two models share."""
    ours, theirs = (
        open_model(m).metadata.get("tokenizer.ggml.tokens") for m in (reference, candidate)
    )
    if not ours or not theirs or not ours.count:
        message = f"{candidate if ours else reference} has no tokeniser"
        raise InputError(message, "Give a whole language model.")
    if ours.count != theirs.count or ours.items != theirs.items:
        raise InputError(
            f"the vocabularies differ: {reference} has {ours.count:,} tokens, and {candidate} has "
            f"{theirs.count or 0:,}{' that are not all the same' * (ours.count == theirs.count)}",
            "KL divergence compares two versions of one model.",
        )
    return ours.count


def check_fidelity(
    reference: ServeSettings,
    candidate: ServeSettings,
    reading: Reading,
    build: Build,
    *,
    candidate_build: Build | None = None,
    misses: int = 20,
    max_kl: float | None = None,
    min_agreement: float | None = None,
    observer: Observer = SILENT,
) -> FidelityReport:
    """Compare two models, or one under two settings or builds. `min_agreement` is a share."""
    sides = (reference, build), (candidate, candidate_build or build)
    names = ("kl", "agreement", "reference", "candidate", "log_ratio")
    means, quantiles = {name: Mean() for name in names}, Quantiles()
    worst: list[Miss] = []
    miss_count = 0
    for event in _windows(sides, reading, observer):
        for side in ("reference", "candidate"):
            if not all(map(math.isfinite, event[side] + event["kl"] * (side == "candidate"))):
                message = f"the {side} gives logits that are not finite"
                raise CheckFailed(message, "`graft audit` finds damaged weights.")
        missed = len(event["misses"])
        event["agreement"] = [0] * missed + [1] * (reading.scored - missed)
        event["log_ratio"] = [
            b - a for a, b in zip(event["reference"], event["candidate"], strict=True)
        ]
        for name in names:
            means[name].add(event[name])
        quantiles.add(event["kl"])
        found = [*worst, *(Miss(**miss) for miss in event["misses"])]
        worst, miss_count = (
            heapq.nlargest(misses, found, key=lambda miss: miss.kl),
            miss_count + missed,
        )

    kl, agreement = means["kl"].estimate(), means["agreement"].estimate()
    failures, hint = [], "The misses show where the two differ most."
    if max_kl is not None and kl.value > max_kl:
        failures.append(failed("kl", f"the mean KL is {kl.value:.3g}, above {max_kl:g}", hint))
    if min_agreement is not None and agreement.value < min_agreement:
        message = f"top-1 agreement is {agreement.value:.2%}, below {min_agreement:.2%}"
        failures.append(failed("agreement", message, hint))
    return FidelityReport(
        passed=None if max_kl is None and min_agreement is None else not failures,
        failures=failures,
        reference=Setup.of(*sides[0]),
        candidate=Setup.of(*sides[1]),
        text=reading.text.name,
        text_sha256=cache.sha256_of(reading.text),
        window=reading.window,
        batch=reading.batch,
        tokens=reading.scored * len(means["kl"].windows),
        kl=kl,
        kl_quantiles={name: quantiles.estimate(share) for name, share in _QUANTILES.items()},
        kl_max=quantiles.max,
        agreement=agreement,
        reference_perplexity=means["reference"].estimate().exp(),
        candidate_perplexity=means["candidate"].estimate().exp(),
        perplexity_ratio=means["log_ratio"].estimate().exp(),
        miss_count=miss_count,
        misses=worst,
        by_window={name: means[name].windows for name in names[:-1]},
    )


def subject_of(reference: ServeSettings, candidate: ServeSettings, build: Build) -> Subject:
    """The candidate, on its `build`, and the files of the reference."""
    subject = Subject.of(candidate, build)
    keys, values = candidate.cache_types
    models = [*subject.models, *model_files(reference.model, "reference")]
    return replace(subject, models=models, flags=["-fa", "on", "-ctk", keys, "-ctv", values])


Side = tuple[ServeSettings, Build]


def _windows(
    sides: tuple[Side, Side], reading: Reading, observer: Observer
) -> Iterator[dict[str, Any]]:
    """Each window's comparison. Only one model is loaded at a time."""
    reference, candidate = sides
    size = 4 * reading.scored * check_vocabularies(reference[0].model, candidate[0].model)
    reading.encoding()
    home = cache.home()  # not the system's temporary folder, which may be held in memory
    with scratch_folder("fidelity", home) as scratch:
        check_space(home, size)
        turn = max(1, min(SPOOL_LIMIT, shutil.disk_usage(home).free // 2) // size)
        tokens, most = f"{scratch}/tokens", reading.windows and reading.windows * reading.window
        text = {"text": str(reading.text), "tokens": tokens, "most": most}
        [counted] = run_job(*reference, f"{_JOBS}:tokenize", text)
        total = min(counted["tokens"], most or counted["tokens"]) // reading.window
        if not total:
            raise InputError(
                f"{reading.text} has {counted['tokens']} tokens, and a window is {reading.window}",
                "Give a longer text, or a smaller --window.",
            )
        done = 0
        observer.progress("Reading", 0, 2 * total)
        for first in range(0, total, turn):
            part = {"tokens": tokens, "spool": f"{scratch}/logits", "window": reading.window}
            part_of = {**part, "batch": reading.batch, "windows": [first, min(first + turn, total)]}
            for side, job in ((reference, "record"), (candidate, "compare")):
                for event in run_job(*side, f"{_JOBS}:{job}", part_of):
                    observer.progress("Reading", done := done + 1, 2 * total)
                    if job == "compare":
                        yield event
