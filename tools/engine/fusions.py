"""Whether each CUDA fusion fires for both Bonsais, and stays right with weights on the host."""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from gguf_graft.engine.builds import Build
from gguf_graft.host import machine
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tools.engine.lab import SLICE, Lab, made_up_prompt, run_tool
from tools.engine.logits import Logits, relative_error
from tools.record import Report
from tools.sapling.export import write_random
from tools.sapling.shapes import BONSAIS

WIDTHS = (1, 4, 32, 128)

# In one batch through three delta nets and an attention block, each with its feed-forward.
FIRINGS = {
    "ternary norm": 8,
    "ternary shared input": 8,
    "ternary swiglu": 4,
    "ternary sigmoid": 1,
    "ternary gated norm": 3,
    "ternary residual": 8,
    "ternary rotation": 17,
    "delta net gates": 3,
}

# The first of several products is the danger: the results of the others may take its memory.
ON_HOST = ("attn_qkv", "attn_q\\.|attn_gate", "ffn_gate", "ffn_up", "ffn_down|ssm_out", "ssm_alpha")
PLACEMENTS = [
    *(("-ot", f"{names}=CPU") for names in ON_HOST),
    ("-ot", "ssm_conv1d|norm=CPU"),
    ("-ngl", "3"),
]
PROMPTS = (40, 300)  # long enough for host weights to be lent to the card
# Fused steps round differently, which moves some activations to the next of their 255 levels.
TOLERANCE = "<= 0.1"


def firings(build: Build, model: Path, width: int) -> Counter[str]:
    """How often each fusion fires in one batch. The environment must ask for the counts."""
    once = ("-p", width, "-n", 0, "-r", 1, "--no-warmup", "-fa", 1, "-v")
    log = run_tool(build, "llama-bench", "-m", model, *once).stderr
    found: Counter[str] = Counter()
    for name, count in re.findall(r"CUDA fusion ([a-z ]+): (\d+)", log):
        found[name] += int(count)
    return found


def last_logits(build: Build, model: Path, placement: tuple[str, str]) -> Logits:
    """Each prompt's, less their mean."""
    # No checkpoint cuts a short batch off the prompt, and results fit where the weights were.
    arguments = [*placement, "--fit", "off", "--ctx-checkpoints", "0", "-ub", "64"]
    request = {"n_predict": 1, "n_probs": SLICE.vocab, "temperature": 0, "cache_prompt": False}
    request["logit_bias"] = [[SLICE.vocab - 1, 1000]]  # half a character would not be reported
    rows = np.full((len(PROMPTS), SLICE.vocab), np.nan, np.float32)
    with start_server(serve_settings(model, ctx=512, server_args=arguments), build) as server:
        for row, length in zip(rows, PROMPTS, strict=True):
            reply = server.client.post("/completion", {**request, "prompt": made_up_prompt(length)})
            for token in reply["completion_probabilities"][0]["top_logprobs"]:
                row[token["id"]] = np.nan if token["logprob"] is None else token["logprob"]
    centred: Logits = rows - rows.mean(axis=1, keepdims=True)
    return centred


def measure(lab: Lab, report: Report) -> None:
    for release, shape in BONSAIS.items():
        model = lab.folder / f"fusions-{release}.gguf"
        write_random(model, "PTQ1_0", replace(shape, blocks=SLICE.blocks, vocab=SLICE.vocab))
        with ThreadPoolExecutor(min(8, machine.usable_cores())) as pool:
            with patch.dict(os.environ, GGML_CUDA_FUSION_COUNTS="1"):
                counts = list(pool.map(partial(firings, lab.fork, model), WIDTHS))
            fused = list(pool.map(partial(last_logits, lab.fork, model), PLACEMENTS))
            with patch.dict(os.environ, GGML_CUDA_FUSION_COUNTS="1", GGML_CUDA_DISABLE_FUSION="1"):
                control = pool.submit(firings, lab.fork, model, 1)
                unfused = list(pool.map(partial(last_logits, lab.fork, model), PLACEMENTS))
                stray = control.result().total()
        model.unlink()

        label = f"Bonsai {release}"
        report.samples[label] = {
            width: dict(found) for width, found in zip(WIDTHS, counts, strict=True)
        }
        for name, expected in FIRINGS.items():
            fewest = min(found[name] for found in counts)
            report.add(f"{label}: {name}, fewest firings in a batch", fewest, f">= {expected}")
        report.add(f"{label}: firings with fusion off", stray, "== 0")
        for placement, reference, found in zip(PLACEMENTS, unfused, fused, strict=True):
            error = np.nan_to_num(relative_error(reference, found), nan=1.0)
            name = f"{label}, {' '.join(placement)}: relative L2 from fusion off"
            report.add(name, float(error), TOLERANCE)
