"""Chat completions, whole and streamed, and the ways in which a check can end."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from gguf_graft.errors import ServerError
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import NO_THINKING
from gguf_graft.serving.client import Client, ServerRefusal

Message = Mapping[str, object]
Talk = str | Sequence[Message]

_PATH = "/v1/chat/completions"
_NOT_OFFERED = (400, 404, 415, 422, 501)
_EXTENSIONS = ("cache_prompt", "chat_template_kwargs", "ignore_eos")


class Failed(Exception):
    """The check does not hold. The text is the evidence."""


class NotApplicable(Exception):
    """The server does not offer what the check is about."""


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    """The id, name and arguments of each tool call."""
    usage: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def text(self) -> str:
        """The content, which a reply that is to be judged must have."""
        if not self.content.strip():
            thought = f"{len(self.reasoning)} characters of reasoning, " * bool(self.reasoning)
            raise Failed(f"empty content, {thought}finish reason {self.finish_reason}")
        return self.content

    @property
    def cached_tokens(self) -> int:
        details = self.usage.get("prompt_tokens_details") or {}
        return int(details.get("cached_tokens") or self.timings.get("cache_n") or 0)

    @property
    def drafts(self) -> Drafts:
        generated = self.usage.get("completion_tokens")
        return Drafts.from_timings({"predicted_n": generated, **self.timings})

    def add(self, event: Mapping[str, Any]) -> None:
        """Take in a whole reply, or one event of a stream."""
        try:
            self.usage = dict(event.get("usage") or self.usage)
            self.timings = dict(event.get("timings") or self.timings)
            for choice in event.get("choices") or []:
                part = choice.get("delta") or choice.get("message") or {}
                self.content += part.get("content") or ""
                self.reasoning += part.get("reasoning_content") or part.get("reasoning") or ""
                self.finish_reason = choice.get("finish_reason") or self.finish_reason
                for position, call in enumerate(part.get("tool_calls") or []):
                    known = self.calls.setdefault(call.get("index", position), {})
                    for name, piece in {"id": call.get("id"), **call["function"]}.items():
                        known[name] = known.get(name, "") + (piece or "")
        except (AttributeError, KeyError, TypeError, ValueError):
            raise Failed(f"the reply is not in OpenAI's form: {quoted(str(event))}") from None


class Chat:
    """Greedy, without thinking and without prompt reuse, unless a request says otherwise."""

    def __init__(self, client: Client, model: str | None = None, tokens: int = 64) -> None:
        self.client, self.tokens = client.naming(model), tokens
        self.model = client.model or ""
        self.takes_extensions = True
        try:
            self.whole("Hello.", max_tokens=1)
        except ServerRefusal as refusal:
            if refusal.status not in _NOT_OFFERED:
                raise
            self.takes_extensions = False  # a strict server refuses llama-server's fields
            self.whole("Hello.", max_tokens=1)
        self.properties = _dictionary(self.optional("/props"))
        """Empty, except from llama-server."""
        self.ctx = int(self.properties.get("default_generation_settings", {}).get("n_ctx", 0))

    def optional(self, path: str) -> object:
        """What llama-server has at `path`, and others may not."""
        with suppress(ServerError):
            return self.client.get(path)
        return None

    def whole(self, talk: Talk, **options: object) -> Answer:
        answer, start = Answer(), time.perf_counter()
        answer.add(self.client.post(_PATH, self._request(talk, options), "choices"))
        answer.seconds = time.perf_counter() - start
        return answer

    def events(self, talk: Talk, **options: object) -> Generator[dict[str, Any], None, None]:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return self.client.stream(_PATH, self._request(talk, options | streaming))

    def streamed(self, talk: Talk, **options: object) -> Answer:
        answer, start = Answer(), time.perf_counter()
        for event in self.events(talk, **options):
            answer.add(event)
        answer.seconds = time.perf_counter() - start
        return answer

    def both(self, talk: Talk, **options: object) -> Iterator[tuple[str, Answer]]:
        yield "whole", self.whole(talk, **options)
        yield "streamed", self.streamed(talk, **options)

    def _request(self, talk: Talk, options: Mapping[str, object]) -> dict[str, object]:
        request = {
            "messages": [user(talk)] if isinstance(talk, str) else talk,
            "max_tokens": self.tokens,
            "temperature": 0,
            "cache_prompt": False,
            **NO_THINKING,
            **options,
        }
        return {k: v for k, v in request.items() if self.takes_extensions or k not in _EXTENSIONS}


@contextmanager
def if_offered() -> Iterator[None]:
    """A server that turns the request down lacks the feature; one that breaks on it fails."""
    try:
        yield
    except ServerRefusal as refusal:
        if refusal.status in _NOT_OFFERED:
            raise NotApplicable(refusal.message) from None
        raise


def user(content: object) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def quoted(text: str, limit: int = 60) -> str:
    return repr(text[:limit]) + "..." * (len(text) > limit)


def shared_start(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def require_equal(what: str, expected: str, found: str) -> None:
    if expected != found:
        at = shared_start(expected, found)
        raise Failed(
            f"{what} differs at character {at + 1}: "
            f"{quoted(found[at:], 30)}, not {quoted(expected[at:], 30)}"
        )


def _dictionary(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
