"""Does a cached start change a bit? A conversation's second turn, resumed and then cold."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from gguf_graft.findings import Finding, failed
from gguf_graft.measure.drafting import SLACK
from gguf_graft.measure.transcripts import Case
from gguf_graft.progress import Observer
from gguf_graft.serving.client import Client

_PROMPTS = (1, 5, 10, 15)  # a short one, and the first three that are padded
_TOKENS = 48  # more than the invariant mode's widest batch


@dataclass(frozen=True)
class Divergence:
    """The first token at which the resumed reply, or a probability, is not the cold one's."""

    case: str
    position: int
    text_differs: bool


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
        for case in cases
        if case.number in _PROMPTS
        and not 0 < ctx < len(case.prompt) + len(follow_up) + 2 * _TOKENS + SLACK
    ]
    identical, reused, differences = 0, 0, []
    for done, case in enumerate(chosen):
        observer.progress(f"Identity, {name} resumed", done, len(chosen))
        opening = _ask(client, case, case.prompt, cached=True)
        talk = case.prompt + opening["tokens"] + follow_up
        resumed, cold = (_ask(client, case, talk, cached=cached) for cached in (True, False))
        if not (cached_tokens := int(resumed["timings"].get("cache_n") or 0)):
            continue
        reused += cached_tokens
        pairs = enumerate(zip_longest(_steps(resumed), _steps(cold)))
        position = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
        if position is None:
            identical += 1
        else:
            text_differs = resumed["tokens"] != cold["tokens"]
            differences.append(Divergence(case.label, position, text_differs))
    return Resumption(name, identical, differences, reused)


def _ask(client: Client, case: Case, prompt: list[int], *, cached: bool) -> dict[str, Any]:
    request = {
        "prompt": prompt,
        "n_predict": min(case.max_tokens, _TOKENS),
        "ignore_eos": True,
        "cache_prompt": cached,
        "return_tokens": True,
        "n_probs": 5,
        **({"temperature": 0} if case.seed is None else {"temperature": 1, "seed": case.seed}),
    }
    return client.post("/completion", request, "tokens", "timings")


def _steps(answer: dict[str, Any]) -> list[tuple[object, object]]:
    return list(zip_longest(answer["tokens"], answer.get("completion_probabilities") or []))
