"""Does drafting change a single token? Plain, plain again as a control, then drafted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gguf_graft.engine.builds import Build
from gguf_graft.errors import GraftError, InputError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.measure.bindings.library import Margin, replay_margin
from gguf_graft.measure.drafting import Drafts, Reply
from gguf_graft.measure.identity.resuming import Resumption, compare_resumed
from gguf_graft.measure.identity.together import CLIENTS, Company, ask_alone, compare_together
from gguf_graft.measure.transcripts import Case, check_size, has_answer, make_cases, record
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.files import Figure
from gguf_graft.results.subject import Setup
from gguf_graft.serving.promise import keeps_apart
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings

DEFAULT_PROMPTS = 20
DEFAULT_TOKENS = 128

Replay = Callable[[list[int], list[int], int | None, int | None], Margin]


@dataclass(frozen=True)
class Difference:
    """Where a reply first leaves the plain one. A token is None where its reply had ended."""

    run: str
    case: str
    question: str
    seed: int | None
    position: int
    plain_token: int | None
    other_token: int | None
    margin: Margin | None = None
    no_margin_because: str | None = None


@dataclass(frozen=True)
class Comparison:
    """One run against the first plain run. Every case is identical, different or empty."""

    name: str
    draft: int | None
    identical: int
    differences: list[Difference]
    empty: list[str]
    drafts: Drafts
    acceptance: float | None


@dataclass(frozen=True)
class IdentityReport:
    passed: bool
    failures: list[Finding]
    setup: Setup | None
    prompts: int
    cases: int
    longest_prompt: int
    tokens: int
    """In the plain run."""
    control: Comparison
    drafted: list[Comparison]
    first_difference: Difference | None
    format_version: int = REPORT_VERSION
    resumed: list[Resumption] = field(default_factory=list)
    together: Company | None = None
    """None where the server has one slot, and would not be given more."""

    def figures(self) -> list[Figure]:
        found = [Figure("replies compared", self.cases)]
        for run in self.drafted:
            found.append(Figure(f"identical, {run.name}", run.identical))
            if run.acceptance is not None:
                found.append(Figure(f"acceptance, {run.name}", 100 * run.acceptance, "%"))
        found += [Figure(f"identical, {r.name} resumed", r.identical) for r in self.resumed]
        if self.together:
            found.append(Figure("identical, several clients", self.together.identical))
        return found


def check_identity(
    settings: ServeSettings,
    build: Build,
    *,
    drafts: Sequence[int] = (),
    prompts: int = DEFAULT_PROMPTS,
    tokens: int = DEFAULT_TOKENS,
    observer: Observer = SILENT,
) -> IdentityReport:
    """Compare token ids for each draft length in `drafts`. Every run gets a fresh server.

    The control and the longest draft also compare resumed conversations with cold ones. That draft
    also serves several clients at once, if `serve` would.
    """
    check_size(prompts, tokens)
    variants = draft_variants(settings, drafts)
    longest = max(variants, key=lambda length: length or 0)
    resumed: list[Resumption] = []

    def served(chosen: ServeSettings, name: str, resumes: bool) -> list[Reply]:
        with start_server(chosen, build) as server:
            replies = record(server.client, cases, f"Identity, {name}", observer)
            if resumes:
                resumed.append(compare_resumed(server.client, cases, name, observer))
            return replies

    crowded = variants[longest]
    if crowded.slots == 1 and crowded.can_share and keeps_apart(build):
        crowded = crowded.with_slots(CLIENTS)

    with start_server(settings.plain(), build) as server:
        cases = make_cases(server.client, prompts, tokens)
        plain = record(server.client, cases, "Identity, plain", observer)
        alone = ask_alone(server.client, cases) if crowded.slots > 1 else []
    control = served(settings.plain(), "control", True)
    drafted: dict[int | None, list[Reply]] = {
        length: served(variant, _name(length), length == longest)
        for length, variant in variants.items()
    }
    together = None
    if alone:
        observer.progress("Identity, several clients")
        with start_server(crowded, build) as server:
            together = compare_together(server.client, cases, alone)
    replay, setup = partial(replay_margin, settings, build), Setup.of(settings, build)
    return judge(cases, plain, control, drafted, replay, setup, resumed, together)


def draft_variants(
    settings: ServeSettings, drafts: Sequence[int]
) -> dict[int | None, ServeSettings]:
    if settings.lookup and not drafts:
        return {
            None
            if settings.adaptive and settings.serving.draft
            else settings.serving.draft: settings
        }
    if 0 in drafts and not settings.lookup:
        raise InputError("a draft of 0 tokens is the plain run", "Give --draft 1 or more.")
    return {
        length: settings.with_draft(length) for length in drafts or [settings.serving.draft or 1]
    }


def judge(
    cases: Sequence[Case],
    plain: Sequence[Reply],
    control: Sequence[Reply],
    drafted: Mapping[int | None, Sequence[Reply]],
    replay: Replay,
    setup: Setup | None = None,
    resumed: Sequence[Resumption] = (),
    together: Company | None = None,
) -> IdentityReport:
    """The verdict on recorded runs. `drafted` is keyed by draft length, None if unknown."""
    repeat = compare("control", 0, cases, plain, control)
    runs = [
        compare(_name(length), length, cases, plain, replies) for length, replies in drafted.items()
    ]
    failures = control_failures(repeat)
    if repeat.drafts.drafted or any(reply.drafts.drafted for reply in plain):
        hint = "One side must be plain, as from `graft serve --draft 0`."
        failures.append(failed("no-baseline", "no plain run: both sides drafted", hint))
    for run, replies in zip(runs, drafted.values(), strict=True):
        if run.differences:
            message = (
                f"{run.name}: {len(run.differences)} of {len(cases)} replies differ from plain"
            )
            hint = "Only graft's own build, with the invariant mode on, promises identical output."
            failures.append(failed("different", message, hint))
        if not repeat.empty:
            failures += _empty_output(run)
        # Lookup alone, which has the length 0, has no head that could be dead.
        pairs = zip(cases, replies, strict=True)
        of_head = Drafts.total(reply.drafts for case, reply in pairs if case.tests_head)
        failure = (of_head if of_head.drafted else run.drafts).failure()
        if failure and (run.draft != 0 or not run.drafts.drafted):
            failures.append(replace(failure, message=f"{run.name}: {failure.message}"))
    failures += [failure for run in resumed for failure in run.failures()]
    failures += together.failures() if together else []

    first = next((found for run in (repeat, *runs) for found in run.differences), None)
    if first:
        index = [case.label for case in cases].index(first.case)
        shared = plain[index].tokens[: first.position]
        try:
            margin = replay(cases[index].prompt, shared, first.plain_token, first.other_token)
            first = replace(first, margin=margin)
        except GraftError as error:  # the verdict stands without it
            first = replace(first, no_margin_because=error.message)
    return IdentityReport(
        passed=not failures,
        failures=failures,
        setup=setup,
        prompts=len({case.number for case in cases}),
        cases=len(cases),
        longest_prompt=max(len(case.prompt) for case in cases),
        tokens=sum(len(reply.tokens) for reply in plain),
        control=repeat,
        drafted=runs,
        first_difference=first,
        resumed=list(resumed),
        together=together,
    )


def compare(
    name: str,
    draft: int | None,
    cases: Sequence[Case],
    plain: Sequence[Reply],
    other: Sequence[Reply],
) -> Comparison:
    differences, empty = [], []
    for case, ours, theirs in zip(cases, plain, other, strict=True):
        if ours.tokens != theirs.tokens:
            pairs = zip([*ours.tokens, None], [*theirs.tokens, None], strict=False)
            position, (a, b) = next(item for item in enumerate(pairs) if item[1][0] != item[1][1])
            where = name, case.label, case.question, case.seed
            differences.append(Difference(*where, position, a, b))
        elif not (has_answer(case, ours) and has_answer(case, theirs)):
            empty.append(case.label)
    identical = len(cases) - len(differences) - len(empty)
    drafts = Drafts.total(reply.drafts for reply in other)
    return Comparison(name, draft, identical, differences, empty, drafts, drafts.acceptance)


def control_failures(control: Comparison) -> list[Finding]:
    failures = _empty_output(control)
    if control.differences:
        message = f"unrepeatable: {len(control.differences)} replies differ between two equal runs"
        hint = "Nothing can be said about drafting. Use one slot (-np 1) and no other clients."
        failures.append(failed("unrepeatable", message, hint))
    return failures


def _name(length: int | None) -> str:
    return f"draft {length}" if length else "drafted"


def _empty_output(run: Comparison) -> list[Finding]:
    if not run.empty:
        return []
    message = f"empty output: {len(run.empty)} replies hold no answer, first {run.empty[0]}"
    return [failed("empty-output", message, "If thinking used up the reply, raise --tokens.")]
