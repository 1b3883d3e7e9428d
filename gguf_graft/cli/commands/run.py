"""`graft run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.commands.serve import head_advice
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError
from gguf_graft.workflows.options import Launch, refuse

if TYPE_CHECKING:
    from gguf_graft.serving.client import Client
    from gguf_graft.workflows.chat import Conversation


@options.grouped(ctx=options.ServedCtx, margin=options.Margin, server_args=None)
def run(
    target: options.Target,
    launch: Launch,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [-- ARGS]",
            help="Print the reply to this, and exit. After --, arguments for llama-server.",
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    think: options.Think = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The longest reply.")
    ] = None,
    model: options.ServedModel = None,
    no_fit: options.NoFit = False,
    as_json: output.JsonOption = False,
) -> None:
    """Chat with a model, which is fetched first if need be, or with a running server.

    Example: graft run smollm2 "Why is the sky blue?"
    """
    from gguf_graft.serving.client import Client
    from gguf_graft.workflows.chat import Conversation
    from gguf_graft.workflows.naming import url_of

    words, typed = words or [], output.command_line()
    passed = typed[typed.index("--") + 1 :] if "--" in typed else []
    split = max(0, len(words) - len(passed))
    launch = replace(launch, server_args=words[split:])
    prompt = _prompt(words[:split], as_json)

    def talk(client: Client, sampling: dict[str, float]) -> None:
        conversation = Conversation(client, system, think, sampling, tokens)
        if prompt:
            _answer(conversation, prompt, as_json)
        else:
            from gguf_graft.cli.chat import chat

            # A server of ours is of no use once it has died. Another's may come back.
            chat(conversation, lambda: bool(url) or client.is_healthy())

    if url := url_of(target):
        launch.refuse("to a running server", but=("ctx",) if "CONTEXT" in os.environ else ())
        refuse("to a running server", {"--no-fit": no_fit})
        talk(Client(url).naming(model), {})
    else:
        refuse("to a model file, only to a URL", {"--model": model})
        with started(target, launch, sized=not no_fit, advises=not prompt) as server:
            talk(*server)


def _prompt(words: list[str], as_json: bool) -> str | None:
    """The words, and then what is piped in. None means a chat."""
    from gguf_graft.storage.documents import decode_text

    parts = [" ".join(words)]
    if sys.stdin and not sys.stdin.isatty():
        parts.append(decode_text(sys.stdin.buffer.read(), "the input", "Pipe text in."))
    elif sys.stdin and sys.stdout.isatty() and not (words or as_json):
        return None
    if prompt := "\n\n".join(part.strip("\n") for part in parts if part.strip()):
        return prompt
    raise InputError("there is no prompt", "Give one after the model, or pipe one in.")


@contextmanager
def started(
    name: str, launch: Launch, *, sized: bool, advises: bool
) -> Iterator[tuple[Client, dict[str, float]]]:
    """A server of our own, and its sampling for when thinking is off."""
    from gguf_graft.workflows.chat import no_thinking
    from gguf_graft.workflows.naming import own_recipe
    from gguf_graft.workflows.starting import pulled_settings

    with watching() as watcher:
        settings = pulled_settings(name, launch, watcher, sized=sized)
        build = launch.build(watcher)
        plan = graft.plan_serving(settings, build, sized=sized, observer=watcher)
        with graft.serve(plan.settings, build, port=0, observer=watcher) as (server, _):
            watcher.clear()
            if advises and (advice := head_advice(name, settings)):
                output.note(advice)
            yield server.client, no_thinking(settings, launch.recipe or own_recipe(name))


def _answer(conversation: Conversation, prompt: str, as_json: bool) -> None:
    printed = 0
    for reply in conversation.ask(prompt):
        if not as_json:
            output.text(reply.content[printed:])
            printed = len(reply.content)
    if as_json:
        rate = reply.timings.get("predicted_per_second")
        texts = {"content": reply.content, "reasoning": reply.reasoning}
        facts = {"finish_reason": reply.finish_reason, "tokens_per_second": rate}
        output.print_json({**texts, **facts, "drafts": reply.drafts})
        return
    output.text("" if reply.content.endswith("\n") else "\n")
    if reply.finish_reason == "length":
        where = "" if reply.content else " while the model was thinking; --no-think skips that"
        output.note(f"The limit on tokens cut the reply off{where}")
