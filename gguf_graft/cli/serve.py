"""`graft serve`."""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from gguf_graft.cli import output
from gguf_graft.cli import server_options as options
from gguf_graft.cli.watch import watching


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Treat a service manager's request to stop like Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file.")],
    server_args: options.ServerArgs = None,
    ctx: options.Ctx = None,
    draft: options.Draft = None,
    cache_type: options.CacheType = None,
    recipe: options.Recipe = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", help="0 takes any free port.")] = 8899,
    invariant: options.Invariant = True,
    server: options.ServerPath = None,
    stock: options.Stock = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the command; build and start nothing.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Serve a model over the OpenAI API, drafting with its head if it has one.

    Example: graft serve merged.gguf --ctx 65536 -- --alias bonsai
    """
    from gguf_graft.runtime.builds import mode_variables
    from gguf_graft.runtime.fork import choose_build, existing_build
    from gguf_graft.runtime.server import address
    from gguf_graft.runtime.settings import serve_settings
    from gguf_graft.workflows import serving

    with watching() as watcher:
        settings = serve_settings(
            model,
            ctx=ctx,
            draft=draft,
            cache_type=cache_type,
            recipe=recipe,
            invariant=invariant,
            server_args=server_args or (),
            observer=watcher,
        )
        host, port = address(settings, host, port)
        facts = {"model": settings.model, "recipe": settings.recipe, "settings": settings.serving}
        if dry_run:
            found = existing_build(server, stock=stock)
            if found is None:
                watcher.note("There is no build yet; without --dry-run, one is made first")
            command = [str(found.server if found else "llama-server")]
            command += settings.arguments(host, port)
            variables = mode_variables(invariant=invariant)
            if as_json:
                output.print_json({**facts, "command": command, "environment": variables})
            else:
                output.line(shlex.join([*map("=".join, variables.items()), *command]))
            return

        build = choose_build(server, stock=stock, observer=watcher)
        with (
            _stopping_on_sigterm(),
            serving.serve(settings, build, host=host, port=port, observer=watcher) as started,
        ):
            running, drafts = started
            state = {"base_url": running.base_url, "build": build.label, "log": running.log}
            if as_json:
                extra = {"pid": running.process.pid, "invariant": invariant, "drafts": drafts}
                output.print_json({**state, **facts, **extra})
            else:
                drafting = "off" if settings.has_head else "off: the model has no head"
                if drafts:
                    trial = f"{drafts.accepted} of {drafts.drafted} accepted in a trial"
                    drafting = f"{settings.serving.draft} a step; {trial}"
                chosen = settings.serving
                rows = [
                    ("model", settings.model),
                    ("build", build.label),
                    ("recipe", settings.recipe or "none knows this model; using the defaults"),
                    ("context", f"{chosen.ctx} tokens, {chosen.cache_type} cache"),
                    ("drafting", drafting),
                    ("log", running.log),
                    ("base URL", running.base_url),
                ]
                output.table(rows)
            watcher.note("Press Ctrl-C to stop.")
            running.wait()


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Build and serve")(serve)
