"""Commands that make and check a release."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import options, output
from gguf_graft.cli.render import quality as render
from gguf_graft.cli.saving import Saver
from gguf_graft.cli.watch import watching
from gguf_graft.errors import CheckFailed
from gguf_graft.workflows.options import Launch, refuse


@options.grouped()
def audit(
    target: Annotated[
        str,
        typer.Argument(
            metavar="PATH|hf://...", help="A GGUF, a safetensors file or folder, or a bundle."
        ),
    ],
    against: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Compare the counts with this model's.")
    ] = None,
    scan: Annotated[
        bool | None,
        typer.Option("--scan/--no-scan", help="Read every byte. By default, only of local files."),
    ] = None,
    *,
    saver: Saver,
) -> None:
    """Count parameters and bits, find faults and check hashes, in a model or a bundle.

    Example: graft audit model.gguf --against hf://HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from gguf_graft.bundle import audit as auditing

    with watching() as watcher:
        report = auditing.audit(target, against=against, scan=scan, observer=watcher)
    saver.keep(lambda command: auditing.audit_result(report, label=saver.label, command=command))
    output.finish(report, render.show_audit, saver.as_json)
    if errors := [finding for finding in report.findings if finding.severity == "error"]:
        hint = errors[0].hint or "Fetch or make the faulty files again."
        raise CheckFailed(f"the audit found {len(errors)} fault{'s' * (len(errors) > 1)}", hint)


@options.grouped(rpc=None)
def pack(
    model: Annotated[
        str, typer.Argument(metavar="MODEL...", help="A GGUF file, or several quants of one model.")
    ],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder to make.")],
    launch: Launch,
    results: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A result for the card, or a folder. May be repeated."),
    ] = None,
    stock_copy: Annotated[
        bool, typer.Option("--stock-copy", help="Add lossless copies that stock llama.cpp loads.")
    ] = False,
    thin: Annotated[bool, typer.Option("--thin", help="Ship only the head and a recipe.")] = False,
    trunk: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="With --thin: where users get the trunk.")
    ] = None,
    cuda_arch: Annotated[
        str | None, typer.Option(metavar="ARCH", help="For these cards, such as 86 or 86,89.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Ship a server for the CPU alone.")] = False,
    vulkan: Annotated[bool, typer.Option("--vulkan", help="Ship a server for Vulkan.")] = False,
    licenses: Annotated[
        list[Path] | None,
        typer.Option("--license", metavar="FILE", help="The weights' licence. May be repeated."),
    ] = None,
    license_id: Annotated[
        str | None, typer.Option(metavar="ID", help="As on the Hub. By default, the model's own.")
    ] = None,
    head_license_id: Annotated[
        str | None, typer.Option(metavar="ID", help="That of the model which the head is from.")
    ] = None,
    base_model: Annotated[
        list[str] | None, typer.Option(metavar="OWNER/REPO", help="Credit it. May be repeated.")
    ] = None,
    intro: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Markdown to open the card with.")
    ] = None,
    trial: Annotated[
        bool, typer.Option("--trial/--no-trial", help="Run serve.sh before the folder is named.")
    ] = True,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Make a folder that serves a model without Python or graft, with its card and evidence.

    Example: graft pack m-Q8_0.gguf m-Q4_K_M.gguf release --results results --stock-copy
    """
    # All words after the second arrive as the server's, but those begin with an option.
    words = launch.server_args or []
    more = list(takewhile(lambda word: not word.startswith("-"), words))
    *names, folder = folder, *more
    quants = [options.fetched(name) for name in names]
    launch = replace(launch, server_args=words[len(more) :] or None)
    chosen: dict[str, object] = {"--cuda-arch": cuda_arch, "--cpu": cpu, "--vulkan": vulkan}
    if thin:
        refuse("with --thin", {**chosen, "--no-trial": not trial})
        launch.refuse("with --thin", but=("ctx", "draft", "cache_type", "recipe"))
    elif launch.server:
        refuse("with --server", chosen)
    with watching() as watcher:

        def build() -> graft.Build:
            from gguf_graft.engine.backends.cpu import CPU
            from gguf_graft.engine.backends.vulkan import VULKAN
            from gguf_graft.engine.fork import build_for

            if cpu != vulkan and not cuda_arch:
                return build_for(CPU if cpu else VULKAN, stock=launch.stock, observer=watcher)
            if cpu or vulkan or cuda_arch:
                return graft.build_fork(
                    cuda_arch=cuda_arch,
                    cpu=cpu,
                    vulkan=vulkan,
                    stock=launch.stock,
                    observer=watcher,
                )
            return launch.build(watcher)

        made = graft.pack(
            launch.settings(model, watcher),
            folder,
            build,
            quants=quants,
            stock_copy=stock_copy,
            thin=thin,
            trunk=trunk,
            results=results or (),
            credits=graft.Credits(
                license_id, licenses or (), base_model or (), intro, head_license_id
            ),
            trial=trial,
            force=force,
            observer=watcher,
        )
    if as_json:
        output.print_json(made)
        return
    output.findings(made.validation.findings)
    output.table(
        (c.name, "passed" if c.passed else "not run", c.detail) for c in made.validation.checks
    )
    output.line(f"Wrote {folder}: {len(made.files)} files, {output.size(made.size)}")
    output.line(f"To try it: {made.trial_command}")


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILES", help="Saved results, or folders of them.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where report.md and the charts go.")
    ] = Path("report"),
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Make Markdown tables and SVG charts of saved results.

    Example: graft report probe.json numerics.json --out report
    """
    made = graft.report(files, out, force=force)
    if as_json:
        output.print_json(made)
        return
    output.block(made.markdown.rstrip())
    output.note(f"Wrote {', '.join(map(str, [made.page, *made.charts]))}")
