"""Single operations on a build's CPU library, beside their exact results.

The library reads the invariant mode once, so each variant runs this file as a process.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from gguf_graft.host import machine

PLAIN = ("Q4_0", "Q5_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")
REPACKED = ("Q4_0 repacked", "Q2_K repacked", "Q4_K repacked")
# the sizes of a key and a value, heads, and heads of the cache
ATTENTION = {
    "attention 64": (64, 64, 9, 3),
    "attention 256": (256, 256, 12, 2),
    "attention 80": (80, 48, 5, 5),
}
CASES = (*PLAIN, *REPACKED, "Q8_0 large", *ATTENTION)
VARIANTS = ("built", "avx2")
MODE_OFF = "mode off"  # upstream's kernels
WIDEST = 32
WIDTHS = (*range(1, 10), 19, WIDEST)
THREADS = (1, 2, 3)

_F32, _F16 = 0, 1
_found = {}  # by variant


def outcome(build, variant, case):
    """The relative `error`, and how many widths and thread counts are `differing` from the rest."""
    if variant == "avx2" and "avx2" not in machine.processor().split():
        pytest.skip("this machine cannot run avx2")
    return _outcomes(build, variant)[case] or pytest.skip("not repacked here")


def _outcomes(build, variant):
    if variant not in _found:
        with tempfile.TemporaryDirectory() as scratch:
            library = build.bin_dir / "libggml-cpu.so"
            if variant == "avx2":
                library = _compile_for_avx2(build, Path(scratch, "avx2.so"))
            env = build.environment(invariant=variant != MODE_OFF) | {"OMP_WAIT_POLICY": "passive"}
            command = [sys.executable, __file__, library]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        _found[variant] = json.loads(done.stdout)
    return _found[variant]


def _compile_for_avx2(build, path):
    """A build holds one variant of the kernels. Those of this library take their place."""
    ggml = build.source_dir / "ggml"
    sources = list(ggml.glob("src/ggml-cpu/invariant/*.cpp"))
    assert sources
    command = [os.environ.get("CXX", "c++"), "-std=gnu++17", "-O2", "-shared", "-fPIC", "-o", path]
    command += ["-mavx2", "-mfma", "-mf16c", *sources, f"-L{build.bin_dir}"]
    command += [f"-I{ggml / folder}" for folder in ("include", "src", "src/ggml-cpu")]
    subprocess.run([*command, "-lggml-cpu", "-lggml-base"], check=True)
    return path


class Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("sizes", c_int64 * 3),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class Ggml:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.library.ggml_cpu_init()
        self.context = self.call("init", Options(1 << 29, None, False))

    def call(self, name, *arguments, returns=c_void_p):
        """Pointers, sizes and enumerations all travel as 64-bit integers."""
        function = getattr(self.library, f"ggml_{name}")
        function.restype = returns
        return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))

    def tensor(self, values):
        kind = _F16 if values.dtype == np.float16 else _F32
        shape = (c_int64 * values.ndim)(*reversed(values.shape))
        tensor = self.call("new_tensor", self.context, kind, values.ndim, shape)
        ctypes.memmove(self.call("get_data", tensor), values.tobytes(), values.nbytes)
        return tensor

    def quantised(self, name, values, repeats, repacked):
        """A matrix of `values` repeated, and the floats that it stands for."""
        kind = next(k for k in range(40) if self.type_name(k) == name)
        rows, length = values.shape
        data = ctypes.create_string_buffer(rows * self.call("row_size", kind, length))
        self.call("quantize_chunk", kind, values.ctypes, data, 0, rows, length, None)
        exact = np.empty_like(values)
        traits = self.call("get_type_traits", kind, returns=ctypes.POINTER(Traits)).contents
        traits.to_float(data, exact.ctypes.data, exact.size)

        context = self.call("init", Options(1 << 16, None, True))
        tensor = self.call("new_tensor_2d", context, kind, length, rows * repeats)
        plain = self.call("backend_cpu_buffer_type")
        buffer_type = self.repacking() if repacked else plain
        self.call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        if not self.accepts(tensor, length):
            return None, None
        self.call("backend_tensor_set", tensor, data.raw * repeats, 0, len(data) * repeats)
        return tensor, exact

    def type_name(self, kind):
        return (self.call("type_name", kind, returns=c_char_p) or b"").decode().upper()

    def repacking(self):
        find = self.call(
            "backend_reg_get_proc_address",
            self.call("backend_cpu_reg"),
            b"ggml_backend_dev_get_extra_bufts",
        )
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(find)(None)
        return next(
            extra
            for extra in extras
            if self.call("backend_buft_name", extra, returns=c_char_p) == b"CPU_REPACK"
        )

    def accepts(self, weights, length):
        """Which types are repacked depends on the processor."""
        column = self.tensor(np.zeros((1, length), np.float32))
        device = self.call("backend_reg_dev_get", self.call("backend_cpu_reg"), 0)
        product = self.call("mul_mat", self.context, weights, column)
        return self.call("backend_dev_supports_op", device, product, returns=c_bool)

    def compute(self, result, threads):
        graph = self.call("new_graph_custom", self.context, 16, 0)
        self.call("build_forward_expand", graph, result)
        assert self.call("graph_compute_with_ctx", self.context, graph, threads, returns=c_int) == 0
        data = ctypes.string_at(self.call("get_data", result), self.call("nbytes", result))
        return np.frombuffer(data, np.float32)


def compare(ggml, operation, exact):
    """`operation(n)` is the result for the last n tokens, so each token also changes its place."""
    whole = ggml.compute(operation(WIDEST), 1).reshape(exact.shape)
    differing = sum(
        ggml.compute(operation(width), threads).tobytes() != whole[-width:].tobytes()
        for width in WIDTHS
        for threads in THREADS
    )
    error = np.linalg.norm(whole - exact) / np.linalg.norm(exact)
    return {"error": float(error), "differing": differing}


def product(ggml, case, rows, repeats):
    name, _, repacked = case.partition(" ")
    rng = np.random.default_rng(0)
    length = 2304 + (32 if name.endswith("_0") else 0)  # an odd number of blocks
    values = rng.normal(size=(rows, length)) * (1 + np.arange(length) // 16 % 5)
    values[:2] = [[3], [-3]]  # the largest codes: their products must not saturate
    weights, exact = ggml.quantised(name, values.astype(np.float32), repeats, repacked)
    if not weights:
        return None
    columns = rng.laplace(size=(WIDEST, length)).astype(np.float32)
    columns[0, :256], columns[1, :256] = 0, 3

    def operation(width):
        return ggml.call("mul_mat", ggml.context, weights, ggml.tensor(columns[-width:]))

    return compare(ggml, operation, np.tile(columns.astype(np.float64) @ exact.T, repeats))


def attention(ggml, key_size, value_size, heads, cache_heads):
    rng = np.random.default_rng(0)
    cells, scale = 523, key_size**-0.5  # from 512 on, stock splits the cache between threads
    queries = rng.normal(0, 2, (heads, WIDEST, key_size)).astype(np.float32)
    keys = rng.normal(size=(cache_heads, cells, key_size)).astype(np.float16)
    values = rng.normal(size=(cache_heads, cells, value_size)).astype(np.float16)
    seen = np.arange(cells) <= 420 + np.arange(WIDEST)[:, None]
    seen[::2] &= rng.random(cells) > 0.1
    mask = np.where(seen, rng.normal(size=seen.shape), -np.inf).astype(np.float16)

    shared_keys, shared_values = (
        np.repeat(cache.astype(np.float64), heads // cache_heads, axis=0)
        for cache in (keys, values)
    )
    weights = np.exp(queries @ shared_keys.transpose(0, 2, 1) * scale + mask)
    exact = (weights / weights.sum(axis=2, keepdims=True)) @ shared_values

    keys[:, 460:], values[:, 460:] = np.nan, np.nan  # no token sees these
    caches = ggml.tensor(keys), ggml.tensor(values)

    def operation(width):
        inputs = ggml.tensor(queries[:, -width:]), *caches, ggml.tensor(mask[-width:])
        return ggml.call("flash_attn_ext", ggml.context, *inputs, *map(c_float, (scale, 0, 0)))

    return compare(ggml, operation, exact.transpose(1, 0, 2))


def main(path):
    ggml = Ggml(path)
    found = {case: product(ggml, case, 131, 1) for case in PLAIN}
    found |= {case: product(ggml, case, 136, 1) for case in REPACKED}
    found["Q8_0 large"] = product(ggml, "Q8_0", 131, 21)  # threads take turns at it
    found |= {case: attention(ggml, *sizes) for case, sizes in ATTENTION.items()}
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
