"""Upstream's own tests as the patches extend them, and the dot products of other processors."""

import ctypes
import os
import platform
import subprocess

import numpy as np
import pytest

from gguf_graft.engine.fork import TARGETS, build_fork
from gguf_graft.format import ternary
from gguf_graft.format.types import BY_NAME
from gguf_graft.host import machine
from tools.engine.lab import run_tool
from tools.engine.operations import TARGET, backend_ops


@pytest.fixture(scope="module")
def with_tests(fork):
    return build_fork(cpu=True, targets=[*TARGETS, TARGET, "test-quantize-fns"])


def test_quantize_fns(with_tests):
    output = run_tool(with_tests, "test-quantize-fns").stdout
    assert "Testing ptq1_0" in output
    assert "Testing pq2_0" in output


def test_backend_ops(with_tests):
    operations = "GET_ROWS,MUL_MAT,MUL_MAT_ID,CPY,TERNARY_LAYER"
    passed, failures = backend_ops(with_tests, operations, "ptq1_0|pq2_0", invariant=True)
    assert failures == []
    assert passed > 100


VARIANTS = {
    "portable": [],
    "avx2": ["avx2", "fma", "f16c"],
    "avx512": ["avx2", "fma", "f16c", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dot_products(fork, tmp_path, variant):
    """A build holds one variant, so each is compiled here, and given every possible byte."""
    features = VARIANTS[variant]
    if platform.system() != "Linux" or not set(features) <= set(machine.processor().split()):
        pytest.skip(f"this machine cannot run {variant}")
    ggml, path = fork.source_dir / "ggml", tmp_path / "dot.so"
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-o", path]
    command += [f"-m{feature.replace('_', '')}" for feature in features]
    command += [f"-I{ggml / folder}" for folder in ("include", "src", "src/ggml-cpu")]
    command += [ggml / "src/ggml-cpu/ternary.c", f"-L{fork.bin_dir}", f"-Wl,-rpath,{fork.bin_dir}"]
    subprocess.run([*command, "-lggml-cpu", "-lggml-base"], check=True)
    library = ctypes.CDLL(str(path))
    library.ggml_cpu_init()

    rng = np.random.default_rng(0)
    values = rng.integers(-127, 128, (1024, 32), np.int8)
    scales = rng.uniform(0.5, 2, (1024, 1)).astype("<f2")
    activations = np.hstack([scales.view(np.uint8), values.view(np.uint8)]).tobytes()
    for kind, scale_at in (("PTQ1_0", 26), ("PQ2_0", 0)):
        size = BY_NAME[kind].block_bytes
        blocks = np.stack([rng.permutation(256) for _ in range(size)], axis=1).astype(np.uint8)
        blocks[:, scale_at : scale_at + 2] = scales[:256].view(np.uint8)
        weights = ternary.decode(blocks.tobytes(), BY_NAME[kind]).ravel()
        expected = weights.astype(np.float64) @ (values * scales.astype(np.float64)).ravel()

        found, zero = ctypes.c_float(), ctypes.c_size_t(0)
        dot = getattr(library, f"ggml_vec_dot_{kind.lower()}_q8_0")
        dot(values.size, ctypes.byref(found), zero, blocks.tobytes(), zero, activations, zero, 1)
        assert found.value == pytest.approx(expected, abs=0.2)
