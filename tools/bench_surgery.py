"""Time merge, strip --verify, inspect and repack on a 27B-shaped file, beside their baselines.

    python -m tools.bench_surgery [--dir SCRATCH] [--runs N] [--blocks N] [--out FILE]

It needs Linux, openssl, and 20 GB in SCRATCH. Each command runs as a user would run it, start-up
included, in turn with its baselines, and the median counts. Exit 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import compileall
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gguf_graft import __version__

# A child's peak memory counts that of its parent, so the rest is imported after the runs.
if TYPE_CHECKING:
    from gguf_graft.results.files import Figure

ROOT = Path(__file__).resolve().parent.parent
GRAFT = f"{shlex.quote(sys.executable)} -m gguf_graft"
EXPORT = f"{shlex.quote(sys.executable)} -m tools.sapling.export 27b PTQ1_0"

# Name, command, and the files that it leaves which nothing after it needs.
ROUND = [
    ("synced cat", "cat trunk.gguf head.gguf > copy.gguf && sync copy.gguf", ["copy.gguf"]),
    ("openssl sha256", "openssl sha256 trunk.gguf head.gguf", []),
    ("merge", "graft merge trunk.gguf head.gguf merged.gguf", []),
    ("strip --verify", "graft strip merged.gguf --verify", []),
    ("inspect", "graft inspect merged.gguf", ["merged.gguf"]),
    ("repack to Q2_0", "graft repack trunk.gguf q2.gguf --to Q2_0", []),
    ("repack to PTQ1_0", "graft repack q2.gguf back.gguf --to PTQ1_0", ["q2.gguf"]),
    ("cmp", "cmp trunk.gguf back.gguf", ["back.gguf"]),
]


@dataclass
class Samples:
    command: str
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0


def run(command: str, folder: Path, samples: Samples | None = None) -> None:
    line = re.sub(r"^graft\b", lambda _: f"exec {GRAFT}", command)
    started = time.perf_counter()
    process = subprocess.Popen(
        line,
        shell=True,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.perf_counter() - started
    errors = process.communicate()[1].decode(errors="replace")
    if status:
        sys.exit(f"`{command}` failed:\n{errors}")
    if samples:
        samples.seconds.append(round(elapsed, 3))
        samples.cpu_seconds.append(round(usage.ru_utime + usage.ru_stime, 3))
        samples.peak_mb = max(samples.peak_mb, round(usage.ru_maxrss * 1024 / 1e6, 1))


def figures(samples: dict[str, Samples], trunk_size: int) -> list[Figure]:
    from gguf_graft.results.files import Figure

    def at_most(name: str, value: float, limit: float) -> Figure:
        return Figure(name, round(value, 3), target=f"<= {limit}", met=value <= limit)

    def at_least(name: str, value: float, limit: float) -> Figure:
        return Figure(name, round(value, 3), target=f">= {limit}", met=value >= limit)

    seconds = {name: statistics.median(found.seconds) for name, found in samples.items()}
    baseline = max(seconds["synced cat"], seconds["openssl sha256"])
    found = []
    for name, limit in (("merge", 1.25), ("strip --verify", 1.15)):
        found += [
            at_most(f"{name} / slower baseline", seconds[name] / baseline, limit),
            at_most(f"{name}, peak MB", samples[name].peak_mb, 200),
        ]
    found.append(at_most("inspect, seconds", seconds["inspect"], 0.5))
    for name in ("repack to Q2_0", "repack to PTQ1_0"):
        # Counted on the PTQ1_0 file, which is the smaller side in both directions.
        found += [
            at_least(f"{name}, MB/s", trunk_size / 1e6 / seconds[name], 200),
            at_most(f"{name}, peak MB", samples[name].peak_mb, 500),
        ]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--dir", type=Path, help="a folder on the disk to be measured")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--blocks", type=int, default=64, help="fewer, for a quick trial")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "surgery.json")
    args = parser.parse_args()
    compileall.compile_dir(ROOT / "gguf_graft", quiet=1)  # as installing does
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    load = round(os.getloadavg()[0], 2)
    samples = {name: Samples(command) for name, command, _ in ROUND}
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        folder = Path(scratch)
        run(f"{EXPORT} donor.gguf --head --blocks 4", folder)
        run("graft extract donor.gguf head.gguf --no-embed-tokens", folder)
        run(
            f"rm donor.gguf && {EXPORT} trunk.gguf --blocks {args.blocks} && sync trunk.gguf",
            folder,
        )
        sizes = {name: (folder / f"{name}.gguf").stat().st_size for name in ("trunk", "head")}
        for _ in range(args.runs):
            for name, command, spent in ROUND:
                run(command, folder, samples[name])
                print(f"{name}: {samples[name].seconds[-1]} s", file=sys.stderr)
                for file in spent:
                    (folder / file).unlink()

    from gguf_graft.results.subject import Hardware
    from tools.record import Report

    report = Report(load_at_start=load)
    for found in figures(samples, sizes["trunk"]):
        report.show(found)
    report.samples = {"bytes": sizes, **samples}
    command = f"python -m tools.bench_surgery --runs {args.runs} --blocks {args.blocks}"
    build = f"graft {__version__}, Python {platform.python_version()}"
    report.save(args.out, command, build, Hardware.here())
    return 1 if report.missed else 0


if __name__ == "__main__":
    sys.exit(main())
