"""The card's two tables of model files: the context that each gets, and what runs it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gguf_graft.auditing.parameters import Count, gguf_inventory
from gguf_graft.engine.builds import Build
from gguf_graft.engine.sources import read_pin
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.types import Q2_0
from gguf_graft.results.markdown import code, escaped, fenced, link, size, table
from gguf_graft.serving.memory.buffers import Footprint
from gguf_graft.serving.memory.fit import find_budget, fit_request, unmodelled
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import Model, open_model
from gguf_graft.surgery import rotation
from gguf_graft.surgery.stock import Need, fork_needs

CARDS = (8, 12, 16, 24)
"""In GiB, which is what cards are sold by."""


@dataclass(frozen=True)
class Listed:
    settings: ServeSettings
    model: Model
    needs: list[Need]
    contexts: list[str]
    """On each of CARDS. Empty if the settings place memory in a way that `fit` does not follow."""

    @classmethod
    def of(cls, settings: ServeSettings, build: Build | None, *, stock: bool = False) -> "Listed":
        footprint, contexts = Footprint(settings, build=build), []
        for card in () if unmodelled(settings) else CARDS:
            budget = find_budget(settings, build, vram=card << 30, stock=stock)
            found = fit_request(settings, footprint, budget)
            longest = f"{'about ' * bool(found.doubts)}{found.largest_ctx:,}"
            contexts.append(longest if found.largest_ctx else "too large")
        model = open_model(settings.model)
        return cls(settings, model, fork_needs(model.metadata, model.tensors.values()), contexts)

    @property
    def name(self) -> str:
        return self.settings.model.name

    @property
    def obstacles(self) -> list[Need]:
        """Why stock llama.cpp cannot load it."""
        return [need for need in self.needs if need.to_load]

    @property
    def drafts(self) -> bool:
        return self.settings.has_head and self.model.architecture in ARCHITECTURES

    @property
    def runners(self) -> list[str]:
        """graft, stock llama.cpp, Ollama and LM Studio."""
        model, has_head = self.model, self.settings.has_head
        graft = "yes, and can draft" if self.drafts else "yes"
        if self.obstacles:
            return [graft, *["**no**"] * 3]
        has_new_type = any(tensor.type is Q2_0 for tensor in model.tensors.values())
        is_new = has_head or has_new_type or rotation.fields(model.metadata)
        other = "only with a llama.cpp as new" if is_new else "should"
        return [graft, "yes, without drafting" if self.needs else graft, other, other]


def files_section(listed: Sequence[Listed], *, are_here: bool) -> Iterator[str]:
    rows, has_contexts = [], all(each.contexts for each in listed)
    for each in listed:
        name = link(each.name, each.name) if are_here else escaped(each.name)
        shards = len(each.model.shards)
        bits = Count.of("total", gguf_inventory(each.model).items).bits_per_weight
        name += f", in {shards} parts" * (shards > 1)
        rows.append(
            [name, size(each.model.size), f"{bits or 0:.2f}", *each.contexts * has_contexts]
        )
    cards = [f"Context on {card} GB" for card in CARDS] * has_contexts
    yield from ("## Files", table(["File", "Size", "Bits a weight", *cards], rows, numbers=True))
    if has_contexts:
        yield (
            "Each context is the longest, in tokens, that fits with the whole model on an "
            "otherwise empty NVIDIA card of that size, with the cache in "
            f"{escaped(listed[0].settings.cache_types[0])}, up to the length that the model was "
            "trained for. They are calculated from the files' headers."
        )


def runners_section(listed: Sequence[Listed]) -> Iterator[str]:
    yield "## What runs them"
    yield table(
        ["File", "graft", "Stock llama.cpp", "Ollama", "LM Studio"],
        ([escaped(each.name), *each.runners] for each in listed),
    )
    yield (
        "graft is the toolkit that made this folder, and its server is llama.cpp with patches. "
        f"Stock llama.cpp is the unpatched one of llama-cpp-python {code(read_pin().version)}. "
        "The table follows from what each file holds: Ollama and LM Studio, which build on "
        "llama.cpp, were not tried."
    )
    if usable := [each for each in listed if not each.needs]:
        drafting = ["--spec-type", "draft-mtp"] * usable[0].drafts
        command = shlex.join(["llama-server", "-m", usable[0].name, "--jinja", *drafting])
        yield from ("With stock llama.cpp:", fenced(command, "sh"))
