"""The whole recipe on Sapling, from two shipped files to a proof that drafting changed nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf_graft import assets
from gguf_graft.errors import CheckFailed
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.identity import IdentityReport, check_identity
from gguf_graft.measure.probe import ProbeReport, Workload, ask, probe
from gguf_graft.runtime import cache
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.fork import build_fork, choose_build
from gguf_graft.runtime.observer import SILENT, Observer
from gguf_graft.runtime.recipes import Fingerprint, load_recipe
from gguf_graft.runtime.settings import serve_settings
from gguf_graft.storage.staging import check_target
from gguf_graft.surgery.extract import extract
from gguf_graft.surgery.merge import merge
from gguf_graft.surgery.strip import strip
from gguf_graft.workflows.serving import serve

QUESTION = "Write a Python function. Return True if the graph is connected."


@dataclass(frozen=True)
class CheckedFile:
    """A file that has the hash which the recipe expects."""

    path: Path
    size: int
    sha256: str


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


Step = CheckedFile | ChosenBuild | SampleReply | ProbeReport | IdentityReport


def run_demo(
    folder: Path | None = None,
    *,
    build: Build | None = None,
    cpu: bool = False,
    force: bool = False,
    observer: Observer = SILENT,
) -> Iterator[tuple[str, Step]]:
    """Give each step's name and result as it finishes. Files go to `folder`, or to the cache."""
    recipe = load_recipe("sapling")
    trunk, donor = (
        _checked((assets.RECIPES / wanted.location).resolve(), wanted)
        for wanted in (recipe.inputs["trunk"], recipe.inputs["donor"])
    )
    if folder is None:
        folder, force = cache.home() / "demo", True
    folder.mkdir(parents=True, exist_ok=True)
    head, merged = folder / "sapling-head.gguf", folder / "sapling-merged.gguf"
    check_target(merged, [], force)

    extract(donor.path, head, embed_tokens=False, reference_layout=True, force=force)
    yield "extract", _checked(head, recipe.expected["lean_head"])
    merge(trunk.path, head, merged, reference_layout=True, force=force)
    yield "merge", _checked(merged, recipe.expected["lean_merged"])
    [stripped] = strip(merged, against=trunk.sha256).files
    yield "verify", CheckedFile(trunk.path, stripped.size, stripped.sha256)

    if build is None:
        build = build_fork(cpu=True, observer=observer) if cpu else choose_build(observer=observer)
    yield "build", ChosenBuild(build.label, build.bin_dir)

    settings = serve_settings(merged, recipe=recipe.name)
    with serve(settings, build, port=0, observer=observer) as (server, _):
        sample = ask(server.client, QUESTION, 96)
    yield "serve", SampleReply(server.base_url, QUESTION, sample.text, sample.drafts)
    yield "probe", probe(settings, build, Workload(tokens=128), observer)
    yield "identity", check_identity(settings, build, tokens=64, observer=observer)


def _checked(path: Path, wanted: Fingerprint) -> CheckedFile:
    found = CheckedFile(path, path.stat().st_size, cache.sha256_of(path))
    if (found.size, found.sha256) != (wanted.size, wanted.sha256):
        raise CheckFailed(
            f"{path} has sha256 {found.sha256}, but the recipe expects {wanted.sha256}",
            "Reinstall graft; if that does not help, this is a bug worth reporting.",
        )
    return found
