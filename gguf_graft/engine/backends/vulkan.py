"""Any card with a Vulkan driver: AMD's, Intel's, and NVIDIA's without CUDA."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from gguf_graft.engine.backends.cpu import Backend, Target
from gguf_graft.errors import BuildError
from gguf_graft.findings import Item
from gguf_graft.host import vulkan
from gguf_graft.host.machine import GIB, MIB, Card, mib
from gguf_graft.progress import Observer

FLAG = "-DGGML_VULKAN=ON"
INSTALL = (
    "Install the Vulkan SDK, or your system's packages: on Debian and Ubuntu, "
    "`apt install glslc libvulkan-dev spirv-headers`."
)


class Vulkan(Backend):
    name = "vulkan"
    compiler_memory = 2.5 * GIB
    keeps_promise = False
    replay_source = "ggml/src/ggml-vulkan/ggml-vulkan-delta-step.cpp"
    has_scratch = True

    def cards(self) -> list[Card]:
        """Not those within a processor, which may be slower than it. What is free is not known."""
        return [Card(each.name, each.memory, each.memory) for each in _devices("discrete")]

    def detect(self, observer: Observer) -> Target | None:
        if sys.platform == "darwin" or not (cards := self.cards()):
            return None
        try:
            target = self.target()
        except BuildError as error:
            observer.note(f"{cards[0].name} cannot be used: {error.message}. {error.hint}")
            return None
        observer.note(f"This build is for {cards[0].name}, through Vulkan")
        return target

    def target(self) -> Target:
        if not _compiler():
            raise BuildError("Vulkan's shader compiler glslc was not found", INSTALL)
        return Target((FLAG,))

    def made(self, target: Target) -> bool:
        return FLAG in target.flags

    def runs_here(self, target: Target) -> bool:
        return bool(_devices("discrete", "integrated"))

    def label(self, target: Target) -> str:
        return "Vulkan"

    def requirement(self, target: Target) -> str:
        return "It uses a card through a driver for Vulkan 1.2 or newer."

    def overhead(self, *, started: bool) -> int:
        return 384 * MIB  # an allowance for its scratch buffers and shaders

    def examine(self) -> Iterator[Item]:
        for card in self.cards():
            yield Item("Vulkan card", "ok", f"{card.name}, {mib(card.total)}")
        for device in [] if self.cards() else _devices("integrated"):
            advice = "It is used only by a build from `graft build-fork --vulkan`, or its wheel."
            yield Item("Vulkan card", "ok", f"{device.name}, in the processor", advice)
        if self.runs_here(Target()):
            found = _compiler()
            absent = Item("glslc", "warning", "not found; a build for Vulkan needs it", INSTALL)
            yield Item("glslc", "ok", found) if found else absent


def _devices(*kinds: str) -> list[vulkan.Device]:
    """Those of these kinds, unless llama.cpp is told which to use."""
    found, named = vulkan.devices(), os.environ.get("GGML_VK_VISIBLE_DEVICES")
    if named is None:
        return [device for device in found if device.kind in kinds]
    return [found[int(n)] for n in re.findall(r"[0-9]+", named) if int(n) < len(found)]


def _compiler() -> str | None:
    """Where cmake looks."""
    sdk = [str(Path(folder, "bin")) for folder in filter(None, [os.environ.get("VULKAN_SDK")])]
    return shutil.which("glslc", path=os.pathsep.join([*sdk, *os.get_exec_path()]))


VULKAN = Vulkan()
