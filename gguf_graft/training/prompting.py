"""A model's chat template and the user's prompts as tokens, just as the server makes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError
from gguf_graft.progress import Observer
from gguf_graft.serving.client import Client, ServerRefusal
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.storage import Model

TEMPLATE_KEY = "tokenizer.chat_template"
ROW = 512  # tokens of one prompt with its reply, unless the user's prompts need more
LONGEST_ROW = 2048

_REPLY_ROOM = 256  # also what llama.cpp rounds a context to
_MARK = "WhereTheQuestionGoes"
_ADD_TEMPLATE = f"`graft edit MODEL OUT --set-file {TEMPLATE_KEY}=chat.jinja` sets one."


@dataclass(frozen=True)
class Frame:
    """What the template puts before and after a user's first message."""

    before: list[int]
    after: list[int]


@dataclass(frozen=True)
class Prompting:
    frames: list[Frame]
    """With thinking and without, where the template tells them apart."""
    questions: list[list[int]]
    length: int


def require_template(model: Model) -> None:
    if not (model.metadata.string(TEMPLATE_KEY) or "").strip():
        raise InputError(
            f"{model.label} has no chat template, so it cannot be asked to write replies",
            f"Use the model's instruction-tuned release. {_ADD_TEMPLATE}",
        )


def read_prompting(
    model: Path, context: int, prompts: Sequence[str], build: Build, observer: Observer
) -> Prompting:
    """`context` is the length that the model was trained to."""
    idle = ("--device", "none", "--no-warmup", "--no-repack")
    settings = serve_settings(model, ctx=_REPLY_ROOM, draft=0, cache_type="f16", server_args=idle)
    with start_server(settings, build) as server:
        first, second = (_frame(server.client, model, thinking) for thinking in (False, True))
        questions = [server.client.tokenize(prompt, parse_special=False) for prompt in prompts]
    frames = [first] if first == second else [first, second]
    around = max(len(frame.before) + len(frame.after) for frame in frames)
    needed = around + max(map(len, questions), default=0) + _REPLY_ROOM
    length = min(max(ROW, -(-needed // _REPLY_ROOM) * _REPLY_ROOM), LONGEST_ROW, context)
    room = length - around - min(_REPLY_ROOM, length // 4)
    if room < 2:
        message = f"the chat template of {model} takes {around} of a reply's {length} tokens"
        raise InputError(message, f"Shorten its system message. {_ADD_TEMPLATE}")
    if cut := sum(len(question) > room for question in questions):
        observer.note(f"{cut} of the prompts lose their middle, to fit in {room:,} tokens")
    ends = room // 2
    kept = [ids if len(ids) <= room else ids[:ends] + ids[-ends:] for ids in questions]
    return Prompting(frames, kept, length)


def _frame(client: Client, model: Path, thinking: bool) -> Frame:
    try:
        prompt = client.render(_MARK, chat_template_kwargs={"enable_thinking": thinking})
    except ServerRefusal as error:
        message = f"the chat template of {model} fails on one message: {error.message}"
        raise InputError(message, _ADD_TEMPLATE) from error
    before, mark, after = prompt.partition(_MARK)
    frame = Frame(client.tokenize(before, add_special=True), client.tokenize(after))
    if not (mark and frame.before and frame.after):
        message = f"the chat template of {model} does not mark where a user's message lies"
        raise InputError(message, _ADD_TEMPLATE)
    return frame
