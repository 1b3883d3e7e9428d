"""One chat completion, put together from a whole reply or from the events of a stream."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf_graft.errors import ServerError
from gguf_graft.measure.drafting import Drafts
from gguf_graft.serving.client import Client

PATH = "/v1/chat/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

Message = Mapping[str, object]


@dataclass
class Completion:
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    """The id, name and arguments of each tool call."""
    usage: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Any] = field(default_factory=dict)
    arrivals: list[float] = field(default_factory=list)
    """When each piece of text came. These and `seconds` count from the request."""
    seconds: float = 0.0

    @property
    def text(self) -> str:
        """The content, which a reply that is to be judged must have."""
        if not self.content.strip():
            thought = f"{len(self.reasoning)} characters of reasoning, " * bool(self.reasoning)
            raise ServerError(f"empty content, {thought}finish reason {self.finish_reason}")
        return self.content

    @property
    def cached_tokens(self) -> int:
        details = self.usage.get("prompt_tokens_details") or {}
        return int(details.get("cached_tokens") or self.timings.get("cache_n") or 0)

    @property
    def drafts(self) -> Drafts:
        generated = self.usage.get("completion_tokens")
        return Drafts.from_timings({"predicted_n": generated, **self.timings})

    def _add(self, event: Mapping[str, Any], when: float) -> None:
        self.usage = dict(event.get("usage") or self.usage)
        self.timings = dict(event.get("timings") or self.timings)
        for choice in event.get("choices") or []:
            part = choice.get("delta") or choice.get("message") or {}
            thought = part.get("reasoning_content") or part.get("reasoning") or ""
            self.content += part.get("content") or ""
            self.reasoning += thought
            self.arrivals += [when] * bool(thought or part.get("content"))
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            for position, call in enumerate(part.get("tool_calls") or []):
                known = self.calls.setdefault(call.get("index", position), {})
                for name, piece in {"id": call.get("id"), **call["function"]}.items():
                    known[name] = known.get(name, "") + (piece or "")


def complete(client: Client, request: Mapping[str, object]) -> Completion:
    found, start = Completion(), time.perf_counter()
    whole = [] if request.get("stream") else [client.post(PATH, request, "choices")]
    for event in whole or client.stream(PATH, request):
        try:
            found._add(event, time.perf_counter() - start)
        except (AttributeError, KeyError, TypeError, ValueError):
            message = f"the reply is not in OpenAI's form: {str(event)[:60]!r}"
            raise ServerError(message, "Give an OpenAI-compatible server.") from None
    found.seconds = time.perf_counter() - start
    return found


def user(content: object) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}
