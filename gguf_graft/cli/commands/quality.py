"""`graft fidelity`, `graft eval` and `graft rescore`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import options
from gguf_graft.cli.render import quality as render
from gguf_graft.cli.saving import Saver
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError
from gguf_graft.workflows.options import Launch

Against = Annotated[
    Path | None, typer.Option(metavar="ANSWERS", help="Compare with this run, problem by problem.")
]


@options.grouped()
def fidelity(
    reference: Annotated[str, options.model_argument("REFERENCE", "The original.")],
    candidates: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CANDIDATE]...", help="One or more. By default, the same file."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="What all read. By default, the reference's own replies."
        ),
    ] = None,
    window: Annotated[
        int, typer.Option(metavar="N", help="Tokens read at a time; the second half is scored.")
    ] = 512,
    windows: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after N.")] = None,
    batch: Annotated[int, typer.Option(metavar="N", help="1 tests the decoding kernels.")] = 512,
    misses: Annotated[int, typer.Option(metavar="N", min=0, help="List the N worst misses.")] = 20,
    cache_type: Annotated[str, typer.Option(metavar="TYPE", help="f16, q8_0 or q4_0.")] = "f16",
    candidate_cache_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Another cache type for the candidate.")
    ] = None,
    server: options.ServerPath = None,
    candidate_server: Annotated[
        str | None, typer.Option(metavar="PATH", help="Another build for the candidate.")
    ] = None,
    stock_reference: Annotated[
        bool, typer.Option("--stock-reference", help="Run the reference without graft's patches.")
    ] = False,
    reference_gpu_layers: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="For a reference larger than the card.")
    ] = None,
    invariant: options.Invariant = True,
    max_kl: Annotated[
        float | None, typer.Option(metavar="NATS", min=0, help="Fail above this mean KL.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", min=1, max=100, help="Fail below this top-1 agreement."),
    ] = None,
    *,
    saver: Saver,
) -> None:
    """Measure KL divergence, top-1 agreement and perplexity of quants, caches or builds.

    Example: graft fidelity model-F16.gguf model-Q8_0.gguf model-Q4_K_M.gguf
    """
    from gguf_graft.engine.fork import choose_build
    from gguf_graft.measure.fidelity import report as measuring

    if not (candidates or candidate_cache_type or candidate_server or stock_reference):
        raise InputError(
            "there is nothing to compare the reference with",
            "Give a CANDIDATE, --candidate-cache-type, --candidate-server or --stock-reference.",
        )
    reading = measuring.Reading(text, window, windows, batch)
    reading.encoding()
    layers = [] if reference_gpu_layers is None else ["-ngl", str(reference_gpu_layers)]
    first = graft.serve_settings(
        options.fetched(reference),
        draft=0,
        cache_type=cache_type,
        invariant=invariant,
        server_args=layers,
    )
    kind = candidate_cache_type or cache_type
    others = [
        graft.serve_settings(options.fetched(model), draft=0, cache_type=kind, invariant=invariant)
        for model in candidates or [reference]
    ]
    for each in others:
        measuring.check_vocabularies(first.model, each.model)
    with watching() as watcher:
        other = choose_build(candidate_server or server, observer=watcher)
        if stock_reference:
            build = choose_build(stock=True, observer=watcher)
        else:
            build = choose_build(server, observer=watcher) if candidate_server else other
        report = measuring.compare_fidelity(
            first,
            others,
            reading,
            build,
            candidate_build=other,
            misses=misses,
            max_kl=max_kl,
            min_agreement=min_agreement and min_agreement / 100,
            observer=watcher,
        )
    subject = partial(measuring.subject_of, first, others, other)
    if len(others) == 1:
        saver.finish("fidelity", report.candidates[0], subject, render.show_fidelity)
    else:
        saver.finish("fidelity", report, subject, render.show_comparison)


@options.grouped(mmproj=None)
def evaluate(
    target: options.Target,
    tasks: Annotated[Path, typer.Option(metavar="FILE", help="Problems, as JSON Lines or CSV.")],
    launch: Launch,
    answers: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save and resume here. (TASKS.MODEL.answers.jsonl)"),
    ] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Answers to each problem.")] = 1,
    tokens: Annotated[
        int, typer.Option(metavar="N", help="The longest answer, thinking included.")
    ] = 4096,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="Only the first N problems.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", min=0, help="By default, the server's.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", min=0, max=1)] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", min=0)] = None,
    thinking: Annotated[
        bool | None, typer.Option("--thinking/--no-thinking", help="By default, the template's.")
    ] = None,
    against: Against = None,
    *,
    saver: Saver,
) -> None:
    """Score a model on numeric, multiple-choice or instruction problems. Run it again to resume.

    Example: graft eval merged.gguf --tasks aime.jsonl --samples 4 --tokens 32768
    """
    from gguf_graft.workflows.measuring import Measuring

    if saver.result and answers and saver.result.resolve() == answers.resolve():
        raise InputError("--result and --answers name the same file", "Give each its own.")
    sampling = graft.Sampling(tokens, seed, temperature, top_p, top_k, thinking)
    exam = graft.Exam(tasks, answers, sampling, samples, limit, against)
    with watching() as watcher:
        report = Measuring(target, launch, watcher).evaluate(exam)
    saver.finish("eval", report, lambda: report.subject, render.show_scores)


@options.grouped()
def rescore(
    answers: Annotated[Path, typer.Argument(metavar="ANSWERS", help="What `graft eval` saved.")],
    tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Score as if this had been the limit.")
    ] = None,
    against: Against = None,
    *,
    saver: Saver,
) -> None:
    """Score saved answers at a lower token limit, or against another run, without a model.

    Example: graft rescore aime.q4.answers.jsonl --tokens 8192 --against aime.f16.answers.jsonl
    """
    report = graft.score_answers(answers, tokens=tokens, against=against)
    saver.finish("eval", report, lambda: report.subject, render.show_scores)
