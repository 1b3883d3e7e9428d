"""`graft convert`."""

from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.commands.files import Output
from gguf_graft.cli.options import ServerPath, located
from gguf_graft.cli.watch import watching


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="hf://OWNER/REPO or hf://OWNER/REPO@REVISION, a folder of safetensors, or a GGUF.",
        ),
    ],
    out: Output,
    kind: Annotated[
        str | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="Such as Q8_0, Q4_K_M or F16. By default a checkpoint keeps its 16 bits.",
        ),
    ] = None,
    server: ServerPath = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Make a GGUF of a checkpoint, or quantise one, with llama.cpp's own programs.

    Example: graft convert hf://HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --type Q8_0
    """
    from gguf_graft.engine.builds import open_build

    source = located(source, folders=True)
    build = open_build(server) if server else None
    with watching() as watcher:
        report = graft.convert(source, out, type=kind, build=build, force=force, observer=watcher)
    if as_json:
        output.print_json(report)
        return
    output.findings(report.findings)
    what = f"{report.name or 'a model'}, {report.architecture}, {report.type}"
    output.line(f"Wrote {report.output} ({output.size(report.size)}): {what}")
    output.line(f"  from {report.source}")
