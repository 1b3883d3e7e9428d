"""Take from a grafted model the head file which, merged into the trunk, gives that model again."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.format.types import FILE_TYPE_KEY
from gguf_graft.progress import Progress
from gguf_graft.storage import Model, open_model
from gguf_graft.storage.layout import Layout
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.writer import Target, sha256_of
from gguf_graft.surgery import draft_vocabulary, provenance, rotation
from gguf_graft.surgery.edit import edit
from gguf_graft.surgery.extract import extract
from gguf_graft.surgery.merge import plan_again
from gguf_graft.surgery.strip import plan_strip

_HINT = "--thin takes a model as `graft merge` wrote it from a trunk in one file."
_OF_THE_TRUNK = (provenance.DONOR_SIZE, FILE_TYPE_KEY, "general.quantized_by")


@dataclass(frozen=True)
class Parts:
    head: Path
    reference_layout: bool
    trunk_size: int
    trunk_sha256: str
    model_sha256: str


def _leave_out(path: Path, names: Container[str]) -> Path:
    head, smaller = open_model(path), path.with_stem(f"{path.stem}-smaller")
    kept = {name: tensor for name, tensor in head.tensors.items() if name not in names}
    layout = Layout(head.version, head.order, head.alignment)
    for tensor in kept.values():
        layout.add(tensor)
    plan = layout.plan(rotation.restricted(head.metadata, kept))
    Target.of(smaller, head.sources, force=False).write(plan)
    return smaller.replace(path)


def take_apart(model: Model, scratch: Path, progress: Progress | None = None) -> Parts:
    """Write the head under `scratch`, and prove by hash that a merge brings `model` back."""
    donor = model.metadata.string(provenance.DONOR_NAME)
    if not (donor and model.head.blocks):
        raise InputError(f"{model.label} has no grafted head to ship by itself", _HINT)
    trunk, *more = plan_strip(model)
    if more or len(model.shards) > 1:
        raise InputError(f"{model.label} or its trunk is split into shards", _HINT)
    raw = extract(model.label, scratch / "extracted.gguf", embed_tokens=False).output
    if spare := draft_vocabulary.spare_tensors(model):
        raw = _leave_out(raw, spare)
    stale = [key for key in _OF_THE_TRUNK if key in open_model(raw).metadata]
    head = edit(raw, scratch / "head.gguf", values={provenance.DONOR_NAME: donor}, delete=stale)
    raw.unlink()

    published = model.metadata.string(provenance.TOOL) == provenance.PUBLISHED_MERGE
    again = plan_again(model, open_model(head.output), published)
    itself = Plan([Span(model.sources[0], 0, model.size)])
    trunk_sha256, model_sha256, rebuilt = sha256_of([trunk, itself, again], progress)
    recorded = model.metadata.strings(provenance.TRUNK_SHA256)
    if rebuilt != model_sha256 or list(recorded) not in ([], [trunk_sha256]):
        message = f"no merge would give {model.label} again: it has changed since its own"
        raise InputError(message, _HINT)
    return Parts(head.output, published, trunk.size, trunk_sha256, model_sha256)
