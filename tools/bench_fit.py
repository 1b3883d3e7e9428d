"""Hold `graft fit` to the buffers that the server reports, and `graft serve` to a 12 GB card.

    python -m tools.bench_fit --server BIN_DIR --model 27b.gguf [--model MORE] --out fit.json

The buffers are compared for every model, on the card if the build finds one. Then another process
takes all but 12 GiB of the card, `serve` chooses the context for the first model, and one prompt
fills it.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from gguf_graft.measure.subject import Hardware
from gguf_graft.runtime import machine
from gguf_graft.runtime.builds import Build, open_build
from gguf_graft.runtime.client import Client
from gguf_graft.runtime.documents import encode_json
from gguf_graft.runtime.memory.buffers import MIB, Footprint, reported_buffers
from gguf_graft.runtime.memory.fit import find_budget
from gguf_graft.runtime.server import start_server
from gguf_graft.runtime.settings import ServeSettings, serve_settings

TOLERANCE = 0.02
LEFT_FREE = 12 << 30
REPLY = 64

_CONTEXTS = (8192, 32768, 131072, 262144)
_UPSTREAM = {"GGML_CUDA_NO_FATTN_DIRECT": "1"}


def compare(settings: ServeSettings, build: Build) -> dict[str, Any]:
    """What `fit` expects beside what the server logs, in MiB."""
    rules = find_budget(settings, build).rules
    parts = Footprint(settings).parts(settings, rules)
    expected = {part.name: (part.card if rules.on_card else part.host) / MIB for part in parts}
    # A mapped file is logged whole, whatever is used of it, and repacked tensors once more.
    loading = ["--fit", "off", "-ngl", "999"] if rules.on_card else ["--load-mode", "none"]
    verbose = ("-lv", "4", "--no-warmup", *loading, *settings.server_args)
    with start_server(replace(settings, server_args=verbose), build) as server:
        server.client.post("/completion", {"prompt": [5, 6, 7, 8], "n_predict": 4})
        log = server.log.read_text(errors="replace")
        held = machine.card_memory_of(server.process.pid)
    reported = reported_buffers(log, r"CUDA\d+" if rules.on_card else r"CPU\w*|AMX")
    total = sum(size for _, size in reported)
    return {
        "model": settings.model.name,
        "ctx": settings.serving.ctx,
        "cache_type": settings.serving.cache_type,
        "draft": settings.serving.draft,
        "rules": rules,
        "fit_mib": round(sum(expected.values()), 2),
        "reported_mib": round(total, 2),
        "error": round(sum(expected.values()) / total - 1, 5),
        "process_mib": held and held // MIB,
        "fit_parts": {name: round(size, 2) for name, size in expected.items() if size},
        "log": re.findall(r"(?m)\w+: +\S+ +\S.* buffer size = .*$", log),
    }


def compare_all(model: Path, build: Build) -> Iterator[dict[str, Any]]:
    trained = Footprint(serve_settings(model)).target.trained_ctx
    contexts = [ctx for ctx in _CONTEXTS if ctx <= trained]
    contexts = contexts if len(contexts) > 1 else [trained // 4, trained]
    middle = contexts[-2]
    cases: list[dict[str, Any]] = [{"ctx": ctx} for ctx in contexts]
    cases += [{"ctx": contexts[0], "cache_type": "q8_0", "draft": 0}]
    if serve_settings(model).has_head:
        cases += [{"ctx": middle, "cache_type": "f16", "draft": 7}]
    for case in cases:
        yield compare(serve_settings(model, **case), build)
    if build.devices():
        with mock.patch.dict(os.environ, _UPSTREAM):
            yield compare(serve_settings(model, ctx=middle, cache_type="q4_0"), build)


def _hold(parent: Connection) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    context, block = ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise OSError(f"{name} failed with code {code}")

    def spare() -> int:
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value - LEFT_FREE

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    while spare() > 0:
        call("cuMemAlloc_v2", ctypes.byref(block), ctypes.c_size_t(min(spare(), 1 << 30)))
    parent.send(free.value)
    parent.recv()


@contextmanager
def small_card() -> Iterator[int]:
    """Another process holds all but `LEFT_FREE` bytes of the card. Gives what it left."""
    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.Process(target=_hold, args=[theirs], daemon=True)
    holder.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        holder.terminate()
        holder.join()


def fill(model: Path, build: Build) -> dict[str, Any]:
    """`graft serve MODEL` with no settings, and then a prompt that leaves room only for a reply."""
    serve = [sys.executable, "-m", "gguf_graft", "serve", str(model), "--port", "0", "--json"]
    serve += ["--server", str(build.bin_dir)]
    with small_card() as left:
        greedy = [*serve, "--ctx", "256k", "--draft", "7", "--dry-run"]
        too_much = subprocess.run(greedy, capture_output=True)
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as graft:
            try:
                state = json.loads("".join(iter(lambda: _line(graft), "}\n")) + "}")
                ctx = state["settings"]["ctx"]
                prompt = [3 + index * 7919 % 4000 for index in range(ctx - 2 * REPLY)]
                request = {"prompt": prompt, "n_predict": REPLY, "ignore_eos": True}
                free, start = [machine.cards()[0].free], time.monotonic()
                with ThreadPoolExecutor() as pool:
                    reply = pool.submit(Client(state["base_url"]).post, "/completion", request)
                    while not wait([reply], timeout=1).done:
                        free.append(machine.cards()[0].free)
                free.append(machine.cards()[0].free)
                error = reply.exception()
            finally:
                graft.terminate()
    timings = {} if error else reply.result()["timings"]
    return {
        "passed": too_much.returncode == 2
        and (timings.get("prompt_n"), timings.get("predicted_n")) == (len(prompt), REPLY)
        and timings.get("draft_n", 0) > 0,
        "left_free_mib": left // MIB,
        "refusal_of_256k_with_draft_7": json.loads(too_much.stdout).get("error"),
        "chosen_ctx": ctx,
        "fit": {**state["fit"], "model": model.name},
        "free_after_loading_mib": free[0] // MIB,
        "least_free_mib": min(free) // MIB,
        "seconds": round(time.monotonic() - start),
        "timings": timings,
        "error": error and str(error),
    }


def _line(process: "subprocess.Popen[str]") -> str:
    if line := process.stdout and process.stdout.readline():
        return line
    raise SystemExit("graft serve ended")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--server", required=True, type=open_build, metavar="BIN_DIR")
    parser.add_argument("--model", required=True, type=Path, action="append", metavar="FILE")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE")
    parser.add_argument("--only", choices=["buffers", "fill"])
    args = parser.parse_args()
    build, devices = args.server, args.server.devices()
    if args.only == "fill" and not devices:
        parser.error("the build finds no card to fill")
    models = " ".join(f"--model {model.name}" for model in args.model)
    only = f" --only {args.only}" if args.only else ""
    result: dict[str, Any] = {
        "format_version": 1,
        "command": f"python -m tools.bench_fit --server BIN_DIR {models}{only} --out FILE",
        "build": build.label if build.manifest else "not built by graft",
        "hardware": Hardware.here(devices),
        "buffers": [],
    }
    try:
        for model in args.model if args.only != "fill" else ():
            for row in compare_all(model, build):
                result["buffers"].append(row)
                print(*list(row.values())[:9], file=sys.stderr)
        if devices and args.only != "buffers":
            result["fill"] = fill(args.model[0], build)
            print({**result["fill"], "fit": "..."}, file=sys.stderr)
    finally:
        args.out.write_bytes(encode_json(result))
    is_close = all(abs(row["error"]) <= TOLERANCE for row in result["buffers"])
    sys.exit(0 if is_close and result.get("fill", {"passed": True})["passed"] else 1)


if __name__ == "__main__":
    main()
