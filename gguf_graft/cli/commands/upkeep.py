"""Commands that keep a server running well: fit, tune, check, doctor and builds."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.render import upkeep as render
from gguf_graft.cli.saving import Saver
from gguf_graft.cli.watch import watching
from gguf_graft.errors import CheckFailed
from gguf_graft.workflows.options import Launch

if TYPE_CHECKING:
    from gguf_graft.storage import Model


def _names(texts: list[str] | None) -> list[str]:
    return [name.strip().lower() for text in texts or [] for name in text.split(",")]


@options.grouped(ctx=options.ServedCtx, margin=options.Margin, rpc=None)
def fit(
    model: options.Model,
    launch: Launch,
    vram: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=options.memory_size,
            help="A card's memory, as in 12G. By default, what is free on this machine.",
        ),
    ] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Show where the memory goes and the largest context, from the header alone.

    Example: graft fit merged.gguf --vram 12G --ctx 128k
    """
    opened: dict[str, Model] = {}
    with watching() as watcher:
        settings = launch.settings(model, watcher, opened=opened)
        # Another card gets the build that graft would make for it, and not this machine's.
        is_here = vram is None or launch.server is not None
        build = launch.existing_build() if is_here else None
        report = graft.fit(
            settings,
            build,
            vram=vram,
            stock=launch.stock,
            opened=opened,
            several=True,
            observer=watcher,
        )
    (output.print_json if as_json else render.show_fit)(report)
    if not report.fits:
        raise CheckFailed(*report.refusal)


@options.grouped(draft=None, lookup=None)
def tune(
    model: options.Model,
    launch: Launch,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own: one a line, or JSON, JSON Lines or CSV."),
    ] = None,
    draft: options.DraftLengths = None,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="Replies to each prompt.")] = 2,
    tokens: options.Tokens = 192,
    remember: Annotated[bool, typer.Option(help="Let `graft serve` use the answer.")] = True,
    *,
    saver: Saver,
) -> None:
    """Find the fastest drafting at your sampling settings, and remember it for `serve`.

    Example: graft tune merged.gguf --prompts mine.txt -- --temp 0.7
    """
    from gguf_graft.measure.prompt_files import read_prompts
    from gguf_graft.workflows import tune as tuning

    texts = read_prompts(prompts) if prompts else tuning.PROMPTS
    lengths = options.numbers("--draft", draft) or tuning.LENGTHS
    with watching() as watcher:
        longest = max(len(text.encode(errors="replace")) for text in texts) // 2
        settings = launch.settings(model, watcher).sized_for(longest + tokens)
        tuning.candidates(settings, lengths)  # before a build, which may take an hour
        build = launch.build(watcher)
        report = tuning.tune(
            settings,
            build,
            prompts=texts,
            lengths=lengths,
            runs=runs,
            tokens=tokens,
            keep=remember,
            observer=watcher,
        )
    saver.finish(
        "tune",
        report,
        partial(graft.Subject.of, report.best.applied(settings), build),
        render.show_tune,
    )


@options.grouped()
def check(
    target: options.Target,
    launch: Launch,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Run these, as in stream,tools.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Leave these out.")
    ] = None,
    depth: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Bury the key this many tokens back: 4k,64k. (2k)"),
    ] = None,
    soak: Annotated[
        float, typer.Option(metavar="MINUTES", help="Then keep it busy, watching memory and speed.")
    ] = 0,
    tokens: options.Tokens = 64,
    model: options.ServedModel = None,
    *,
    saver: Saver,
) -> None:
    """Test an OpenAI-compatible server as its clients will use it, with evidence.

    Example: graft check http://127.0.0.1:8899 --depth 32k --soak 10
    """
    from gguf_graft.workflows.measuring import Measuring

    depths = options.numbers("--depth", depth) or graft.Checklist.depths
    checklist = graft.Checklist(_names(only), _names(skip), depths, soak, tokens, model)
    with watching() as watcher:
        report, subject = Measuring(target, launch, watcher).check(checklist)
    saver.finish("check", report, subject, render.show_check)


def doctor(
    model: Annotated[
        str | None, options.model_argument("[MODEL]", "Also say which build can run this.")
    ] = None,
    server: options.ServerPath = None,
    as_json: output.JsonOption = False,
) -> None:
    """Check the compiler, CUDA, the card, memory, disk and builds.

    Example: graft doctor merged.gguf
    """
    with watching() as watcher:
        report = graft.doctor(model and options.fetched(model), server=server, observer=watcher)
    output.finish(report, render.show_doctor, as_json)


def builds(
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Remove this build. May be repeated.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove the outdated builds.")] = False,
    as_json: output.JsonOption = False,
) -> None:
    """List the builds in the cache, or remove some.

    Example: graft builds --prune
    """
    removed = graft.remove_builds(remove or (), outdated=prune) if remove or prune else []
    if as_json:
        output.print_json({"builds": graft.list_builds(), "removed": removed})
    else:
        render.show_builds(graft.list_builds(), removed)
