"""Does a cached start change a bit? A conversation's second turn, resumed and then cold."""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf_graft.findings import Finding, failed
from gguf_graft.measure.drafting import SLACK
from gguf_graft.measure.identity.scored import TOKENS, Divergence, ask, divergence, few_of
from gguf_graft.measure.transcripts import Case
from gguf_graft.progress import Observer
from gguf_graft.serving.client import Client


@dataclass(frozen=True)
class Resumption:
    """One server's conversations, but for those of which it reused nothing."""

    name: str
    identical: int
    differences: list[Divergence]
    reused_tokens: int

    def failures(self) -> list[Finding]:
        if not self.differences:
            return []
        counts = f"{len(self.differences)} of {len(self.differences) + self.identical}"
        message = f"{self.name}: {counts} resumed replies differ from a cold start's"
        hint = "Only graft's own build, with the invariant mode on, promises that they are equal."
        return [failed("resumed-differs", message, hint)]


def compare_resumed(
    client: Client, cases: Sequence[Case], name: str, observer: Observer
) -> Resumption:
    """Each case is answered, and then followed by the first case's prompt as its second turn."""
    follow_up, ctx = cases[0].prompt, client.context()
    chosen = [
        case
        for case in few_of(cases)
        if not 0 < ctx < len(case.prompt) + len(follow_up) + 2 * TOKENS + SLACK
    ]
    identical, reused, differences = 0, 0, []
    for done, case in enumerate(chosen):
        observer.progress(f"Identity, {name} resumed", done, len(chosen))
        opening = ask(client, case, case.prompt, cached=True)
        talk = case.prompt + opening["tokens"] + follow_up
        resumed, cold = (ask(client, case, talk, cached=cached) for cached in (True, False))
        if not (cached_tokens := int(resumed["timings"].get("cache_n") or 0)):
            continue
        reused += cached_tokens
        if found := divergence(case, resumed, cold):
            differences.append(found)
        else:
            identical += 1
    return Resumption(name, identical, differences, reused)
