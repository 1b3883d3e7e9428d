"""The fork through Vulkan, beside stock's Vulkan on Q2_0."""

from gguf_graft.measure.bindings.numerics import WIDEST, check_numerics
from gguf_graft.measure.identity.comparison import check_identity
from gguf_graft.serving.settings import serve_settings
from tools.engine.accuracy import beside_stock
from tools.engine.lab import Lab
from tools.engine.speed import batch_of_four, bench, compare, contenders
from tools.record import Report


def speed(lab: Lab, report: Report) -> None:
    options = ("-p", 512, "-n", 64, "-r", 3, "-d", "0,32768")
    found = {label: bench(build, model, *options) for label, build, model in contenders(lab)}
    compare(report, found, {"decode at 0": ">= 1.3", "prefill at 0": ">= 1"})

    settings = serve_settings(lab.full("PTQ1_0"), cache_type="q4_0")
    batch_of_four(report, settings, lab.fork, 48, "<= 1.4")


def accuracy(lab: Lab, report: Report) -> None:
    for width in (4, 8):
        beside_stock(lab, report, f"a batch of {width}", tokens=32, width=width)
    beside_stock(lab, report, "prefill", tokens=512, width=512)


def identity(lab: Lab, report: Report) -> None:
    """The control is the same build with the invariant mode off."""
    for kind, cache in (("PTQ1_0", "q4_0"), ("PQ2_0", "f16")):
        settings = serve_settings(lab.sapling_graft(kind), cache_type=cache).sized_for(64)
        found = check_identity(settings, lab.fork, drafts=[3], prompts=15, tokens=64)
        report.add(f"{kind}: drafted replies compared", found.cases)
        report.add(f"{kind}: failures of any kind", len(found.failures), "== 0")
        report.samples[kind] = [failure.message for failure in found.failures]

    sizes = {"depths": [0, 500], "tokens": WIDEST, "widths": [2, 4, 8, WIDEST]}
    for invariant, name, target in ((True, "", "== 0"), (False, ", mode off", ">= 1")):
        settings = serve_settings(lab.slice("PTQ1_0"), cache_type="q4_0", invariant=invariant)
        results = check_numerics(settings, lab.fork, **sizes).results
        differing = sum(not result.identical for result in results)
        report.add(f"27B widths{name}: widths that differ", differing, target)
