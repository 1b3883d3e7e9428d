"""`graft probe`, `graft identity` and `graft numerics`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Protocol, TypeVar

import typer

from gguf_graft.cli import options, output, saving
from gguf_graft.cli.render import measure as render
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError

if TYPE_CHECKING:
    from gguf_graft.findings import Failure

Tokens = Annotated[int, typer.Option(metavar="N", help="The longest reply.")]


class Verdict(Protocol):
    @property
    def failures(self) -> list[Failure]: ...


Report = TypeVar("Report", bound=Verdict)


def finish(report: Report, show: Callable[[Report], None], as_json: bool) -> None:
    """Print the whole report, and only then fail if it did."""
    from gguf_graft.findings import raise_first

    (output.print_json if as_json else show)(report)
    raise_first(report.failures)


@options.launching()
def probe(
    target: options.Target,
    launch: options.Launch,
    depth: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Measure with this much context filled: 0,16k,64k."),
    ] = None,
    runs: Annotated[
        int, typer.Option(metavar="N", help="Replies to each prompt, or at each depth.")
    ] = 3,
    tokens: Tokens = 400,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Ask this, not the built-in prompts. May be repeated."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="URL", help="With a URL: a plain server to compare with.")
    ] = None,
    model: options.ServedModel = None,
    result: saving.ResultOption = None,
    label: saving.LabelOption = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Measure speed, first-token time and acceptance, plain beside drafted.

    Example: graft probe merged.gguf --draft 2 --depth 0,16k,64k
    """
    from gguf_graft.measure.probe import speed as probing
    from gguf_graft.results.subject import Subject

    saver = saving.Saver(result, label, force)
    prompts = {f"prompt {number}": text for number, text in enumerate(prompt or [], 1)}
    workload = probing.Workload(prompts, runs, tokens, sorted(options.numbers("--depth", depth)))
    with watching() as watcher:
        if url := options.url_of(target):
            launch.refuse("to a running server")
            plain = baseline and (options.url_of(baseline) or baseline)
            report = probing.probe_url(url, workload, baseline=plain, model=model, observer=watcher)
            subject = partial(Subject.at, url, model=model)
        else:
            options.refuse("to a model file", {"--baseline": baseline, "--model": model})
            settings = launch.settings(target, watcher).sized_for(tokens)
            settings = probing.with_room(settings, workload)
            build = launch.build(watcher)
            report = probing.probe(settings, build, workload, watcher)
            subject = partial(Subject.of, settings, build)
    saver.save("probe", report, subject)
    finish(report, render.show_probe, as_json)


@options.launching(draft=None)
def identity(
    target: options.Target,
    launch: options.Launch,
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
    result: saving.ResultOption = None,
    label: saving.LabelOption = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Check that drafting changes no token: plain, plain again, then drafted.

    Example: graft identity merged.gguf --draft 1-7 --prompts 100
    """
    from gguf_graft.measure.identity import comparison as check
    from gguf_graft.measure.identity import saved_runs
    from gguf_graft.measure.transcripts import check_size
    from gguf_graft.results.subject import Subject

    saver = saving.Saver(result, label, force)
    count = check.DEFAULT_PROMPTS if prompts is None else prompts
    length = check.DEFAULT_TOKENS if tokens is None else tokens
    if url := options.url_of(target):
        options.refuse("to a running server", {"--draft": draft})
        launch.refuse("to a running server", but=("server", "cache_type", "invariant"))
    else:
        options.refuse("to a model file, only to a URL", {"--save": save, "--compare": compare})

    with watching() as watcher:
        if url and save:
            options.refuse("with --save", {"--compare": compare, "--result": result})
            launch.refuse("with --save")
            saved = saved_runs.save_run(
                url, save, prompts=count, tokens=length, force=force, observer=watcher
            )
            watcher.clear()
            finish(saved, render.show_saved, as_json)
            return
        if url and compare:
            options.refuse("with --compare", {"--prompts": prompts, "--tokens": tokens})
            report = saved_runs.compare_run(
                url,
                compare,
                server=launch.server,
                cache_type=launch.cache_type,
                invariant=launch.invariant,
                observer=watcher,
            )
            subject = partial(Subject.at, url)
        elif url:
            raise InputError(
                "one running server is only half of the comparison",
                "Run this with --save FILE on the plain server, then --compare FILE on the other.",
            )
        else:
            settings = launch.settings(target, watcher).sized_for(length)
            drafts = options.numbers("--draft", draft)
            check_size(count, length)  # both before a build, which may take an hour
            check.draft_variants(settings, drafts)
            build = launch.build(watcher)
            report = check.check_identity(
                settings, build, drafts=drafts, prompts=count, tokens=length, observer=watcher
            )
            subject = partial(Subject.of, settings, build)
    saver.save("identity", report, subject)
    finish(report, render.show_identity, as_json)


@options.launching(
    **dict.fromkeys(["server_args", "ctx", "draft", "draft_model", "lookup", "mmproj", "rpc"])
)
def numerics(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file; no head is needed.")],
    launch: options.Launch,
    depth: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Tokens already in context, as in 0,32k. (0,243,1011)"),
    ] = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=8, help="Tokens to decode at each width.")
    ] = 32,
    result: saving.ResultOption = None,
    label: saving.LabelOption = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Decode the same tokens at batch widths 1 to 8; count differing bits and time each width.

    Example: graft numerics merged.gguf --depth 0,32k --cache-type f16
    """
    from gguf_graft.measure.bindings.numerics import DEFAULT_DEPTHS, check_numerics
    from gguf_graft.results.subject import Subject

    saver = saving.Saver(result, label, force)
    depths = options.numbers("--depth", depth) or DEFAULT_DEPTHS
    with watching() as watcher:
        settings = launch.settings(model, watcher)
        build = launch.build(watcher)
        report = check_numerics(settings, build, depths=depths, tokens=tokens, observer=watcher)
    saver.save("numerics", report, partial(Subject.of, settings.plain(), build))
    finish(report, render.show_numerics, as_json)


def register(app: typer.Typer) -> None:
    for command in (probe, identity, numerics):
        app.command(rich_help_panel="Measure")(command)
