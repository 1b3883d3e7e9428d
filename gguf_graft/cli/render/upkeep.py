"""The reports of fit, tune, check, doctor and builds, as text."""

from __future__ import annotations

from collections.abc import Sequence

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.render.measure import percent, show_setup


def show_fit(report: graft.FitReport) -> None:
    from gguf_graft.host.machine import mib

    budget = report.budget
    drafting = f"draft {report.draft}" if report.draft else "no drafter"
    slots = f", {report.slots} slots" * (report.slots > 1)
    output.line(f"{report.ctx:,} tokens, {report.cache_type} cache, {drafting}{slots}")
    sizes = [(part.name, part.card, part.host) for part in report.parts]
    extras = [("driver's own", budget.overhead, 0), ("margin", report.margin, 0)]
    sizes += [row for row in extras if row[1]]
    sizes.append(("total", report.needed, sum(part.host for part in report.parts)))
    rows = [("MiB", "card", "host")]
    rows += [(name, _mebibytes(card), _mebibytes(host)) for name, card, host in sizes]
    output.table(rows if budget.rules.on_card else [row[::2] for row in rows], "<>>")
    if report.fits:
        spare = mib(budget.size - report.needed)
        output.line(f"It fits, with {spare} to spare of the {mib(budget.size)} {budget.source}.")
    limit = ", all that it was trained for" if report.largest_ctx == report.trained_ctx else ""
    output.line(f"Largest context: {report.largest_ctx:,}{limit}.")
    for way in report.alternatives:
        output.line(f"  with {way.options}: {way.largest_ctx:,}")
    for doubt in report.doubts:
        output.line(f"An estimate: {doubt}.")


def show_tune(report: graft.TuneReport) -> None:
    show_setup(report.setup)
    output.line(f"Sampling: {', '.join(f'{k} {v:g}' for k, v in report.sampling.items())}.")
    rows = [["drafting", "tok/s", "min to max", "accepted", "speed", "text"]]
    for trial in report.trials:
        if rate := trial.tokens_per_second:
            speeds = [f"{rate.median:.1f}", f"{rate.min:.1f} to {rate.max:.1f}"]
            verdict = [f"{trial.speedup or 0:.2f}x", "same" if trial.identical else "differs"]
            rows.append([trial.name, *speeds, percent(trial.acceptance), *verdict])
        else:
            rows.append([trial.name, "-", "-", "-", "-", trial.error or "none"])
    output.table(rows, "<>>>><")
    if report.failures:
        return
    if report.best.draft or report.best.lookup:
        output.line(f"Fastest: {report.best.name}, at {report.speedup:.2f} times plain decoding.")
        if any(trial.drafting == report.best and not trial.identical for trial in report.trials):
            output.line("Its text differs from that of plain decoding.")
    else:
        same = " and kept the text" * any(trial.identical is False for trial in report.trials)
        output.line(
            f"Leave drafting off: none gained more than the noise, {report.noise:.0%}, "
            f"through accepted drafts{same}."
        )
    if report.simulated:
        output.line("The acceptance was simulated, so this is not remembered.")
    elif report.remembered:
        output.line("`graft serve` will do so for this model, card and build.")


def show_check(report: graft.CheckReport) -> None:
    show_setup(report.setup)
    output.table((found.name, found.status, found.evidence) for found in report.checks)
    output.line(
        f"{report.count('pass')} passed, {report.count('fail')} failed, "
        f"{report.count('not applicable')} not applicable."
    )


def show_doctor(report: graft.DoctorReport) -> None:
    rows: list[tuple[str, str, str]] = []
    for item in report.items:
        rows.append((item.health, item.subject, item.found))
        rows += [("", "", item.advice)] * bool(item.advice)
    output.table(rows)


def show_builds(builds: Sequence[graft.CachedBuild], removed: Sequence[graft.CachedBuild]) -> None:
    for build in removed:
        output.line(f"Removed {build.name}, {output.size(build.size)}.")
    if not builds:
        output.line("There are no builds. `graft build-fork` makes one.")
        return
    rows = [("name", "state", "build", "size", "made")]
    for build in builds:
        label = build.label + ("" if build.has_server else ", no server")
        rows.append((build.name, build.state, label, output.size(build.size), build.made))
    output.table(rows, "<<<><")
    output.line(f"They are in {builds[0].folder.parent}")


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f}" if size else ""
