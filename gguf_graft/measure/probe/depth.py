"""Decoding, prefill and first-token time with the context filled."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf_graft.errors import InputError, ServerError
from gguf_graft.measure.drafting import SLACK, Drafts
from gguf_graft.measure.samples import Sample, Spread
from gguf_graft.measure.transcripts import padded_prompt
from gguf_graft.serving.client import Client

_TOO_SHORT = 16  # a reply of fewer tokens times nothing but its start


@dataclass(frozen=True)
class DepthTiming:
    """One depth on one server. Prefill and the first token are timed once, from a cold start."""

    prompt_tokens: int
    tokens_per_second: Spread | None
    prefill_tokens_per_second: float
    first_token_ms: float
    acceptance: float | None
    forced: bool
    """A reply ended at once, so it was asked again with the end-of-turn token banned."""
    samples: list[Sample]


@dataclass(frozen=True)
class DepthResult:
    depth: int
    prompt_tokens: int
    """The depth, unless the question alone is longer."""
    plain: DepthTiming | None
    drafted: DepthTiming | None
    speedup: float | None

    @property
    def name(self) -> str:
        return f"depth {self.depth:,}"


def room_for(depth: int, tokens: int) -> int:
    return depth + tokens + SLACK


def check_depth(depth: int, tokens: int, ctx: int) -> None:
    """`ctx` is 0 if it is not known."""
    if depth and 0 < ctx < room_for(depth, tokens):
        deepest = max(0, ctx - room_for(0, tokens))
        raise InputError(
            f"a context of {ctx:,} tokens cannot hold a depth of {depth:,} and {tokens} more",
            f"Give --depth {deepest} or less, or fewer --tokens.",
        )


def time_depth(client: Client, depth: int, questions: Sequence[str], tokens: int) -> DepthTiming:
    """Answer each question after the same filler, which the server reads only once."""
    prompts = [padded_prompt(client, question, depth, seed=0)[0] for question in questions]
    cold, timings = _complete(client, prompts[0], tokens, cache_prompt=False)
    samples, forced = [], False
    for index, prompt in enumerate(prompts):
        sample = _complete(client, prompt, tokens)[0] if index else cold
        if sample.drafts.generated < min(tokens, _TOO_SHORT):
            sample, forced = _complete(client, prompt, tokens, ignore_eos=True)[0], True
        samples.append(sample)
    return DepthTiming(
        len(prompts[0]),
        Spread.of([sample.tokens_per_second for sample in samples]),
        timings["prompt_per_second"],
        cold.first_token_ms or 0,
        Drafts.total(sample.drafts for sample in samples).acceptance,
        forced,
        samples,
    )


def _complete(
    client: Client, prompt: list[int], tokens: int, **how: bool
) -> tuple[Sample, dict[str, Any]]:
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "stream": True}
    text, first, last, start = "", None, {}, time.perf_counter()
    for last in client.stream("/completion", {**request, "cache_prompt": True, **how}):
        first = first or (time.perf_counter() - start) * 1000
        text += last.get("content") or ""
    timings = last.get("timings") or {}
    if not timings.get("prompt_per_second"):
        raise ServerError(f"{client.url} gives no timings", "--depth needs a llama-server.")
    drafts = Drafts.from_timings(timings)
    rate = timings.get("predicted_per_second") if drafts.generated > 1 else None
    reason = "length" if last.get("stop_type") == "limit" else "stop"
    return Sample(text, reason, rate, first, drafts), timings
