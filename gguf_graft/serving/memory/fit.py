"""Whether a request fits in memory, and what would."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gguf_graft.engine.backends import BACKENDS, backend_named, best_backend
from gguf_graft.engine.backends.cpu import CPU, Backend
from gguf_graft.engine.backends.cuda import USUAL_OVERHEAD
from gguf_graft.engine.builds import Build
from gguf_graft.host import machine
from gguf_graft.host.machine import MIB, mib
from gguf_graft.recipe.schema import CacheType
from gguf_graft.serving.memory.buffers import CELL_STEP, Footprint, Part, Rules
from gguf_graft.serving.settings import ServeSettings

FIT_VERSION = 1
SHORTEST_CTX = 2048
"""A context that graft chooses is at least this long, or else the model does not fit."""

_SPILLED_CTX = 8192  # each further token would push more of the model off the card
_DESKTOP_MARGIN = 512 * MIB
_SLOT_MARGIN = 32 * MIB  # for the further graphs that the card captures
_DOUBT_MARGIN = 256 * MIB
_UNKNOWN_MARGIN = 1024 * MIB  # llama-server's own, within which it moves no layer to the CPU

_ON_EACH_CARD = ("compute", "scratch")
_SMALLER_CACHES: dict[str, tuple[CacheType, ...]] = {"f16": ("q8_0", "q4_0"), "q8_0": ("q4_0",)}
_UNMODELLED = (
    *("--device", "--override-tensor", "--cpu-moe", "--n-cpu-moe", "--no-kv-offload", "--rpc"),
    *("--split-mode", "--tensor-split", "--flash-attn", "--fit", "--fit-target", "--mmproj"),
    *("--lora", "--model", "--spec-type", "--spec-draft-model", "--spec-draft-n-max"),
    *("--spec-auto", "--spec-lookup-n-max"),
)
_AS_USUAL = (("--device", "none"), ("--flash-attn", "on"))


@dataclass(frozen=True)
class Budget:
    """The memory to fit in: `size` bytes, of which `overhead` are not for buffers."""

    size: int
    source: str
    rules: Rules
    overhead: int = 0
    cards: int = 1
    reserved: int = 0
    """Left to other programs. It is part of a report's margin."""


@dataclass(frozen=True)
class Alternative:
    """Options that change the request, and the largest context with them."""

    options: str
    largest_ctx: int


@dataclass(frozen=True)
class FitReport:
    """Sizes are in bytes. `needed` is on the card, or in host memory if there is no card."""

    fits: bool
    model: str
    ctx: int
    cache_type: str
    draft: int
    budget: Budget
    parts: list[Part]
    buffers: int
    margin: int
    needed: int
    shortfall: int
    largest_ctx: int
    """0 if none fits. No request gets more than the model was trained for."""
    trained_ctx: int
    alternatives: list[Alternative]
    doubts: list[str]
    """Why the sizes are an estimate. Empty if they follow llama.cpp's rules exactly."""
    format_version: int = FIT_VERSION
    slots: int = 1
    gpu_layers: int | None = None
    """If no context fits wholly on the card: the most layers that it can hold, for `serve`."""

    @property
    def refusal(self) -> tuple[str, str]:
        """The cause and the hint for a request that does not fit."""
        cause = (
            f"a context of {self.ctx:,} tokens needs {mib(self.needed)}, which is "
            f"{mib(self.shortfall)} more than the {mib(self.budget.size)} {self.budget.source}"
        )
        ways = [f"--ctx {self.largest_ctx}"] if self.largest_ctx else []
        ways += [
            f"--ctx {min(way.largest_ctx, self.ctx)} {way.options}" for way in self.alternatives
        ]
        if ways:
            return cause, f"These fit: {'; '.join(ways)}."
        if self.gpu_layers is not None:
            return cause, (
                f"No context fits wholly on the card. `graft serve` keeps {self.gpu_layers} "
                "layers there, and the others on the CPU."
            )
        spill = ", or keep some blocks on the CPU with `-- -ngl N`" * self.budget.rules.on_card
        return cause, f"No context fits. Free some memory, take a smaller file{spill}."


def unmodelled(settings: ServeSettings) -> str | None:
    """What, in these settings, places memory in a way that `fit` does not follow."""
    if settings.rpc:
        return "--rpc"
    for option in settings.own.options:
        value = settings.own.value(option.name)
        is_left_open = option.name in ("--gpu-layers", "--parallel") and value in ("auto", "-1")
        if is_left_open or (option.name in _UNMODELLED and (option.name, value) not in _AS_USUAL):
            return option.words[0]
    return None


def find_budget(
    settings: ServeSettings, build: Build | None, *, vram: int | None = None, stock: bool = False
) -> Budget:
    """A card of `vram` bytes; else what is free on the cards that `build` uses; else on the host.

    Without a build it is the one that `graft build-fork` would make.
    """
    is_fork = build.is_fork if build else not stock

    def replays(on: Backend) -> bool:
        return build.has(on.replay_source) if build else is_fork

    if vram is not None:  # as of an RTX 30 or 40
        is_direct = is_fork and "GGML_CUDA_NO_FATTN_DIRECT" not in os.environ
        rules = Rules(True, is_direct, is_fork, replays(BACKENDS[0]))
        return Budget(vram, "given", rules, USUAL_OVERHEAD, reserved=settings.margin or 0)
    cards = [] if settings.kept_off_card else (build or best_backend()).cards()
    if not cards:
        return _host_budget(Rules(False, False, is_fork, replays(CPU)))
    # A back end that is not known is sized as the first.
    backend = (backend_named(cards[0].name) or BACKENDS[0]) if build else best_backend()
    is_direct = is_fork and backend.attends_directly()
    usual = _DESKTOP_MARGIN * backend.may_be_shared()
    return Budget(
        sum(card.free for card in cards),
        f"free on {' and '.join(card.name for card in cards)}",
        Rules(True, is_direct, is_fork, replays(backend), backend.has_scratch),
        backend.overhead(started=build is not None) * len(cards),
        len(cards),
        usual if settings.margin is None else settings.margin,
    )


def fit_request(settings: ServeSettings, footprint: Footprint, budget: Budget) -> FitReport:
    """Size the context that was chosen, or else the one that `serve` would choose."""
    trained = footprint.target.trained_ctx or settings.serving.ctx
    most = trained * settings.slots
    margin, doubts = _margin(settings, footprint, budget)
    room = budget.size - budget.overhead - margin

    def largest(chosen: ServeSettings) -> int:
        def overflows(ctx: int) -> bool:
            return _total(footprint.parts(chosen.with_ctx(ctx), budget.rules), budget) > room

        if not overflows(most):
            return most
        sizes = range(CELL_STEP, most, CELL_STEP)
        return CELL_STEP * bisect_left(sizes, True, key=overflows)

    longest, ctx = largest(settings), settings.serving.ctx
    if not settings.ctx_is_chosen:
        # Host memory is shared with everything else, so there it takes no more than the default.
        ctx = max(longest if budget.rules.on_card else min(ctx, longest), min(SHORTEST_CTX, ctx))
    parts = footprint.parts(settings.with_ctx(ctx), budget.rules)
    buffers = _total(parts, budget)
    alternatives: list[Alternative] = []
    for options, variant in _savings(settings, footprint) if longest < most else ():
        best = max([longest, *(way.largest_ctx for way in alternatives)])
        if best < most and (found := largest(variant)) > best:
            alternatives.append(Alternative(options, found))
    return FitReport(
        fits=buffers <= room,
        model=footprint.target.model.label,
        ctx=ctx,
        cache_type=settings.cache_types[0],
        draft=settings.serving.draft,
        budget=budget,
        parts=parts,
        buffers=buffers,
        margin=margin,
        needed=buffers + budget.overhead + margin,
        shortfall=max(0, buffers - room),
        largest_ctx=longest,
        trained_ctx=trained,
        alternatives=alternatives,
        doubts=doubts,
        slots=settings.slots,
    )


def spilled(
    settings: ServeSettings, footprint: Footprint, budget: Budget
) -> tuple[ServeSettings, FitReport] | None:
    """With as few blocks on the CPU as will do. None if the host has no room for them."""
    ctx = settings.serving.ctx
    ctx = ctx if settings.ctx_is_chosen else min(ctx, _SPILLED_CTX)
    sized = replace(settings.with_ctx(ctx), ctx_is_chosen=True)

    def holding(layers: int) -> ServeSettings:
        return replace(sized, serving=replace(sized.serving, gpu_layers=layers))

    counts = range(1, footprint.target.number("block_count") + 1)
    room = budget.size - budget.overhead - _margin(holding(1), footprint, budget)[0]

    def overflows(layers: int) -> bool:
        return _total(footprint.parts(holding(layers), budget.rules), budget) > room

    if layers := bisect_left(counts, True, key=overflows):
        chosen = holding(layers)
        report = fit_request(chosen, footprint, budget)
    else:
        chosen = replace(sized, server_args=("--device", "none", *sized.server_args))
        rules = replace(budget.rules, on_card=False, direct_attention=False, scratch=False)
        report = fit_request(chosen, footprint, _host_budget(rules))
    has_room = sum(part.host for part in report.parts) <= machine.usable_memory()
    return (chosen, report) if has_room else None


def _margin(settings: ServeSettings, footprint: Footprint, budget: Budget) -> tuple[int, list[str]]:
    """The bytes to leave free, and why the sizes are an estimate."""
    doubts = footprint.doubts(settings)
    if budget.rules.on_card and footprint.first_on_card(settings):
        doubts.append("the compute buffers of a model that is partly on the CPU are approximated")
    if budget.cards > 1:
        doubts.append("the blocks are taken to divide evenly among the cards")
    margin = budget.reserved
    if settings.shares and budget.rules.on_card:
        margin += _SLOT_MARGIN * (settings.slots - 1)
    if doubts and budget.rules.on_card:
        margin += (_DOUBT_MARGIN if footprint.is_known else _UNKNOWN_MARGIN) * budget.cards
    return margin, doubts


def _host_budget(rules: Rules) -> Budget:
    return Budget(machine.usable_memory(), "free in host memory", rules)


def _total(parts: list[Part], budget: Budget) -> int:
    if not budget.rules.on_card:
        return sum(part.host for part in parts)
    return sum(part.card * (budget.cards if part.name in _ON_EACH_CARD else 1) for part in parts)


def _savings(settings: ServeSettings, footprint: Footprint) -> Iterator[tuple[str, ServeSettings]]:
    """Ways to use less, each giving up more than the one before."""
    target, options = footprint.target, ""
    can_quantize = target.key_size % 32 == 0 and target.value_size % 32 == 0
    if can_quantize and settings.cache_types == (settings.serving.cache_type,) * 2:
        for kind in _SMALLER_CACHES.get(settings.serving.cache_type, ()):
            settings = replace(settings, serving=replace(settings.serving, cache_type=kind))
            options = f"--cache-type {kind} "
            yield options.strip(), settings
    for draft in (1, 0):
        if draft < settings.serving.draft:
            fixed = replace(settings, adaptive=False, lookup=0) if settings.adaptive else settings
            yield f"{options}--draft {draft}", fixed.with_draft(draft)
