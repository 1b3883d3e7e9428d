"""Measure the fork beside stock llama.cpp, and write one result file for each section.

    python -m tools.bench_engine                    # everything that suits this machine
    python -m tools.bench_engine speed served       # some sections

It builds both for this machine unless --fork and --stock name finished builds. The models are
random weights in the 27B's shape, Sapling, and SmolLM2 from the Hub; they need 80 GB of disk.
Exit 1: a target is missed. Exit 2: a section could not run; the others still do.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from gguf_graft.engine.backends import backend_named
from gguf_graft.engine.backends.vulkan import VULKAN
from gguf_graft.engine.builds import Build, open_build
from gguf_graft.engine.fork import TARGETS, build_fork
from gguf_graft.errors import GraftError
from gguf_graft.results.subject import Hardware
from tools.engine import (
    accuracy,
    bandwidth,
    fusions,
    invariance,
    memory,
    operations,
    ordinary,
    served,
    smollm2,
    speed,
    training,
    vulkan,
)
from tools.engine.lab import ROOT, Lab
from tools.record import Report

Section = Callable[[Lab, Report], None]
ANYWHERE: dict[str, Section] = {
    "accuracy": accuracy.measure,
    "invariance": invariance.measure,
    "identity": invariance.identity,
    "smollm2-rounds": smollm2.rounds,
    "smollm2-served": smollm2.served,
    "smollm2-lookup": smollm2.lookup,
    "smollm2-vocabulary": smollm2.vocabulary,
    "smollm2-identity": smollm2.identity,
    "tuning": training.tuning,
}
ON_GPU: dict[str, Section] = {
    "speed": speed.single_stream,
    "batches": speed.batches,
    "batches-small": speed.wide_batches,
    "served": served.measure,
    "served-small": partial(served.measure, small=True),
    "served-deep": served.deep,
    "sampling": served.sampling,
    "clients": served.clients,
    "conversation": served.conversation,
    "ordinary": ordinary.measure,
    "memory": memory.measure,
    "bandwidth": bandwidth.measure,
    "training": training.footprint,
    **ANYWHERE,
    "fusions": fusions.measure,
    "operations": operations.measure,
    "operations-mode-off": partial(operations.measure, invariant=False),
    "sanitizer": operations.sanitize,
}
ON_CPU: dict[str, Section] = {
    "speed": speed.on_cpu,
    "ordinary": partial(ordinary.measure, plan=ordinary.ON_CPU),
    **ANYWHERE,
}
ON_VULKAN: dict[str, Section] = {
    "speed": vulkan.speed,
    "accuracy": vulkan.accuracy,
    "identity": vulkan.identity,
    "operations": operations.whole,
    "operations-mode-off": partial(operations.whole, invariant=False),
    "matrix-kinds": operations.matrix_kinds,
}
OFFERED = {"gpu": ON_GPU, "vulkan": ON_VULKAN, "cpu": ON_CPU}
SECTIONS = [*ON_GPU | ON_VULKAN]
FORK_ONLY = {
    "memory",
    "bandwidth",
    "fusions",
    "smollm2-vocabulary",
    "operations",
    "operations-mode-off",
    "matrix-kinds",
    "sanitizer",
    "batches-small",
    "served-deep",
    "sampling",
    "clients",
    "conversation",
    "smollm2-lookup",
    "smollm2-rounds",
    "smollm2-identity",
    "tuning",
    "training",
}


def obtain(path: Path | None, *, stock: bool, **backend: bool) -> Build:
    if path:
        return open_build(path)
    print(
        f"Building {'stock' if stock else 'the fork'}; the first time takes long", file=sys.stderr
    )
    targets = TARGETS if stock else [*TARGETS, operations.TARGET]
    return build_fork(**backend, stock=stock, targets=targets)


def place_of(build: Build) -> str:
    """Where it computes, as the names of the results begin."""
    first = next(iter(build.devices()), None)
    return "cpu" if first is None else "vulkan" if backend_named(first) is VULKAN else "gpu"


def run(lab: Lab, sections: dict[str, Section], out: Path, command: str) -> int:
    """Run every section, whatever becomes of the others, and return the exit code."""
    devices = lab.fork.devices()
    missed, broken = [], []
    for name, section in sections.items():
        print(f"== {name}", file=sys.stderr)
        report = Report()
        try:
            section(lab, report)
        except (GraftError, OSError, RuntimeError) as error:
            explain(error)
            broken.append(name)
            continue
        missed += report.missed
        builds = lab.fork.label + f"; {lab.stock.label}" * (name not in FORK_ONLY)
        path = out / f"{place_of(lab.fork)}-{name}.json"
        report.save(path, command, builds, Hardware.here(devices))
    for name in missed:
        print(f"Missed: {name}", file=sys.stderr)
    for name in broken:
        print(f"Did not finish, and wrote no result: {name}", file=sys.stderr)
    return 2 if broken else 1 if missed else 0


def explain(error: Exception) -> None:
    print(f"error: {error}", file=sys.stderr)
    if isinstance(error, GraftError):
        print(f"hint: {error.hint}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--cpu", action="store_true", help="build for the CPU even with a card")
    parser.add_argument("--vulkan", action="store_true", help="build for Vulkan")
    parser.add_argument("--fork", type=Path, help="a finished build of the fork")
    parser.add_argument("--stock", type=Path, help="a finished build without the patches")
    parser.add_argument("--models", type=Path, help="keep the model files here, and reuse them")
    parser.add_argument("--out", type=Path, default=ROOT / "results")
    args = parser.parse_args(arguments)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")

    backend = {"cpu": args.cpu, "vulkan": args.vulkan}
    fork = obtain(args.fork, stock=False, **backend)
    alone = args.sections and set(args.sections) <= FORK_ONLY
    stock = fork if alone else obtain(args.stock, stock=True, **backend)
    offered = OFFERED[place := place_of(fork)]
    if fork.devices() != stock.devices():
        parser.error("the two builds do not see the same devices")
    if unsuited := set(args.sections) - set(offered):
        needed = "CUDA" if (name := min(unsuited)) in ON_GPU else "Vulkan"
        parser.error(f"{name} needs a GPU with {needed}, and this build has none")

    sections = {name: offered[name] for name in args.sections or offered}
    command = ["python -m tools.bench_engine", *args.sections, *[f"--{place}"] * (place != "gpu")]
    with tempfile.TemporaryDirectory() as scratch:
        lab = Lab(fork, stock, (args.models or Path(scratch)).resolve())
        lab.folder.mkdir(parents=True, exist_ok=True)
        return run(lab, sections, args.out, " ".join(command))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GraftError as error:
        explain(error)
        sys.exit(2)
