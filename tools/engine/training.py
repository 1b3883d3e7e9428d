"""`graft train` on Sapling, for what tuning gains, and on the 27B's shape, for what it takes."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from gguf_graft import assets, merge
from gguf_graft.host import machine
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import questions
from gguf_graft.measure.samples import ask
from gguf_graft.progress import Observer
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.training.lesson import TrainOptions
from gguf_graft.training.run import train
from tools.engine.lab import Lab
from tools.record import Report
from tools.sapling.export import write_random

PROMPTS, SEEDS, REPLY = 100, 4, 128
ON_CPU = ("--device", "none", "--threads", "1")  # as quick, at this size
PHASES = {"1/3": "writing", "2/3": "learning", "3/3": "scoring"}


def tuning(lab: Lab, report: Report) -> None:
    head = lab.folder / "sapling-tuned.gguf"
    options = TrainOptions(tokens=8_000_000)
    done = train(
        assets.SAPLING_TRUNK, head, options, start=assets.SAPLING_DONOR, build=lab.fork, force=True
    )
    assert done
    report.add("tokens learnt from", done.tokens)
    report.add("seconds", done.seconds)
    with ThreadPoolExecutor() as pool:
        before, after = pool.map(partial(_acceptance, lab), (assets.SAPLING_DONOR, head))
    report.add("the donor's head: drafts accepted, sampling on, %", before)
    report.add("the tuned head: drafts accepted, sampling on, %", after)
    report.add("gain, points", after - before, ">= 8")


def _acceptance(lab: Lab, head: Path) -> float:
    """With the settings of Sapling's recipe: one draft, at temperature 1."""
    graft = lab.folder / f"with-{head.name}"
    merge(assets.SAPLING_TRUNK, head, graft, force=True)
    with start_server(
        serve_settings(graft, recipe="sapling", server_args=ON_CPU), lab.fork
    ) as server:
        asked = enumerate(questions()[:PROMPTS] * SEEDS, 1)
        replies = [ask(server.client, prompt, REPLY, {"seed": seed}) for seed, prompt in asked]
    return 100 * (Drafts.total(reply.drafts for reply in replies).acceptance or 0)


class _Gauge(Observer):
    """The most that the card holds in each phase, above what it held at first."""

    def __init__(self) -> None:
        self._phase = "writing"
        self.peaks: dict[str, int] = defaultdict(int)

    def progress(self, label: str, done: int = 0, total: int | None = None) -> None:
        self._phase = PHASES.get(label[:3], self._phase)

    @contextmanager
    def watching(self) -> Iterator[None]:
        idle, stop = machine.cards()[0].free, threading.Event()

        def watch() -> None:
            while not stop.wait(0.1):
                phase, used = self._phase, idle - machine.cards()[0].free
                self.peaks[phase] = max(self.peaks[phase], used)

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def footprint(lab: Lab, report: Report) -> None:
    """A new head on the default budget. Nothing else may use the card meanwhile."""
    model, gauge = lab.folder / "27b-headless.gguf", _Gauge()
    if not model.exists():
        write_random(model, "PTQ1_0")
    options = TrainOptions(tokens=20_000, epochs=2)
    with gauge.watching():
        done = train(
            model, lab.folder / "27b-head.gguf", options, build=lab.fork, force=True, observer=gauge
        )
    assert done and done.writing_speed and done.learning_speed
    report.add("the head's parameters", done.parameters)
    for phase in PHASES.values():
        report.add(f"{phase}: peak GPU memory, GB", gauge.peaks[phase] / 1e9, "<= 11")
    report.add("writing: tokens a second", done.writing_speed)
    report.add("learning: tokens a second", done.learning_speed)
