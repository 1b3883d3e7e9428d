"""One timed reply, and the spread of several."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
    request = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "cache_prompt": False,
        "stream": True,
        "stream_options": {"include_usage": True},
        **how,
    }
    text, reasoning, finish_reason, arrivals = "", "", None, []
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
            reasoning += delta.get("reasoning_content") or ""
            finish_reason = choice.get("finish_reason") or finish_reason
    count = timings.get("predicted_n") or usage.get("completion_tokens") or len(arrivals)
    rate = None
    if len(arrivals) > 1:
        rate = timings.get("predicted_per_second") or (count - 1) / (arrivals[-1] - arrivals[0])
    first = (arrivals[0] - start) * 1000 if arrivals else None
    drafts = Drafts.from_timings({**timings, "predicted_n": count})
    return Sample(text, finish_reason, rate, first, drafts, reasoning)
