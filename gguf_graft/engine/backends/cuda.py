"""NVIDIA's cards."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gguf_graft.engine.backends import cuda_wheels, nvcc
from gguf_graft.engine.backends.cpu import Backend, Target
from gguf_graft.errors import BuildError
from gguf_graft.findings import Item
from gguf_graft.host import machine
from gguf_graft.host.machine import GIB, MIB, Card, mib
from gguf_graft.host.programs import capture
from gguf_graft.progress import SILENT, Observer

# docs/memory.md says where these come from. From Hopper on, cuBLAS takes a larger workspace.
_CONTEXT, _WORKSPACE, _NEWER_WORKSPACE = 128 * MIB, 192 * MIB, 384 * MIB
USUAL_OVERHEAD = _CONTEXT + _WORKSPACE

_TURING, _AMPERE, _HOPPER = 75, 80, 90
_TERMS = "NVIDIA's, unchanged, under the CUDA Toolkit EULA (https://docs.nvidia.com/cuda/eula/)"
_TEXTS = (
    *("EULA.txt", "LICENSE"),  # of a toolkit; the others are of wheels
    *("nvidia_{}*.dist-info/**/License.txt", "dist-info/nvidia_{}*/**/License.txt"),
)


class Cuda(Backend):
    name = "cuda"
    compiler_memory = 2.5 * GIB

    def cards(self) -> list[Card]:
        return machine.cards()

    def detect(self, observer: Observer) -> Target | None:
        if not machine.card_architectures():
            observer.note("No NVIDIA card was found")
            return None
        try:
            nvcc.obtain_toolkit(machine.card_architectures(), _driver(), observer)
        except BuildError as error:
            if nvcc.find_toolkits():  # whoever installed one does not want a build for the CPU
                raise
            observer.note(f"The NVIDIA card cannot be used: {error.message}. {error.hint}")
            return None
        return self.target("native", observer)

    def target(self, cards: str, observer: Observer = SILENT) -> Target:
        """A named architecture may be another machine's, so its CPU code is portable too."""
        named = cards.lower() != "native"
        architectures = nvcc.parse_architectures(cards) if named else machine.card_architectures()
        if not architectures:
            hint = "Name the architecture, as in --cuda-arch 86, or build with --cpu."
            raise BuildError("the driver shows no card to build for", hint)
        toolkit = nvcc.obtain_toolkit(architectures, None if named else _driver(), observer)
        flags = nvcc.cmake_flags(toolkit, architectures, observer)
        return Target(tuple(flags), architectures, toolkit.release, portable=named)

    def made(self, target: Target) -> bool:
        return bool(target.architectures)

    def runs_here(self, target: Target) -> bool:
        cards, built = machine.card_architectures(), target.architectures
        if target.release and not nvcc.runs(target.release, _driver()):
            return False
        return bool(cards) and all(any(nvcc.runs_on(a, card) for a in built) for card in cards)

    def label(self, target: Target) -> str:
        return f"CUDA {','.join(target.architectures)}"

    def requirement(self, target: Target) -> str:
        return (
            f"It uses an NVIDIA card of architecture {', '.join(target.architectures)}, "
            f"through a driver for CUDA {target.release} or newer."
        )

    def libraries(self, target: Target) -> list[Path]:
        return nvcc.supplied_libraries(target.release) if target.release else []

    def licence(self, library: Path) -> tuple[str, list[Path]] | None:
        """The nearest text above it, or else that of the Debian package which installed it."""
        if not re.match(r"lib(cudart|cublas|cublasLt)\.so", library.name):
            return None
        wheel = "cublas" if "cublas" in library.name else "cuda_runtime"
        for folder in library.parents[:4]:
            for pattern in _TEXTS:
                found = sorted(folder.glob(pattern.format(wheel)))
                if own := [path for path in found if b"NVIDIA" in path.read_bytes()]:
                    return _TERMS, own[:1]
        owned, owner = capture(["dpkg-query", "--search", library])
        files = capture(["dpkg-query", "--listfiles", owner.partition(": ")[0]])[1] if owned else ""
        return _TERMS, [Path(line) for line in files.splitlines() if line.endswith("/copyright")]

    def overhead(self, *, started: bool) -> int:
        workspace = _NEWER_WORKSPACE if max(_generations()) >= _HOPPER else _WORKSPACE
        return workspace + (0 if started else _CONTEXT)

    def may_be_shared(self) -> bool:
        return machine.card_is_shared()

    def reads_ternary(self) -> bool:
        return min(_generations()) >= _TURING

    def attends_directly(self) -> bool:
        return min(_generations()) >= _AMPERE and "GGML_CUDA_NO_FATTN_DIRECT" not in os.environ

    def examine(self) -> Iterator[Item]:
        driver, cards = machine.driver_version(), machine.cards()
        if driver:
            yield Item("driver", "ok", ".".join(map(str, driver)))
        elif fault := machine.driver_fault():
            yield Item("driver", "warning", fault, "Reboot after a driver update, or reinstall it.")
        else:
            yield Item("driver", "warning", "none", "For an NVIDIA card, install its driver.")
        for card in cards:
            yield Item("card", "ok", f"{card.name}, {mib(card.free)} of {mib(card.total)} free")
        if not cards:
            yield Item("card", "warning", "no NVIDIA card")
        yield _toolkit()


def _generations() -> list[int]:
    return [int(name) for name in machine.card_architectures()] or [_AMPERE]


def _driver() -> int | None:
    return next(iter(machine.driver_version()), None)


def _toolkit() -> Item:
    toolkits, cards = nvcc.find_toolkits(), machine.card_architectures()
    if not (toolkits or cards):
        return Item("CUDA toolkit", "ok", "none, and none is needed")
    toolkit = None
    try:
        toolkit = nvcc.choose_toolkit(toolkits, cards, _driver())
        host = nvcc.host_compiler(toolkit)
    except BuildError as error:
        if cards and not toolkit and cuda_wheels.suit(map(nvcc.capability, cards), _driver()):
            found = (
                f"{error.message}, so graft will fetch {cuda_wheels.RELEASE} from NVIDIA's wheels"
            )
            return Item("CUDA toolkit", "ok", found)
        return Item("CUDA toolkit", "error" if cards else "warning", error.message, error.hint)
    found = f"{toolkit.release} at {toolkit.nvcc}" + (f", with {host}" if host else "")
    return Item("CUDA toolkit", "ok", found)


CUDA = Cuda()
