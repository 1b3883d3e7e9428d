"""Cards that have no kernels for a model's weights, and what would run on them."""

import shlex
from dataclasses import replace

from gguf_graft.engine.backends import backend_named, best_backend
from gguf_graft.engine.builds import Build
from gguf_graft.format.types import PQ2_0, PTQ1_0, Q2_0
from gguf_graft.host.machine import mib
from gguf_graft.progress import Observer
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import Model


def off_unable_cards(
    settings: ServeSettings, model: Model, build: Build | None, observer: Observer
) -> ServeSettings:
    """Such a model runs wholly on the CPU, unless the user has placed it. None is today's fork."""
    ternary = [tensor for tensor in model.tensors.values() if tensor.type in (PTQ1_0, PQ2_0)]
    if not ternary or settings.kept_off_card or (build and not build.is_fork):
        return settings
    names = build.devices() if build else _cards_here()
    if not (unable := [name for name in names if not reads_ternary(name)]):
        return settings
    more = sum(Q2_0.size_of(tensor.elements) - tensor.size for tensor in ternary)
    kinds = " and ".join(sorted({tensor.type.name for tensor in ternary}))
    observer.note(
        f"graft has no {kinds} kernels for {unable[0].partition(': ')[2]}, so those weights stay "
        f"on the CPU. As Q2_0 they run on the card, unchanged, and take {mib(more)} more: "
        f"`graft repack {shlex.quote(str(settings.model))} repacked.gguf --to Q2_0`"
    )
    if settings.own.has("--device", "--gpu-layers") or settings.rpc:
        return settings
    return replace(settings, server_args=("--device", "none", *settings.server_args))


def _cards_here() -> list[str]:
    backend = best_backend()
    return [f"{backend.name}: {card.name}" for card in backend.cards()]


def reads_ternary(device: str) -> bool:
    """A build names its devices after their back end."""
    backend = backend_named(device)
    return backend.reads_ternary() if backend else device.startswith(("RPC", "BLAS"))
