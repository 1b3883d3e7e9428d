"""The reports of probe, identity and numerics, as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gguf_graft as graft
from gguf_graft.cli import output

if TYPE_CHECKING:
    from gguf_graft.measure.bindings.bits import BitDifference
    from gguf_graft.measure.identity.comparison import Comparison, Difference
    from gguf_graft.measure.identity.resuming import Resumption
    from gguf_graft.measure.identity.saved_runs import SaveReport
    from gguf_graft.measure.identity.scored import Divergence
    from gguf_graft.measure.probe.depth import DepthResult, DepthTiming
    from gguf_graft.measure.probe.speed import PromptResult, Timing
    from gguf_graft.results.subject import Setup


def show_probe(report: graft.ProbeReport) -> None:
    show_setup(report.setup)
    rows = [["prompt", "mode", "tok/s", "min to max", "first token", "tokens", "accepted", "speed"]]
    if report.depths:
        rows = [["depth", *rows[0][1:4], "prefill tok/s", *rows[0][4:]]]
    results: list[PromptResult | DepthResult] = [*report.prompts, *report.depths]
    for result in results:
        name = result.name.removeprefix("depth ")
        if result.plain:
            rows.append([name, report.modes[0], *_timing_cells(result.plain)])
        if result.drafted:
            speed = f"{result.speedup:.2f}x" if result.speedup else ""
            accepted = percent(result.drafted.acceptance)
            rows.append([name, report.modes[1], *_timing_cells(result.drafted), accepted, speed])
    output.table(rows, "<<>>>>>>>")
    if forced := [at.name for at in report.depths if (t := at.plain or at.drafted) and t.forced]:
        output.line(f"At {' and '.join(forced)} the model ended at once, and was made to go on.")
    if report.drafts.drafted:
        kind = "Simulated acceptance" if report.simulated else "Acceptance"
        counts = f"{report.drafts.accepted} of {report.drafts.drafted} drafts"
        output.line(f"{kind}: {percent(report.acceptance)}, {counts}.")
    elif report.passed and not any(result.drafted for result in results):
        output.line("Not drafting: these are plain figures.")
    elif report.passed:
        output.line("The server chose to draft nothing, so there is no speed-up.")


def show_identity(report: graft.IdentityReport) -> None:
    show_setup(report.setup)
    output.line(
        f"{report.prompts} prompts of up to {report.longest_prompt} tokens, greedy and seeded: "
        f"{report.cases} replies, {report.tokens} tokens a run."
    )
    _show_comparisons([report.control, *report.drafted])
    if report.first_difference:
        _show_difference(report.first_difference)
    for run in report.resumed:
        output.line(f"Resumed against cold, {run.name}: {_resumption(run)}.")
    if together := report.together:
        total = together.identical + len(together.differences)
        counts = f"{together.identical} of {total} identical{_first_of(together.differences)}"
        output.line(f"{together.slots} clients at once against one: {counts}.")
    if report.passed:
        output.line("Identical: drafting changed no token.")


def show_saved(report: SaveReport) -> None:
    _show_comparisons([report.control])
    side = "drafted" if report.control.drafts.drafted else "plain"
    output.line(f"Saved {report.cases} {side} replies in {report.saved}.")
    if not report.failures:
        output.note("Next, on the other server: graft identity URL --compare FILE")


def show_numerics(report: graft.NumericsReport) -> None:
    show_setup(report.setup)
    compared = ["rows differing", "bits", "largest", "after rollback"]
    rows: list[list[object]] = [["depth", "width", *compared, "ms", "cost", "drafting"]]
    for result in report.results:
        batch = result.batch
        differences = [_rows(batch), batch.differing_bits, f"{batch.max_difference:.2g}"]
        drafting = f"{result.drafting_cost:.2f}" if result.drafting_cost else "-"
        speed = [f"{result.ms:.2f}", f"{result.cost:.2f}", drafting]
        rows.append([result.depth, result.width, *differences, _rows(result.rollback), *speed])
    output.table(rows, ">" * len(rows[0]))
    if any(result.width > 1 and not result.rollback for result in report.results):
        output.line("Rollback was not checked: this model's state cannot be rolled back.")
    if report.passed:
        output.line("Identical: every width gives the bits of single steps.")


def show_setup(setup: Setup | None) -> None:
    if setup:
        mode = "requested" if setup.invariant else "off"
        output.line(f"Build: {setup.build}. Running on: {', '.join(setup.devices)}.")
        output.line(f"Cache: {setup.cache_type}. Invariant mode: {mode}.")
        if setup.drafter:
            output.line(f"Drafter: {setup.drafter.location} ({setup.drafter.kind}).")


def _timing_cells(timing: Timing | DepthTiming) -> list[str]:
    from gguf_graft.measure.probe.depth import DepthTiming

    rate = timing.tokens_per_second
    cells = [f"{rate.median:.1f}", f"{rate.min:.1f} to {rate.max:.1f}"] if rate else ["-", "-"]
    if isinstance(timing, DepthTiming):
        cells += [f"{timing.prefill_tokens_per_second:.1f}", f"{timing.first_token_ms:.0f} ms"]
    else:
        cells.append(f"{timing.first_token_ms.median:.0f} ms" if timing.first_token_ms else "-")
    return [*cells, str(min(sample.drafts.generated for sample in timing.samples))]


def _show_comparisons(runs: list[Comparison]) -> None:
    rows: list[list[object]] = [["run", "identical", "different", "empty", "drafts", "accepted"]]
    for run in runs:
        counts = [run.identical, len(run.differences), len(run.empty), run.drafts.drafted]
        rows.append([run.name, *counts, percent(run.acceptance)])
    output.table(rows, "<>>>>>")


def _resumption(run: Resumption) -> str:
    if not run.reused_tokens:
        return "not checked, since nothing was reused"
    total = run.identical + len(run.differences)
    text = f"{run.identical} of {total} identical, with {run.reused_tokens} tokens reused"
    return text + _first_of(run.differences)


def _first_of(differences: list[Divergence]) -> str:
    if not differences:
        return ""
    first = differences[0]
    what = "other text" if first.text_differs else "the same text"
    return f"; {first.case} differs from token {first.position + 1} on, with {what}"


def _show_difference(found: Difference) -> None:
    output.line(f"First difference, in {found.run}: token {found.position + 1} of {found.case}")
    rows = [["  question", found.question]]
    plain, other = (
        "the reply ends" if token is None else f"id {token}"
        for token in (found.plain_token, found.other_token)
    )
    if margin := found.margin:
        rows.append(["  after", repr(margin.context)])
        plain += f" {margin.plain_text!r}, probability {margin.plain_probability:.4f}"
        other += f" {margin.other_text!r}, probability {margin.other_probability:.4f}"
        size = f"{margin.logits:+.4g} logits for the plain token, replayed in single steps"
        if found.seed is not None:
            size += "; when sampling, the draw decides too"
    else:
        size = f"unknown: {found.no_margin_because}"
    output.table([*rows, ["  plain", plain], [f"  {found.run}", other], ["  margin", size]])


def _rows(found: BitDifference | None) -> str:
    return f"{found.differing_rows} of {found.rows}" if found else "-"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
