"""Compile the fork's new CUDA files for several architectures, and record what each kernel uses.

    python -m tools.check_kernels [--arch 75,86,89,90,120] [--out FILE]

It needs nvcc and no card. Exit 1: a file does not compile, or a hot kernel spills on sm_86.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from gguf_graft import assets
from gguf_graft.engine.backends import nvcc
from gguf_graft.engine.patches import apply_series, read_series
from gguf_graft.engine.sources import fetch_source
from gguf_graft.host import machine
from gguf_graft.progress import SILENT
from tools.engine.lab import ROOT
from tools.record import Report

TARGET = "86"
FALLBACK = "mmv-invariant.cu"  # for rare types and old cards; every other file is on a hot path

_USAGE = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)


def kernels(ptxas_output: str) -> dict[str, dict[str, int]]:
    return {
        name: {"registers": int(registers), "spilled_bytes": int(spilled)}
        for name, spilled, registers in _USAGE.findall(ptxas_output)
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--arch", default="75,86,89,90,120")
    parser.add_argument("--source", help="a copy of the pinned source, as for build-fork")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "kernels.json")
    args = parser.parse_args()

    architectures = nvcc.parse_architectures(args.arch)
    toolkit = nvcc.choose_toolkit(nvcc.find_toolkits(), architectures)
    includes = re.findall(r"-I\S+", " ".join(nvcc.cmake_flags(toolkit, architectures, SILENT)))
    stock = fetch_source(args.source)
    fork = apply_series(stock, read_series(assets.PATCHES))
    folder = Path("ggml/src/ggml-cuda")
    files = [file.name for file in sorted((fork.tree / folder).glob("*.cu"))]
    files = [name for name in files if not (stock.tree / folder / name).exists()]

    def compile_for(architecture: str, name: str) -> "subprocess.CompletedProcess[str]":
        flags = ["-O3", "-DNDEBUG", "-std=c++17", "-use_fast_math", "-extended-lambda", *includes]
        flags += ["-I..", "-I../../include", *(["-fmad=false"] if name == FALLBACK else [])]
        flags += ["-cubin", f"-arch=sm_{architecture}", "-Xptxas=-v", "-o", os.devnull]
        command = [toolkit.nvcc, *flags, name]
        return subprocess.run(command, cwd=fork.tree / folder, capture_output=True, text=True)

    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        jobs = {case: pool.submit(compile_for, *case) for case in product(architectures, files)}

    report = Report()
    for architecture in architectures:
        runs = {name: jobs[architecture, name].result() for name in files}
        errors = [run.stderr for run in runs.values() if run.returncode]
        print(*errors, sep="", end="", file=sys.stderr)
        report.add(f"sm_{architecture}: files that fail, of {len(files)}", len(errors), "== 0")
        used = {name: kernels(run.stderr) for name, run in runs.items()}
        for label, names in (("hot", set(files) - {FALLBACK}), ("fallback", {FALLBACK})):
            spills = [kernel["spilled_bytes"] for name in names for kernel in used[name].values()]
            target = "== 0" if (architecture, label) == (TARGET, "hot") else None
            name = f"sm_{architecture}: {label} kernels that spill, of {len(spills)}"
            report.add(name, sum(map(bool, spills)), target)
        if architecture == TARGET:
            report.samples[f"sm_{TARGET}"] = {n: used[n] for n in files if n != FALLBACK}
    build = f"patched {fork.key}; CUDA {toolkit.release}"
    report.save(args.out, "python -m tools.check_kernels", build, hardware=None)
    return 1 if report.missed else 0


if __name__ == "__main__":
    sys.exit(main())
