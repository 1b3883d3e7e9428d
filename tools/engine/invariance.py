"""Whether batch width or drafting changes a bit, with the stock build as the red control."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import cycle, product
from pathlib import Path
from unittest.mock import patch

from gguf_graft.engine.builds import Build
from gguf_graft.host import machine
from gguf_graft.measure.bindings.numerics import DEFAULT_WIDTHS, WIDEST, check_numerics
from gguf_graft.measure.identity.comparison import check_identity
from gguf_graft.measure.prompts import filler
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import LONGEST_HEAD_DRAFT, MAX_INVARIANT_DRAFT, serve_settings
from gguf_graft.serving.tunings import untuned
from tools.engine.lab import Lab, chunked_delta_net
from tools.record import Report

KINDS = ("PTQ1_0", "PQ2_0", "Q2_0", "F16", "Q8_0", "Q4_K_M")
CACHES = ("f16", "q8_0", "q4_0")
DRAFTS = (1, 3, LONGEST_HEAD_DRAFT)
# Kernels take columns 4 or 8 at a time: these fill their last tile, or only begin it.
WIDTHS = (*DEFAULT_WIDTHS, 9, 16, 17, 24, 27, WIDEST)

IDENTITY_CACHE = "q4_0"
# On a CPU, stock's logits for Sapling as Q2_0 do not depend on the width, so those could not fail.
CPU_CONTROL = "Q4_K_M"

# Around the micro-batch of 512, and 4 more, which the server splits off for a checkpoint.
PROMPT_LENGTHS = (3, 40, 513, 516, 517, 519, 524, 1030)


def differing_rows(
    build: Build,
    model: Path,
    cache: str,
    depths: Sequence[int],
    widths: Sequence[int] = DEFAULT_WIDTHS,
) -> int:
    """Rows of logits that differ from single steps, also after rollbacks."""
    settings = serve_settings(model, cache_type=cache)
    found = check_numerics(settings, build, depths=depths, tokens=max(16, *widths), widths=widths)
    if any(failure.code == "unusable-logits" for failure in found.failures):
        raise RuntimeError(f"{model} gives unusable logits")
    if any(result.rollback is None for result in found.results if result.width > 1):
        raise RuntimeError(f"{model} did not roll back")
    parts = [part for result in found.results for part in (result.batch, result.rollback)]
    return sum(part.differing_rows for part in parts if part)


def differing_prompts(
    build: Build, model: Path, cache: str = "q4_0", longest: int = MAX_INVARIANT_DRAFT
) -> int:
    """Prompts after which the next token's probabilities depend on whether the head is in use."""
    answers = []
    for draft in (0, longest):
        with start_server(
            serve_settings(model, ctx=2048, draft=draft, cache_type=cache), build
        ) as server:
            text = server.client.post("/tokenize", {"content": filler(0, 200)})["tokens"]
            request = {"n_predict": 1, "n_probs": 50, "temperature": 0, "cache_prompt": False}
            # The server reports nothing for half a character, so the reply is made a whole word.
            request["logit_bias"] = [[text[1], 1000]]
            replies = [
                server.client.post("/completion", {**request, "prompt": text[:length]})
                for length in PROMPT_LENGTHS
            ]
        answers.append([reply["completion_probabilities"][0]["top_logprobs"] for reply in replies])
    return sum(plain != drafted for plain, drafted in zip(*answers, strict=True))


def measure(lab: Lab, report: Report) -> None:
    on_gpu = bool(lab.fork.devices())
    # Batches straddle multiples of 256. On a GPU, the deepest gives every split several tiles.
    deep = (0, 250, 1018, 10234) if on_gpu else (0, 250, 1018)
    shapes = {"Sapling": (lab.sapling, deep), "27B widths": (lab.slice, deep if on_gpu else (250,))}

    def check(
        label: str, build: Build, kinds: Sequence[str], caches: Sequence[str], target: str
    ) -> None:
        widths = WIDTHS if build is lab.fork else DEFAULT_WIDTHS
        for shape, (model_of, depths) in shapes.items():
            models = [model_of(kind) for kind in kinds]
            thorough = on_gpu or model_of == lab.sapling  # otherwise each cache with some weights
            cases = list(product(models, caches) if thorough else zip(models, cycle(caches)))
            with ThreadPoolExecutor(min(6, machine.usable_cores()) if on_gpu else 1) as pool:
                jobs = [pool.submit(differing_rows, build, *case, depths, widths) for case in cases]
            counts = {
                f"{m.stem}, {c}": job.result() for (m, c), job in zip(cases, jobs, strict=True)
            }
            report.samples[f"{label}, {shape}"] = {
                "depths": depths,
                "widths": list(widths),
                "differing_rows": counts,
            }
            report.add(f"{label}, {shape}: differing rows", sum(counts.values()), target)

    check("fork", lab.fork, KINDS, CACHES, "== 0")
    check("stock", lab.stock, ["Q2_0", "F16"], ["f16"], ">= 1")
    if on_gpu:
        with patch.dict(os.environ, GGML_CUDA_NO_FATTN_DIRECT="1"):
            check("fork, attention of older cards", lab.fork, ["PTQ1_0"], CACHES, "== 0")
        with chunked_delta_net():
            check("fork, a 3060's delta net", lab.fork, ["PTQ1_0"], ["q4_0"], "== 0")
            changed = differing_prompts(lab.fork, lab.slice("PTQ1_0"))
        report.add(
            "fork, a 3060's delta net: prompts whose state the head changes", changed, "== 0"
        )

    models = [lab.sapling_graft("PTQ1_0"), lab.sapling_graft("Q4_K_M")]
    models += [lab.slice("PTQ1_0"), lab.slice("Q4_K_M")] if on_gpu else []
    changed = sum(differing_prompts(lab.fork, model) for model in models)
    report.add("fork: prompts whose state the head changes", changed, "== 0")
    changed = differing_prompts(lab.stock, lab.sapling_graft("Q4_K_M"), "f16")
    report.add("stock: prompts whose state the head changes", changed)


def identity(lab: Lab, report: Report) -> None:
    """`graft identity`, on the one trained model that we have."""
    runs = [("fork", lab.fork, "PTQ1_0", DRAFTS, 50), ("fork, untuned", lab.fork, "PTQ1_0", [], 50)]
    if lab.fork.devices():
        runs.append(("stock", lab.stock, "Q2_0", [7], 20))
    else:
        runs.append((f"fork, {CPU_CONTROL}", lab.fork, CPU_CONTROL, [7], 20))
        runs.append((f"stock, {CPU_CONTROL}", lab.stock, CPU_CONTROL, [7], 20))
    for label, build, kind, drafts, prompts in runs:
        is_fork = build is lab.fork
        settings = serve_settings(lab.sapling_graft(kind), cache_type=IDENTITY_CACHE).sized_for(64)
        settings = settings if drafts else untuned(settings, build)
        found = check_identity(settings, build, drafts=drafts, prompts=prompts, tokens=64)
        differing = sum(len(run.differences) for run in found.drafted)
        report.add(f"{label}: drafted replies compared", found.cases * len(found.drafted))
        report.add(f"{label}: of those, different", differing, "== 0" if is_fork else ">= 1")
        report.add(f"{label}: control replies that differ", len(found.control.differences), "== 0")
        if is_fork:
            report.add(f"{label}: failures of any kind", len(found.failures), "== 0")
        report.samples[label] = {
            "cache_type": IDENTITY_CACHE,
            "resumed": [asdict(run) for run in found.resumed],
            "together": found.together and asdict(found.together),
            "longest_prompt": found.longest_prompt,
            "acceptance": {str(run.draft): run.acceptance for run in found.drafted},
            "first_difference": found.first_difference and asdict(found.first_difference),
        }
