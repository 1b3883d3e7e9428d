"""The hot kernels' share of the bandwidth that plain streaming reaches, through ggml's own API.

Each graph runs one operation over many different inputs, so that none is found in a cache.
"""

import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from gguf_graft.format.types import BY_NAME
from tools.engine.lab import Lab, run_module
from tools.record import Report
from tools.sapling.shapes import BONSAI_2 as MODEL

GRAPH_BYTES = 1 << 30
PRODUCTS = {
    "delta-net input": (MODEL.embd, MODEL.conv_width + MODEL.inner),
    "delta-net or attention output": (MODEL.inner, MODEL.embd),
    "gate and up": (MODEL.embd, 2 * MODEL.ffn),
    "down": (MODEL.ffn, MODEL.embd),
    "output matrix": (MODEL.embd, MODEL.vocab),
}


def measure(lab: Lab, report: Report) -> None:
    plain, kernels = (json.loads(run_module(lab.fork, __name__, job)) for job in _JOBS)
    report.samples["GB/s"] = plain | kernels
    best = max(plain.values())
    report.add(f"the faster of a {' and a '.join(plain)}: GB/s", best)
    for name, rate in kernels.items():
        report.add(f"{name}: share of that", rate / best)


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Graph:
    """Operations on the first GPU, and the random inputs that they read."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(Path(os.environ["LLAMA_CPP_LIB_PATH"], "libggml.so")))
        self._backend = self._call("backend_init_best")
        self._context = self._call("init", _InitParams(1 << 24, None, True))
        self._inputs: list[tuple[c_void_p, int]] = []

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def op(self, name: str, *arguments: Any) -> c_void_p:
        return self._call(name, self._context, *arguments)

    def input(self, kind: str, *dims: int) -> c_void_p:
        tensor = self.op("new_tensor", BY_NAME[kind].id, len(dims), (c_int64 * len(dims))(*dims))
        self._inputs.append((tensor, BY_NAME[kind].size_of(int(np.prod(dims)))))
        return tensor

    def rate(self, size: int, operation: Callable[["_Graph"], c_void_p]) -> float:
        """GB/s, for an operation that moves `size` bytes."""
        count = max(2, GRAPH_BYTES // size)
        graph = self.op("new_graph")
        for _ in range(count):
            self._call("build_forward_expand", graph, operation(self))
        buffer = self.op("backend_alloc_ctx_tensors", self._backend)
        # With bit 6 of every byte clear, no float is infinite.
        largest = max(length for _, length in self._inputs)
        noise = np.random.default_rng(0).integers(0, 256, largest, np.uint8) & 0xBF
        for tensor, length in self._inputs:
            data = noise.ctypes.data_as(c_void_p)
            self._call("backend_tensor_set", tensor, data, c_size_t(0), c_size_t(length))
        seconds = []
        for _ in range(12):
            start = time.perf_counter()
            self._call("backend_graph_compute", self._backend, graph)
            seconds.append(time.perf_counter() - start)
        self._call("backend_buffer_free", buffer)
        return count * size / statistics.median(seconds[3:]) / 1e9


def _product(columns: int, rows: int, tokens: int) -> float:
    def operation(graph: _Graph) -> c_void_p:
        weights = graph.input("PTQ1_0", columns, rows)
        return graph.op("mul_mat", weights, graph.input("F32", columns, tokens))

    return _Graph().rate(BY_NAME["PTQ1_0"].size_of(columns * rows), operation)


def _attention(depth: int, tokens: int) -> float:
    def operation(graph: _Graph) -> c_void_p:
        shapes = [("F32", MODEL.heads, tokens), *[("Q4_0", MODEL.kv_heads, depth)] * 2]
        q, k, v = (
            graph.op("permute", graph.input(kind, MODEL.head_dim, *dims), *map(c_int, (0, 2, 1, 3)))
            for kind, *dims in shapes
        )
        mask = graph.input("F16", depth, tokens)
        return graph.op("flash_attn_ext", q, k, v, mask, *map(c_float, (1 / 16, 0, 0)))

    return _Graph().rate(
        2 * BY_NAME["Q4_0"].size_of(MODEL.head_dim * MODEL.kv_heads * depth), operation
    )


def _plain() -> dict[str, float]:
    # Inside a CUDA graph a copy is slower, which would flatter the kernels.
    os.environ["GGML_CUDA_DISABLE_GRAPHS"] = "1"

    def stream(name: str, size: int) -> float:
        dims = (8192, GRAPH_BYTES // 4 // 8192)
        return _Graph().rate(size, lambda graph: graph.op(name, graph.input("F32", *dims)))

    return {"copy": stream("dup", 2 * GRAPH_BYTES), "sum of rows": stream("sum_rows", GRAPH_BYTES)}


def _kernels() -> dict[str, float]:
    rates = {}
    for tokens in (1, 8):
        for name, (columns, rows) in PRODUCTS.items():
            rates[f"mat-vec, {name}, batch of {tokens}"] = _product(columns, rows, tokens)
        for depth in (32768, 120064):
            rates[f"attention at {depth:,}, batch of {tokens}"] = _attention(depth, tokens)
    return rates


_JOBS = {"plain": _plain, "kernels": _kernels}

if __name__ == "__main__":
    print(json.dumps(_JOBS[sys.argv[1]]()))
