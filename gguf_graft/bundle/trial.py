"""Running a new bundle through its own launcher, before it gets its name."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gguf_graft.bundle import validation
from gguf_graft.bundle.validation import Check
from gguf_graft.errors import CheckFailed
from gguf_graft.findings import REPORT_VERSION, Finding, raise_first
from gguf_graft.host import cache
from gguf_graft.measure.drafting import Drafts, continuation, with_the_head
from gguf_graft.measure.prompts import PROBE_PROMPTS
from gguf_graft.progress import Observer
from gguf_graft.results.files import Figure
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import await_start, claim_port, logged_child
from gguf_graft.serving.settings import LOOPBACK, MAX_INVARIANT_DRAFT, ServeSettings

LAUNCHER = validation.WINDOWS_LAUNCHER if sys.platform == "win32" else validation.LAUNCHER

_CONTEXT = 2048
_TOKENS = 32
_KEPT = ("LLAMA_ARG_THREADS",)  # the server's other variables would change what is tried


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    tokens: list[int]
    drafts: Drafts


@dataclass(frozen=True)
class TrialReport:
    context: int
    replies: list[Reply]
    """With DRAFTING=on."""
    plain: list[Reply]
    """With DRAFTING=off. Empty if nothing drafts."""
    format_version: int = REPORT_VERSION

    @property
    def drafts(self) -> Drafts:
        return Drafts.total(reply.drafts for reply in self.replies)

    @property
    def identical(self) -> int:
        return sum(a.tokens == b.tokens for a, b in zip(self.replies, self.plain, strict=False))

    def figures(self) -> list[Figure]:
        found = [
            Figure("context of the trial", self.context, "tokens"),
            Figure("greedy replies", len(self.replies)),
            Figure("tokens in them", self.drafts.generated),
        ]
        if self.plain:
            found.append(Figure("replies identical without drafting", self.identical))
        return found


def launch_command(folder: Path) -> list[str]:
    return [*["sh"] * (sys.platform != "win32"), str(folder / LAUNCHER)]


def try_bundle(
    folder: Path, settings: ServeSettings, quant: str, observer: Observer
) -> TrialReport:
    context = min(_CONTEXT, settings.serving.ctx)
    observer.progress(f"Trying {LAUNCHER} on {settings.model.name}")
    replies = partial(_replies, folder, quant, context)
    return TrialReport(context, replies("on"), replies("off") if settings.drafts else [])


def judge(
    report: TrialReport, settings: ServeSettings, patched: bool
) -> tuple[list[Check], list[Finding]]:
    """Raises CheckFailed if the bundle does not do what its card would say."""
    checks = [Check("serves", True, f"{LAUNCHER} started, and answered each prompt")]
    findings = []
    if settings.serving.draft and (failure := report.drafts.failure()):
        if not report.drafts.drafted:
            raise_first([failure])
        findings.append(Finding("warning", failure.code, LAUNCHER, f"possibly a {failure.message}"))
    longest = max(settings.serving.draft, settings.lookup)
    if report.plain and report.identical == len(report.plain):
        checks.append(Check("identity", True, "drafting changed no token of those replies"))
    elif report.plain and patched and settings.invariant and longest <= MAX_INVARIANT_DRAFT:
        hint = "`graft identity` shows where. No bundle was made."
        raise CheckFailed("drafting changes the replies of the bundle's server", hint)
    elif report.plain:
        message = "with these settings, drafting changes the replies"
        findings.append(Finding("warning", "different", LAUNCHER, message))
    return checks, findings


def _replies(folder: Path, quant: str, context: int, drafting: str) -> list[Reply]:
    port = claim_port(LOOPBACK, 0)
    env = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(("LLAMA", "GGML"))}
    env |= {"PORT": str(port), "CONTEXT": str(context), "DRAFTING": drafting, "QUANT": quant}
    client, log = Client(f"http://{LOOPBACK}:{port}"), cache.home() / "logs" / f"bundle-{port}.log"
    with logged_child(launch_command(folder), env, log) as process:
        await_start(LAUNCHER, process, log, client.is_healthy)
        replies = [_ask(client, prompt) for prompt in PROBE_PROMPTS.values()]
    log.unlink()
    return replies


def _ask(client: Client, prompt: str) -> Reply:
    forced = with_the_head(client)
    reply = continuation(client, client.render(prompt), _TOKENS, ignore_eos=True, **forced)
    return Reply(prompt, reply.text, reply.tokens, reply.drafts)
