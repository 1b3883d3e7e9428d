"""Speed, first-token time and acceptance on a few prompts, plain beside drafted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.measure.drafting import Drafts, with_the_head
from gguf_graft.measure.probe.depth import (
    DepthResult,
    DepthTiming,
    check_depth,
    room_for,
    time_depth,
)
from gguf_graft.measure.prompts import PROBE_PROMPTS
from gguf_graft.measure.samples import GREEDY, Sample, Spread, ask
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.files import Curve, Figure, Metric, Point
from gguf_graft.results.speedups import is_loss, typical
from gguf_graft.results.subject import Setup
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings

_BY_DEPTH: dict[Metric, Callable[[DepthTiming], list[float]]] = {
    "decode": lambda at: [rate for sample in at.samples if (rate := sample.tokens_per_second)],
    "prefill": lambda at: [at.prefill_tokens_per_second],
    "first_token": lambda at: [at.first_token_ms],
}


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
    passed: bool | None
    """None if nothing failed, but drafting was slower."""
    failures: list[Finding]
    setup: Setup | None
    draft: int | None
    drafts: Drafts
    acceptance: float | None
    simulated: bool
    """The server was told to accept drafts at random, so the acceptance is not the head's."""
    prompts: list[PromptResult]
    depths: list[DepthResult] = field(default_factory=list)
    """In place of `prompts`, if the workload has depths."""
    format_version: int = REPORT_VERSION
    speedup: float | None = None
    """The geometric mean over the prompts or depths."""

    @property
    def modes(self) -> tuple[str, str]:
        return "plain", f"draft {self.draft}" if self.draft else "drafted"

    def figures(self) -> list[Figure]:
        results: list[PromptResult | DepthResult] = [*self.prompts, *self.depths]
        found = [Figure("speed-up", self.speedup, "times")] if self.speedup else []
        found += [
            Figure(f"{result.name}, {mode}", timing.tokens_per_second.median, "tok/s")
            for result in results
            for mode, timing in zip(self.modes, (result.plain, result.drafted), strict=True)
            if timing and timing.tokens_per_second
        ]
        if self.acceptance is not None:
            name = "simulated acceptance" if self.simulated else "acceptance"
            found.append(Figure(name, 100 * self.acceptance, "%"))
        return found

    def curves(self) -> list[Curve]:
        sides = [{at.depth: at.plain for at in self.depths}]
        sides += [{at.depth: at.drafted for at in self.depths}]
        return [
            Curve(metric, [Point(x, read(at)) for x, at in side.items() if at and read(at)], mode)
            for metric, read in _BY_DEPTH.items()
            for mode, side in zip(self.modes, sides, strict=True)
        ]


@dataclass(frozen=True)
class Workload:
    """Each prompt is answered `runs` times, greedily, with up to `tokens` tokens.

    With `depths`, there are `runs` replies at each depth, to each prompt in turn.
    """

    prompts: Mapping[str, str] | None = None
    runs: int = 3
    tokens: int = 400
    depths: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.runs < 1 or self.tokens < 4:
            raise InputError(
                "there would be nothing to measure", "Give --runs 1 and --tokens 4, or more."
            )

    @property
    def texts(self) -> Mapping[str, str]:
        return self.prompts or PROBE_PROMPTS


_STANDARD = Workload()


@dataclass(frozen=True)
class _Side:
    """All that was measured on one server."""

    prompts: dict[str, Timing] = field(default_factory=dict)
    depths: dict[int, DepthTiming] = field(default_factory=dict)
    head: Drafts | None = None
    """Of untimed replies that had to use the head, if the server chooses its drafts."""

    @property
    def samples(self) -> dict[str, list[Sample]]:
        by_depth = {f"depth {depth:,}": at.samples for depth, at in self.depths.items()}
        return {name: timing.samples for name, timing in self.prompts.items()} | by_depth

    @property
    def drafts(self) -> Drafts:
        return Drafts.total(sample.drafts for row in self.samples.values() for sample in row)


def probe(
    settings: ServeSettings,
    build: Build,
    workload: Workload = _STANDARD,
    observer: Observer = SILENT,
) -> ProbeReport:
    """Serve the model plain and then, if `settings` drafts, drafted."""
    settings = with_room(settings, workload)

    def served(chosen: ServeSettings, label: str) -> _Side:
        with start_server(chosen, build) as server:
            return _measure(server.client, workload, label, observer)

    plain = served(settings.plain(), "Probing, plain")
    drafted = served(settings, "Probing, drafted") if settings.drafts else _Side()
    return _report(workload, plain, drafted, settings, Setup.of(settings, build))


def with_room(settings: ServeSettings, workload: Workload) -> ServeSettings:
    """With a context that holds the deepest prompt. One that the user chose is not enlarged."""
    deepest = max(workload.depths, default=0)
    if deepest and not settings.ctx_is_chosen:
        return settings.with_ctx(max(settings.serving.ctx, room_for(deepest, workload.tokens)))
    check_depth(deepest, workload.tokens, settings.serving.ctx)
    return settings


def probe_url(
    url: str,
    workload: Workload = _STANDARD,
    *,
    baseline: str | None = None,
    model: str | None = None,
    observer: Observer = SILENT,
) -> ProbeReport:
    """Measure a running server, beside the plain one at `baseline` if that is given.

    The server is held to drafting if it has a baseline, or says that it drafts. `model` is for a
    server that has several.
    """
    client = Client(url).naming(model)
    plain = _Side()
    if baseline:
        plain = _measure(Client(baseline).naming(model), workload, "Probing, plain", observer)
    slots = client.get("/slots")
    claims = isinstance(slots, list) and any(slot.get("speculative") for slot in slots)
    side = _measure(client, workload, "Probing", observer)
    if baseline or claims or side.drafts.drafted:
        return _report(workload, plain, side)
    return _report(workload, side, _Side())


def _measure(client: Client, work: Workload, label: str, observer: Observer) -> _Side:
    total = len(work.depths) or len(work.texts) * work.runs
    observer.progress(label, 0, total)
    if work.depths:
        check_depth(max(work.depths), work.tokens, client.context())
    ask(client, next(iter(work.texts.values())), min(work.tokens, 64))  # the warm-up
    side = _Side()
    if forced := with_the_head(client):
        trials = (
            ask(client, text, min(work.tokens, 64), {**GREEDY, **forced})
            for text in work.texts.values()
        )
        side = _Side(head=Drafts.total(trial.drafts for trial in trials))
    for depth in work.depths:
        questions = list(islice(cycle(work.texts.values()), work.runs))
        side.depths[depth] = time_depth(client, depth, questions, work.tokens)
        observer.progress(label, len(side.depths), total)
    for name, prompt in () if work.depths else work.texts.items():
        samples = []
        for run in range(1, work.runs + 1):
            samples.append(ask(client, prompt, work.tokens))
            observer.progress(label, len(side.prompts) * work.runs + run, total)
        side.prompts[name] = Timing(
            Spread.of([sample.tokens_per_second for sample in samples]),
            Spread.of([sample.first_token_ms for sample in samples]),
            Drafts.total(sample.drafts for sample in samples).acceptance,
            samples,
        )
    return side


def _speedup(
    plain: Timing | DepthTiming | None, other: Timing | DepthTiming | None
) -> float | None:
    """None where nothing was drafted, since any difference in speed is then chance."""
    if not (other and any(sample.drafts.drafted for sample in other.samples)):
        return None
    if plain and plain.tokens_per_second and other.tokens_per_second:
        return other.tokens_per_second.median / plain.tokens_per_second.median
    return None


def _report(
    workload: Workload,
    plain: _Side,
    drafted: _Side,
    settings: ServeSettings | None = None,
    setup: Setup | None = None,
) -> ProbeReport:
    drafts = drafted.drafts
    failures = []
    empty = {
        name
        for side in (plain, drafted)
        for name, samples in side.samples.items()
        if not all(sample.text.strip() for sample in samples)
    }
    if empty:
        message = f"empty output: no answer to {', '.join(sorted(empty))}"
        hint = "If thinking used up the reply, raise --tokens."
        failures.append(failed("empty-output", message, hint))
    # Lookup rightly drafts nothing where nothing repeats.
    only_looks_up = settings and settings.lookup and not settings.serving.draft
    if drafted.samples and not only_looks_up and (failure := (drafted.head or drafts).failure()):
        failures.append(failure)
    if plain.drafts.drafted:
        hint = "Start the plain server with `graft serve --draft 0`."
        failures.append(failed("no-baseline", "the plain server drafts too", hint))
    prompts = [
        PromptResult(name, workload.texts[name], *sides, _speedup(*sides))
        for name in plain.prompts or drafted.prompts
        for sides in [(plain.prompts.get(name), drafted.prompts.get(name))]
    ]
    depths = [
        DepthResult(depth, timing.prompt_tokens, *pair, _speedup(*pair))
        for depth, timing in (plain.depths or drafted.depths).items()
        for pair in [(plain.depths.get(depth), drafted.depths.get(depth))]
    ]
    speedup = typical([*(each.speedup for each in prompts), *(each.speedup for each in depths)])
    return ProbeReport(
        passed=False if failures else None if is_loss(speedup) else True,
        failures=failures,
        setup=setup,
        draft=settings.serving.draft if settings and not settings.adaptive else None,
        drafts=drafts,
        acceptance=drafts.acceptance,
        simulated=bool(settings and settings.simulated),
        prompts=prompts,
        depths=depths,
        speedup=speedup,
    )
