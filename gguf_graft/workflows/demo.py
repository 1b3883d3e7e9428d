"""The whole recipe on Sapling, from two shipped files to a proof that drafting changed nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.engine.backends.cpu import CPU
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import build_for, choose_build
from gguf_graft.host import cache
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.identity.comparison import IdentityReport, check_identity
from gguf_graft.measure.probe.speed import ProbeReport, Workload, probe
from gguf_graft.measure.samples import ask
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.settings import serve_settings
from gguf_graft.workflows.launch import serve
from gguf_graft.workflows.recipe import RecipeRun, StepResult

QUESTION = "Write a Python function. Return True if the graph is connected."


@dataclass(frozen=True)
class ChosenBuild:
    label: str
    bin_dir: Path


@dataclass(frozen=True)
class SampleReply:
    base_url: str
    question: str
    reply: str
    drafts: Drafts


Step = StepResult | ChosenBuild | SampleReply | ProbeReport | IdentityReport


def run_demo(
    folder: Path | None = None,
    *,
    build: Build | None = None,
    cpu: bool = False,
    force: bool = False,
    observer: Observer = SILENT,
) -> Iterator[tuple[str, Step]]:
    """Give each step's name and result as it finishes. Files go to `folder`, or to the cache."""
    if folder is None:
        folder, force = cache.home() / "demo", True
    run = RecipeRun("sapling", folder, force=force, observer=observer)
    for step in run.steps():
        yield step.action, step

    if not build:
        build = build_for(CPU, observer=observer) if cpu else choose_build(observer=observer)
    yield "build", ChosenBuild(build.label, build.bin_dir)

    settings = serve_settings(run.model, recipe="sapling")
    with serve(settings, build, port=0, observer=observer) as (server, _):
        sample = ask(server.client, QUESTION, 96)
    yield "serve", SampleReply(server.base_url, QUESTION, sample.text, sample.drafts)
    yield "probe", probe(settings, build, Workload(tokens=128), observer)
    yield "identity", check_identity(settings, build, prompts=10, tokens=64, observer=observer)
