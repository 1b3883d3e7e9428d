"""The engine's own sizes, for a model whose graph has no sketch. It allocates nothing for them."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace

from gguf_graft.engine.builds import Build
from gguf_graft.host.programs import capture
from gguf_graft.serving.server import claim_port
from gguf_graft.serving.settings import LOOPBACK, ServeSettings

SOURCE_FILE = "common/fit-sizes.cpp"

Sizes = dict[str, tuple[int, int]]
"""By the part's name: the bytes on the cards, and on the host."""

_LADDER = tuple(1 << power for power in (8, 11, 13, 15, 17))
_NAMES = {
    "target": ("all weights", "cache", "compute"),
    "draft": ("", "draft cache", "draft compute"),
}


@dataclass(frozen=True)
class Answer:
    """Between the contexts that were asked about, sizes lie on straight lines."""

    sizes: dict[int, Sizes]

    def at(self, ctx: int) -> Sizes:
        known = sorted(self.sizes)
        index = min(max(bisect_left(known, ctx), 1), len(known) - 1)
        low, high = known[index - 1], known[index]
        share = (ctx - low) / ((high - low) or 1)

        def between(name: str, place: int) -> int:
            first, last = self.sizes[low][name][place], self.sizes[high][name][place]
            return round(first + share * (last - first))

        return {name: (between(name, 0), between(name, 1)) for name in self.sizes[low]}


def ask_engine(settings: ServeSettings, build: Build, longest: int) -> Answer | None:
    """None if it cannot load the model."""
    contexts = {settings.serving.ctx, longest, *(ctx for ctx in _LADDER if ctx < longest)}
    env = build.environment(invariant=settings.invariant)
    env["LLAMA_FIT_SIZES"] = " ".join(map(str, contexts))
    words = replace(settings, mmproj=None).arguments()
    command = [build.server, *words, "--host", LOOPBACK, "--port", str(claim_port(LOOPBACK, 0))]
    ok, output = capture(list(map(str, command)), env=env, timeout=300)
    sizes: dict[int, Sizes] = {}
    for ctx, role, place, counts in re.findall(r"(?m)^sizes (\d+) (\w+) (\w+) ([\d ]+)$", output):
        parts = sizes.setdefault(int(ctx), {})
        for name, size in zip(_NAMES[role], map(int, counts.split()), strict=True):
            card, host = parts.get(name, (0, 0))
            parts[name] = (card + size, host) if place == "device" else (card, host + size)
    return Answer(sizes) if ok and sizes else None
