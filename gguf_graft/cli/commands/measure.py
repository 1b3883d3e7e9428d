"""`graft probe`, `graft identity` and `graft numerics`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.render import measure as render
from gguf_graft.cli.saving import Saver
from gguf_graft.cli.watch import watching
from gguf_graft.workflows.options import Launch, refuse


@options.grouped()
def probe(
    target: options.Target,
    launch: Launch,
    depth: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Measure with this much context filled: 0,16k,64k."),
    ] = None,
    runs: Annotated[
        int, typer.Option(metavar="N", help="Replies to each prompt, or at each depth.")
    ] = 3,
    tokens: options.Tokens = 400,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Ask this, not the built-in prompts. May be repeated."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="URL", help="With a URL: a plain server to compare with.")
    ] = None,
    model: options.ServedModel = None,
    *,
    saver: Saver,
) -> None:
    """Measure speed, first-token time and acceptance, plain beside drafted.

    Example: graft probe merged.gguf --draft 2 --depth 0,16k,64k
    """
    from gguf_graft.workflows.measuring import Measuring

    prompts = {f"prompt {number}": text for number, text in enumerate(prompt or [], 1)}
    workload = graft.Workload(prompts, runs, tokens, sorted(options.numbers("--depth", depth)))
    with watching() as watcher:
        report, subject = Measuring(target, launch, watcher).probe(workload, baseline, model)
    saver.finish("probe", report, subject, render.show_probe)


@options.grouped(draft=None)
def identity(
    target: options.Target,
    launch: Launch,
    draft: options.DraftLengths = None,
    prompts: Annotated[
        int | None,
        typer.Option(metavar="N", help="Built-in prompts, up to 120; every fifth is long. (20)"),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The longest reply. (128)")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With a URL: record its replies.")
    ] = None,
    compare: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With a URL: compare with a saved run.")
    ] = None,
    *,
    saver: Saver,
) -> None:
    """Check that no draft, cached start or other client changes a token.

    Example: graft identity merged.gguf --draft 1-7 --prompts 100
    """
    from gguf_graft.workflows.measuring import Measuring

    size = {name: n for name, n in (("prompts", prompts), ("tokens", tokens)) if n is not None}
    if save:
        refuse("with --save", {"--compare": compare, "--result": saver.result, "--draft": draft})
        with watching() as watcher:
            saved = Measuring(target, launch, watcher).save_run(save, size, saver.force)
        return output.finish(saved, render.show_saved, saver.as_json)
    drafts = options.numbers("--draft", draft)
    with watching() as watcher:
        report, subject = Measuring(target, launch, watcher).identity(drafts, size, compare)
    return saver.finish("identity", report, subject, render.show_identity)


@options.grouped(
    **dict.fromkeys(["server_args", "ctx", "draft", "draft_model", "lookup", "mmproj", "rpc"])
)
def numerics(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file; no head is needed.")],
    launch: Launch,
    depth: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Tokens already in context, as in 0,32k. (0,243,1011)"),
    ] = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=8, help="Tokens to decode at each width.")
    ] = 32,
    *,
    saver: Saver,
) -> None:
    """Decode the same tokens at batch widths 1 to 8; count differing bits and time each width.

    Example: graft numerics merged.gguf --depth 0,32k --cache-type f16
    """
    from gguf_graft.measure.bindings.numerics import DEFAULT_DEPTHS

    depths = options.numbers("--depth", depth) or DEFAULT_DEPTHS
    with watching() as watcher:
        settings = launch.settings(model, watcher)
        build = launch.build(watcher)
        report = graft.check_numerics(
            settings, build, depths=depths, tokens=tokens, observer=watcher
        )
    saver.finish(
        "numerics", report, partial(graft.Subject.of, settings.plain(), build), render.show_numerics
    )
