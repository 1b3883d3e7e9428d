"""Upstream's test-backend-ops: on CUDA what the patches touch, on Vulkan all; and the sanitizer."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

from gguf_graft.engine.backends import nvcc
from gguf_graft.engine.builds import Build
from gguf_graft.errors import BuildError
from gguf_graft.host import machine
from tools.engine.lab import Lab
from tools.record import Report

TARGET = "test-backend-ops"
TOUCHED = (
    "GET_ROWS,SET_ROWS,POOL_2D",
    "MUL_MAT,MUL_MAT_HADAMARD",
    "MUL_MAT_ID",
    "MUL_MAT_ADD,MUL_MAT_FUSION,MUL_MAT_ID_FUSION,MUL_MAT_ID_SHARED",
    "SHARED_INPUT,ROPE_STORE,PICK",
    "FLASH_ATTN_EXT",
    "GATED_DELTA_NET,GATED_DELTA_NET_CACHE_FUSION,TERNARY_LAYER,DELTA_NET_STEP",
)
# operations and parameters that between them reach every new kernel
SANITIZED = {
    "TERNARY_LAYER": "k=768,|ptq1_0.*n=(3|40)$",
    "DELTA_NET_STEP": "k_heads=[12],n=(0|5|9),",
    "PICK": "",
    "SHARED_INPUT,ROPE_STORE": "n=3",
    "MUL_MAT": r"type_a=(p.*|q2_0|q5_0|bf16),type_b=f32,m=16,n=[138],k=256,bs=\[1,1\]|m=77,n=5,"
    r"|(ptq1_0|q2_0|q4_K),type_b=f32,m=(77|141),n=(16|32),k=5120,",
    "MUL_MAT_ID": r"type_a=(ptq1_0|q4_K),type_b=f32,n_mats=4,n_used=2,b=0,m=512,n=(1|4),",
    "FLASH_ATTN_EXT": r"nh=4,nr23=\[6,1\],kv=768,",
}
SANITIZERS = ("memcheck", "racecheck", "synccheck")

TERNARY = "ptq1_0|pq2_0"
# Parameters that divide all cases among processes. Attention's, with a head size, take longest.
SHARES = ("^hsk=1", "^hsk=[23]", "^hsk=[4-9]", "^(?!hsk=[1-9])")
_NO_MATRICES = ("GGML_VK_DISABLE_COOPMAT2", "GGML_VK_DISABLE_COOPMAT")
MATRIX_KINDS = {
    "the best matrices": (),
    "KHR matrices": ("GGML_VK_DISABLE_COOPMAT2",),
    "no matrices": _NO_MATRICES,
    "no integer dot products either": (*_NO_MATRICES, "GGML_VK_DISABLE_INTEGER_DOT_PRODUCT"),
}


def find_sanitizer() -> str:
    """A toolkit that graft can build with need not be on PATH."""
    for folder in (*(toolkit.nvcc.parent for toolkit in nvcc.find_toolkits()), None):
        if found := shutil.which("compute-sanitizer", path=folder):
            return found
    raise BuildError("compute-sanitizer was not found", "Install it: it is in the CUDA toolkit.")


def backend_ops(
    build: Build, operations: str, parameters: str = "", *, invariant: bool, tool: str | None = None
) -> tuple[int, list[str]]:
    """How many cases passed, and what failed."""
    command = [str(build.bin_dir / TARGET), "-o", operations, "-p", parameters or "."]
    command += ["-b", next(iter(build.devices()), "CPU").partition(":")[0]]
    if tool:
        command[:0] = [find_sanitizer(), "--tool", tool, "--error-exitcode", "1"]
    else:
        command += ["-j", str(machine.usable_cores())]
    env = build.environment(invariant=invariant)
    done = subprocess.run(command, env=env, capture_output=True, errors="replace")
    output = re.sub(r"\x1b\[[0-9;]*m", "", done.stdout)
    passed = sum(int(count) for count in re.findall(r"(\d+)/\d+ tests passed", output))
    failures = [line.strip() for line in output.splitlines() if re.search(r"\): .*FAIL", line)]
    if (done.returncode or not passed) and not failures:
        failures = [(output + done.stderr)[-2000:]]
    return passed, failures


def _record(report: Report, name: str, outcomes: list[tuple[int, list[str]]]) -> None:
    failures = report.samples[f"{name}: failures"] = [line for _, some in outcomes for line in some]
    report.add(f"{name}: cases passed", sum(passed for passed, _ in outcomes), ">= 1")
    report.add(f"{name}: failed", len(failures), "== 0")


def measure(lab: Lab, report: Report, invariant: bool = True) -> None:
    for names in TOUCHED:
        _record(report, names, [backend_ops(lab.fork, names, invariant=invariant)])


def whole(lab: Lab, report: Report, invariant: bool = True) -> None:
    """A driver takes seconds to compile each of thousands of shaders, and may do one at a time."""
    with ThreadPoolExecutor() as pool:
        found = pool.map(partial(backend_ops, lab.fork, ".", invariant=invariant), SHARES)
        _record(report, "all operations", list(found))


def matrix_kinds(lab: Lab, report: Report) -> None:
    """The ternary cases, also as a card without the newer kinds of matrix would run them."""
    for label, switches in MATRIX_KINDS.items():
        with patch.dict(os.environ, dict.fromkeys(switches, "1")):
            found = backend_ops(lab.fork, "MUL_MAT,TERNARY_LAYER", TERNARY, invariant=False)
        _record(report, label, [found])


def sanitize(lab: Lab, report: Report) -> None:
    def under(tool: str) -> list[tuple[int, list[str]]]:
        return [backend_ops(lab.fork, *c, invariant=True, tool=tool) for c in SANITIZED.items()]

    with ThreadPoolExecutor() as pool:
        for tool, outcomes in zip(SANITIZERS, pool.map(under, SANITIZERS), strict=True):
            _record(report, tool, outcomes)
