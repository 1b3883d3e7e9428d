"""`graft inspect`, `diff`, `edit` and `repack`."""

import sys
from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.options import located, model_argument
from gguf_graft.cli.render import files as render
from gguf_graft.errors import InputError
from gguf_graft.workflows.options import refuse

Input = Annotated[str, model_argument("IN")]
Output = Annotated[str, typer.Argument(metavar="OUT", help="The file to write.")]


def inspect(
    file: Annotated[str, model_argument("FILE")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    keys: Annotated[bool, typer.Option("--keys", help="List every key.")] = False,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print only this key's value, whole.")
    ] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Show a model's architecture, sizes by type, head, rotation and provenance.

    Example: graft inspect model.gguf --tensors
    """
    if key is not None:
        refuse("with --key", {"--tensors": tensors, "--keys": keys})
        _show_key(located(file), key, as_json)
        return
    report = graft.inspect(located(file), tensors=tensors)
    if as_json:
        output.print_json(report)
    else:
        render.show_model(report, keys)


def _show_key(model: str, key: str, as_json: bool) -> None:
    from gguf_graft.surgery.inspect import read_key

    field = read_key(model, key)
    value = field.value
    if as_json:
        output.print_json({"key": key, "type": field.type_name, "value": value})
    elif isinstance(value, str):  # into a file it goes as it is, for --set-file to take back
        output.text(value + "\n" * sys.stdout.isatty())
    else:
        for item in value if isinstance(value, list) else [value]:
            output.line(item)


def diff(
    a: Annotated[str, model_argument("A", "The model to measure from.")],
    b: Annotated[str, model_argument("B", "The model to compare with it.")],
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

    a, b = located(a), located(b)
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
    model = located(model)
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
    model = located(model)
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
