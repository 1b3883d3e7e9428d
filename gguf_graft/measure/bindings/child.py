"""The jobs that run in the child process."""

import pkgutil
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import cycle, islice
from typing import Any

import numpy as np

from gguf_graft.host.jobs import Events
from gguf_graft.measure.bindings.bits import compare_bits
from gguf_graft.measure.bindings.decoder import MAX_WIDTH, Decoder, Engine, Logits
from gguf_graft.measure.prompts import filler

_PASSES = 3  # all are compared; the first, which warms up, is not timed
_SETTLING = 3  # nor are a pass's first batches, in which llama.cpp and CUDA make their graphs


def margin(engine: Engine, prompt: list[int], shared: list[int], plain: int, other: int) -> Events:
    with engine.sequence(len(prompt) + len(shared) + MAX_WIDTH) as decoder:
        decoder.prefill(prompt, like_server=True)
        for token in shared:
            decoder.decode([token])
        logits = decoder.logits().astype(np.float64)
    weights = np.exp(logits - logits.max())
    yield {
        "context": engine.text([*prompt, *shared][-12:]),
        "plain_text": engine.text([plain]),
        "other_text": engine.text([other]),
        "logits": logits[plain] - logits[other],
        "plain_probability": weights[plain] / weights.sum(),
        "other_probability": weights[other] / weights.sum(),
    }


def numerics(engine: Engine, depths: list[int], count: int, widths: list[int]) -> Events:
    """For each depth: one event a width, from 1 up, then one a width with rollbacks."""
    widest = widths[-1]
    text = engine.tokenize(filler(0, 400))
    for depth in depths:
        tokens = list(islice(cycle(text), depth + count + widest))
        prompt, rest = tokens[:depth], tokens[depth:]
        # The reference is decoded as by a plain server, which keeps no snapshots.
        with engine.sequence(len(tokens) + widest, outputs=widest) as decoder:
            decoder.prefill(prompt)
            decoder.mark()
            reference, _ = _in_batches(decoder, rest, count, 1)
            usable = bool(np.isfinite(reference).all() and np.ptp(reference, axis=1).all())
            for width in widths:
                differences, seconds = [], []
                for index in range(_PASSES):
                    decoder.return_to_mark()
                    rows, times = _in_batches(decoder, rest, count, width)
                    differences.append(compare_bits(reference, rows))
                    seconds += _settled(times) if index else []
                yield {
                    "depth": depth,
                    "width": width,
                    "usable": usable,
                    "batch": asdict(max(differences, key=lambda found: found.differing_bits)),
                    "ms": statistics.median(seconds) * 1000,
                }
        with engine.sequence(len(tokens) + widest, snapshots=widest - 1, outputs=widest) as decoder:
            decoder.prefill(prompt)
            decoder.mark()
            for width in widths[1:]:
                decoder.return_to_mark()
                event: dict[str, Any] = {"depth": depth, "width": width, "rollback": None}
                if kept := _with_rollbacks(decoder, rest[:count], width, engine.vocab_size):
                    rows, times = kept
                    event["rollback"] = asdict(compare_bits(reference, rows))
                    event["ms"] = statistics.median(_settled(times)) * 1000
                yield event


def _settled(times: list[float]) -> list[float]:
    return times[_SETTLING:] or times[-1:]


def _timed(decoder: Decoder, tokens: Sequence[int]) -> float:
    began = time.perf_counter()
    decoder.decode(tokens)
    return time.perf_counter() - began


def _in_batches(
    decoder: Decoder, tokens: Sequence[int], count: int, width: int
) -> tuple[Logits, list[float]]:
    """The logits of the first `count` tokens, from full batches only, and each batch's time."""
    rows, times = [], []
    for start in range(0, count, width):
        times.append(_timed(decoder, tokens[start : start + width]))
        rows += [decoder.logits(row) for row in range(width)]
    return np.stack(rows[:count]), times


def _with_rollbacks(
    decoder: Decoder, tokens: Sequence[int], width: int, vocab_size: int
) -> tuple[Logits, list[float]] | None:
    """Decode as with bad drafts: each batch ends in wrong tokens, which are then dropped.

    The last token goes alone. None if the model cannot roll back.
    """
    rows: list[Logits] = []
    times = []
    lengths = cycle(range(1, width))
    while len(rows) < len(tokens) - 1:
        right = tokens[len(rows) : -1][: next(lengths)]
        wrong = [(right[-1] + 1 + i) % vocab_size for i in range(width - len(right))]
        times.append(_timed(decoder, [*right, *wrong]))
        rows += [decoder.logits(row) for row in range(len(right))]
        if not decoder.roll_back(decoder.position - len(wrong)):
            return None
    decoder.decode(tokens[-1:])
    return np.stack([*rows, decoder.logits()]), times


def main(job: str, engine: dict[str, Any], arguments: dict[str, Any]) -> Events:
    run: Callable[..., Events] = pkgutil.resolve_name(job)
    return run(Engine(**engine, vocab_only=run.__name__ == "tokenize"), **arguments)
