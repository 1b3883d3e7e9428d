"""Running the checks, each to a verdict with its evidence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from gguf_graft.errors import InputError, ServerError
from gguf_graft.findings import REPORT_VERSION, Finding, failed
from gguf_graft.measure.checks import clients, protocol, recall, soak
from gguf_graft.measure.checks.chat import Chat, Failed, NotApplicable
from gguf_graft.measure.checks.soak import Round
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.files import Figure
from gguf_graft.results.subject import Setup
from gguf_graft.serving.client import Client

Status = Literal["pass", "fail", "not applicable"]

CHECKS: dict[str, Callable[..., str]] = {
    "stream": protocol.streamed_equals_whole,
    "multi-turn": recall.multi_turn,
    "stop": protocol.stop_strings,
    "limit": protocol.token_limit,
    "thinking": protocol.thinking_apart,
    "schema": protocol.json_schema,
    "tools": protocol.tool_calls,
    "image": recall.image,
    "seed": protocol.seeded_repeats,
    "resume": protocol.resumed_equals_cold,
    "copy": recall.verbatim_copy,
    "key": recall.buried_key,
    "concurrent": clients.concurrent_clients,
    "hang-up": clients.hang_up,
}
_SOAK = {
    "soak-requests": soak.no_failed_request,
    "soak-memory": soak.memory_levels_off,
    "soak-speed": soak.speed_holds,
}
_MODEL_HINT = "The model may be too weak for this: try it with --draft 0 and --cache-type f16."
_HINTS = {
    **dict.fromkeys(("multi-turn", "copy", "key", "image", "tools"), _MODEL_HINT),
    "resume": "Only graft's own build, in the invariant mode, resumes to the bits of a cold start.",
    "thinking": "Serve with --jinja and a --reasoning-format other than none.",
    "soak-memory": "llama-server keeps old prompts up to `--cache-ram`; past that, it is a leak.",
    "soak-speed": "Look for heat, swapping, or something else that uses the machine.",
}


@dataclass(frozen=True)
class Checklist:
    """What to check. `only` may name `soak`, to run nothing else."""

    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    depths: Sequence[int] = (2048,)
    """How many tokens before the question a key is buried."""
    soak_minutes: float = 0
    tokens: int = 64
    model: str | None = None
    """For a server that has several."""

    def __post_init__(self) -> None:
        for name in {*self.only, *self.skip} - {*CHECKS, "soak"}:
            raise InputError(f"there is no check {name!r}", f"Choose from {', '.join(CHECKS)}.")
        if not 0 <= self.soak_minutes < math.inf or ("soak" in self.only and not self.soak_minutes):
            raise InputError("the soak needs a length", "Give --soak MINUTES, above 0.")
        if self.tokens < 16:
            raise InputError(f"{self.tokens} tokens show too little", "Give --tokens 16 or more.")
        if not (self.names or self.soak_minutes):
            raise InputError("there is nothing left to check", "Skip fewer checks.")

    @property
    def names(self) -> list[str]:
        return [name for name in CHECKS if name in (self.only or CHECKS) and name not in self.skip]


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    evidence: str


@dataclass(frozen=True)
class CheckReport:
    passed: bool
    failures: list[Finding]
    setup: Setup | None
    model: str
    checks: list[Outcome]
    soak: list[Round] = field(default_factory=list)
    format_version: int = REPORT_VERSION

    def count(self, status: Status) -> int:
        return sum(outcome.status == status for outcome in self.checks)

    def figures(self) -> list[Figure]:
        found = [
            Figure("checks passed", self.count("pass")),
            Figure("checks failed", self.count("fail")),
            Figure("checks not applicable", self.count("not applicable")),
        ]
        if self.soak:
            found.append(Figure("soak requests", sum(each.requests for each in self.soak)))
            found.append(Figure("soak errors", sum(len(each.errors) for each in self.soak)))
        return found


_EVERYTHING = Checklist()


def check_url(
    url: str | Client, checklist: Checklist = _EVERYTHING, observer: Observer = SILENT
) -> CheckReport:
    """Check a running server. One that does not answer at all is an error, and not a verdict."""
    client = Client(url) if isinstance(url, str) else url
    chat = Chat(client, checklist.model, checklist.tokens)
    steps: list[tuple[str, Callable[[], str]]] = []
    for name in checklist.names:
        if name == "key":
            steps += [(name, partial(CHECKS[name], chat, depth)) for depth in checklist.depths]
        else:
            steps.append((name, partial(CHECKS[name], chat)))
    outcomes: list[Outcome] = []
    for name, step in steps:
        observer.progress("Checking", len(outcomes), len(steps))
        outcomes.append(_outcome(name, step))
    rounds = []
    if checklist.soak_minutes and "soak" not in checklist.skip:
        rounds = soak.soak(chat, checklist.soak_minutes, soak.listener(client), observer)
        outcomes += [_outcome(name, partial(judge, rounds)) for name, judge in _SOAK.items()]
    failures = [
        failed(found.name, f"{found.name}: {found.evidence}", _hint(found))
        for found in outcomes
        if found.status == "fail"
    ]
    if not any(found.status != "not applicable" for found in outcomes):
        hint = "Choose checks that this server and its model can take."
        failures.append(failed("nothing-checked", "nothing was checked: no check applied", hint))
    return CheckReport(not failures, failures, None, chat.model, outcomes, rounds)


def _outcome(name: str, step: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, "pass", step())
    except NotApplicable as reason:
        return Outcome(name, "not applicable", str(reason))
    except (Failed, ServerError) as evidence:
        return Outcome(name, "fail", str(evidence))


def _hint(outcome: Outcome) -> str:
    if "characters of reasoning, finish reason length" in outcome.evidence:
        return "Thinking used up the reply: raise --tokens, or lower the reasoning effort."
    return _HINTS.get(outcome.name, "See the server's log.")
