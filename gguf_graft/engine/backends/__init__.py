"""What a build computes on. Each back end is one module, with one `Backend`, listed here."""

from gguf_graft.engine.backends.cpu import CPU, Backend, Target
from gguf_graft.engine.backends.cuda import CUDA
from gguf_graft.engine.backends.vulkan import VULKAN
from gguf_graft.progress import SILENT, Observer

BACKENDS: list[Backend] = [CUDA, VULKAN, CPU]
"""The better ones first."""


def backend_of(target: Target) -> Backend:
    return next(backend for backend in BACKENDS if backend.made(target))


def backend_named(device: str) -> Backend | None:
    """That of a device, by the name that a build gives it."""
    return next((each for each in BACKENDS if device.lower().startswith(each.name)), None)


def best_backend() -> Backend:
    """The first that finds a card here, or else the CPU."""
    return next((backend for backend in BACKENDS if backend.cards()), CPU)


def best_target(observer: Observer = SILENT) -> Target:
    """What to compile for on this machine."""
    return next(filter(None, (backend.detect(observer) for backend in BACKENDS)))
