"""Send a server an agent's kind of traffic: each reply must be that of a cold, lone request.

    python -m tools.fuzz_traffic MODEL [OPTIONS] [-- ARGS]

More clients than there are slots share a small context. They go on with their conversations, edit
them, ask again and hang up, with all kinds of sampling, and the server is restarted halfway. Then
each request goes to a server with one slot, and no drafts, cache or other shortcut. Exit 1: a reply
differs, or the server failed it.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gguf_graft.engine.builds import Build, open_build
from gguf_graft.engine.fork import build_fork
from gguf_graft.measure.checks.recall import square
from gguf_graft.measure.completions import PATH, Message, assistant, user
from gguf_graft.serving.client import Client, ServerRefusal
from gguf_graft.serving.promise import keeps_apart
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.serving.tunings import untuned

CLIENTS, SLOTS, CTX = 5, 4, 1024
NO_SHORTCUTS = {"LLAMA_NO_SHORTLIST": "1", "LLAMA_GRAPH_REUSE_DISABLE": "1"}
CODE = [f"def step_{i}(items):\n    return sum(items) * {i * 7 % 11}\n" for i in range(12)]
SYSTEMS = ["You are brief.", "You edit this file.\n" + "".join(CODE[:6])]
QUESTIONS = ["Why is the sky blue?", "Go on.", "Name three rivers.", "Écris une phrase. 你好 🙂"]
WORDS = {"type": "string", "pattern": "^[a-z ]{0,40}$"}  # random bytes would not parse as JSON
SCHEMA = {"type": "object", "properties": {"name": WORDS}, "required": ["name"]}
TOOLS = [{"type": "function", "function": {"name": "greet", "parameters": SCHEMA}}]
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1, "top_k": 20, "top_p": 0.95},
    {"top_k": 0, "min_p": 0.1},
    {"presence_penalty": 1.5},
    {"repeat_penalty": 1.1, "frequency_penalty": 0.2},
    {"dry_multiplier": 0.8},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    {"mirostat": 2},
    {"dynatemp_range": 0.5},
    {"logit_bias": [[30, 4.0], [200, False]]},
    {"ignore_eos": True},
    {"stop": ["items) *", " the "]},
    {"post_sampling_probs": True},
    {"n_probs": 0},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required"},
    {"cache_prompt": False},
    {"n": 2},
]

Request = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    request: Request
    reply: Any  # its choices, or the status of its refusal
    cached: int = 0
    accepted: int = 0


def ask(client: Client, request: Request) -> Exchange:
    try:
        answer = client.post(PATH, request, "choices")
    except ServerRefusal as refusal:
        return Exchange(request, refusal.status)
    for choice in answer["choices"]:
        for call in choice["message"].get("tool_calls", []):
            del call["id"]  # drawn at random
    timings = answer["timings"]
    return Exchange(
        request, answer["choices"], timings["cache_n"], timings.get("draft_n_accepted", 0)
    )


class Agent:
    def __init__(self, seed: str, sees: bool) -> None:
        self.random, self.sees = random.Random(seed), sees
        self.talks: list[list[Message]] = [[], []]

    def question(self) -> Message:
        rng = self.random
        code = "".join(rng.sample(CODE, rng.randint(1, 5)))
        text = rng.choice([*QUESTIONS, f"Repeat this exactly:\n{code}", code])
        if not self.sees or rng.random() < 0.7:
            return user(text)
        image = square(rng.choice((b"\xff\0\0", b"\0\0\xff")), rng.choice((64, 224, 320)))
        return user(rng.sample([{"type": "text", "text": text}, image], 2))

    def next_request(self, talk: list[Message]) -> Request:
        """Goes on with `talk`, edits it, or asks its last question again."""
        rng, move = self.random, self.random.random()
        if not talk:
            talk += [{"role": "system", "content": rng.choice(SYSTEMS)}, self.question()]
        elif move < 0.7:
            talk.append(self.question())
        elif move < 0.85:
            talk[rng.randrange(1, len(talk), 2) :] = [self.question()]
        else:
            talk.pop()
        request = {"messages": list(talk), "seed": rng.randrange(1000), "n_probs": 2}
        request["max_tokens"] = rng.choice([1, 2, 9, 33, 33, 70, 70, 260])
        for options in rng.sample(OPTIONS, rng.randint(1, 3)):
            request |= options
        return request

    def work(self, client: Client, count: int) -> list[Exchange]:
        exchanges = []
        for _ in range(count):
            talk = self.talks[self.random.random() < 0.25]
            request = self.next_request(talk)
            if self.random.random() < 0.2:
                self.hang_up(client, request)
            exchanges.append(ask(client, request))
            reply = exchanges[-1].reply
            if isinstance(reply, int):
                talk.clear()
            else:
                talk.append(assistant(reply[0]["message"]["content"] or ""))
        return exchanges

    def hang_up(self, client: Client, request: Request) -> None:
        events = client.stream(PATH, {**request, "stream": True, "return_progress": True})
        with suppress(ServerRefusal), closing(events):  # the same request follows, and is judged
            list(islice(events, self.random.randint(1, 12)))


def traffic(settings: ServeSettings, build: Build, count: int, seed: int) -> list[Exchange]:
    agents = [Agent(f"{seed} {number}", bool(settings.mmproj)) for number in range(CLIENTS)]
    exchanges, each = [], max(1, count // (2 * CLIENTS))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as pool:
        shares = settings.can_share and keeps_apart(build)
        settings = untuned(settings.with_slots(SLOTS) if shares else settings, build)
        settings = replace(settings, keep_bytes=1 << 28, keep_folder=Path(folder))
        for _ in range(2):
            with start_server(settings, build) as server:
                for job in [pool.submit(agent.work, server.client, each) for agent in agents]:
                    exchanges += job.result()
    return exchanges


def alone(client: Client, request: Request) -> Any:
    """One slot gives one choice, so only the first is compared."""
    return first(ask(client, {**request, "cache_prompt": False, "n": 1}).reply)


def first(reply: Any) -> Any:
    return reply if isinstance(reply, int) else reply[0]


def differences(
    exchanges: Sequence[Exchange], settings: ServeSettings, build: Build
) -> list[tuple[Exchange, Any]]:
    with (
        patch.dict(os.environ, NO_SHORTCUTS),
        start_server(settings.plain(), build) as server,
    ):
        # The copies of a prompt may not fit where one does.
        judged = [e for e in exchanges if not (e.reply == 400 and "n" in e.request)]
        pairs = [(exchange, alone(server.client, exchange.request)) for exchange in judged]
    return [(e, expected) for e, expected in pairs if first(e.reply) != expected or expected == 500]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mmproj", type=Path, help="a projector, to send images too")
    parser.add_argument("--server", type=Path, help="a build, such as one with sanitizers")
    parser.add_argument("more", nargs="*", metavar="ARGS", help="for llama-server")
    given = parser.parse_intermixed_args(arguments)
    build = open_build(given.server) if given.server else build_fork()
    own = ["-ub", "64", *given.more]
    settings = serve_settings(given.model, ctx=CTX, mmproj=given.mmproj, server_args=own)
    exchanges = traffic(settings, build, given.requests, given.seed)
    wrong = differences(exchanges, settings, build)
    for exchange, expected in wrong:
        print(json.dumps({"request": exchange.request, "got": exchange.reply, "alone": expected}))
    print(
        f"{len(wrong)} of {len(exchanges)} replies differ or failed; "
        f"{sum(isinstance(e.reply, int) for e in exchanges)} were refused, "
        f"{sum(e.cached > 0 for e in exchanges)} resumed, "
        f"and {sum(e.accepted > 0 for e in exchanges)} took drafts",
        file=sys.stderr,
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
