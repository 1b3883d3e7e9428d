"""Each command's result as rows in plain words, with the figure that people want first."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gguf_graft.results.files import OTHER_SHAPE, Figure, Result
from gguf_graft.results.markdown import escaped, number
from gguf_graft.results.speedups import is_loss, speedup_of, times, typical

Row = dict[str, str]
"""Cells by their headings, both in Markdown. A cell with nothing to say is empty."""


def verdict(passed: bool | None) -> Row:
    return {"Verdict": "" if passed is None else "passed" if passed else "**FAILED**"}


def figures_row(result: Result) -> Row:
    named = ((f"{f.name} ({f.unit})" if f.unit else f.name, f) for f in result.figures)
    return {escaped(name[:1].upper() + name[1:]): _figure(figure) for name, figure in named}


def rows_of(result: Result) -> list[Row]:
    """From its report, which older results have too; or else from its figures."""
    rows = [figures_row(result)]
    with suppress(*OTHER_SHAPE):
        rows = read(result) if (read := KINDS[result.kind].rows) else rows
    if result.passed is not False and is_loss(speedup_of(result)):
        return [row | {"Verdict": "**slower with drafting**"} for row in rows]
    return [row | verdict(result.passed) for row in rows]


def _figure(figure: Figure) -> str:
    shown = number(figure.value)
    if figure.error is not None:
        shown += f" (standard error {number(float(f'{figure.error:.2g}'))})"
    if figure.target:
        shown += f" ({'met' if figure.met else '**missed**'}: {escaped(figure.target)})"
    return shown


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _rate(*timings: Any) -> str:
    spreads = (timing["tokens_per_second"] for timing in timings if timing)
    rate = typical(spread["median"] for spread in spreads if spread)
    return number(rate) if rate else ""


def _probe(result: Result) -> list[Row]:
    data, speedup = result.data, speedup_of(result)
    cases = {case["name"]: case for case in data["prompts"]}
    cases |= {f"depth {case['depth']:,}": case for case in data.get("depths", [])}
    each = [
        f"{escaped(n)} {times(case['speedup'])}" for n, case in cases.items() if case["speedup"]
    ]
    return [
        {
            "Speed-up": f"**{times(speedup)}**" if speedup else "",
            "Plain, tokens a second": _rate(*(case["plain"] for case in cases.values())),
            "Drafting, tokens a second": _rate(*(case["drafted"] for case in cases.values())),
            "Drafts accepted": _share(data["acceptance"]),
            "Speed-up of each": ", ".join(each) if len(each) > 1 else "",
            "Measured on": escaped(
                hardware.summary if (hardware := result.subject.hardware) else ""
            ),
        }
    ]


def _tune(result: Result) -> list[Row]:
    data = result.data
    best = next(trial for trial in data["trials"] if trial["drafting"] == data["best"])
    return [
        {
            "Speed-up": f"**{times(data['speedup'])}**",
            "Best way": escaped(best["name"]),
            "Plain, tokens a second": _rate(data["trials"][0]),
            "Best, tokens a second": _rate(best),
            "Drafts accepted": _share(best["acceptance"]),
        }
    ]


def _identity(result: Result) -> list[Row]:
    runs = result.data["drafted"]
    same, total = sum(run["identical"] for run in runs), result.data["cases"] * len(runs)
    return [
        {
            "Replies unchanged": f"**{same:,} of {total:,}**",
            "Tokens compared": f"{result.data['tokens'] * len(runs):,}",
            "Draft lengths": escaped(", ".join(str(run["draft"]) for run in runs if run["draft"])),
        }
    ]


def _eval(result: Result) -> list[Row]:
    data = result.data
    rows: list[Row] = []
    for score in [data["total"], *data["categories"]]:
        faults = {name: score[name] for name in ("cut_off", "empty", "unreadable") if score[name]}
        rows.append(
            {
                "Right": f"**{score['accuracy']:.1%}**",
                "95% interval": "{:.1%} to {:.1%}".format(*score["interval"]),
                "Test": escaped(f"{data['tasks']}, {score['name']}" if rows else data["tasks"]),
                "Problems": f"{score['problems']:,}"
                + ("" if rows else f" of {data['problems_in_file']:,}"),
                "Answers": f"{score['answers']:,}"
                + "".join(f", {n:,} {name.replace('_', ' ')}" for name, n in faults.items()),
                "Token limit": f"{data['sampling']['tokens']:,}",
            }
        )
    if pair := data["against"]:
        chance = "unlikely to be chance" if pair["p_value"] < 0.05 else "could be chance"
        points = f"{100 * pair['difference']:+.1f} points"
        rows[0]["Against another run"] = f"{points} on {escaped(pair['other'])}; {chance}"
    return rows


def _audit(result: Result) -> list[Row]:
    total, parts = result.data["total"], result.data["parts"]
    return [
        {
            "Parameters": f"**{total['parameters']:,}**",
            "Bits a weight": f"{total['bits_per_weight']:.2f}",
            "Of those": ", ".join(f"{escaped(p['name'])} {p['parameters']:,}" for p in parts),
        }
    ]


@dataclass(frozen=True)
class Kind:
    title: str
    meaning: str
    rows: Callable[[Result], list[Row]] | None = None
    """None if its figures will do. Fidelity has a module of its own."""


KINDS = {
    "probe": Kind(
        "Speed",
        "The speed-up is the rate of writing with drafting over the rate without, averaged over "
        "the prompts. Below 1, drafting is slower.",
        _probe,
    ),
    "tune": Kind("The fastest way to draft", "Each way was timed against no drafting.", _tune),
    "identity": Kind(
        "Does drafting change the replies?",
        "The same prompts were answered with drafting and without, and compared token by token.",
        _identity,
    ),
    "fidelity": Kind(
        "Closeness to the original",
        "KL divergence is how far a file's predictions lie from the reference's: 0 is the same, "
        "and lower is better. Top-1 agreement is how often both favour the same next token.",
    ),
    "eval": Kind(
        "Problems solved",
        "Answers that are cut off, empty or unreadable count as wrong. With few problems, the "
        "interval is wide.",
        _eval,
    ),
    "check": Kind("Server checks", "Whether the server does what chat clients expect of it."),
    "numerics": Kind(
        "Does the batch size change the numbers?",
        "The same tokens were decoded in batches of several widths, and compared bit by bit.",
    ),
    "audit": Kind("Audit", "What the file holds, and whether it is sound.", _audit),
    "trial": Kind("Trial of the bundle", "The bundle's own launcher answered a few prompts."),
}
