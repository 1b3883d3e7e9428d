"""One timed reply, and the spread of several."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gguf_graft.measure.completions import STREAMED, complete, user
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import NO_THINKING
from gguf_graft.serving.client import Client

GREEDY: Mapping[str, object] = {"temperature": 0, **NO_THINKING}


@dataclass(frozen=True)
class Sample:
    """One reply. The rate leaves out the first token, and is None if there was no other."""

    text: str
    finish_reason: str | None
    tokens_per_second: float | None
    first_token_ms: float | None
    drafts: Drafts
    reasoning: str = ""


@dataclass(frozen=True)
class Spread:
    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(statistics.median(known), min(known), max(known)) if known else None


def ask(client: Client, prompt: str, tokens: int, how: Mapping[str, object] = GREEDY) -> Sample:
    """One streamed reply. The server's timings count if it has any."""
    request = {"messages": [user(prompt)], "max_tokens": tokens, "cache_prompt": False}
    found = complete(client, {**request, **STREAMED, **how})
    times, rate = found.arrivals, None
    drafts = replace(found.drafts, generated=found.drafts.generated or len(times))
    if len(times) > 1:
        by_our_clock = (drafts.generated - 1) / (times[-1] - times[0])
        rate = found.timings.get("predicted_per_second") or by_our_clock
    first = times[0] * 1000 if times else None
    return Sample(found.content, found.finish_reason, rate, first, drafts, found.reasoning)
