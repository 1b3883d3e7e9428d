"""Whether what is sent reaches the model. A weak model fails these on a sound server too."""

import base64
import io
import random

from PIL import Image

from gguf_graft.measure.checks.chat import (
    Chat,
    Failed,
    NotApplicable,
    if_offered,
    quoted,
    require_equal,
    shared_start,
)
from gguf_graft.measure.completions import assistant, user

NAME, KEY = "Matilda", "58213"
PASSAGE = "The ferry left pier 14 at 06:52, carrying 308 crates of pears and one grey piano."

_COLOURS = {"red": b"\xff\x00\x00", "blue": b"\x00\x00\xff"}
_GOODS = ("rope", "apples", "nails", "candles", "blankets", "soap", "maps", "flour", "boots")
_PLACES = ("cellar", "attic", "barn", "shed", "hall", "kitchen", "yard")
_ROOM = 128  # for the template, the question, and the error in the count


def multi_turn(chat: Chat) -> str:
    talk = [
        user(f"Hello, my name is {NAME}."),
        assistant("Hello! How can I help?"),
        user("What is the capital of France?"),
        assistant("Paris."),
        user("What is my name?"),
    ]
    reply = chat.whole(talk).text
    if NAME.lower() not in reply.lower():
        raise Failed(f"asked for the name from two turns before, it said {quoted(reply)}")
    return f"recalled the name from two turns before: {quoted(reply)}"


def verbatim_copy(chat: Chat) -> str:
    request = f"Repeat this sentence exactly, word for word:\n\n{PASSAGE}"
    reply = chat.whole(request, max_tokens=max(chat.tokens, 128)).text
    start = max(range(len(reply)), key=lambda at: shared_start(PASSAGE, reply[at:]))
    require_equal("the copy", PASSAGE, reply[start : start + len(PASSAGE)])
    return f"copied all {len(PASSAGE)} characters"


def buried_key(chat: Chat, depth: int) -> str:
    """The key lies about `depth` tokens before the question."""
    if 0 < chat.ctx < depth + chat.tokens + _ROOM:
        deepest = chat.ctx - chat.tokens - _ROOM
        raise NotApplicable(
            f"a context of {chat.ctx:,} tokens holds a depth of {deepest:,} at most"
        )

    def prompt(lines: int) -> str:
        return (
            f"{inventory(3, 1)}The secret key is {KEY}. Remember it.\n{inventory(lines, 2)}\n"
            "What is the secret key?"
        )

    def length(lines: int) -> int:
        counted = chat.whole(prompt(lines), max_tokens=1).usage.get("prompt_tokens")
        return int(counted or len(prompt(lines)) // 4)

    # Lines differ in length, so the count is taken again on a large sample.
    bare, lines = length(0), 8
    for reach in (min(depth, 4096), depth):
        lines = max(1, reach * lines // max(1, length(lines) - bare))
    answer = chat.whole(prompt(lines))
    counted = answer.usage.get("prompt_tokens")
    where = f"{counted - bare:,} tokens back" if counted else f"about {depth:,} tokens back"
    if KEY not in answer.text:
        raise Failed(f"asked for {KEY} from {where}, it said {quoted(answer.text)}")
    return f"found {KEY} from {where}"


def image(chat: Chat) -> str:
    if chat.properties.get("modalities", {}).get("vision") is False:
        raise NotApplicable("the server takes no images")
    for colour, pixel in _COLOURS.items():
        parts = [
            square(pixel),
            {"type": "text", "text": "What colour is this image? Answer in one word."},
        ]
        with if_offered():
            reply = chat.whole([user(parts)]).text
        if [name for name in _COLOURS if name in reply.lower()] != [colour]:
            raise Failed(f"shown a {colour} square, it said {quoted(reply)}")
    return f"named a {' and a '.join(_COLOURS)} square"


def inventory(lines: int, seed: int) -> str:
    """Dull sentences without a digit."""
    draw = random.Random(seed).random

    def pick(words: tuple[str, ...]) -> str:
        return words[int(draw() * len(words))]

    return "".join(f"We keep the {pick(_GOODS)} in the {pick(_PLACES)}.\n" for _ in range(lines))


def square(pixel: bytes, side: int = 224) -> dict[str, object]:
    """An image of one colour, as a part of a message."""
    file = io.BytesIO()
    Image.new("RGB", (side, side), tuple(pixel)).save(file, "PNG")
    address = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": address}}
