"""Commands that keep a server running well: fit, tune, check, doctor and builds."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gguf_graft.cli import options, output, saving
from gguf_graft.cli.commands.measure import Tokens, finish
from gguf_graft.cli.render import upkeep as render
from gguf_graft.cli.watch import watching
from gguf_graft.errors import CheckFailed

if TYPE_CHECKING:
    from gguf_graft.storage import Model


def memory_size(text: str) -> int:
    """Cards are sold in binary units, so 12G, 12GB and 12GiB are the same; a bare 12 is too."""
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(?:([gm])i?b?)?", text.strip().lower())
    if not found or not float(found[1]):
        raise typer.BadParameter(f"{text!r} is not a size, such as 12G or 11500M")
    unit = found[2] or ("g" if float(found[1]) < 1024 else "m")
    return int(float(found[1]) * (1 << (30 if unit == "g" else 20)))


def _names(texts: list[str] | None) -> list[str]:
    return [name.strip().lower() for text in texts or [] for name in text.split(",")]


@options.launching(ctx=options.ServedCtx, rpc=None)
def fit(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=output.INPUT_HELP)],
    launch: options.Launch,
    vram: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=memory_size,
            help="A card's memory, as in 12G. By default, what is free on this machine.",
        ),
    ] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Show where the memory goes and the largest context, from the header alone.

    Example: graft fit merged.gguf --vram 12G --ctx 128k
    """
    from gguf_graft.engine.fork import existing_build
    from gguf_graft.workflows import launch as serving

    opened: dict[str, Model] = {}
    with watching() as watcher:
        settings = launch.settings(model, watcher, opened=opened)
        # Another card gets the build that graft would make for it, and not this machine's.
        is_here = vram is None or launch.server is not None
        build = existing_build(launch.server, stock=launch.stock) if is_here else None
        report = serving.fit(
            settings, build, vram=vram, stock=launch.stock, opened=opened, observer=watcher
        )
    (output.print_json if as_json else render.show_fit)(report)
    if not report.fits:
        raise CheckFailed(*report.refusal)


@options.launching(draft=None, lookup=None)
def tune(
    model: options.Model,
    launch: options.Launch,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own: one a line, or JSON, JSON Lines or CSV."),
    ] = None,
    draft: options.DraftLengths = None,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="Replies to each prompt.")] = 2,
    tokens: Tokens = 192,
    remember: Annotated[bool, typer.Option(help="Let `graft serve` use the answer.")] = True,
    result: saving.ResultOption = None,
    label: saving.LabelOption = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Find the fastest drafting at your sampling settings, and remember it for `serve`.

    Example: graft tune merged.gguf --prompts mine.txt -- --temp 0.7
    """
    from gguf_graft.measure.prompt_files import read_prompts
    from gguf_graft.results.subject import Subject
    from gguf_graft.workflows import tune as tuning

    saver = saving.Saver(result, label, force)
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
    saver.save("tune", report, partial(Subject.of, report.best.applied(settings), build))
    finish(report, render.show_tune, as_json)


@options.launching()
def check(
    target: options.Target,
    launch: options.Launch,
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
    tokens: Tokens = 64,
    model: options.ServedModel = None,
    result: saving.ResultOption = None,
    label: saving.LabelOption = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Test an OpenAI-compatible server as its clients will use it, with evidence.

    Example: graft check http://127.0.0.1:8899 --depth 32k --soak 10
    """
    from gguf_graft.measure.checks.suite import Checklist, check_url
    from gguf_graft.results.subject import Subject
    from gguf_graft.workflows.checking import check_model
    from gguf_graft.workflows.launch import plan_serving

    saver = saving.Saver(result, label, force)
    checklist = Checklist(_names(only), _names(skip), soak_minutes=soak, tokens=tokens, model=model)
    checklist = replace(checklist, depths=options.numbers("--depth", depth) or checklist.depths)
    with watching() as watcher:
        if url := options.url_of(target):
            launch.refuse("to a running server")
            report = check_url(url, checklist, watcher)
            subject = partial(Subject.at, url, model=model)
        else:
            options.refuse("to a model file", {"--model": model})
            settings = launch.settings(target, watcher)
            build = launch.build(watcher)
            settings = plan_serving(settings, build, observer=watcher).settings
            report = check_model(settings, build, checklist, watcher)
            subject = partial(Subject.of, settings, build)
    saver.save("check", report, subject)
    finish(report, render.show_check, as_json)


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Also say which build can run this.")
    ] = None,
    server: options.ServerPath = None,
    as_json: output.JsonOption = False,
) -> None:
    """Check the compiler, CUDA, the card, memory, disk and builds.

    Example: graft doctor merged.gguf
    """
    from gguf_graft.workflows.doctor import doctor as examine

    with watching() as watcher:
        report = examine(model, server=server, observer=watcher)
    finish(report, render.show_doctor, as_json)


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
    from gguf_graft.engine.cached import list_builds, remove_builds

    removed = remove_builds(remove or (), outdated=prune) if remove or prune else []
    if as_json:
        output.print_json({"builds": list_builds(), "removed": removed})
    else:
        render.show_builds(list_builds(), removed)


def register(app: typer.Typer) -> None:
    for command in (fit, tune, doctor, builds):
        app.command(rich_help_panel="Build and serve")(command)
    app.command(rich_help_panel="Measure")(check)
