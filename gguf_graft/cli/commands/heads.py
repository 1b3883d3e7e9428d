"""`graft extract`, `merge` and `strip`."""

from collections.abc import Sequence
from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.options import located, model_argument

_DONOR_HELP = "A donor is a GGUF with a head, or Qwen3.5-family safetensors (folder or repository)."

ReferenceLayout = Annotated[
    bool,
    typer.Option("--reference-layout", help="Write exactly the published recipe's layout."),
]


def _blocks(blocks: Sequence[int]) -> str:
    return f"block {blocks[0]}" if len(blocks) == 1 else f"blocks {blocks[0]} to {blocks[-1]}"


def extract(
    donor: Annotated[str, model_argument("DONOR", _DONOR_HELP)],
    head: Annotated[str, typer.Argument(metavar="HEAD", help="The file to write.")],
    embed_tokens: Annotated[
        bool | None,
        typer.Option(
            "--embed-tokens/--no-embed-tokens",
            help="Add a copy of the embedding table. Default: from a GGUF, not from safetensors.",
            show_default=False,
        ),
    ] = None,
    shared_head: Annotated[
        bool, typer.Option("--shared-head", help="Add a copy of the output matrix.")
    ] = False,
    sidecar: Annotated[
        bool,
        typer.Option("--sidecar", help="Write a draft model that llama-server loads with -md."),
    ] = False,
    quant: Annotated[
        str | None,
        typer.Option(metavar="Q8_0|Q4_0", help="Requantise the matrices that this makes smaller."),
    ] = None,
    reference_layout: ReferenceLayout = False,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Copy a model's MTP head into a file of its own.

    Example: graft extract hf://unsloth/Qwen3.8-27B-GGUF/Qwen3.8-27B-UD-Q4_K_M.gguf head.gguf
    """
    donor = located(donor, folders=True)
    with output.progress("Extracting", in_bytes=True) as progress:
        report = graft.extract(
            donor,
            head,
            embed_tokens=embed_tokens,
            shared_head=shared_head,
            sidecar=sidecar,
            quant=quant,
            reference_layout=reference_layout,
            force=force,
            progress=progress,
        )
    if as_json:
        output.print_json(report)
        return
    output.findings(report.findings)
    requantized = f", {report.requantized} requantised" if quant else ""
    output.line(
        f"Wrote {report.output} ({output.size(report.size)}): {report.architecture} head, "
        f"{_blocks(report.head_blocks)}, {report.tensor_count} tensors{requantized}"
    )


def merge(
    trunk: Annotated[str, model_argument("TRUNK", "The model to graft onto.")],
    head: Annotated[
        str, model_argument("HEAD", f"A head file, a sidecar or a donor. {_DONOR_HELP}")
    ],
    out: Annotated[str | None, typer.Argument(metavar="OUT", help="The file to write.")] = None,
    embed_tokens: Annotated[
        bool, typer.Option("--embed-tokens", help="Give the head the donor's embedding table.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Swap the trunk's present head.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Show the findings and the plan; exit 1 if the head does not suit."
        ),
    ] = False,
    reference_layout: ReferenceLayout = False,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Graft a head onto a model, after checking that it suits.

    Example: graft merge trunk.gguf head.gguf merged.gguf
    """
    trunk, head = located(trunk), located(head, folders=True)
    with output.progress("Merging", in_bytes=True) as progress:
        report = graft.merge(
            trunk,
            head,
            out,
            embed_tokens=embed_tokens,
            replace=replace,
            reference_layout=reference_layout,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    if as_json:
        output.print_json(report)
    else:
        _show_merge(report)
    if not report.compatible:
        raise typer.Exit(1)


def _show_merge(report: "graft.MergeReport") -> None:
    output.findings(report.findings, are_result=not report.written)
    if (plan := report.plan) is None:
        output.line("The head does not suit this trunk.")
        return
    verb = "Wrote" if report.written else "Would write"
    output.line(f"{verb} {report.output or 'a file'} ({output.size(plan.size)})")
    trunk = f"{plan.trunk_tensor_count} tensors, {output.size(plan.trunk_size)}, unchanged"
    head = f"{plan.head_tensor_count} tensors, {output.size(plan.head_size)}"
    rows = [
        ("trunk", trunk),
        ("head", f"{head}, as {_blocks(plan.head_blocks)}"),
        ("embeddings", "the head's own" if plan.embed_tokens else "shared with the trunk"),
        ("donor", report.donor),
    ]
    rows += [("sets", key) for key in plan.changed_keys if not report.written]
    rows += [("download", output.size(plan.download_size))] * bool(plan.download_size)
    rows += [("trunk sha256", digest) for digest in report.trunk_sha256]
    output.table(("", *row) for row in rows)


def strip(
    merged: Annotated[str, model_argument("MERGED", "A model with a head.")],
    out: Annotated[
        str | None,
        typer.Argument(metavar="OUT", help="The file to write. Without it, only verify."),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare with the hash that the merge recorded.")
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="FILE|SHA256", help="Verify against this in place of that hash."),
    ] = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Take the head off a model, and prove that the trunk comes back byte for byte.

    Example: graft strip merged.gguf --verify
    """
    merged = located(merged)
    with output.progress("Stripping" if out else "Verifying", in_bytes=True) as progress:
        report = graft.strip(
            merged, out, verify=verify, against=against, force=force, progress=progress
        )
    if as_json:
        output.print_json(report)
        return
    output.findings(report.findings)
    for file in report.files:
        subject = f"Wrote {file.output}" if file.output else "Stripped trunk"
        output.line(f"{subject} ({output.size(file.size)}), sha256 {file.sha256}")
    if report.verified:
        output.line(
            f"Verified: byte for byte the original, by comparison with {report.compared_with}"
        )
        if report.head_verified:
            output.line("The head has the hash that the merge recorded.")
    elif report.compared_with is None:
        output.line("Not verified: the file records no hash of its trunk. --against gives one.")
