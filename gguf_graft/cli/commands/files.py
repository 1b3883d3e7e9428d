"""`graft inspect`, `diff`, `edit` and `repack`."""

from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.render import files as render
from gguf_graft.errors import InputError

Input = Annotated[str, typer.Argument(metavar="IN", help=f"The model. {output.INPUT_HELP}")]
Output = Annotated[str, typer.Argument(metavar="OUT", help="The file to write.")]


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help=f"The model. {output.INPUT_HELP}")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    keys: Annotated[bool, typer.Option("--keys", help="List every key.")] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Show a model's architecture, sizes by type, head, rotation and provenance.

    Example: graft inspect model.gguf --tensors
    """
    report = graft.inspect(file, tensors=tensors)
    if as_json:
        output.print_json(report)
    else:
        render.show_model(report, keys)


def diff(
    a: Annotated[
        str, typer.Argument(metavar="A", help=f"The model to measure from. {output.INPUT_HELP}")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The model to compare with it.")],
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Keep to matching tensors, as 'blk.0.*'. May be repeated."
        ),
    ] = None,
    headers_only: Annotated[bool, typer.Option("--headers-only", help="Read no weights.")] = False,
    as_json: output.JsonOption = False,
) -> None:
    """List the keys and tensors that differ, and how far the weights moved. Exit 1 if any do.

    Example: graft diff base.gguf finetune.gguf
    """
    from gguf_graft.host.cache import home

    with output.progress("Comparing", in_bytes=True) as progress:
        report = graft.diff(
            a,
            b,
            only=only or (),
            headers_only=headers_only,
            resume_dir=home() / "diffs",
            progress=progress,
        )
    if as_json:
        output.print_json(report)
    else:
        render.show_diff(report)
    if report.different:
        raise typer.Exit(1)


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{option} {text} has no '='", f"Write {option} {text}=...")
        if key in pairs:
            raise InputError(f"{key} is named more than once", "Set or delete each key once.")
        pairs[key] = value
    return pairs


def edit(
    model: Input,
    out: Output,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Set a key, keeping its stored type. KEY:TYPE=VALUE gives another.",
        ),
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("--set-file", metavar="KEY=PATH", help="Set a key to the content of a file."),
    ] = None,
    delete: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Remove a key.")] = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Set or delete keys, leaving the tensors' bytes alone. Each option may be repeated.

    Example: graft edit in.gguf out.gguf --set-file tokenizer.chat_template=chat.jinja
    """
    with output.progress("Writing", in_bytes=True) as progress:
        report = graft.edit(
            model,
            out,
            values=_pairs("--set", values),
            files=_pairs("--set-file", files),
            delete=delete or (),
            force=force,
            progress=progress,
        )
    if as_json:
        output.print_json(report)
        return
    output.findings(report.findings)
    render.show_keys(report.keys)
    output.line(
        f"Wrote {report.output} ({output.size(report.size)}), keys changed: {len(report.keys)}"
    )


def repack(
    model: Input,
    out: Output,
    to: Annotated[
        str, typer.Option(metavar="PTQ1_0|PQ2_0|Q2_0", help="Unpatched llama.cpp runs Q2_0.")
    ],
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Convert between the ternary types without changing a weight.

    Example: graft repack bonsai-PTQ1_0.gguf bonsai-Q2_0.gguf --to Q2_0
    """
    with output.progress("Repacking", in_bytes=True) as progress:
        report = graft.repack(model, out, to=to, force=force, progress=progress)
    if as_json:
        output.print_json(report)
        return
    output.findings(report.findings)
    sizes = f"{output.size(report.size)}, from {output.size(report.input_size)}"
    output.line(
        f"Wrote {report.output} ({sizes}): "
        f"{report.converted} tensors became {report.type}, with every weight unchanged"
    )
