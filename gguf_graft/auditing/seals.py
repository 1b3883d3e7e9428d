"""Hold a graft to the hashes that its merge recorded."""

from __future__ import annotations

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.progress import Progress
from gguf_graft.storage import Model
from gguf_graft.storage.writer import sha256_of
from gguf_graft.surgery import provenance, seal
from gguf_graft.surgery.health import not_checked
from gguf_graft.surgery.strip import find_cause, plan_strip


def _trunk(model: Model, progress: Progress | None) -> list[Finding]:
    recorded = model.metadata.strings(provenance.TRUNK_SHA256)
    if not recorded or sha256_of(plan_strip(model), progress) == recorded:
        return []
    cause = find_cause(model, seal.original_keys(model), recorded, progress)
    message = f"the trunk differs from the one that was merged: {cause.message}"
    if cause.tensors_equal:
        return [Finding("note", "trunk-edited", provenance.TRUNK_SHA256, message)]
    # Another tool's rewrite drops the odd bytes of a trunk that is not plain, and does no harm.
    layout = provenance.TrunkLayout.read(model)
    if cause.tensors_equal is False and layout and layout.has_plain_file:
        hint = "Fetch the file again, or merge it again from the original trunk."
        return [Finding("error", "trunk-changed", provenance.TRUNK_SHA256, message, hint)]
    return [not_checked("trunk", f"the trunk's weights, since {message}")]


def seal_findings(model: Model, progress: Progress | None) -> list[Finding]:
    if not (model.head.blocks and model.head.has_trunk and provenance.TOOL in model.metadata):
        return []
    try:
        provenance.check_version(model)
        found = _trunk(model, progress)
    except InputError as error:
        if type(error) is not InputError:  # the network's, not the record's
            raise
        cause = error.message.replace(model.label, "it")
        return [not_checked("graft", f"the graft's hashes, since {cause}")]
    if provenance.HEAD_SHA256 not in model.metadata:
        return [*found, not_checked("head", "the head's hash, which this graft does not record")]
    return [*found, *seal.head_findings(model, progress)]
