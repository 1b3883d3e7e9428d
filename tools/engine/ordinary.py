"""The invariant mode beside stock on ordinary weights, at the 27B's widths."""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from gguf_graft.engine.builds import Build
from gguf_graft.host import machine
from gguf_graft.measure.bindings.bits import compare_bits
from tools.engine.blocks import SCALES
from tools.engine.lab import SLICE, Lab, made_up_prompt, run_module
from tools.record import Report
from tools.sapling.shapes import BONSAI_2, Shape

KINDS = tuple(SCALES)
WIDTHS = (1, 4, 8)


@dataclass(frozen=True)
class Plan:
    shape: Shape
    tokens: int
    times_stock: dict[int, str]
    """By width, the target for a batch's time over stock's."""
    single_steps: dict[int, str]
    """By width, the target for a batch's time over the fork's own single step."""


# A quarter of the blocks and of the vocabulary, so each matrix has its share of a step.
ON_GPU = Plan(
    replace(BONSAI_2, blocks=BONSAI_2.blocks // 4, vocab=BONSAI_2.vocab // 4),
    tokens=128,
    times_stock={1: "<= 1.05"},
    single_steps={4: "<= 1.15", 8: "<= 1.3"},
)
ON_CPU = Plan(SLICE, tokens=24, times_stock={1: "<= 1.1", 4: "<= 1.1"}, single_steps={})


@dataclass(frozen=True)
class Steps:
    """The same tokens, decoded at each width."""

    ms: dict[int, float]
    differing_rows: int


def decode(build: Build, models: list[Path], tokens: int) -> list[Steps]:
    """All models go through one process, because starting CUDA takes longer than the steps."""
    lines = run_module(build, "tools.engine.ordinary", tokens, *models).splitlines()
    return [
        Steps(dict(zip(WIDTHS, ms, strict=True)), differing)
        for ms, differing in map(json.loads, lines)
    ]


def measure(lab: Lab, report: Report, plan: Plan = ON_GPU) -> None:
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        models = list(pool.map(partial(lab.ordinary, shape=plan.shape), KINDS))
    # A processor's speed drifts, so there the builds take turns.
    turns = [models] if lab.fork.devices() else [[model] for model in models]
    stock: list[Steps] = []
    fork: list[Steps] = []
    for turn in turns:
        stock += decode(lab.stock, turn, plan.tokens)
        fork += decode(lab.fork, turn, plan.tokens)

    for kind, theirs, ours in zip(KINDS, stock, fork, strict=True):
        report.samples[f"{kind}, ms by width"] = {"stock": theirs.ms, "fork": ours.ms}
        for width in WIDTHS:
            name = f"{kind}, batch of {width}"
            ratio = ours.ms[width] / theirs.ms[width]
            report.add(f"{name}: times stock's time", ratio, plan.times_stock.get(width))
            if width > 1:
                target = plan.single_steps.get(width)
                report.add(f"{name}, stock: single steps", theirs.ms[width] / theirs.ms[1])
                report.add(f"{name}, fork: single steps", ours.ms[width] / ours.ms[1], target)
        report.add(f"{kind}, fork: differing rows", ours.differing_rows, "== 0")
    report.add("stock: differing rows", sum(steps.differing_rows for steps in stock), ">= 1")


def _child(count: int, models: list[str]) -> None:
    from gguf_graft.measure.bindings.decoder import Engine, llama

    tokens = made_up_prompt(count)
    threads = min(machine.usable_cores(), psutil.cpu_count(logical=False) or 1)
    for model in models:
        engine = Engine(model, "f16", "f16", threads, gpu_layers=-1)
        logits, ms = [], []
        with engine.sequence(count) as decoder:
            for width in WIDTHS:
                decoder.clear()
                rows, seconds = [], []
                for start in range(0, count, width):
                    began = time.perf_counter()
                    decoder.decode(tokens[start : start + width])
                    seconds.append(time.perf_counter() - began)
                    rows += [decoder.logits(row) for row in range(width)]
                logits.append(np.stack(rows))
                ms.append(1000 * statistics.median(seconds))  # the first batches build graphs
        llama.llama_model_free(engine.model)
        single, *batched = logits
        if not (np.isfinite(single).all() and np.ptp(single, axis=1).all()):
            raise RuntimeError(f"{model} gives unusable logits")
        print(json.dumps([ms, sum(compare_bits(single, rows).differing_rows for rows in batched)]))


if __name__ == "__main__":
    _child(int(sys.argv[1]), sys.argv[2:])
