"""What `train` is given, opened and checked before anything is built or written."""

from __future__ import annotations

import os
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.progress import Observer
from gguf_graft.serving.memory.geometry import TABLE
from gguf_graft.storage import Location, Model, open_model
from gguf_graft.storage.source import is_address
from gguf_graft.surgery.donors import open_donor
from gguf_graft.surgery.merge import merge
from gguf_graft.training import weights
from gguf_graft.training.prompting import require_template
from gguf_graft.training.shape import HeadShape


def open_trunk(location: Location) -> Model:
    if is_address(location):
        hint = "`graft convert ADDRESS model.gguf` fetches it."
        raise InputError(f"{location} is not a local file", hint)
    model = open_model(location)
    if not model.head.has_trunk:
        hint = "Give the model first, and a head to tune with --from."
        raise InputError(f"{model.label} is not a whole model", hint)
    HeadShape.of(model)
    require_template(model)
    for name in (TABLE, weights.output_name(model)):
        weights.require_decoder(model, name)
    return model


def open_start(trunk: Model, start: Location | None, observer: Observer) -> Model | None:
    """The model or head file whose head is to be tuned."""
    if start is None and not trunk.head.blocks:
        return None
    if start is None:
        observer.note(f"{trunk.label} has a head, so that is tuned; `merge --replace` swaps it")
        return trunk
    findings = merge(trunk.label, start, replace=True, dry_run=True).findings
    if errors := [finding.message for finding in findings if finding.severity == "error"]:
        hint = "Give --from a head that `graft merge` takes for this model, or leave it out."
        raise InputError(f"{start} does not suit {trunk.label}: {errors[0]}", hint)
    donor = open_donor(start)
    for finding in donor.findings:
        observer.note(finding.message)
    return donor


def work_folder(output: Path, parent: str | os.PathLike[str] | None) -> Path:
    if parent is not None and not Path(parent).is_dir():
        raise InputError(f"{parent} is not a folder", "Give --work a folder that exists.")
    return (output.parent if parent is None else Path(parent)) / f"{output.name}.training"
