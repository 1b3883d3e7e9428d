"""The ternary kernel of each kind of processor, given every possible byte."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gguf_graft.format import ternary
from gguf_graft.format.types import BY_NAME
from gguf_graft.host import machine

AVX2 = ["avx2", "fma", "f16c"]
AVX512 = [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
FEATURES = {
    "avx2": AVX2,
    "avx-vnni": [*AVX2, "avx_vnni"],
    "avx512": AVX512,
    "avx512-vnni": [*AVX512, "avx512_vnni"],
    "avx512-vbmi": [*AVX512, "avx512_vnni", "avx512vbmi"],
}
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
ROWS, BLOCKS, COLUMNS = 37, 23, 6  # the last vector of rows is part full
# All processors give the same bits.
DIGESTS = {"PTQ1_0": "fdc20eeac0b4263b", "PQ2_0": "0eb34482717baebd"}


@pytest.fixture(scope="module", params=[*FEATURES, "neon"])
def program(request, fork, tmp_path_factory):
    if request.param == "neon":
        if not (shutil.which(ARM_COMPILER) and shutil.which(EMULATOR)):
            pytest.skip(f"needs {ARM_COMPILER} and {EMULATOR}")
        command, runner = [ARM_COMPILER, "-march=armv8.2-a+dotprod", "-static"], [EMULATOR]
    elif set(features := FEATURES[request.param]) <= set(machine.processor().split()):
        flags = [f"-m{feature.replace('_', '')}" for feature in features]
        command, runner = [os.environ.get("CC", "cc"), *flags], []
    else:
        pytest.skip(f"this machine cannot run {request.param}")
    ggml, path = fork.source_dir / "ggml", tmp_path_factory.mktemp("ternary") / "product"
    command += [f"-I{ggml / folder}" for folder in ("include", "src", "src/ggml-cpu")]
    source = Path(__file__).with_name("ternary_product.cpp")
    subprocess.run([*command, "-std=gnu++17", "-O2", source, "-o", path, "-lstdc++"], check=True)
    return [*runner, path]


@pytest.mark.parametrize(("kind", "scale_at"), [("PTQ1_0", 26), ("PQ2_0", 0)])
def test_products(program, kind, scale_at):
    rng, count = np.random.RandomState(0), ROWS * BLOCKS  # its stream is frozen
    size = BY_NAME[kind].block_bytes
    blocks = np.stack([rng.permutation(count) for _ in range(size)], axis=1).astype(np.uint8)
    scales = rng.uniform(0.5, 2, (count, 1)).astype("<f2")
    blocks[:, scale_at : scale_at + 2] = scales.view(np.uint8)
    columns = (rng.randint(-1000, 1000, (COLUMNS, BLOCKS * 128)) / 64).astype("<f4")
    columns[0, :128], columns[1] = 0, 3  # an empty block, and sums that could saturate

    command = [*program, kind, *map(str, (ROWS, BLOCKS, COLUMNS))]
    output = subprocess.check_output(command, input=blocks.tobytes() + columns.tobytes())
    found = np.frombuffer(output, "<f4").reshape(-1, ROWS)
    whole = found[-COLUMNS:]
    exact = columns @ ternary.decode(blocks.tobytes(), BY_NAME[kind]).reshape(ROWS, -1).T
    assert np.linalg.norm(whole - exact) / np.linalg.norm(exact) < 0.005
    assert found.tobytes() == b"".join(whole[-n:].tobytes() for n in range(1, COLUMNS + 1))
    assert hashlib.sha256(whole).hexdigest()[:16] == DIGESTS[kind]
