"""A few of the cases, asked so that their probabilities can be compared bit for bit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from gguf_graft.measure.drafting import with_the_head
from gguf_graft.measure.transcripts import Case
from gguf_graft.serving.client import Client

TOKENS = 48  # more than the invariant mode's widest batch

_PROMPTS = (1, 5, 10, 15)  # a short one, and the first three that are padded

Answer = dict[str, Any]


@dataclass(frozen=True)
class Divergence:
    """The first token at which two replies, or their probabilities, differ."""

    case: str
    position: int
    text_differs: bool


def few_of(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.number in _PROMPTS]


def request_for(case: Case, prompt: list[int], *, cached: bool) -> dict[str, object]:
    return {
        "prompt": prompt,
        "n_predict": min(case.max_tokens, TOKENS),
        "ignore_eos": True,
        "cache_prompt": cached,
        "return_tokens": True,
        "n_probs": 5,
        **({"temperature": 0} if case.seed is None else {"temperature": 1, "seed": case.seed}),
    }


def ask(client: Client, case: Case, prompt: list[int], *, cached: bool) -> Answer:
    request = request_for(case, prompt, cached=cached)
    request |= with_the_head(client, 3) if case.tests_head else {}
    return client.post("/completion", request, "tokens", "timings")


def divergence(case: Case, ours: Answer, theirs: Answer) -> Divergence | None:
    pairs = enumerate(zip_longest(_steps(ours), _steps(theirs)))
    position = next((at for at, (one, other) in pairs if one != other), None)
    if position is None:
        return None
    return Divergence(case.label, position, ours["tokens"] != theirs["tokens"])


def _steps(answer: Answer) -> list[tuple[object, object]]:
    return list(zip_longest(answer["tokens"], answer.get("completion_probabilities") or []))
