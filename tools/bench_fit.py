"""Hold `graft fit` to the buffers that the server reports, and `graft serve` to a small card.

    python -m tools.bench_fit --server BIN_DIR --model 27b.gguf [--model MORE] --out fit.json

`buffers` compares them for every model, on the card if the build finds one. For `fill`, another
process takes all but --free GiB of the card, which must be NVIDIA's; `serve` chooses the context
for the first model, and one prompt fills it. A part that runs out of --seconds fails, and keeps
what it has measured.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import takewhile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from gguf_graft.engine.builds import Build, open_build
from gguf_graft.errors import GraftError
from gguf_graft.host import machine
from gguf_graft.host.machine import GIB, MIB
from gguf_graft.results.files import Figure
from gguf_graft.results.subject import Hardware
from gguf_graft.serving.client import Client
from gguf_graft.serving.memory.buffers import ANY_CARD, Footprint, reported_buffers
from gguf_graft.serving.memory.fit import find_budget
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings, serve_settings
from tools.record import Report, figure
from tools.server_log import REPLIED, read_log

Row = dict[str, Any]

TOLERANCE = 0.02
REPLY = 64

_CONTEXTS = (8192, 32768, 131072, 262144)
_UPSTREAM = {"GGML_CUDA_NO_FATTN_DIRECT": "1"}


def free_mib() -> int | None:
    return next((card.free // MIB for card in machine.cards()), None)


def request(length: int, reply: int) -> Row:
    prompt = [3 + index * 7919 % 250 for index in range(length)]
    return {"prompt": prompt, "n_predict": reply, "ignore_eos": True}


def buffer_lines(log: str) -> list[str]:
    return re.findall(r"(?m)\w+: +\S+ +\S.* buffer size = .*$|constructing llama_context", log)


def compare(settings: ServeSettings, build: Build) -> Row:
    """What `fit` expects beside what the server logs, in MiB."""
    rules = find_budget(settings, build).rules
    parts = Footprint(settings, build=build).parts(settings, rules)
    parts = [part for part in parts if not part.name.endswith("scratch")]  # which is not logged
    expected = {part.name: (part.card if rules.on_card else part.host) / MIB for part in parts}
    # A mapped file is logged whole, whatever is used of it, and repacked tensors once more.
    loading = ["--fit", "off", "-ngl", "999"] if rules.on_card else ["--load-mode", "none"]
    verbose = ("-lv", "4", "--no-warmup", *loading, *settings.server_args)
    # Whole micro-batches make CUDA load its kernels and fill its pools.
    length = min(1100, settings.serving.ctx // 2) if machine.cards() and rules.on_card else 4
    free = {"before": free_mib()}
    with start_server(replace(settings, server_args=verbose), build) as server:
        free["loaded"] = free_mib()
        server.client.post("/completion", request(length, 4))
        free["used"] = free_mib()
        log = read_log(server, REPLIED)
    reported = reported_buffers(log, ANY_CARD if rules.on_card else r"CPU\w*|AMX")
    total = sum(size for _, size in reported)
    return {
        "fit_mib": round(sum(expected.values()), 2),
        "reported_mib": round(total, 2),
        "error": round(sum(expected.values()) / total - 1, 5) if total else None,
        "card_free_mib": free,
        "rules": rules,
        "fit_parts": {name: round(size, 2) for name, size in expected.items() if size},
        "log": buffer_lines(log),
    }


def compare_all(model: Path, build: Build, deadline: float) -> Iterator[Row]:
    usual = serve_settings(model)
    trained = Footprint(usual).target.trained_ctx
    contexts = [ctx for ctx in _CONTEXTS if ctx <= trained]
    contexts = contexts if len(contexts) > 1 else [trained // 4, trained]
    cases: list[tuple[Row, dict[str, str]]] = [({"ctx": ctx}, {}) for ctx in contexts]
    if any(name.startswith("CUDA") for name in build.devices()):
        cases.append(({"ctx": contexts[-2], "cache_type": "q4_0"}, _UPSTREAM))
    cases.append(({"ctx": contexts[0], "cache_type": "q8_0", "draft": 0}, {}))
    if usual.has_head:
        cases.append(({"ctx": contexts[0], "cache_type": "f16", "draft": 7}, {}))
    for choices, variables in cases:
        settings = serve_settings(model, **choices)
        row = {"model": model.name, "ctx": settings.serving.ctx, "draft": settings.serving.draft}
        row |= {"cache_type": settings.serving.cache_type, "variables": variables}
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("out of time")
            with mock.patch.dict(os.environ, variables):
                row |= compare(settings, build)
        except (GraftError, OSError) as fault:
            row |= {"error": None, "fault": str(fault)}
        yield row


def _hold(parent: Connection, left: int) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    context, block = ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise OSError(f"{name} failed with code {code}")

    def spare() -> int:
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value - left

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    while (size := spare()) > 0:
        call("cuMemAlloc_v2", ctypes.byref(block), ctypes.c_size_t(min(size, 1 << 30)))
    parent.send(free.value)
    parent.recv()


@contextmanager
def small_card(left: int) -> Iterator[int]:
    """Another process holds all but `left` bytes of the card. Gives what it really left."""
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    holder = spawning.Process(target=_hold, args=[theirs, left], daemon=True)
    holder.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        holder.terminate()
        holder.join()


@contextmanager
def graft_serve(model: Path, build: Build, options: Sequence[str]) -> Iterator[Row]:
    """The command itself, and the object that it prints."""
    command = [sys.executable, "-m", "gguf_graft", "serve", str(model), "--port", "0", "--json"]
    command += ["--server", str(build.bin_dir), *options, "--", "-lv", "4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as graft:
        try:
            text = "".join(takewhile(lambda line: line != "}\n", graft.stdout or ()))
            state = json.loads(text + "}") if text else {"error": "graft serve printed nothing"}
            if "base_url" not in state:
                graft.wait()
            yield state
        finally:
            graft.terminate()


def fill(model: Path, build: Build, options: Sequence[str], deadline: float) -> Row:
    """Serve, and send a prompt that leaves room only for its reply."""
    start = time.monotonic()
    row: Row = {"passed": False, "options": list(options), "free_before_mib": free_mib()}
    with graft_serve(model, build, options) as state:
        if "error" in state:
            return row | {"fault": state["error"]}
        ctx, timings = state["settings"]["ctx"], {}
        trace = [[round(time.monotonic() - start), 0, free_mib()]]
        body = request(ctx - 2 * REPLY, REPLY) | {"stream": True, "return_progress": True}
        client = Client(state["base_url"], patience=max(1, deadline - time.monotonic()))
        try:
            with closing(client.stream("/completion", body)) as events:
                for event in events:
                    timings = event.get("timings") or timings
                    read = event.get("prompt_progress", {}).get("processed")
                    if read or event.get("stop"):
                        seconds = round(time.monotonic() - start)
                        trace.append([seconds, read or ctx - REPLY, free_mib()])
                    if read and read < len(body["prompt"]) and time.monotonic() > deadline:
                        raise TimeoutError("out of time")
        except (GraftError, OSError) as fault:
            row["fault"] = "out of time" if time.monotonic() > deadline else str(fault)
        log = Path(state["log"]).read_text(errors="replace")
    counts = timings.get("prompt_n"), timings.get("predicted_n")
    is_whole = "fault" not in row and counts == (len(body["prompt"]), REPLY)
    return row | {
        "passed": is_whole and bool(timings.get("draft_n")) == bool(state["settings"]["draft"]),
        "ctx": ctx,
        "layers_on_card": next(iter(re.findall(r"offloaded (\d+/\d+) layers", log)), None),
        "least_free_mib": min((free for *_, free in trace if free is not None), default=None),
        "reported_mib": round(sum(size for _, size in reported_buffers(log)), 2),
        "timings": timings,
        "fit": {**state["fit"], "model": model.name},
        "seconds_tokens_free_mib": trace,
        "log": buffer_lines(log)
        + re.findall(r"(?m)^.*(?:CUDA error|out of memory|OutOfDeviceMemory).*$", log),
    }


def fill_small_card(
    model: Path, build: Build, options: list[str], free: int, deadline: float
) -> Row:
    with small_card(free) as left:
        attempts = [first := fill(model, build, options, deadline)]
        # If it did not fit after all, a shorter context shows what it really takes.
        if not first["passed"] and time.monotonic() < deadline:
            shorter = ["--ctx", str(first.get("ctx", _CONTEXTS[-1]) // 2)]
            attempts.append(fill(model, build, options + shorter, deadline))
    return {"passed": first["passed"], "left_free_mib": left // MIB, "attempts": attempts}


def show(row: Row) -> None:
    long = ("log", "fit", "fit_parts", "rules", "attempts", "seconds_tokens_free_mib")
    print({name: row[name] for name in row if name not in long}, file=sys.stderr, flush=True)


def figures(samples: Row) -> list[Figure]:
    errors = [row["error"] for row in samples["buffers"]]
    known = [abs(error) for error in errors if error is not None]
    found = []
    if errors:
        found += [
            figure("settings tried", len(errors)),
            figure("settings that gave no comparison", len(errors) - len(known), "== 0"),
            figure("largest error, %", 100 * max(known, default=0), f"<= {100 * TOLERANCE:g}"),
        ]
    if "fill" in samples:
        first = samples["fill"]["attempts"][0]
        found.append(figure("fills that fail", int(not first["passed"]), "== 0"))
        if first["passed"]:
            promised = first["fit"]["budget"]["reserved"] // MIB
            found.append(figure("the context that `serve` chose", first["ctx"]))
            found.append(figure("least free, MiB", first["least_free_mib"], f">= {promised}"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--server", required=True, type=open_build, metavar="BIN_DIR")
    parser.add_argument("--model", required=True, type=Path, action="append", metavar="FILE")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE")
    parser.add_argument("--only", choices=["buffers", "fill"])
    parser.add_argument("--draft", metavar="N", help="for the fill; by default, serve's choice")
    parser.add_argument("--margin", metavar="SIZE", help="for the fill; by default, serve's choice")
    parser.add_argument("--free", type=float, default=12, metavar="GIB", help="for the fill (12)")
    parser.add_argument("--seconds", type=float, default=135, help="for each part (135)")
    args = parser.parse_args()
    build, cards = args.server, args.server.cards()
    if args.only == "fill" and not cards:
        parser.error("the build finds no card to fill")
    options = ["--draft", args.draft] if args.draft else []
    options += ["--margin", args.margin] if args.margin else []
    words = [word for model in args.model for word in ("--model", model.name)]
    words += [*options, *(["--free", f"{args.free:g}"] if args.only != "buffers" else [])]
    words += ["--only", args.only] if args.only else []
    command = f"python -m tools.bench_fit --server BIN_DIR {shlex.join(words)} --out FILE"
    label = build.label if build.manifest else "not built by graft"
    rows: list[Row] = []
    report = Report()
    report.samples = {"cards_to_the_driver": machine.cards(), "cards_to_the_build": cards}
    report.samples["buffers"] = rows

    def save() -> None:
        """After every step, since a full card can end the run."""
        report.figures = figures(report.samples)
        report.save(args.out, command, label, Hardware.here([card.name for card in cards]))

    save()
    deadline = time.monotonic() + args.seconds
    for model in args.model if args.only != "fill" else ():
        for row in compare_all(model, build, deadline):
            rows.append(row)
            show(row)
            save()
    if cards and args.only != "buffers":
        deadline = time.monotonic() + args.seconds
        filled = fill_small_card(args.model[0], build, options, round(args.free * GIB), deadline)
        report.samples["fill"] = filled
        save()
        for row in (*filled["attempts"], filled):
            show(row)
    sys.exit(1 if report.missed else 0)


if __name__ == "__main__":
    main()
