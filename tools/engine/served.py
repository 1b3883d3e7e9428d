"""llama-server on Bonsai 2.5's shape, at its sampling, on the whole card and on a part of it.

Random weights accept no drafts, so the server is told to accept them at random.
"""

import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gguf_graft.engine.builds import Build
from gguf_graft.engine.sources import fetch_source
from gguf_graft.measure.completions import complete
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.serving.tunings import untuned
from gguf_graft.storage import open_model
from tools.engine import requests
from tools.engine.lab import Lab, made_up_prompt
from tools.engine.small_card import small_card
from tools.record import Report

ACCEPTANCE, POOR_ACCEPTANCE = 0.7, 0.1
REPLY, LONG_REPLY = 128, 400
PROMPT, DEPTH = 4096, 120_000
CLIENTS, TURNS, TURN_REPLY = 4, 20, 500

Timings = Mapping[str, Any]


def measure(lab: Lab, report: Report, small: bool = False) -> None:
    stock_model, model = lab.full_pair()
    with small_card(lab) if small else nullcontext():
        with _serving(replace(_settings(stock_model), invariant=False), lab.stock) as client:
            stock, theirs = _rate(_reply(client, LONG_REPLY)), _prompt_rate(client)
        with _serving(_settings(model), lab.fork) as client:
            plain = _rate(_reply(client, LONG_REPLY))
        with _serving(_simulating(_settings(model, 3), ACCEPTANCE), lab.fork) as client:
            fixed = _reply(client, LONG_REPLY)
        default = untuned(_settings(model, None), lab.fork)
        with _serving(_simulating(default, ACCEPTANCE), lab.fork) as client:
            # longer, since its rate depends on the luck of each draft
            chosen, ours = _reply(client, 3 * LONG_REPLY), _prompt_rate(client)
        with _serving(_simulating(default, POOR_ACCEPTANCE), lab.fork) as client:
            poor = _reply(client, LONG_REPLY)
    report.samples |= {"3 drafts": fixed, "untuned": chosen, "untuned, poor acceptance": poor}

    def add(name: str, value: float, whole: str | None = None, part: str | None = None) -> None:
        report.add(name, value, part if small else whole)

    add("stock, plain: tok/s", stock)
    add("fork, plain: tok/s", plain)
    add("fork, plain: times stock", plain / stock, ">= 2", ">= 2.25")
    add("a round of 3 drafts, in steps", _round(fixed) * plain, "<= 1.35", "<= 1.25")
    name = f"untuned, simulated acceptance {ACCEPTANCE}"
    add(f"{name}: tok/s", _rate(chosen))
    add(f"{name}: times stock's plain", _rate(chosen) / stock, ">= 3.5", ">= 4.5")
    name = f"untuned, simulated acceptance {POOR_ACCEPTANCE}: times our plain"
    add(name, _rate(poor) / plain, ">= 0.97", ">= 0.97")
    add(f"a prompt of {PROMPT:,}, stock: tok/s", theirs)
    add(f"a prompt of {PROMPT:,}, untuned: tok/s", ours)


def sampling(lab: Lab, report: Report) -> None:
    """What a request's options cost plain decoding on the whole card, where a step is shortest."""
    usual = requests.plain_request(REPLY)
    kinds = {
        "presence penalty 1.5": ({**usual, "presence_penalty": 1.5}, "<= 3"),
        "repeat penalty 1.1": ({**usual, "repeat_penalty": 1.1}, "<= 3"),
        "100 tools": (requests.tools_request(REPLY), "<= 5"),
        "a JSON schema": (requests.schema_request(REPLY), "<= 5"),
    }
    template = requests.template_arguments(lab.fork.source_dir or fetch_source().tree)
    settings = _settings(lab.full("PTQ1_0"), ctx=32768, more=template)
    with _serving(settings, lab.fork) as client:
        for name, (request, target) in kinds.items():
            rates: list[list[float]] = [[], []]
            for seed in range(3):
                found = complete(client, {**request, "seed": seed}).timings
                # The same depth without the options, since a long prompt slows any reply.
                prompt = made_up_prompt(found["prompt_n"] + found["cache_n"])
                rates[0].append(_rate(found))
                rates[1].append(_rate(_reply(client, prompt=prompt)))
                if found["predicted_n"] < REPLY // 2:
                    raise RuntimeError(f"the reply with {name} is too short to time")
            report.samples[f"{name}: tok/s with and without"] = rates
            report.add(f"{name}: cost, %", 100 * (1 - max(rates[0]) / max(rates[1])), target)


def deep(lab: Lab, report: Report) -> None:
    """The prompt is read once, and its saved state serves the other three servers."""
    model, prompt = lab.full("PTQ1_0"), made_up_prompt(DEPTH)
    is_saved, state = False, {"filename": "deep.slot"}
    for label, card in (("whole card", nullcontext()), ("24 multiprocessors", small_card(lab))):
        seconds = {}
        with card:
            for draft in (3, 0):
                more = ["--slot-save-path", str(lab.folder), "--cache-ram", "0"]
                settings = _simulating(_settings(model, draft, DEPTH + 1024, more), ACCEPTANCE)
                with _serving(settings, lab.fork) as client:
                    if not is_saved:
                        client.post("/completion", {"prompt": prompt[:-8], "n_predict": 1})
                    client.post(f"/slots/0?action={'restore' if is_saved else 'save'}", state)
                    seconds[draft], is_saved = _round(_reply(client, 2 * REPLY, prompt)), True
        report.add(f"{label}, plain at {DEPTH:,}: tok/s", 1 / seconds[0])
        report.add(f"{label}: a round of 3 drafts, in steps", seconds[3] / seconds[0], "<= 1.45")
    (lab.folder / state["filename"]).unlink()


def clients(lab: Lab, report: Report) -> None:
    """The sum of several clients' rates, with the drafting that `serve` chooses and without."""
    model, rates = lab.full("PTQ1_0"), {}
    for name, draft in (("without drafts", 0), ("3 drafts", 3), ("untuned", None)):
        settings = untuned(_settings(model, draft).with_slots(CLIENTS), lab.fork)
        with (
            _serving(_simulating(settings, ACCEPTANCE), lab.fork) as client,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            length = 3 * LONG_REPLY
            for tokens in (LONG_REPLY, length):  # the first is a warm-up
                start = time.perf_counter()
                replies = list(pool.map(partial(_reply, client, tokens, None), range(CLIENTS)))
                seconds = time.perf_counter() - start
        report.samples[name], rates[name] = replies, sum(map(_rate, replies))
        report.add(f"{CLIENTS} clients, {name}: tok/s in all", rates[name])
        report.add(f"{CLIENTS} clients, {name}: tok/s by the clock", CLIENTS * length / seconds)
    for name, target in (("3 drafts", None), ("untuned", ">= 1.5")):
        gain = rates[name] / rates["without drafts"]
        report.add(f"{name}, simulated acceptance {ACCEPTANCE}: times without", gain, target)


def conversation(lab: Lab, report: Report) -> None:
    """What it costs that each reply is read again, so that a resumed prompt equals a cold one."""
    model, seconds = lab.full("PTQ1_0"), {}
    end = open_model(model).metadata.integer("tokenizer.ggml.eos_token_id")
    settings = _simulating(_settings(model, 3, TURNS * (TURN_REPLY + 64)), ACCEPTANCE)
    for name, off in (("as upstream resumes", "1"), ("equal to a cold start", "0")):
        with (
            patch.dict(os.environ, LLAMA_NO_PROMPT_GRID=off),
            _serving(settings, lab.fork) as client,
        ):
            talk, read, start = [], 0, time.perf_counter()
            for _ in range(TURNS):
                talk += [*made_up_prompt(40), end, *made_up_prompt(3)]
                answer = _answer(client, TURN_REPLY, talk)
                talk += [*answer["tokens"], end]
                read += answer["timings"]["prompt_n"]
            seconds[off] = time.perf_counter() - start
        report.add(f"{TURNS} turns, {name}: seconds", seconds[off])
        report.add(f"{TURNS} turns, {name}: prompt tokens read", read)
    report.add(
        "the conversation takes longer by, %", 100 * (seconds["0"] / seconds["1"] - 1), "<= 8"
    )


def _settings(
    model: Path, draft: int | None = 0, ctx: int = 8192, more: list[str] | None = None
) -> ServeSettings:
    return serve_settings(model, ctx=ctx, draft=draft, cache_type="q4_0", server_args=more or ())


def _simulating(settings: ServeSettings, acceptance: float) -> ServeSettings:
    rates = ",".join(f"{acceptance ** (i + 1):.6g}" for i in range(settings.serving.draft))
    simulate = ("--spec-synth-rates", rates) if rates else ()
    return replace(settings, server_args=(*settings.server_args, *simulate))


@contextmanager
def _serving(settings: ServeSettings, build: Build) -> Iterator[Client]:
    # Random text would soon send the head back to its whole vocabulary, as real text does not.
    with (
        patch.dict(os.environ, LLAMA_MTP_VOCAB_MISSES="1"),
        start_server(settings, build) as server,
    ):
        _reply(server.client, REPLY if settings.drafts else 8)  # the warm-up
        yield server.client


def _answer(client: Client, tokens: int, prompt: list[int] | None, seed: int = 1) -> dict[str, Any]:
    request = {"prompt": prompt or "Explain", "n_predict": tokens, "ignore_eos": True, "seed": seed}
    request |= {**requests.SAMPLING, "return_tokens": True}
    return client.post("/completion", request, "timings")


def _reply(
    client: Client, tokens: int = REPLY, prompt: list[int] | None = None, seed: int = 1
) -> Timings:
    return dict(_answer(client, tokens, prompt, seed)["timings"])


def _rate(timings: Timings) -> float:
    """A reply's first token comes with its prompt."""
    return float(1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"])


def _round(timings: Timings) -> float:
    """In seconds. A plain step is a round without drafts."""
    rounds = timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0)
    return float(timings["predicted_ms"] / 1000 / rounds)


def _prompt_rate(client: Client) -> float:
    return float(_reply(client, 1, made_up_prompt(PROMPT))["prompt_per_second"])
