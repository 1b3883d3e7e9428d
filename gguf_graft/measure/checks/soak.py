"""The same mixed traffic, round after round, while memory and speed are watched."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from gguf_graft.errors import ServerError
from gguf_graft.host import machine
from gguf_graft.host.machine import MIB
from gguf_graft.measure.checks.chat import Chat, Failed, NotApplicable
from gguf_graft.measure.checks.clients import abandon
from gguf_graft.measure.checks.recall import inventory
from gguf_graft.measure.completions import Completion, assistant, user
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import questions
from gguf_graft.progress import Observer
from gguf_graft.serving.client import Client

_FEWEST_ROUNDS = 6
_GROWTH, _LEAST_GROWTH = 0.01, 4 * MIB
_SLOWDOWN = 0.75


@dataclass(frozen=True)
class Round:
    seconds: float
    """Since the start, at the end of this round."""
    requests: int
    errors: list[str]
    tokens_per_second: float | None
    drafts: Drafts
    host_bytes: int | None
    card_bytes: int | None


def listener(client: Client) -> int | None:
    """The process that serves `client`, if it is on this machine and we may see it."""
    port = urlsplit(client.url).port
    with suppress(psutil.Error):
        for found in psutil.net_connections("tcp") if client.is_local else ():
            if found.status == psutil.CONN_LISTEN and found.laddr and found.laddr.port == port:
                return found.pid
    return None


def soak(chat: Chat, minutes: float, pid: int | None, observer: Observer) -> list[Round]:
    """The prompts recur, so a cache of them fills early and only a leak goes on growing."""
    rounds: list[Round] = []
    start, total = time.monotonic(), 60 * minutes
    while not rounds or rounds[-1].seconds < total:
        observer.progress("Soaking, seconds", int(time.monotonic() - start), int(total))
        answers, errors, requests = _traffic(chat)
        rounds.append(
            Round(
                round(time.monotonic() - start, 1),
                requests,
                errors,
                _rate(answers),
                Drafts.total(answer.drafts for answer in answers),
                *_memory(pid),
            )
        )
        if not answers:  # the server is gone
            break
    return rounds


def no_failed_request(rounds: Sequence[Round]) -> str:
    errors = [error for each in rounds for error in each.errors]
    count = f"{sum(each.requests for each in rounds):,} requests in {rounds[-1].seconds:.0f} s"
    if errors:
        raise Failed(f"{len(errors)} of {count} failed, first: {errors[0]}")
    drafts = Drafts.total(each.drafts for each in rounds)
    drafting = f"{drafts.accepted:,} of {drafts.drafted:,} drafts accepted"
    return f"none of {count} failed; {drafting if drafts.drafted else 'nothing was drafted'}"


def memory_levels_off(rounds: Sequence[Round]) -> str:
    places = {
        "host": [each.host_bytes for each in rounds if each.host_bytes],
        "card": [each.card_bytes for each in rounds if each.card_bytes],
    }
    if not places["host"]:
        raise NotApplicable("the server's process cannot be seen from here")
    found, grows = [], False
    for place, sizes in places.items():
        if sizes:
            first, middle, last = map(max, _thirds(sizes))
            grows |= last - max(first, middle) > max(_GROWTH * middle, _LEAST_GROWTH)
            found.append(f"{place} {first / MIB:.1f}, {middle / MIB:.1f}, {last / MIB:.1f} MiB")
    evidence = f"peaks by thirds: {'; '.join(found)}"
    if grows:
        raise Failed(f"still growing; {evidence}")
    return evidence


def speed_holds(rounds: Sequence[Round]) -> str:
    rates = [each.tokens_per_second for each in rounds if each.tokens_per_second]
    first, middle, last = map(statistics.median, _thirds(rates))
    evidence = f"medians by thirds: {first:.1f}, {middle:.1f}, {last:.1f} tok/s"
    if last < _SLOWDOWN * first:
        raise Failed(f"slowing down; {evidence}")
    return evidence


def _thirds(values: Sequence[float]) -> list[Sequence[float]]:
    if len(values) < _FEWEST_ROUNDS:
        raise NotApplicable(f"{len(values)} rounds show no trend; {_FEWEST_ROUNDS} would")
    return [values[len(values) * n // 3 : len(values) * (n + 1) // 3] for n in range(3)]


def _traffic(chat: Chat) -> tuple[list[Completion], list[str], int]:
    """A conversation, a long prompt, a client that hangs up, and two clients at once."""
    answers: list[Completion] = []
    errors: list[str] = []
    left: list[None] = []

    def attempt(request: Callable[[], Completion | None]) -> str:
        try:
            answer = request()
            text = answer.text if answer else ""
        except ServerError as error:
            errors.append(str(error))
            return ""
        answers.append(answer) if answer else left.append(None)
        return text

    one, two, three, *pair = questions()[:5]
    opening = attempt(lambda: chat.whole(one, cache_prompt=True))
    talk = [user(one), assistant(opening), user(two)]
    attempt(lambda: chat.streamed(talk, cache_prompt=True, temperature=1.0, seed=1))
    lines = min(100, chat.ctx // 32 or 100)
    attempt(lambda: chat.streamed(f"{inventory(lines, 3)}\n{three}"))
    attempt(lambda: abandon(chat))
    with ThreadPoolExecutor(len(pair)) as pool:
        list(pool.map(lambda ask: attempt(lambda: chat.whole(ask, cache_prompt=True)), pair))
    return answers, errors, len(answers) + len(errors) + len(left)


def _rate(answers: Sequence[Completion]) -> float | None:
    """By the server's clock, or else by ours."""
    seconds = sum(each.timings.get("predicted_ms", 0) / 1000 or each.seconds for each in answers)
    tokens = sum(each.drafts.generated for each in answers)
    return round(tokens / seconds, 2) if tokens and seconds else None


def _memory(pid: int | None) -> tuple[int | None, int | None]:
    """With the processes that it has started, since a proxy may be the one that listens."""
    if pid is None:
        return None, None
    try:
        family = [process := psutil.Process(pid), *process.children(recursive=True)]
        host = sum(member.memory_info().rss for member in family)
    except psutil.Error:
        return None, None
    return host, sum(machine.card_memory_of(member.pid) or 0 for member in family) or None
