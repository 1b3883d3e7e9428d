"""`graft demo`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.render import measure as render
from gguf_graft.cli.watch import watching
from gguf_graft.workflows.options import refuse

if TYPE_CHECKING:
    from gguf_graft.workflows.demo import Step

_HEADINGS = {
    "extract": "Extract the donor's head",
    "merge": "Merge it into the ternary trunk",
    "verify": "Verify that a strip gives the trunk back",
    "build": "Build llama.cpp",
    "serve": "Serve, and ask a question",
    "probe": "Probe speed and acceptance",
    "identity": "Check that drafting changes no token",
}


def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Where the files go. By default, in graft's cache."),
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Use the CPU even if there is a card.")
    ] = False,
    server: options.ServerPath = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Run the recipe of Sapling, a tiny model that ships with graft, then serve and check it.

    Example: graft demo --cpu
    """
    from gguf_graft.engine.builds import open_build
    from gguf_graft.findings import REPORT_VERSION, raise_first
    from gguf_graft.workflows.demo import run_demo
    from gguf_graft.workflows.recipe import StepResult

    if server:
        refuse("with --server", {"--cpu": cpu})
    build = open_build(server) if server else None
    steps: dict[str, Step] = {}
    failures: list[graft.Finding] = []
    with watching() as watcher:
        for name, step in run_demo(folder, build=build, cpu=cpu, force=force, observer=watcher):
            watcher.clear()
            steps[name] = step
            failures += getattr(step, "failures", [])
            if not as_json:
                output.line(f"{len(steps)}/{len(_HEADINGS)} {_HEADINGS[name]}")
                _show(step)
                output.line()
    if as_json:
        verdict = {"passed": not failures, "failures": failures}
        output.print_json({**verdict, **steps, "format_version": REPORT_VERSION})
    raise_first(failures)
    if not as_json and isinstance(merged := steps["merge"], StepResult):
        command = ["graft", "serve", str(merged.path), *(["--server", server] if server else [])]
        output.line(f"To serve it yourself: {shlex.join(command)}")


def _show(step: Step) -> None:
    from gguf_graft.workflows.demo import ChosenBuild, SampleReply
    from gguf_graft.workflows.recipe import StepResult

    if isinstance(step, StepResult):
        output.line(f"{step.path or 'Without its head'}, {output.size(step.size)}")
        output.line(f"sha256 {step.sha256}, as the recipe expects")
    elif isinstance(step, ChosenBuild):
        output.line(f"{step.label}: {step.bin_dir}")
    elif isinstance(step, SampleReply):
        output.line(f"> {step.question}")
        output.block(step.reply, "  ")
        output.line(f"{step.drafts.accepted} of {step.drafts.generated} tokens came from the head.")
    elif isinstance(step, graft.ProbeReport):
        render.show_probe(step)
        output.line("Sapling is too small for drafting to pay: it shows acceptance, not speed.")
    else:
        render.show_identity(step)
