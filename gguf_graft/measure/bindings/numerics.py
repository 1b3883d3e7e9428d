"""Do a token's logits depend on the width of its batch, and what does each width cost?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.measure.bindings.bits import BitDifference
from gguf_graft.measure.bindings.library import CHILD, run_job
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.files import Curve, Figure, Point
from gguf_graft.results.subject import Setup
from gguf_graft.serving.settings import ServeSettings

# From 243 and 1011, batches of every width straddle a multiple of 256, where the cache is padded.
DEFAULT_DEPTHS = (0, 243, 1011)
DEFAULT_TOKENS = 32
DEFAULT_WIDTHS = range(1, 9)  # what every release of the fork promises
WIDEST = 32  # what this one does


@dataclass(frozen=True)
class WidthResult:
    """Against single steps. Width 1 is the control: single steps again."""

    depth: int
    width: int
    batch: BitDifference
    ms: float
    cost: float
    """The time of one batch, in single steps."""
    rollback: BitDifference | None = None
    """With the end of every batch rejected. None at width 1, or if the model cannot roll back."""
    drafting_cost: float | None = None
    """The cost of those batches, which also keep a snapshot of the state for each token."""

    @property
    def identical(self) -> bool:
        return not any(found and found.differing_bits for found in (self.batch, self.rollback))


@dataclass(frozen=True)
class NumericsReport:
    passed: bool
    failures: list[Finding]
    setup: Setup
    results: list[WidthResult]
    format_version: int = REPORT_VERSION

    def figures(self) -> list[Figure]:
        differing = {result.width for result in self.results if not result.identical}
        return [Figure("widths that differ", len(differing))]

    def curves(self) -> list[Curve]:
        points: dict[int, list[Point]] = {}
        for result in self.results:
            points.setdefault(result.depth, []).append(Point(result.width, [result.cost]))
        return [Curve("batch_cost", line, f"depth {depth:,}") for depth, line in points.items()]


def check_numerics(
    settings: ServeSettings,
    build: Build,
    *,
    depths: Sequence[int] = DEFAULT_DEPTHS,
    tokens: int = DEFAULT_TOKENS,
    widths: Sequence[int] = DEFAULT_WIDTHS,
    observer: Observer = SILENT,
) -> NumericsReport:
    """Decode the same `tokens` tokens at width 1 and at `widths`, after each of `depths` tokens."""
    widths = sorted({1, *widths})
    widest = widths[-1]
    if widths[0] < 1 or widest > WIDEST:
        raise InputError("no build promises that width", f"Give widths from 1 to {WIDEST}.")
    if tokens < widest:
        raise InputError(f"{tokens} tokens do not fill a batch", f"Give --tokens {widest} or more.")
    if not depths or min(depths) < 0:
        raise InputError("there is no depth to measure at", "Give --depth 0 or more.")
    depths = list(dict.fromkeys(depths))
    results: dict[tuple[int, int], WidthResult] = {}
    usable = True
    total = len(depths) * (2 * len(widths) - 1)
    observer.progress("Decoding", 0, total)
    arguments = {"depths": depths, "count": tokens, "widths": widths}
    events = run_job(settings, build, f"{CHILD}:numerics", arguments)
    for done, event in enumerate(events, 1):
        observer.progress("Decoding", done, total)
        place = depth, width = event["depth"], event["width"]
        if "batch" in event:
            usable &= event["usable"]
            single = results[depth, 1].ms if width > 1 else event["ms"]
            batch = BitDifference(**event["batch"])
            results[place] = WidthResult(depth, width, batch, event["ms"], event["ms"] / single)
        elif event["rollback"]:
            results[place] = replace(
                results[place],
                rollback=BitDifference(**event["rollback"]),
                drafting_cost=event["ms"] / results[depth, 1].ms,
            )
    failures = _failures(list(results.values()), usable)
    return NumericsReport(not failures, failures, Setup.of(settings, build), list(results.values()))


def _failures(results: Sequence[WidthResult], usable: bool) -> list[Finding]:
    failures = []
    if not usable:
        message = "the logits are constant or not finite, so comparing them proves nothing"
        failures.append(failed("unusable-logits", message, "The weights or the build are broken."))
    differing = sorted({result.width for result in results if not result.identical})
    if 1 in differing:
        message = "unrepeatable: single steps give other logits when they are decoded again"
        failures.append(failed("unrepeatable", message, "Nothing can be said about batches."))
    elif differing:
        message = f"logits differ from single steps at width {', '.join(map(str, differing))}"
        hint = "Only graft's own build, with the invariant mode on, promises identical logits."
        if differing[0] not in DEFAULT_WIDTHS:
            hint += f" Earlier builds promise them only to width {DEFAULT_WIDTHS[-1]}."
        failures.append(failed("different", message, hint))
    return failures
