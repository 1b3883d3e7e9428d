"""The fork on the 27B-shaped PTQ1_0 file beside stock on the Q2_0 file, with q4_0 caches."""

import json
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gguf_graft.measure.numerics import check_numerics
from gguf_graft.runtime import machine
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.server import start_server
from gguf_graft.runtime.settings import serve_settings
from tools.engine.lab import Lab, Report, run_tool

SIMULATED_ACCEPTANCE = 0.7
DRAFTS = range(6)


def contenders(lab: Lab) -> Iterator[tuple[str, Build, Path]]:
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(lab.full, ("Q2_0", "PTQ1_0")))
    return zip(("stock", "fork"), (lab.stock, lab.fork), models, strict=True)


def compare(lab: Lab, report: Report, name: str, target: str | None, *arguments: object) -> None:
    """One llama-bench test on both builds."""
    rates = {}
    for label, build, model in contenders(lab):
        settings = ("-m", model, "-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0", "-o", "json")
        [test] = json.loads(run_tool(build, "llama-bench", *settings, *arguments).stdout)
        report.samples[f"{name}, {label}, tok/s"] = test["samples_ts"]
        rates[label] = statistics.median(test["samples_ts"])
        report.add(f"{name}, {label}: tok/s", rates[label])
    report.add(f"{name}: times stock", rates["fork"] / rates["stock"], target)


def on_cpu(lab: Lab, report: Report) -> None:
    threads = ("-t", machine.usable_cores(), "-ngl", 0, "-dev", "none")
    compare(lab, report, "CPU decode", ">= 0.9", "-p", 0, "-n", 8, "-r", 3, *threads)


def single_stream(lab: Lab, report: Report) -> None:
    compare(lab, report, "decode, empty context", ">= 1.5", "-p", 0, "-n", 128)
    compare(lab, report, "prefill of 512", ">= 1", "-p", 512, "-n", 0)
    compare(lab, report, "prefill of 512 at 32,768", None, "-p", 512, "-n", 0, "-d", 32768, "-r", 3)
    compare(lab, report, "decode at 120,000", ">= 2.5", "-p", 0, "-n", 64, "-d", 120000, "-r", 3)


def batches(lab: Lab, report: Report) -> None:
    for label, build, model in contenders(lab):
        settings = serve_settings(model, cache_type="q4_0")
        results = check_numerics(settings, build, depths=(0, 32768)).results
        targets = {4: "<= 1.2", 8: "<= 1.45"} if label == "fork" else {}
        for result in results:
            report.samples[f"{label}, batch of {result.width} at {result.depth}, ms"] = result.ms
            if result.width in (4, 8):
                name = f"batch of {result.width} at {result.depth:,}, {label}: single steps"
                report.add(name, result.cost, targets.get(result.width))
        differing = sum(not result.identical for result in results)
        report.add(f"{label}: widths that differ", differing, "== 0" if targets else ">= 1")


def served(lab: Lab, report: Report) -> None:
    best = {}
    for label, build, model in contenders(lab):
        rates = {draft: _served_rate(build, model, draft) for draft in DRAFTS}
        report.samples[f"served, {label}, tok/s by draft length"] = rates
        draft = max(rates, key=rates.__getitem__)
        best[label] = rates[draft]
        report.add(f"served, {label}, plain: tok/s", rates[0])
        report.add(
            f"served, {label}, simulated acceptance, best (draft {draft}): tok/s", best[label]
        )
    report.add("served, simulated acceptance: times stock", best["fork"] / best["stock"], ">= 1.8")


def _served_rate(build: Build, model: Path, draft: int) -> float:
    rates = ",".join(f"{SIMULATED_ACCEPTANCE ** (i + 1):.6g}" for i in range(draft))
    simulate = ["--spec-synth-rates", rates] if draft else []
    settings = serve_settings(model, ctx=8192, draft=draft, cache_type="q4_0", server_args=simulate)
    tokens, seconds = 0, 0.0
    with start_server(settings, build) as server:
        for seed, count in enumerate((16, 250, 250)):
            request = {"prompt": "Explain", "n_predict": count, "ignore_eos": True, "seed": seed}
            timings = server.client.post("/completion", request)["timings"]
            if seed:  # the first reply warms up
                tokens += timings["predicted_n"]
                seconds += timings["predicted_ms"] / 1000
    return tokens / seconds
