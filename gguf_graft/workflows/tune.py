"""Finding the fastest way to draft for one model on this machine, or that there is none."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError, ServerError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import EDIT_PROMPT, PROBE_PROMPTS
from gguf_graft.measure.samples import Sample, Spread, ask
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.files import Figure
from gguf_graft.results.subject import Setup
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import LONGEST_HEAD_DRAFT, MAX_INVARIANT_DRAFT, ServeSettings
from gguf_graft.serving.tunings import Drafting, remember, untuned

PROMPTS = (*PROBE_PROMPTS.values(), EDIT_PROMPT)
LENGTHS = range(1, LONGEST_HEAD_DRAFT + 1)
LOOKUPS = (3, LONGEST_HEAD_DRAFT)

_LEAST_GAIN = 0.03
_MOST_NOISE = 0.2
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True)
class Trial:
    """One way of drafting, on one server. A run's rate is all its tokens over all their time."""

    name: str
    drafting: Drafting
    tokens_per_second: Spread | None = None
    acceptance: float | None = None
    speedup: float | None = None
    identical: bool | None = None
    """Whether its replies were those of plain decoding."""
    error: str | None = None
    runs: Sequence[Sequence[Sample]] = ()


@dataclass(frozen=True)
class TuneReport:
    failures: list[Finding]
    setup: Setup
    sampling: dict[str, float]
    """As the server reports it."""
    trials: list[Trial]
    """Plain decoding comes first, and again last."""
    noise: float
    """The gain over plain that a trial must exceed: 3%, or as much as the plain runs differed."""
    best: Drafting
    speedup: float
    simulated: bool
    remembered: Path | None
    format_version: int = REPORT_VERSION

    def figures(self) -> list[Figure]:
        rates = [
            Figure(trial.name, trial.tokens_per_second.median, "tok/s")
            for trial in self.trials
            if trial.tokens_per_second
        ]
        name = "simulated gain" if self.simulated else "gain"
        return [*rates, Figure(f"{name} of {self.best.name}", 100 * (self.speedup - 1), "%")]


def candidates(settings: ServeSettings, lengths: Sequence[int] = LENGTHS) -> list[Drafting]:
    """Each drafter at each length, and lookup alone."""
    if not all(0 < length <= MAX_INVARIANT_DRAFT for length in lengths):
        raise InputError(
            f"tune keeps drafts to {MAX_INVARIANT_DRAFT} tokens, where identity holds",
            f"Give --draft 1-{MAX_INVARIANT_DRAFT}, or a part of that.",
        )
    if settings.has_own_drafter:
        raise InputError("tune chooses the drafter itself", "Give a file to --draft-model.")
    drafters = [None] * settings.has_head + [settings.drafter] * bool(settings.drafter)
    ways = [
        Drafting(length, 0, drafter)
        for drafter in drafters
        for length in lengths
        if length <= ((drafter and drafter.longest) or length)
    ]
    return ways + [Drafting(lookup=length) for length in LOOKUPS]


def tune(
    settings: ServeSettings,
    build: Build,
    *,
    prompts: Sequence[str] = PROMPTS,
    lengths: Sequence[int] = LENGTHS,
    runs: int = 2,
    tokens: int = 192,
    keep: bool = True,
    observer: Observer = SILENT,
) -> TuneReport:
    """Time every candidate at the server's own sampling. `keep` tells `serve` the answer."""
    if runs < 1 or tokens < 4 or not prompts:
        hint = "Give a prompt, --runs 1 and --tokens 4, or more."
        raise InputError("there would be nothing to measure", hint)
    ways = candidates(settings, lengths)
    sampling: dict[str, float] = {}

    def measure(way: Drafting, name: str = "") -> Trial:
        name, total = name or way.name, runs * len(prompts)
        chosen = settings.plain() if way == Drafting() else way.applied(settings)
        rows: list[list[Sample]] = [[] for _ in range(runs)]
        observer.progress(f"Tuning, {name}", 0, total)
        with start_server(chosen, build) as server:
            defaults = server.client.properties()["default_generation_settings"]["params"]
            sampling.update({key: round(defaults[key], 4) for key in _SAMPLING})
            ask(server.client, PROMPTS[0], min(tokens, 32), {})  # the warm-up
            for done in range(total):
                # Every trial gets the same seeds, and so the same text to write.
                prompt, seed = prompts[done % len(prompts)], {"seed": done + 1}
                rows[done // len(prompts)].append(ask(server.client, prompt, tokens, seed))
                observer.progress(f"Tuning, {name}", done + 1, total)
        drafts = Drafts.total(sample.drafts for row in rows for sample in row)
        return Trial(name, way, Spread.of(list(map(_rate, rows))), drafts.acceptance, runs=rows)

    def attempt(way: Drafting) -> Trial:
        try:
            return measure(way)
        except ServerError as error:  # a long draft may not fit where a short one does
            return Trial(way.name, way, error=error.message)

    first = measure(Drafting())
    trials = [attempt(way) for way in ways]
    if drafted := [trial for trial in trials if trial.drafting.draft and trial.tokens_per_second]:
        leader = max(drafted, key=_median).drafting
        lookups = sorted({max(leader.draft, 2), LONGEST_HEAD_DRAFT})
        trials += [attempt(replace(leader, lookup=length)) for length in lookups]
    if (default := untuned(settings, build)).adaptive:
        trials.append(attempt(Drafting.of(default)))
    last = measure(Drafting(), "plain again")

    exact = build.is_fork and settings.invariant and not settings.simulated
    trials, noise, winners = judge(first, trials, last, exact=exact)
    failures = []
    if not first.tokens_per_second:
        hint = "Give prompts that the model answers."
        failures.append(failed("empty-output", "empty output: no reply could be timed", hint))
    if (broken := [trial for trial in trials if trial.drafting.draft]) and not drafted:
        message = f"no drafter could be timed: {broken[0].error or 'its replies were empty'}"
        failures.append(failed("not-drafting", message, "`graft probe` shows more."))
    if noise > _MOST_NOISE:
        message = f"cannot tell which is fastest: the two plain runs differ by {noise:.0%}"
        hint = "Stop whatever else is using the machine, or give more --runs."
        failures.append(failed("too-noisy", message, hint))
    ranking = [trial.drafting for trial in winners]
    keeps = keep and not settings.simulated and not failures
    return TuneReport(
        failures=failures,
        setup=Setup.of(settings, build),
        sampling=sampling,
        trials=trials,
        noise=noise,
        best=ranking[0] if winners else Drafting(),
        speedup=(winners[0].speedup if winners else None) or 1.0,
        simulated=settings.simulated,
        remembered=remember(settings, build, ranking) if keeps else None,
    )


def judge(
    first: Trial, others: Sequence[Trial], last: Trial, *, exact: bool = False
) -> tuple[list[Trial], float, list[Trial]]:
    """All trials against the two plain ones, the noise, and the winners with the fastest first.

    With `exact`, a trial that changed the text cannot win.
    """
    plain = [rate for trial in (first, last) for row in trial.runs if (rate := _rate(row))]
    if not plain:
        return [first, *others, last], _LEAST_GAIN, []
    base = statistics.median(plain)
    noise = max(_LEAST_GAIN, abs(_median(first) - _median(last)) / base)
    trials = [
        replace(trial, speedup=_median(trial) / base, identical=_replies(trial) == _replies(first))
        if trial.tokens_per_second
        else trial
        for trial in (first, *others, last)
    ]
    winners = [trial for trial in trials if min(trial.speedup or 0, _ceiling(trial)) > 1 + noise]
    winners = [trial for trial in winners if trial.identical or not exact]
    return trials, noise, sorted(winners, key=_median, reverse=True)


def _rate(samples: Sequence[Sample]) -> float | None:
    timed = [(s.drafts.generated, s.tokens_per_second) for s in samples if s.tokens_per_second]
    return sum(n for n, _ in timed) / sum(n / rate for n, rate in timed) if timed else None


def _ceiling(trial: Trial) -> float:
    """The speed-up if drafts were free. Whatever was timed beyond it is chance."""
    drafts = Drafts.total(sample.drafts for row in trial.runs for sample in row)
    return drafts.generated / max(1, drafts.generated - drafts.accepted)


def _median(trial: Trial) -> float:
    return trial.tokens_per_second.median if trial.tokens_per_second else 0.0


def _replies(trial: Trial) -> list[tuple[str, str, int]]:
    return [(s.reasoning, s.text, s.drafts.generated) for row in trial.runs for s in row]
