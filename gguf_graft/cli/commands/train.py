"""`graft train`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.options import Model, ServerPath, fetched, located, memory_size, token_count
from gguf_graft.cli.watch import watching
from gguf_graft.errors import CheckFailed

if TYPE_CHECKING:
    from gguf_graft.training.scoring import Score

_FINER = "Finer control"


def train(
    model: Model,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The head file to write.")],
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="HEAD", help="Tune this head file, or this donor's head."),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own prompts, beside those the model writes."),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", help="The most that the whole run takes, once there is a build."),
    ] = None,
    draft_vocab: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            parser=token_count,
            help="Draft only the N commonest tokens, as in 16k; 0 for all.",
        ),
    ] = None,
    quant: Annotated[
        str, typer.Option(metavar="TYPE", help="Store the head as Q8_0, Q4_0 or F16.")
    ] = "Q8_0",
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            parser=token_count,
            help="Write no more than this many tokens to learn from.",
            rich_help_panel=_FINER,
        ),
    ] = None,
    epochs: Annotated[
        float | None,
        typer.Option(metavar="N", help="Passes over them, at most.", rich_help_panel=_FINER),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="A step, as a share of the weights' size.", rich_help_panel=_FINER
        ),
    ] = None,
    vram: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=memory_size,
            help="The card's memory to use, as in 20G. By default, 10 GB where that is enough.",
            rich_help_panel=_FINER,
        ),
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Leave the card alone.", rich_help_panel=_FINER)
    ] = False,
    seed: Annotated[
        int, typer.Option(metavar="N", help="For all that is random.", rich_help_panel=_FINER)
    ] = 0,
    work: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep unfinished work here, not beside OUT.", rich_help_panel=_FINER
        ),
    ] = None,
    server: ServerPath = None,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Train a head on the model's own replies. After an interruption, the same command resumes.

    Example: graft train model.gguf head.gguf --minutes 20
    """
    from gguf_graft.engine.fork import existing_build

    options = graft.TrainOptions(
        minutes, tokens, epochs, learning_rate, draft_vocab, quant, vram, cpu, seed
    )
    start = start and located(start, folders=True)
    path = Path(fetched(model))
    with watching() as watcher:
        report = graft.train(
            path,
            out,
            options,
            start=start,
            prompts=prompts,
            work=work,
            build=existing_build(server),
            force=force,
            observer=watcher,
        )
    if report is None:
        return
    if as_json:
        output.print_json(report)
    else:
        _show(report)
    output.findings(finding for finding in report.findings if finding.code != "worse-head")
    for finding in report.findings:
        if finding.code == "worse-head":
            hint = f"{out} was written, but keep the old head, or give more --minutes."
            raise CheckFailed(finding.message, hint)
    if not as_json:
        folder = path.parent if path == Path(model) else Path()  # never one in a cache
        merged = str(folder / f"{path.stem}-mtp.gguf")
        again = ["--replace"] * report.model_has_head
        output.note(f"Next: {shlex.join(['graft', 'merge', str(path), out, merged, *again])}")


def _show(report: graft.TrainReport) -> None:
    def worth(score: Score) -> str:
        return f"{score.tokens_a_round:.2f} tokens a round, {score.acceptance or 0:.0%} accepted"

    score, runs_on = report.score, "graft's build" if report.needs_fork else "stock llama.cpp too"
    rows = [
        ("head", f"{report.output}, {output.size(report.size)}; drafts on {runs_on}"),
        ("size", f"{report.parameters:,} parameters, drafting {report.draft_vocabulary:,} tokens"),
        ("learnt", f"{report.tokens:,} tokens, {report.epochs:g} times over"),
        ("took", output.duration(report.seconds)),
        ("scored", f"{score.prompts} held-out prompts on the server, greedy, 3 drafts"),
        *([("before", worth(report.start_score))] if report.start_score else []),
        ("result", worth(score)),
    ]
    output.table(rows)
