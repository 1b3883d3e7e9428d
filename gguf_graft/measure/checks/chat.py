"""Chat completions, whole and streamed, and the ways in which a check can end."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import Any

from gguf_graft.errors import ServerError
from gguf_graft.measure.completions import PATH, STREAMED, Completion, Message, complete, user
from gguf_graft.measure.prompts import NO_THINKING
from gguf_graft.serving.client import Client, ServerRefusal

Talk = str | Sequence[Message]

_NOT_OFFERED = (400, 404, 415, 422, 501)
_EXTENSIONS = ("cache_prompt", "chat_template_kwargs", "ignore_eos")


class Failed(Exception):
    """The check does not hold. The text is the evidence."""


class NotApplicable(Exception):
    """The server does not offer what the check is about."""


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
        self.properties, self.ctx = client.properties(), client.context()

    def optional(self, path: str) -> object:
        """What llama-server has at `path`, and others may not."""
        with suppress(ServerError):
            return self.client.get(path)
        return None

    def whole(self, talk: Talk, **options: object) -> Completion:
        return complete(self.client, self._request(talk, options))

    def streamed(self, talk: Talk, **options: object) -> Completion:
        return complete(self.client, self._request(talk, options | STREAMED))

    def scored(self, talk: Talk, **options: object) -> tuple[Completion, list[object]]:
        """A whole reply, and the probabilities at each token if the server gives them."""
        request = self._request(talk, {"logprobs": True, "top_logprobs": 5, **options})
        try:
            with if_offered():
                reply = self.client.post(PATH, request, "choices")
        except NotApplicable:
            return self.whole(talk, **options), []
        try:
            choice = reply["choices"][0]
            counts = {name: dict(reply.get(name) or {}) for name in ("usage", "timings")}
            content = str(choice["message"].get("content") or "")
            answer = Completion(content, usage=counts["usage"], timings=counts["timings"])
            answer.reasoning = str(choice["message"].get("reasoning_content") or "")
            answer.finish_reason = choice.get("finish_reason")
            return answer, list((choice.get("logprobs") or {}).get("content") or [])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Failed(f"the reply is not in OpenAI's form: {quoted(str(reply))}") from None

    def events(self, talk: Talk, **options: object) -> Generator[dict[str, Any], None, None]:
        return self.client.stream(PATH, self._request(talk, options | STREAMED))

    def both(self, talk: Talk, **options: object) -> Iterator[tuple[str, Completion]]:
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


def require_same_scores(what: str, expected: Sequence[object], found: Sequence[object]) -> str:
    """Rounding shows in the probabilities long before it changes a word."""
    for number, (ours, theirs) in enumerate(zip_longest(expected, found), 1):
        if ours != theirs:
            raise Failed(f"{what} has the same text, but other probabilities at token {number}")
    return " and probabilities" if expected else ""
