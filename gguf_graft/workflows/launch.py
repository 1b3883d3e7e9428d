"""Choosing what the user left open, and a server that has been seen to do what it was asked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import find_build
from gguf_graft.errors import InputError
from gguf_graft.findings import raise_first
from gguf_graft.host import machine
from gguf_graft.host.machine import MIB, mib
from gguf_graft.measure.drafting import Drafts, sample_drafts
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.client import is_loopback
from gguf_graft.serving.memory.buffers import Footprint
from gguf_graft.serving.memory.fit import (
    SHORTEST_CTX,
    FitReport,
    find_budget,
    fit_request,
    spilled,
    unmodelled,
)
from gguf_graft.serving.needs import check_build, weight_warnings
from gguf_graft.serving.placement import off_unable_cards
from gguf_graft.serving.promise import keeps_apart, voided_by
from gguf_graft.serving.server import Server, address, api_key, start_server
from gguf_graft.serving.settings import DEFAULT_PORT, LOOPBACK, ServeSettings
from gguf_graft.serving.tunings import recall, untuned
from gguf_graft.storage import Model, open_model

# llama-server's defaults for what it keeps of old prompts in host memory.
_PROMPT_CACHE_MIB = 8192
_CHECKPOINTS = 32


@dataclass(frozen=True)
class ServePlan:
    settings: ServeSettings
    tuned: bool
    """Whether the drafting is what `tune` found."""
    fit: FitReport | None
    """None if memory was left to llama-server."""


def fit(
    settings: ServeSettings,
    build: Build | None = None,
    *,
    vram: int | None = None,
    stock: bool = False,
    opened: Mapping[str, Model] | None = None,
    several: bool = False,
    observer: Observer = SILENT,
) -> FitReport:
    """Where the memory would go: on a card of `vram` bytes, or as `plan_serving` would have it."""
    if option := unmodelled(settings):
        raise InputError(f"fit cannot tell where {option} puts the memory", "Leave it out.")
    footprint = Footprint(settings, opened, build or (None if stock else find_build()))
    if vram is None and not stock:
        settings = off_unable_cards(settings, footprint.target.model, build, observer)
    is_here = build and vram is None and settings.model.is_file()
    tuned = _tuned(settings, build, observer) if build and is_here else []
    choices = tuned or _defaults(settings, build, stock)
    chosen, report = _first_fit(choices, footprint, build, vram=vram, stock=stock)
    if parted := _parted(chosen, report, footprint):
        return replace(report, gpu_layers=parted[0].gpu_layers)
    if several and not stock:
        report = _with_slots(chosen, report, footprint, build)[1]
    return report


def plan_serving(
    settings: ServeSettings,
    build: Build | None,
    *,
    sized: bool = True,
    stock: bool = False,
    several: bool = False,
    observer: Observer = SILENT,
) -> ServePlan:
    """The best drafting and the longest context that fit. What cannot fit is refused.

    Without a build, `stock` says which would be made. With `several`, it adds slots for further
    clients where memory allows.
    """
    check_build(settings, build)
    if not stock:
        settings = off_unable_cards(settings, open_model(settings.model), build, observer)
    tuned = _tuned(settings, build, observer) if build else []
    choices = tuned or _defaults(settings, build, stock)
    for warning in (*weight_warnings(settings), *voided_by(choices[0], build)):
        observer.note(warning)
    option = unmodelled(settings)
    if option and sized:
        observer.note(f"With {option}, graft does not check that the model fits in memory")
    if option or not sized:
        return ServePlan(choices[0], bool(tuned), None)

    footprint = Footprint(settings, build=build)
    chosen, report = _first_fit(choices, footprint, build)
    if parted := _parted(chosen, report, footprint):
        whole, (chosen, report) = report, parted
        blocks = len(footprint.target.trunk)
        kept = min(footprint.first_on_card(chosen), blocks)
        observer.note(
            f"The model does not fit in the {mib(whole.budget.size)} {whole.budget.source}. "
            f"With {report.ctx:,} tokens of context, {kept} of its {blocks} blocks stay on the "
            "CPU, which is slower"
        )
    elif several and not stock:
        chosen, report = _with_slots(chosen, report, footprint, build)
    is_left_open = chosen.serving.gpu_layers is None and chosen.gpu_layers is None
    if not report.fits:
        cause, hint = report.refusal
        if footprint.is_known:
            raise InputError(cause, f"{hint} --no-fit skips this check.")
        observer.note(f"By a rough estimate, {cause}. {hint}")
    elif footprint.is_known and report.budget.rules.on_card and is_left_open:
        # Left alone, llama-server would move blocks to the CPU to keep a margin of its own.
        layers = footprint.target.number("block_count") + 1
        chosen = replace(chosen, serving=replace(chosen.serving, gpu_layers=layers))
    if report.fits:
        chosen = chosen.with_ctx(report.ctx)
    spare = machine.usable_memory() - sum(part.host for part in report.parts)
    return ServePlan(_within_host(chosen, spare, footprint.state_size), bool(tuned), report)


@contextmanager
def serve(
    settings: ServeSettings,
    build: Build,
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    observer: Observer = SILENT,
) -> Iterator[tuple[Server, Drafts | None]]:
    """Serve until the block ends. Also gives the drafts of a trial request, if drafting is on.

    A server that does not draft fails. One trial cannot condemn a head, so that only warns.
    """
    hosts = address(settings, host, port)[0]
    if not all(map(is_loopback, hosts.split(","))) and not api_key(settings):
        observer.note(f"Anyone who can reach {hosts} can use this server")
    observer.progress(f"Loading {settings.model.name}")
    with start_server(settings, build, host=host, port=port) as server:
        drafts = sample_drafts(server.client) if settings.serving.draft else None
        if drafts and (failure := drafts.failure()):
            if not drafts.drafted:
                raise_first([failure])
            observer.note(f"Possibly a {failure.message}. `graft probe` will tell.")
        yield server, drafts


def _tuned(settings: ServeSettings, build: Build, observer: Observer) -> list[ServeSettings]:
    if settings.drafting_is_chosen or settings.has_own_drafter:
        return []
    return [way.applied(settings) for way in recall(settings, build, observer)]


def _defaults(settings: ServeSettings, build: Build | None, stock: bool) -> list[ServeSettings]:
    return [settings] if stock and not build else [untuned(settings, build), settings]


def _first_fit(
    choices: list[ServeSettings],
    footprint: Footprint,
    build: Build | None,
    *,
    vram: int | None = None,
    stock: bool = False,
) -> tuple[ServeSettings, FitReport]:
    """The first of `choices` that fits, or else the first."""
    budget = find_budget(choices[0], build, vram=vram, stock=stock)
    reports = ((choice, fit_request(choice, footprint, budget)) for choice in choices)
    first = next(reports)
    return first if first[1].fits else next((pair for pair in reports if pair[1].fits), first)


def _parted(
    settings: ServeSettings, report: FitReport, footprint: Footprint
) -> tuple[ServeSettings, FitReport] | None:
    """For a card on which no usable context fits, unless the user has placed the layers."""
    is_open = not (footprint.first_on_card(settings) or settings.own.has("--gpu-layers"))
    is_too_small = report.budget.rules.on_card and report.largest_ctx < SHORTEST_CTX
    if report.fits or not (is_open and is_too_small and footprint.is_known):
        return None
    return spilled(settings, footprint, report.budget)


def _with_slots(
    settings: ServeSettings, alone: FitReport, footprint: Footprint, build: Build | None
) -> tuple[ServeSettings, FitReport]:
    """Up to four if they cost no context, or else two if they cost an eighth of it at most."""
    is_open = not settings.own.has("--parallel", "--kv-unified", "--no-kv-unified")
    if not (is_open and alone.fits and settings.can_share and keeps_apart(build)):
        return settings, alone
    for slots, least in ((4, alone.ctx), (3, alone.ctx), (2, alone.ctx * 7 // 8)):
        wider = settings.with_slots(slots)
        longest = min(alone.ctx, fit_request(wider, footprint, alone.budget).largest_ctx)
        if longest >= (alone.ctx if settings.ctx_is_chosen else least):
            wider = wider.with_ctx(longest)
            report = fit_request(replace(wider, ctx_is_chosen=True), footprint, alone.budget)
            # What else would fit is told for one slot, since the others give way to any --ctx.
            return wider, replace(
                report, largest_ctx=alone.largest_ctx, alternatives=alone.alternatives
            )
    return settings, alone


def _within_host(settings: ServeSettings, spare: int, state_size: int) -> ServeSettings:
    """Keep the saved prompts, which pile up over a day, to a part of the host's `spare` bytes."""
    limits: list[str] = []
    prompts = max(0, spare) // 4 // MIB
    is_set = settings.own.value("--cache-ram", "LLAMA_ARG_CACHE_RAM")
    if prompts < _PROMPT_CACHE_MIB and not is_set:
        limits += ["--cache-ram", str(prompts)]
    checkpoints = max(2, spare // 4 // max(state_size * settings.slots, 1))
    is_set = settings.own.value("--ctx-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS")
    if checkpoints < _CHECKPOINTS and not is_set:
        limits += ["--ctx-checkpoints", str(checkpoints)]
    return replace(settings, server_args=(*limits, *settings.server_args))
