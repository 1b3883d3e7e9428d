"""`graft serve` and `graft worker`."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError
from gguf_graft.workflows.options import Launch

if TYPE_CHECKING:
    from gguf_graft.measure.drafting import Drafts

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Treat a service manager's request to stop like Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@options.grouped(ctx=options.ServedCtx)
def serve(
    model: options.Model,
    launch: Launch,
    host: Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="P", envvar="PORT", help="0 takes any free port.")
    ] = 8899,
    api_key_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="API keys, one a line. LLAMA_API_KEY works too."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Listen beyond loopback without a key.")
    ] = False,
    no_fit: Annotated[
        bool, typer.Option("--no-fit", help="Neither choose the context nor check the memory.")
    ] = False,
    manager: Annotated[
        Literal["systemd", "llama-swap", "shell"] | None,
        typer.Option("--print", help="Write the configuration for this, and start nothing."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the command; build and start nothing.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Serve a model over the OpenAI API, with the longest context and the fastest drafting.

    Example: graft serve merged.gguf --ctx 64k -- --alias bonsai
    """
    from gguf_graft.serving import services
    from gguf_graft.serving.server import address, api_key

    with watching() as watcher:
        settings = launch.settings(model, watcher, allow_no_key=no_api_key)
        if api_key_file:
            keys = ("--api-key-file", str(api_key_file.absolute()))
            settings = replace(settings, server_args=(*keys, *settings.server_args))
        api_key(settings)  # like the address, it is checked before a build that may take an hour
        host, port = address(settings, host, port)
        starts = not (manager or dry_run)
        build = launch.build(watcher) if starts else launch.existing_build()
        if build is None and manager:
            raise InputError("there is no build for it to name", "Run `graft build-fork` first.")
        plan = graft.plan_serving(
            settings, build, sized=not no_fit, stock=launch.stock, observer=watcher
        )
        settings = plan.settings
        facts = {
            "model": settings.model,
            "recipe": settings.recipe,
            "settings": settings.serving,
            "drafter": settings.drafter,
            "lookup": settings.lookup,
            "adaptive": settings.adaptive,
            "tuned": plan.tuned,
            "fit": plan.fit,
        }
        if build and manager:
            text = services.service_text(
                manager, settings, build, host=host, port=port, observer=watcher
            )
            if as_json:
                output.print_json({**facts, "format": manager, "text": text})
            else:
                output.block(text.removesuffix("\n"))
            return
        if dry_run or not build:
            if not build:
                watcher.note("There is no build yet; without --dry-run, one is made first")
            variables, command = services.server_command(settings, build, host, port)
            if as_json:
                output.print_json({**facts, "command": command, "environment": variables})
            else:
                output.line(services.shell_line(variables, command))
            return

        with (
            _stopping_on_sigterm(),
            graft.serve(settings, build, host=host, port=port, observer=watcher) as started,
        ):
            running, drafts = started
            ctx = running.client.context() or settings.serving.ctx
            if as_json:
                state = {"base_url": running.base_url, "build": build.label, "log": running.log}
                extra = {"pid": running.process.pid, "ctx": ctx, "invariant": launch.invariant}
                output.print_json({**state, **facts, **extra, "drafts": drafts})
            else:
                rows = [("model", str(settings.model)), ("build", build.label)]
                rows += _rows(plan, ctx, drafts)
                output.table([*rows, ("log", running.log), ("base URL", running.base_url)])
            watcher.note("Press Ctrl-C to stop.")
            running.wait()


def _rows(plan: graft.ServePlan, ctx: int, drafts: Drafts | None) -> list[tuple[str, str]]:
    from gguf_graft.host.machine import mib
    from gguf_graft.serving.tunings import Drafting

    settings = plan.settings
    if settings.has_own_drafter:
        drafting = "as your arguments say"
    elif settings.drafts:
        drafting = Drafting.of(settings).name
    else:
        drafting = "off" if settings.has_head or plan.tuned else "off: the model has no head"
    if plan.tuned:
        drafting += ", as tuned"
    elif settings.drafts and not (settings.drafting_is_chosen or settings.adaptive):
        drafting += ", not tuned"
    if drafts:
        drafting += f"; {drafts.accepted} of {drafts.drafted} accepted in a trial"
    rows = [
        ("recipe", settings.recipe or "none knows this model; using the defaults"),
        ("context", f"{ctx:,} tokens, {settings.cache_types[0]} cache"),
        ("drafting", drafting),
    ]
    if fit := plan.fit:
        rows.append(("memory", f"{mib(fit.needed)} of {mib(fit.budget.size)} {fit.budget.source}"))
    return rows + [("workers", ", ".join(settings.rpc))] * bool(settings.rpc)


def worker(
    host: Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="P", min=0, max=65535, help="0 takes any free port.")
    ] = 50052,
    device: Annotated[
        str | None, typer.Option(metavar="LIST", help="Lend only these, as in CUDA0 or CPU.")
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="For the CPU. By default, half the cores."),
    ] = None,
    keep_weights: Annotated[
        bool, typer.Option("--keep-weights", help="Keep large tensors on disk for the next load.")
    ] = False,
    invariant: options.Invariant = True,
    server: options.ServerPath = None,
    stock: options.Stock = False,
    as_json: output.JsonOption = False,
) -> None:
    """Lend this machine's card to `graft serve --rpc` on another. RPC has no authentication.

    Example: graft worker --host 192.168.1.20
    """
    from gguf_graft.engine.fork import choose_build

    with watching() as watcher, _stopping_on_sigterm():
        build = choose_build(server, stock=stock, observer=watcher)
        with graft.start_worker(
            build,
            host=host,
            port=port,
            device=device,
            threads=threads,
            keep_weights=keep_weights,
            invariant=invariant,
            observer=watcher,
        ) as running:
            state = {"address": running.address, "build": build.label, "log": running.log}
            if as_json:
                output.print_json({**state, "pid": running.process.pid, "invariant": invariant})
            else:
                output.table(state.items())
            watcher.note("Press Ctrl-C to stop.")
            running.wait()
