"""The fork's logits beside stock's, and how far each lies from the same weights as F32."""

from functools import partial

from gguf_graft.measure.probe.speed import Workload, probe
from gguf_graft.serving.settings import serve_settings
from tools.engine.lab import Lab, chunked_delta_net
from tools.engine.logits import Logits, logits, mean_kl, relative_error
from tools.record import Report
from tools.sapling.export import ROTATED

# batches that take the mat-vec kernels, and batches that take the kernels for prompts
PATHS = {"decode": 8, "prefill": 64}


def measure(lab: Lab, report: Report) -> None:
    sapling(lab, report, tokens=4096)
    real_widths(lab, report, tokens=256)
    acceptance(lab, report)


def sapling(lab: Lab, report: Report, tokens: int) -> None:
    for path, width in PATHS.items():
        of = partial(logits, tokens=tokens, width=width)
        exact = of(lab.stock, lab.sapling("F32"), gpu_layers=0)
        stock = {
            cache: of(lab.stock, lab.sapling("Q2_0"), cache=cache) for cache in ("f16", "q4_0")
        }
        cases = [(kind, "f16") for kind in ROTATED] + [("PTQ1_0", "q4_0")]
        for kind, cache in cases:
            found = of(lab.fork, lab.sapling(kind), cache=cache)
            name = f"Sapling {kind}, {cache} cache, {path}"
            if cache == "f16":
                error = relative_error(stock[cache], found)
                report.add(f"{name}: relative L2 from stock Q2_0", error, "<= 0.02")
            kl = report.samples[name] = {
                "fork_kl": mean_kl(exact, found),
                "stock_kl": mean_kl(exact, stock[cache]),
            }
            report.add(
                f"{name}: KL from F32, times stock's", kl["fork_kl"] / kl["stock_kl"], "<= 1.5"
            )


def beside_stock(
    lab: Lab, report: Report, path: str, tokens: int, width: int
) -> tuple[Logits, float]:
    """At the 27B's widths. Returns the logits of the F32 weights, and stock's error."""
    of = partial(logits, tokens=tokens, width=width)
    exact = of(lab.stock, lab.exact_slice(), gpu_layers=0)
    noise = relative_error(exact, of(lab.stock, lab.slice("Q2_0")))
    report.add(f"27B widths, stock Q2_0, {path}: relative L2 from F32", noise)
    for kind in ROTATED:
        error = relative_error(exact, of(lab.fork, lab.slice(kind)))
        name = f"27B widths, {kind}, {path}: that error, times stock's"
        report.add(name, error / noise, "<= 1.5")
    return exact, noise


def real_widths(lab: Lab, report: Report, tokens: int) -> None:
    for path, width in PATHS.items():
        of = partial(logits, tokens=tokens, width=width)
        exact, noise = beside_stock(lab, report, path, tokens, width)
        if path == "prefill" and lab.fork.devices():
            usual = of(lab.fork, lab.slice("PTQ1_0"))
            with chunked_delta_net():
                found = of(lab.fork, lab.slice("PTQ1_0"))
            name = "27B widths, PTQ1_0, prefill by a 3060's delta net"
            report.add(f"{name}: logits that it changes", int((found != usual).sum()), ">= 1")
            error = relative_error(exact, found)
            report.add(f"{name}: that error, times stock's", error / noise, "<= 1.5")


def acceptance(lab: Lab, report: Report) -> None:
    for kind in ("PTQ1_0", "PQ2_0"):
        settings = serve_settings(lab.sapling_graft(kind), draft=1)
        found = probe(settings, lab.fork, Workload(runs=1))
        report.add(f"Sapling {kind}, lean graft: drafts accepted", found.acceptance or 0, ">= 0.5")
