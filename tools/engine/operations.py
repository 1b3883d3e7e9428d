"""Upstream's test-backend-ops on the operations that the patches touch, and the sanitizer."""

import re
import shutil
import subprocess

from gguf_graft.engine.backends import nvcc
from gguf_graft.engine.builds import Build
from gguf_graft.errors import BuildError
from gguf_graft.host import machine
from tools.engine.lab import Lab
from tools.record import Report

TARGET = "test-backend-ops"
TOUCHED = (
    "GET_ROWS",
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


def sanitize(lab: Lab, report: Report) -> None:
    for tool in ("memcheck", "racecheck", "synccheck"):
        outcomes = [backend_ops(lab.fork, *c, invariant=True, tool=tool) for c in SANITIZED.items()]
        _record(report, tool, outcomes)
