"""The reports of audit, fidelity and eval, as text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.format.plain import jsonable

if TYPE_CHECKING:
    from gguf_graft.auditing.parameters import Count
    from gguf_graft.measure.tasks.scores import Pairing

_IDS_SHOWN = 12


def show_audit(report: graft.AuditReport) -> None:
    def row(count: Count) -> list[str]:
        bits = f"{count.bits_per_weight:.3f}" if count.bits_per_weight else "-"
        elements = f"{count.parameters:,}", f"{count.stored_elements:,}"
        return [count.name, *elements, output.size(count.size), bits]

    if report.total:
        more = f" and {len(report.files) - 1} more" * (len(report.files) > 1)
        output.line(f"{report.files[0]}{more} ({report.format})")
        headings = ["parameters", "stored elements", "size", "bits a weight"]
        parts = [["part", *headings], *map(row, [*report.parts, report.total])]
        output.table([[], *parts, [], ["type", *headings], *map(row, report.schemes), []], "<>>>>")
    if report.against:
        rows = [[r.part, f"{r.parameters:,}", f"{r.source_parameters:,}"] for r in report.against]
        output.table([["part", "parameters", "in the source"], *rows, []], "<>>")
    output.findings(report.findings, are_result=True)
    checks = ["the headers"] + ["every scale and float"] * report.scanned
    if report.verified:
        checks.append(f"{len(report.verified)} files against SHA256SUMS")
    if report.loaded:
        checks.append("that llama.cpp loads it and makes a prompt")
    if report.bundle:
        checks.append(f"the parts of a {report.bundle} bundle")
    if report.passed:
        output.line(f"No fault found. Checked: {'; '.join(checks)}.")
        for item in report.unchecked:
            output.line(f"Not checked: {item.message}.")


def show_fidelity(report: graft.FidelityReport) -> None:
    sides = {"reference": report.reference, "candidate": report.candidate}
    output.table(
        (side, Path(setup.model).name, f"{setup.cache_type} cache", setup.build, *setup.devices)
        for side, setup in sides.items()
    )
    windows = f"{len(report.by_window['kl'])} windows of {report.window}"
    output.line(f"{report.tokens:,} tokens of {report.text} were scored, in {windows}.")
    rows = [["", "value", "error by token", "by window"]]
    for name, found, unit in report.estimates():
        errors = ("-" if e is None else f"{e:.2g}" for e in (found.error, found.window_error))
        rows.append([f"{name}, {unit}" if unit else name, f"{found.value:.5g}", *errors])
    output.table([[], *rows, []], "<>>>")
    listed = f"; the {len(report.misses)} with the largest KL:" if report.misses else "."
    output.line(f"The top token differs in {report.miss_count:,} places{listed}")
    rows = [["token", "KL", "reference", "candidate", "its probability", "after"]]
    for miss in report.misses:
        tokens = repr(miss.reference_token), repr(miss.candidate_token)
        fall = f"{miss.reference_probability:.3f} to {miss.candidate_probability:.3f}"
        rows.append([str(miss.position), f"{miss.kl:.3g}", *tokens, fall, repr(miss.context[-40:])])
    output.table(rows if report.misses else [], ">>")


def show_comparison(report: graft.FidelityComparison) -> None:
    from gguf_graft.results.fidelity import Point

    points = [Point.of(jsonable(each)) for each in report.candidates]
    rows = [[point.name, *point.cells.values()] for point in points]
    output.table([["File", *points[0].cells], *rows, []], "<>>>>>")
    output.line(points[0].basis)


def show_scores(report: graft.EvalReport) -> None:
    rows: list[list[object]] = [
        ["", "problems", "accuracy", "error", "95% interval", "cut off", "empty", "unreadable"]
    ]
    for score in (*report.categories, report.total):
        error = "-" if score.error is None else f"{score.error:.1%}"
        figures = f"{score.accuracy:.1%}", error, "{:.0%} to {:.0%}".format(*score.interval)
        faults = score.cut_off, score.empty, score.unreadable
        rows.append([score.name, score.problems, *figures, *faults])
    output.table(rows, "<>>>>>>>")
    output.line(
        f"{report.total.answers} answers to {report.total.problems} of {report.problems_in_file} "
        f"problems, at a limit of {report.sampling.tokens} tokens. They are in {report.answers}."
    )
    if found := report.instructions:
        output.line(
            f"Instruction problems: {found.prompt_loose:.1%} loosely right. Single instructions: "
            f"{found.instruction_strict:.1%} strictly, {found.instruction_loose:.1%} loosely."
        )
    if report.against:
        _show_pairing(report.against, report.sampling.tokens)


def _show_pairing(pair: Pairing, tokens: int) -> None:
    error = "" if pair.error is None else f", error {100 * pair.error:.1f}"
    output.line(
        f"Against {pair.other}, on {pair.problems} shared problems: {pair.accuracy:.1%} here and "
        f"{pair.other_accuracy:.1%} there, {100 * pair.difference:+.1f} points{error}."
    )
    for side, ids in (("Better", pair.better), ("Worse", pair.worse)):
        names = ", ".join(ids[:_IDS_SHOWN]) + ", ..." * (len(ids) > _IDS_SHOWN)
        output.line(f"{side} on {len(ids)}{': ' * bool(ids)}{names}")
    verdict = "unlikely to be chance" if pair.p_value < 0.05 else "this could be chance"
    output.line(f"Sign test: p = {pair.p_value:.2g}; {verdict}.")
    if pair.other_tokens != tokens:
        output.line(f"The other run had a limit of {pair.other_tokens}; --tokens gives both one.")
