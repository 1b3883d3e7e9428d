"""Clients that come together, and clients that leave."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from gguf_graft.measure.checks.chat import (
    Chat,
    Failed,
    quoted,
    require_equal,
    require_same_scores,
    shared_start,
)
from gguf_graft.measure.checks.protocol import QUESTION
from gguf_graft.measure.prompts import questions

_CLIENTS = 4
_ABANDONED_TOKENS = 2048
_OVERRUN = 256  # tokens that a server may still write before it notices
_WATCH_SECONDS = 60


def concurrent_clients(chat: Chat) -> str:
    asked = questions()[:_CLIENTS]
    alone = [chat.whole(question).text for question in asked]
    with ThreadPoolExecutor(_CLIENTS) as pool:
        together = [answer.text for answer in pool.map(chat.streamed, asked)]
    for number, (own, found) in enumerate(zip(alone, together, strict=True), 1):
        if _serves_as_alone(chat):
            require_equal(f"client {number}'s reply", own, found)
        # Requests that share a batch may drift apart by rounding, but must not be mixed up.
        likeness = shared_start(own, found)
        if not likeness or likeness < max(shared_start(other, found) for other in alone):
            raise Failed(f"client {number} got {quoted(found)}, and alone {quoted(own)}")
    same = sum(own == found for own, found in zip(alone, together, strict=True))
    return f"{_CLIENTS} at once each got their own reply; {same} the very same as alone"


def _serves_as_alone(chat: Chat) -> bool:
    said = chat.properties
    return said.get("total_slots") == 1 or said.get("independent_slots") is True


def hang_up(chat: Chat) -> str:
    before, scores = chat.scored(QUESTION)
    abandon(chat)
    first = written = _in_progress(chat)
    deadline = time.monotonic() + _WATCH_SECONDS
    while written and first and time.monotonic() < deadline:
        if written - first > _OVERRUN:
            raise Failed(f"the server wrote over {_OVERRUN} more tokens for a client that had left")
        time.sleep(0.02)
        written = _in_progress(chat)
    if written:
        raise Failed(f"the server was still busy {_WATCH_SECONDS} s after the client had left")
    after, later_scores = chat.scored(QUESTION)
    require_equal("the next client's reply", before.text, after.text)
    alone = _serves_as_alone(chat)
    also = require_same_scores("the next client's reply", scores, later_scores) if alone else ""
    stopped = "" if written is None else "the server stopped writing, and "
    return f"{stopped}the next client got its usual reply{also}"


def abandon(chat: Chat) -> None:
    """Ask for a long reply, and leave after its first words."""
    limit = min(_ABANDONED_TOKENS, chat.ctx // 2 or _ABANDONED_TOKENS)
    with closing(chat.events(questions()[0], max_tokens=limit, ignore_eos=True)) as events:
        list(islice(events, 4))


def _in_progress(chat: Chat) -> int | None:
    """One more than the tokens written so far, or 0 when idle. None if the server does not say."""
    slots = chat.optional("/slots")
    if not isinstance(slots, list):
        return None
    busy = [slot.get("next_token") or {} for slot in slots if slot.get("is_processing")]
    counts = [entry[0] if isinstance(entry, list) else entry for entry in busy]
    return sum(1 + int(count.get("n_decoded", 0)) for count in counts)
