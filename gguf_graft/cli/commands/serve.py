"""`graft serve` and `graft worker`."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError
from gguf_graft.workflows.options import Launch, refuse

if TYPE_CHECKING:
    from gguf_graft.measure.drafting import Drafts
    from gguf_graft.serving.server import Server

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]


@options.grouped(ctx=options.ServedCtx, margin=options.Margin)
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
    gpu_layers: Annotated[
        str | None,
        typer.Option("--gpu-layers", "-ngl", metavar="N", help="Layers to keep on the card."),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            "--parallel", "-np", metavar="N", min=1, help="Requests at once. By default, up to 4."
        ),
    ] = None,
    alias: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in the API.")
    ] = None,
    keep_conversations: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=options.memory_size,
            help="Keep this much of them on disk, such as 20G, to survive a restart.",
        ),
    ] = None,
    conversations_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where. By default, in graft's cache folder.")
    ] = None,
    think: options.Think = None,
    no_fit: options.NoFit = False,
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

    Example: graft serve merged.gguf -c 64k --alias bonsai
    """
    from gguf_graft.serving import services
    from gguf_graft.serving.server import address, api_key
    from gguf_graft.workflows.chat import no_thinking, thinking_arguments
    from gguf_graft.workflows.naming import own_recipe
    from gguf_graft.workflows.starting import pulled_settings

    if gpu_layers is not None and not re.fullmatch(r"-1|\d+|all|auto", gpu_layers):
        raise InputError(f"-ngl cannot be {gpu_layers!r}", "Give a number, `all` or `auto`.")
    if not keep_conversations:
        refuse("without --keep-conversations", {"--conversations-dir": conversations_dir})
    keys = api_key_file and api_key_file.absolute()
    own = {"--api-key-file": keys, "-ngl": gpu_layers, "-np": parallel, "--alias": alias}
    words = [str(word) for pair in own.items() if pair[1] is not None for word in pair]
    launch = replace(launch, server_args=[*words, *(launch.server_args or ())])
    starts = not (manager or dry_run)

    def check(settings: graft.ServeSettings) -> graft.ServeSettings:
        """The key and the address, before a download or a build that may take an hour."""
        settings = replace(
            settings,
            allow_no_key=no_api_key,
            keep_bytes=keep_conversations or 0,
            keep_folder=conversations_dir,
        )
        api_key(settings)
        address(settings, host, port)
        return settings

    with watching() as watcher:
        settings = check(
            pulled_settings(model, launch, watcher, sized=not no_fit, pulls=starts, check=check)
        )
        if think is not None:
            mode = thinking_arguments(
                think, no_thinking(settings, launch.recipe or own_recipe(model))
            )
            settings = replace(settings, server_args=(*mode, *settings.server_args))
        host, port = address(settings, host, port)
        build = launch.build(watcher) if starts else launch.existing_build()
        if build is None and manager:
            raise InputError("there is no build for it to name", "Run `graft build-fork` first.")
        plan = graft.plan_serving(
            settings, build, sized=not no_fit, stock=launch.stock, several=True, observer=watcher
        )
        settings = plan.settings
        facts = {
            "model": settings.model,
            "recipe": settings.recipe,
            "settings": settings.serving,
            "drafter": settings.drafter,
            "lookup": settings.lookup,
            "adaptive": settings.adaptive,
            "slots": settings.slots,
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

        with graft.serve(settings, build, host=host, port=port, observer=watcher) as started:
            running, drafts = started
            ctx = running.client.context() or settings.serving.ctx
            if as_json:
                state = {"base_url": running.base_url, "build": build.label, "log": running.log}
                extra = {"pid": running.process.pid, "ctx": ctx, "invariant": launch.invariant}
                output.print_json({**state, **facts, **extra, "drafts": drafts})
            else:
                rows = [("model", str(settings.model)), ("build", build.label)]
                rows += _rows(plan, ctx, drafts)
                rows.append(("log", str(running.log)))
                if build.manifest and build.manifest.chat_page:
                    rows.append(("chat page", f"{running.client.url}/"))
                output.table([*rows, ("base URL", running.base_url)])
                output.block(_invitation(running, has_key=bool(api_key(settings))))
            if advice := head_advice(model, settings):
                watcher.note(advice)
            watcher.note("Press Ctrl-C to stop.")
            running.wait()


def _invitation(server: Server, has_key: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $LLAMA_API_KEY"' * has_key
    url = shlex.quote(f"{server.base_url}/chat/completions")
    return (
        f"\nTry it{', with your key in LLAMA_API_KEY' * has_key}:\n"
        f"  graft run {shlex.quote(server.client.url)}\n"
        f"  curl {url}{key} -H 'Content-Type: application/json' -d '{body}'\n"
    )


def head_advice(name: str, settings: graft.ServeSettings) -> str | None:
    """How a model that has nothing to draft with can get a head."""
    from gguf_graft.recipe.catalog import shipped_recipes
    from gguf_graft.workflows.naming import quoted

    if settings.has_head or settings.drafter or settings.has_own_drafter:
        return None
    model = quoted(name, str(settings.model))
    way = f"`graft train {model} head.gguf` makes one, or `graft merge` takes a donor's"
    if settings.recipe in shipped_recipes():
        way = f"`graft run {settings.recipe}` gets it with one"
    return f"This model has no head to draft with: {way}."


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
        ("clients", f"{settings.slots} at once" + ", sharing the context" * settings.shares),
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

    with watching() as watcher:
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
