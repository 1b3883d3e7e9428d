"""The fork on the 27B-shaped PTQ1_0 file beside stock on the Q2_0 file, with q4_0 caches."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from gguf_graft.engine.builds import Build
from gguf_graft.host import machine
from gguf_graft.measure.bindings.numerics import check_numerics
from gguf_graft.results.files import Curve, Point, make_result
from gguf_graft.results.subject import Subject
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.storage import open_model
from tools.engine.lab import Lab, run_tool
from tools.engine.small_card import small_card
from tools.record import Report
from tools.sapling.shapes import BONSAI_2_5

DEPTHS = "0,8192,32768,120000"
FLAGS = ("-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0")
LEGENDS = {"stock": "stock, Q2_0", "fork": "graft, PTQ1_0"}

Curves = list[Curve]


def contenders(lab: Lab) -> Iterator[tuple[str, Build, Path]]:
    return zip(("stock", "fork"), (lab.stock, lab.fork), lab.full_pair(), strict=True)


def chart(report: Report, kind: str, label: str, build: Build, model: Path, curves: Curves) -> None:
    """Keep one build's curves as a result that `graft report` can draw."""
    subject = Subject.of(serve_settings(model, cache_type="q4_0"), build)
    report.series[label] = make_result(
        kind,
        replace(subject, flags=list(FLAGS)),
        curves=curves,
        label=LEGENDS[label],
        command=["python", "-m", "tools.bench_engine", kind],
    )


def bench(build: Build, model: Path, *arguments: object) -> Curves:
    """llama-bench's decoding and prefill rates, by depth."""
    done = run_tool(build, "llama-bench", "-m", model, *FLAGS, "-o", "json", *arguments)
    tests = json.loads(done.stdout)
    return [
        Curve(metric, [Point(test["n_depth"], test["samples_ts"]) for test in tests if test[size]])
        for metric, size in (("decode", "n_gen"), ("prefill", "n_prompt"))
    ]


def peak_memory(build: Build, model: Path, *arguments: object) -> int:
    """The most bytes that llama-bench keeps resident, the mapped file included."""
    command = list(map(str, (build.bin_dir / "llama-bench", "-m", model, *FLAGS, *arguments)))
    process = subprocess.Popen(command, env=build.environment(), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return usage.ru_maxrss * 1024


def compare(report: Report, found: dict[str, Curves], targets: dict[str, str]) -> None:
    for stock, fork in zip(found["stock"], found["fork"], strict=True):
        for theirs, ours in zip(stock.points, fork.points, strict=True):
            name = f"{fork.metric} at {ours.x:,}"
            for label, point in (("stock", theirs), ("fork", ours)):
                report.samples[f"{name}, {label}, tok/s"] = point.samples
                report.add(f"{name}, {label}: tok/s", point.median)
            report.add(f"{name}: times stock", ours.median / theirs.median, targets.get(name))


def on_cpu(lab: Lab, report: Report) -> None:
    threads = machine.usable_cores()
    cores = ("-t", threads, "-ngl", 0, "-dev", "none")
    options = ("-p", 48, "-n", 8, "-r", 3, *cores)
    found = {label: bench(build, model, *options) for label, build, model in contenders(lab)}
    has_avx512 = "avx512_vnni" in machine.processor().split()
    compare(report, found, {"decode at 0": f">= {2 + has_avx512}", "prefill at 0": ">= 3"})

    model = lab.full("PTQ1_0")
    blocks = [t for name, t in open_model(model).tensors.items() if is_read_each_step(name)]
    rate = found["fork"][0].points[0].median * sum(tensor.size for tensor in blocks) / 1e9
    report.add("a plain read of memory: GB/s", plain := read_rate(threads))
    report.add("decoding: share of that", rate / plain)

    peak = peak_memory(lab.fork, model, "-p", 512, "-n", 0, "-r", 1, "--no-warmup", *cores)
    report.add("a prompt of 512: peak memory, GB", peak / 1e9)
    report.add("that, times the file's size", peak / model.stat().st_size, "<= 1.1")

    settings = serve_settings(model, cache_type="q4_0", server_args=["-t", str(threads)])
    batch_of_four(report, settings, lab.fork, 24, "<= 2")


def batch_of_four(
    report: Report, settings: ServeSettings, build: Build, tokens: int, target: str
) -> None:
    four = check_numerics(settings, build, depths=[0], tokens=tokens, widths=[4]).results[-1]
    report.add("a batch of 4: single steps", four.cost, target)
    report.add("widths that differ", int(not four.identical), "== 0")


def is_read_each_step(name: str) -> bool:
    return not name.startswith(("token_embd.", f"blk.{BONSAI_2_5.blocks}."))


def read_rate(threads: int) -> float:
    """The best GB/s of some passes over 1 GiB for each thread."""
    arrays, seconds = [np.ones(1 << 27, np.uint64) for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.bitwise_or.reduce, arrays))
            seconds.append(time.perf_counter() - start)
    return threads * arrays[0].nbytes / min(seconds) / 1e9


def single_stream(lab: Lab, report: Report) -> None:
    found = {}
    for label, build, model in contenders(lab):
        found[label] = bench(build, model, "-p", 512, "-n", 128, "-r", 3, "-d", DEPTHS)
        chart(report, "speed", label, build, model, found[label])
    targets = {"decode at 0": ">= 1.5", "decode at 120,000": ">= 2.5"}
    targets |= {f"prefill at {depth:,}": ">= 1.6" for depth in (0, 32768, 120000)}
    compare(report, found, targets)


def batches(lab: Lab, report: Report) -> None:
    for label, build, model in contenders(lab):
        settings = serve_settings(model, cache_type="q4_0")
        found = check_numerics(settings, build, depths=(0, 32768), tokens=64)
        chart(report, "batches", label, build, model, found.curves())
        targets = {4: "<= 1.2", 8: "<= 1.45"} if label == "fork" else {}
        for result in found.results:
            report.samples[f"{label}, batch of {result.width} at {result.depth}, ms"] = result.ms
            if result.width in (4, 8):
                name = f"batch of {result.width} at {result.depth:,}, {label}"
                report.add(f"{name}: single steps", result.cost, targets.get(result.width))
                if result.drafting_cost:
                    report.add(f"{name}, with rollbacks: single steps", result.drafting_cost)
        differing = sum(not result.identical for result in found.results)
        report.add(f"{label}: widths that differ", differing, "== 0" if targets else ">= 1")


def wide_batches(lab: Lab, report: Report) -> None:
    """On 24 multiprocessors, with rollbacks, as a server verifies a long draft."""
    settings = serve_settings(lab.full("PTQ1_0"), cache_type="q4_0")
    with small_card(lab):
        found = check_numerics(settings, lab.fork, depths=[0], tokens=192, widths=[4, 8, 16, 32])
    for result in found.results[1:]:
        target = {16: "<= 1.5", 32: "<= 2.5"}.get(result.width)
        report.add(f"a verify of {result.width}, in steps", result.drafting_cost or 0, target)
    report.add("widths that differ", sum(not result.identical for result in found.results), "== 0")
