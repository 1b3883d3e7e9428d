"""How far some models' predictions lie from a reference's, when all read the same text."""

import heapq
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf_graft.auditing.parameters import Count, gguf_inventory
from gguf_graft.engine.builds import Build
from gguf_graft.errors import CheckFailed, InputError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.host import cache
from gguf_graft.measure.bindings.library import run_job
from gguf_graft.measure.fidelity.divergence import Estimate, Mean, Quantiles
from gguf_graft.measure.fidelity.forcing import LARGEST_TEXT, TEXT_HINT
from gguf_graft.measure.fidelity.replies import write_replies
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
_MEANS = ("kl", "agreement", "reference", "candidate", "log_ratio")
_MAX_BATCH = 512
_OWN_TOKENS = 8192  # that the reference writes, unless a number of windows is given
_OWN_TEXT = "the reference's own replies"


@dataclass(frozen=True)
class Reading:
    """The text is cut into windows, and the second half of each is scored."""

    text: Path | None
    """None for the reference's own replies to the built-in questions."""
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
        return encoding_of(self.text, TEXT_HINT, LARGEST_TEXT) if self.text else "utf-8"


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
    size: int | None = None
    bits_per_weight: float | None = None
    """These two are of the candidate's whole file."""
    own_replies: bool = False
    """Whether the reference wrote the text."""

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


@dataclass(frozen=True)
class FidelityComparison:
    """Several candidates against one run of the reference."""

    passed: bool | None
    failures: list[Finding]
    candidates: list[FidelityReport]
    format_version: int = REPORT_VERSION

    def figures(self) -> list[Figure]:
        return [
            replace(figure, name=f"{Path(report.candidate.model).name}, {figure.name}")
            for report in self.candidates
            for figure in report.figures()
        ]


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
    return compare_fidelity(
        reference,
        [candidate],
        reading,
        build,
        candidate_build=candidate_build,
        misses=misses,
        max_kl=max_kl,
        min_agreement=min_agreement,
        observer=observer,
    ).candidates[0]


def compare_fidelity(
    reference: ServeSettings,
    candidates: Sequence[ServeSettings],
    reading: Reading,
    build: Build,
    *,
    candidate_build: Build | None = None,
    misses: int = 20,
    max_kl: float | None = None,
    min_agreement: float | None = None,
    observer: Observer = SILENT,
) -> FidelityComparison:
    """As `check_fidelity`, for several candidates. The reference reads the text only once."""
    if not candidates:
        raise InputError("there is nothing to compare the reference with", "Give a candidate.")
    vocabulary = max(check_vocabularies(reference.model, each.model) for each in candidates)
    reading.encoding()
    side, is_alone = (reference, build), len(candidates) == 1
    tallies = [
        _Tally((each, candidate_build or build), "" if is_alone else f"{each.model.name}: ", misses)
        for each in candidates
    ]
    # Not in the system's temporary folder, which may be held in memory.
    with scratch_folder("fidelity", cache.home()) as scratch:
        text = reading.text or scratch / "replies.txt"
        if not reading.text:
            observer.note(f"With no text given, the models read {_OWN_TEXT}")
            windows = reading.windows or math.ceil(_OWN_TOKENS / reading.window)
            write_replies(*side, text, windows * reading.window, observer)
            reading = replace(reading, windows=windows)
        _read(side, tallies, reading, text, vocabulary, scratch, observer)
        digest = cache.sha256_of(text)
    reports = [tally.report(side, reading, digest, max_kl, min_agreement) for tally in tallies]
    failures = [failure for report in reports for failure in report.failures]
    passed = None if reports[0].passed is None else not failures
    return FidelityComparison(passed, failures, reports)


def subject_of(
    reference: ServeSettings, candidates: Sequence[ServeSettings], build: Build
) -> Subject:
    """The candidates, on their `build`, and the files of the reference."""
    models = [file for each in candidates for file in model_files(each.model, "model")]
    models += model_files(reference.model, "reference")
    keys, values = candidates[0].cache_types
    subject = Subject.of(candidates[0], build, models=models)
    return replace(subject, flags=["-fa", "on", "-ctk", keys, "-ctv", values])


Side = tuple[ServeSettings, Build]


class _Tally:
    """One candidate's statistics. `prefix` names it in messages, if there are several."""

    def __init__(self, side: Side, prefix: str, misses: int) -> None:
        self.side, self._prefix, self._listed = side, prefix, misses
        self._means, self._quantiles = {name: Mean() for name in _MEANS}, Quantiles()
        self._worst: list[Miss] = []
        self._miss_count = 0

    def add(self, event: dict[str, Any]) -> None:
        """One window."""
        for side in ("reference", "candidate"):
            if not all(map(math.isfinite, event[side] + event["kl"] * (side == "candidate"))):
                message = f"{self._prefix}the {side} gives logits that are not finite"
                raise CheckFailed(message, "`graft audit` finds damaged weights.")
        missed = len(event["misses"])
        event["agreement"] = [0] * missed + [1] * (len(event["kl"]) - missed)
        event["log_ratio"] = [
            b - a for a, b in zip(event["reference"], event["candidate"], strict=True)
        ]
        for name, mean in self._means.items():
            mean.add(event[name])
        self._quantiles.add(event["kl"])
        found = [*self._worst, *(Miss(**miss) for miss in event["misses"])]
        self._worst = heapq.nlargest(self._listed, found, key=lambda miss: miss.kl)
        self._miss_count += missed

    def report(
        self,
        reference: Side,
        reading: Reading,
        text_sha256: str,
        max_kl: float | None,
        min_agreement: float | None,
    ) -> FidelityReport:
        means, quantiles, model = self._means, self._quantiles, open_model(self.side[0].model)
        kl, agreement = means["kl"].estimate(), means["agreement"].estimate()
        failures, hint = [], "The misses show where the two differ most."
        if max_kl is not None and kl.value > max_kl:
            message = f"the mean KL is {kl.value:.3g}, above {max_kl:g}"
            failures.append(failed("kl", self._prefix + message, hint))
        if min_agreement is not None and agreement.value < min_agreement:
            message = f"top-1 agreement is {agreement.value:.2%}, below {min_agreement:.2%}"
            failures.append(failed("agreement", self._prefix + message, hint))
        return FidelityReport(
            passed=None if max_kl is None and min_agreement is None else not failures,
            failures=failures,
            reference=Setup.of(*reference),
            candidate=Setup.of(*self.side),
            text=reading.text.name if reading.text else _OWN_TEXT,
            text_sha256=text_sha256,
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
            miss_count=self._miss_count,
            misses=self._worst,
            by_window={name: means[name].windows for name in _MEANS[:-1]},
            size=model.size,
            bits_per_weight=Count.of("total", gguf_inventory(model).items).bits_per_weight,
            own_replies=not reading.text,
        )


def _read(
    reference: Side,
    tallies: Sequence[_Tally],
    reading: Reading,
    text: Path,
    vocabulary: int,
    scratch: Path,
    observer: Observer,
) -> None:
    """Add each window to each tally. Only one model is loaded at a time."""
    check_space(scratch, size := 4 * reading.scored * vocabulary)
    turn = max(1, min(SPOOL_LIMIT, shutil.disk_usage(scratch).free // 2) // size)
    tokens, most = f"{scratch}/tokens", reading.windows and reading.windows * reading.window
    job = {"text": str(text), "tokens": tokens, "most": most}
    [counted] = run_job(*reference, f"{_JOBS}:tokenize", job)
    total = min(counted["tokens"], most or counted["tokens"]) // reading.window
    if not total:
        name = reading.text or "what the reference wrote"
        raise InputError(
            f"{name} has {counted['tokens']} tokens, and a window is {reading.window}",
            "Give a longer --text, or a smaller --window.",
        )
    done, steps = 0, total * (1 + len(tallies))
    observer.progress("Reading", 0, steps)
    for first in range(0, total, turn):
        part = {"tokens": tokens, "spool": f"{scratch}/logits", "window": reading.window}
        part_of = {**part, "batch": reading.batch, "windows": [first, min(first + turn, total)]}
        for _ in run_job(*reference, f"{_JOBS}:record", part_of):
            observer.progress("Reading", done := done + 1, steps)
        for tally in tallies:
            for event in run_job(*tally.side, f"{_JOBS}:compare", part_of):
                observer.progress("Reading", done := done + 1, steps)
                tally.add(event)
