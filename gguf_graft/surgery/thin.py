"""Take from a grafted model the head file which, merged into the trunk, gives that model again."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.format.fields import Field, Metadata, Scalar
from gguf_graft.format.types import FILE_TYPE_KEY
from gguf_graft.progress import Progress
from gguf_graft.storage import Model, open_model
from gguf_graft.storage.layout import Layout, rewrite
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.writer import Target, sha256_of
from gguf_graft.surgery import draft_vocabulary, provenance, rotation, seal
from gguf_graft.surgery.assignments import assigned
from gguf_graft.surgery.edit import edit
from gguf_graft.surgery.extract import extract
from gguf_graft.surgery.merge import plan_again, planned_model
from gguf_graft.surgery.strip import plan_strip

_HINT = (
    "--thin takes what `graft merge` made of a trunk in one file, with any later `graft edit` of "
    "small keys. `graft strip --verify` says what has changed."
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_OF_THE_TRUNK = (provenance.DONOR_SIZE, FILE_TYPE_KEY, "general.quantized_by")


@dataclass(frozen=True)
class Parts:
    head: Path
    reference_layout: bool
    trunk_size: int
    trunk_sha256: str
    model_sha256: str
    graft_format: int
    merged_size: int
    merged_sha256: str
    """These two are of what the merge gives, before any edit."""
    values: dict[str, Scalar]
    delete: list[str]
    """The edit that follows the merge, as `edit` takes it."""


def _leave_out(path: Path, names: Container[str]) -> Path:
    head, smaller = open_model(path), path.with_stem(f"{path.stem}-smaller")
    kept = {name: tensor for name, tensor in head.tensors.items() if name not in names}
    layout = Layout(head.version, head.order, head.alignment)
    for tensor in kept.values():
        layout.add(tensor)
    plan = layout.plan(rotation.restricted(head.metadata, kept))
    Target.of(smaller, head.sources, force=False).write(plan)
    return smaller.replace(path)


def _as_option(field: Field) -> tuple[str, Scalar]:
    value = field.value
    return f"{field.key}:{field.type_name}", json.dumps(value) if isinstance(value, list) else value


def _edit(before: Metadata, model: Model) -> tuple[dict[str, Scalar], list[str], Metadata]:
    """The values to set and the keys to delete to reach the model's, and what that gives."""
    now = model.metadata
    changed = [field for key, field in now.items() if before.get(key) != field]
    for field in changed:
        if field.value == "" or _SURROGATE.search(str(field.value)):
            raise InputError(f"a recipe cannot hold the edited value of {field.key}", _HINT)
    values, delete = dict(map(_as_option, changed)), [key for key in before if key not in now]
    fields = [assigned(key, value, before, model.order, False) for key, value in values.items()]
    return values, delete, before.without(*delete).updated(*fields)


def take_apart(model: Model, scratch: Path, progress: Progress | None = None) -> Parts:
    """Write the head under `scratch`, and prove by hash that a recipe brings `model` back."""
    donor = model.metadata.string(provenance.DONOR_NAME)
    if not (donor and model.head.blocks):
        raise InputError(f"{model.label} has no grafted head to ship by itself", _HINT)
    original = seal.original_keys(model)
    if original and (lost := seal.lost_keys(original)):
        raise InputError(f"a recipe cannot undo the edit of {lost[0]} in {model.label}", _HINT)
    trunk, *more = plan_strip(model, original)
    if more or len(model.shards) > 1:
        raise InputError(f"{model.label} or its trunk is split into shards", _HINT)
    raw = extract(model.label, scratch / "extracted.gguf", embed_tokens=False).output
    if spare := draft_vocabulary.spare_tensors(model):
        raw = _leave_out(raw, spare)
    stale = [key for key in _OF_THE_TRUNK if key in open_model(raw).metadata]
    head = edit(raw, scratch / "head.gguf", values={provenance.DONOR_NAME: donor}, delete=stale)
    raw.unlink()

    published = model.metadata.string(provenance.TOOL) == provenance.PUBLISHED_MERGE
    version = model.metadata.integer(provenance.VERSION) or 1
    bare = planned_model([trunk], model)
    again = plan_again(model, bare, open_model(head.output), None if published else version)
    merged = planned_model([again], model)
    values, delete, keys = _edit(merged.metadata, model)
    edited = [rewrite(merged, keys)] if values or delete else []
    itself = Plan([Span(model.sources[0], 0, model.size)])
    trunk_sha256, model_sha256, *rebuilt = sha256_of([trunk, itself, again, *edited], progress)
    recorded = model.metadata.strings(provenance.TRUNK_SHA256)
    is_rebuilt = rebuilt[-1] == model_sha256 and not seal.head_findings(model)
    if not is_rebuilt or list(recorded) not in ([], [trunk_sha256]):
        message = f"no merge would give {model.label} again: it has changed since its own"
        raise InputError(message, _HINT)
    sizes = trunk.size, trunk_sha256, model_sha256, version, again.size, rebuilt[0]
    return Parts(head.output, published, *sizes, values, delete)
