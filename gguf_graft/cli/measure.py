"""`graft probe`, `graft identity` and `graft numerics`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Protocol, TypeVar

import typer

from gguf_graft.cli import output, reports
from gguf_graft.cli import server_options as options
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError

if TYPE_CHECKING:
    from gguf_graft.measure.verdict import Failure

Target = Annotated[
    str, typer.Argument(metavar="MODEL|URL", help="A GGUF file, or a running server.")
]


class Verdict(Protocol):
    @property
    def failures(self) -> list[Failure]: ...


Report = TypeVar("Report", bound=Verdict)


def finish(report: Report, show: Callable[[Report], None], as_json: bool) -> None:
    """Print the whole report, and only then fail if it did."""
    from gguf_graft.measure.verdict import raise_first

    (output.print_json if as_json else show)(report)
    raise_first(report.failures)


def _url(target: str) -> str | None:
    """`target` as a server's address, if it is one. `host:port` will do."""
    if target.partition("?")[0].lower().endswith(".gguf"):
        return None
    if target.startswith(("http://", "https://")):
        return target
    host, _, port = target.partition("/")[0].rpartition(":")
    return f"http://{target}" if host and port.isdecimal() and not Path(target).exists() else None


def probe(
    target: Target,
    server_args: options.ServerArgs = None,
    draft: options.Draft = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Replies to each prompt.")] = 3,
    tokens: Annotated[int, typer.Option(metavar="N", help="The longest reply.")] = 400,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Ask this, not the built-in prompts. May be repeated."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="URL", help="With a URL: a plain server to compare with.")
    ] = None,
    ctx: options.Ctx = None,
    cache_type: options.CacheType = None,
    recipe: options.Recipe = None,
    invariant: options.Invariant = True,
    server: options.ServerPath = None,
    stock: options.Stock = False,
    as_json: output.JsonOption = False,
) -> None:
    """Measure speed, first-token time and acceptance, plain beside drafted.

    Example: graft probe merged.gguf --draft 2
    """
    from gguf_graft.measure import probe as probing
    from gguf_graft.runtime.fork import choose_build
    from gguf_graft.runtime.settings import serve_settings

    prompts = {f"prompt {number}": text for number, text in enumerate(prompt or [], 1)}
    workload = probing.Workload(prompts, runs, tokens)
    with watching() as watcher:
        if url := _url(target):
            launch = {"--draft": draft, "--ctx": ctx, "--recipe": recipe, "--stock": stock}
            replay = {"--cache-type": cache_type, "--no-invariant": not invariant}
            more = {"--server": server, "a further argument": server_args}
            options.refuse("to a running server", {**launch, **replay, **more})
            plain = baseline and (_url(baseline) or baseline)
            report = probing.probe_url(url, workload, baseline=plain, observer=watcher)
        else:
            options.refuse("to a model file", {"--baseline": baseline})
            settings = serve_settings(
                target,
                ctx=ctx,
                draft=draft,
                cache_type=cache_type,
                recipe=recipe,
                invariant=invariant,
                server_args=server_args or (),
                observer=watcher,
            )
            if ctx is None:
                settings = settings.sized_for(tokens)
            build = choose_build(server, stock=stock, observer=watcher)
            report = probing.probe(settings, build, workload, watcher)
    finish(report, reports.show_probe, as_json)


def identity(
    target: Target,
    server_args: options.ServerArgs = None,
    draft: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Draft lengths, such as 3 or 1-7 or 1,4."),
    ] = None,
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
    force: output.ForceOption = False,
    ctx: options.Ctx = None,
    cache_type: options.CacheType = None,
    recipe: options.Recipe = None,
    invariant: options.Invariant = True,
    server: options.ServerPath = None,
    stock: options.Stock = False,
    as_json: output.JsonOption = False,
) -> None:
    """Check that drafting changes no token: plain, plain again, then drafted.

    Example: graft identity merged.gguf --draft 1-7 --prompts 100
    """
    from gguf_graft.measure import identity as check
    from gguf_graft.measure import saved_runs
    from gguf_graft.measure.transcripts import check_size
    from gguf_graft.runtime.fork import choose_build
    from gguf_graft.runtime.settings import serve_settings

    count = check.DEFAULT_PROMPTS if prompts is None else prompts
    length = check.DEFAULT_TOKENS if tokens is None else tokens
    launch = {"--draft": draft, "--ctx": ctx, "--recipe": recipe, "--stock": stock}
    if url := _url(target):
        options.refuse("to a running server", {**launch, "a further argument": server_args})
    else:
        options.refuse("to a model file, only to a URL", {"--save": save, "--compare": compare})

    with watching() as watcher:
        if url and save:
            replay = {"--cache-type": cache_type, "--no-invariant": not invariant}
            options.refuse("with --save", {"--compare": compare, "--server": server, **replay})
            saved = saved_runs.save_run(
                url, save, prompts=count, tokens=length, force=force, observer=watcher
            )
            watcher.clear()
            finish(saved, reports.show_saved, as_json)
            return
        if url and compare:
            options.refuse("with --compare", {"--prompts": prompts, "--tokens": tokens})
            report = saved_runs.compare_run(
                url,
                compare,
                server=server,
                cache_type=cache_type,
                invariant=invariant,
                observer=watcher,
            )
        elif url:
            raise InputError(
                "one running server is only half of the comparison",
                "Run this with --save FILE on the plain server, then --compare FILE on the other.",
            )
        else:
            settings = serve_settings(
                target,
                ctx=ctx,
                cache_type=cache_type,
                recipe=recipe,
                invariant=invariant,
                server_args=server_args or (),
                observer=watcher,
            )
            if ctx is None:
                settings = settings.sized_for(length)
            drafts = options.numbers("--draft", draft)
            check_size(count, length)  # both before a build, which may take an hour
            check.draft_variants(settings, drafts)
            build = choose_build(server, stock=stock, observer=watcher)
            report = check.check_identity(
                settings, build, drafts=drafts, prompts=count, tokens=length, observer=watcher
            )
    finish(report, reports.show_identity, as_json)


def numerics(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file; no head is needed.")],
    depth: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Tokens already in context, as in 0,32k. (0,243,1011)"),
    ] = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=8, help="Tokens to decode at each width.")
    ] = 32,
    cache_type: options.CacheType = None,
    recipe: options.Recipe = None,
    invariant: options.Invariant = True,
    server: options.ServerPath = None,
    stock: options.Stock = False,
    as_json: output.JsonOption = False,
) -> None:
    """Decode the same tokens at batch widths 1 to 8; count differing bits and time each width.

    Example: graft numerics merged.gguf --depth 0,32k --cache-type f16
    """
    from gguf_graft.measure.numerics import DEFAULT_DEPTHS, check_numerics
    from gguf_graft.runtime.fork import choose_build
    from gguf_graft.runtime.settings import serve_settings

    depths = options.numbers("--depth", depth) or DEFAULT_DEPTHS
    with watching() as watcher:
        settings = serve_settings(
            model, cache_type=cache_type, recipe=recipe, invariant=invariant, observer=watcher
        )
        build = choose_build(server, stock=stock, observer=watcher)
        report = check_numerics(settings, build, depths=depths, tokens=tokens, observer=watcher)
    finish(report, reports.show_numerics, as_json)


def register(app: typer.Typer) -> None:
    for command in (probe, identity, numerics):
        app.command(rich_help_panel="Measure")(command)
