"""A conversation with a server, and what a request says when thinking is turned on or off."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from time import perf_counter

from gguf_graft.errors import ServerError
from gguf_graft.measure.completions import PATH, STREAMED, Completion, Message, assistant, user
from gguf_graft.recipe.catalog import load_recipe
from gguf_graft.serving.client import Client, ServerRefusal
from gguf_graft.serving.settings import ServeSettings


def no_thinking(settings: ServeSettings, recipe: str | None) -> dict[str, float]:
    """The recipe's sampling for when thinking is off, less what the user's own arguments set."""
    name = recipe or settings.recipe
    table = load_recipe(name).no_thinking if name else None
    values = asdict(table).items() if table else ()
    return {
        key: value
        for key, value in values
        if value is not None and not settings.own.has(_option(key), f"--{key}")
    }


def thinking_arguments(thinks: bool, sampling: Mapping[str, float]) -> list[str]:
    """What makes that a server's default. `sampling` is what `no_thinking` gives."""
    words = [word for key, value in sampling.items() for word in (_option(key), str(value))]
    return ["--reasoning", "on"] if thinks else ["--reasoning", "off", *words]


def _option(key: str) -> str:
    return "--temp" if key == "temperature" else f"--{key.replace('_', '-')}"


@dataclass
class Conversation:
    client: Client
    system: str | None = None
    thinks: bool | None = None
    """None leaves it to the server."""
    no_thinking: Mapping[str, float] = field(default_factory=dict)
    tokens: int | None = None
    """The longest reply."""
    turns: list[tuple[Message, Message]] = field(default_factory=list)
    """The questions and replies that the model is still shown."""

    def ask(self, text: str) -> Generator[Completion, None, None]:
        """The reply so far, after each event. Closing it stops the server. It is not remembered.

        If the context is full, the oldest turns are forgotten, as soon as that has helped.
        """
        for forgotten in range(len(self.turns) + 1):
            try:
                with closing(self._stream(self.turns[forgotten:], text)) as stream:
                    for reply in stream:
                        del self.turns[:forgotten]
                        forgotten = 0
                        yield reply
                return
            except ServerRefusal as refusal:
                is_full = refusal.status == 400 and "context" in refusal.message
                if not is_full or forgotten == len(self.turns):
                    raise

    def remember(self, text: str, reply: Completion) -> None:
        """A reply that was stopped counts as far as it came; one that said nothing does not."""
        if reply.content:
            thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            self.turns.append((user(text), {**assistant(reply.content), **thought}))

    def _stream(
        self, turns: list[tuple[Message, Message]], text: str
    ) -> Generator[Completion, None, None]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, *(message for turn in turns for message in turn), user(text)]
        # With progress, a server that reads a long prompt keeps talking, and so can be stopped.
        request = {"messages": messages, **STREAMED, "return_progress": True}
        if self.tokens:
            request["max_tokens"] = self.tokens
        if self.thinks is not None:
            request["chat_template_kwargs"] = {"enable_thinking": self.thinks}
            request |= {} if self.thinks else self.no_thinking
        reply, start = Completion(), perf_counter()
        with closing(self.client.stream(PATH, request)) as events:
            for event in events:
                try:
                    reply._add(event, perf_counter() - start)
                except (AttributeError, KeyError, TypeError, ValueError):
                    message = f"the reply is not in OpenAI's form: {str(event)[:60]!r}"
                    raise ServerError(message, "Give an OpenAI-compatible server.") from None
                yield reply
        if reply.finish_reason is None:
            raise ServerError("the reply broke off", "See the server's log, and ask again.")
