"""Speed, first-token time and acceptance on a few prompts, plain beside drafted."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import NO_THINKING, PROBE_PROMPTS
from gguf_graft.measure.verdict import REPORT_VERSION, Failure, Setup
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.client import Client
from gguf_graft.runtime.observer import SILENT, Observer
from gguf_graft.runtime.server import start_server
from gguf_graft.runtime.settings import ServeSettings


@dataclass(frozen=True)
class Sample:
    """One reply. The rate leaves out the first token, and is None if there was no other."""

    text: str
    finish_reason: str | None
    tokens_per_second: float | None
    first_token_ms: float | None
    drafts: Drafts


@dataclass(frozen=True)
class Spread:
    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(statistics.median(known), min(known), max(known)) if known else None


@dataclass(frozen=True)
class Timing:
    """One prompt on one server."""

    tokens_per_second: Spread | None
    first_token_ms: Spread | None
    acceptance: float | None
    samples: list[Sample]


@dataclass(frozen=True)
class PromptResult:
    name: str
    prompt: str
    plain: Timing | None
    drafted: Timing | None
    speedup: float | None


@dataclass(frozen=True)
class ProbeReport:
    passed: bool
    failures: list[Failure]
    setup: Setup | None
    draft: int | None
    drafts: Drafts
    acceptance: float | None
    simulated: bool
    """The server was told to accept drafts at random, so the acceptance is not the head's."""
    prompts: list[PromptResult]
    format_version: int = REPORT_VERSION


@dataclass(frozen=True)
class Workload:
    """Each prompt is answered `runs` times, greedily, with up to `tokens` tokens."""

    prompts: Mapping[str, str] | None = None
    runs: int = 3
    tokens: int = 400

    def __post_init__(self) -> None:
        if self.runs < 1 or self.tokens < 4:
            raise InputError(
                "there would be nothing to measure", "Give --runs 1 and --tokens 4, or more."
            )

    @property
    def texts(self) -> Mapping[str, str]:
        return self.prompts or PROBE_PROMPTS


_STANDARD = Workload()


def probe(
    settings: ServeSettings,
    build: Build,
    workload: Workload = _STANDARD,
    observer: Observer = SILENT,
) -> ProbeReport:
    """Serve the model plain and then, if `settings` drafts, drafted."""

    def served(chosen: ServeSettings, label: str) -> dict[str, Timing]:
        with start_server(chosen, build) as server:
            return _measure(server.client, workload, label, observer)

    plain = served(settings.plain(), "Probing, plain")
    drafting = settings != settings.plain()
    drafted = served(settings, "Probing, drafted") if drafting else {}
    simulated = any(word.startswith("--spec-synth") for word in settings.server_args)
    setup = Setup.of(settings, build)
    return _report(workload, plain, drafted, setup, settings.serving.draft, simulated)


def probe_url(
    url: str,
    workload: Workload = _STANDARD,
    *,
    baseline: str | None = None,
    observer: Observer = SILENT,
) -> ProbeReport:
    """Measure a running server, beside the plain one at `baseline` if that is given.

    The server is held to drafting if it has a baseline, or says that it drafts.
    """
    client = Client(url)
    plain = _measure(Client(baseline), workload, "Probing, plain", observer) if baseline else {}
    slots = client.get("/slots")
    claims = isinstance(slots, list) and any(slot.get("speculative") for slot in slots)
    timings = _measure(client, workload, "Probing", observer)
    if baseline or claims or _drafts(timings).drafted:
        return _report(workload, plain, timings)
    return _report(workload, timings, {})


def ask(client: Client, prompt: str, tokens: int) -> Sample:
    """One greedy, streamed reply with thinking off. The server's timings count if it has any."""
    request = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "temperature": 0,
        "cache_prompt": False,
        "stream": True,
        "stream_options": {"include_usage": True},
        **NO_THINKING,
    }
    text, finish_reason, arrivals = "", None, []
    timings: dict[str, Any] = {}
    usage: dict[str, Any] = {}
    start = time.perf_counter()
    for event in client.stream("/v1/chat/completions", request):
        timings, usage = event.get("timings") or timings, event.get("usage") or usage
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            if delta.get("content") or delta.get("reasoning_content"):
                arrivals.append(time.perf_counter())
            text += delta.get("content") or ""
            finish_reason = choice.get("finish_reason") or finish_reason
    count = timings.get("predicted_n") or usage.get("completion_tokens") or len(arrivals)
    rate = None
    if len(arrivals) > 1:
        rate = timings.get("predicted_per_second") or (count - 1) / (arrivals[-1] - arrivals[0])
    first = (arrivals[0] - start) * 1000 if arrivals else None
    drafts = Drafts.from_timings({**timings, "predicted_n": count})
    return Sample(text, finish_reason, rate, first, drafts)


def _measure(client: Client, work: Workload, label: str, observer: Observer) -> dict[str, Timing]:
    total = len(work.texts) * work.runs
    observer.progress(label, 0, total)
    ask(client, next(iter(work.texts.values())), min(work.tokens, 64))  # the warm-up
    timings: dict[str, Timing] = {}
    for name, prompt in work.texts.items():
        samples = []
        for run in range(1, work.runs + 1):
            samples.append(ask(client, prompt, work.tokens))
            observer.progress(label, len(timings) * work.runs + run, total)
        timings[name] = Timing(
            Spread.of([sample.tokens_per_second for sample in samples]),
            Spread.of([sample.first_token_ms for sample in samples]),
            Drafts.total(sample.drafts for sample in samples).acceptance,
            samples,
        )
    return timings


def _drafts(timings: Mapping[str, Timing]) -> Drafts:
    return Drafts.total(sample.drafts for timing in timings.values() for sample in timing.samples)


def _speedup(plain: Timing | None, drafted: Timing | None) -> float | None:
    if plain and drafted and plain.tokens_per_second and drafted.tokens_per_second:
        return drafted.tokens_per_second.median / plain.tokens_per_second.median
    return None


def _report(
    workload: Workload,
    plain: Mapping[str, Timing],
    drafted: Mapping[str, Timing],
    setup: Setup | None = None,
    draft: int | None = None,
    simulated: bool = False,
) -> ProbeReport:
    drafts = _drafts(drafted)
    failures = []
    empty = {
        name
        for timings in (plain, drafted)
        for name, timing in timings.items()
        if not all(sample.text.strip() for sample in timing.samples)
    }
    if empty:
        message = f"empty output: no answer to {', '.join(sorted(empty))}"
        hint = "If thinking used up the reply, raise --tokens."
        failures.append(Failure("empty-output", message, hint))
    if drafted and (failure := drafts.failure()):
        failures.append(failure)
    if _drafts(plain).drafted:
        hint = "Start the plain server with `graft serve --draft 0`."
        failures.append(Failure("no-baseline", "the plain server drafts too", hint))
    results = [
        PromptResult(name, text, *sides, _speedup(*sides))
        for name, text in workload.texts.items()
        for sides in [(plain.get(name), drafted.get(name))]
    ]
    return ProbeReport(
        not failures, failures, setup, draft, drafts, drafts.acceptance, simulated, results
    )
