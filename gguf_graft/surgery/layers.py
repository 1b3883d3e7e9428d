"""The keys that count layers or hold one value for each: grown by a merge, shrunk by a strip."""

from __future__ import annotations

from collections.abc import Container, Sequence

from gguf_graft.findings import Finding
from gguf_graft.format.architectures import has_shared_layout
from gguf_graft.format.fields import Field, Metadata, Scalar, ValueType
from gguf_graft.format.heads import ARCHITECTURE_KEY
from gguf_graft.storage import Model
from gguf_graft.surgery import provenance, rotation

BLOCK_COUNT = "block_count"
HEAD_COUNT = "nextn_predict_layers"

# Chosen by name, never by length: `rope.dimension_sections` may have block_count entries by chance.
_WIDTHS = (
    "attention.head_count",
    "attention.head_count_kv",
    "expert_feed_forward_length",
    "feed_forward_length",
)
_RECURRENT = "attention.recurrent_layers"
_WINDOW_PATTERN = "attention.sliding_window_pattern"  # as a scalar it is a period, not a value
PER_LAYER = (
    *_WIDTHS,
    _RECURRENT,
    _WINDOW_PATTERN,
    "attention.compress_ratios",
    "expert_used_count",
    "swiglu_clamp_exp",
    "swiglu_clamp_shexp",
)


def sizes_head(suffix: str, architecture: str | None) -> bool:
    """False for a key that sizes the trunk's feed-forward, where the head has one of its own."""
    return not (has_shared_layout(architecture) and suffix.startswith(("expert_", "feed_forward")))


def _show(values: Sequence[Scalar]) -> str:
    return " or ".join(map(str, dict.fromkeys(values)))


def _head_values(donor: Model, suffix: str) -> list[Scalar] | None:
    """The donor's value for each block of its head, if it states one."""
    field, blocks = donor.metadata.get(donor.key(suffix)), donor.head.blocks
    if suffix == _RECURRENT or (
        suffix == _WINDOW_PATTERN and has_shared_layout(donor.architecture)
    ):
        return [False] * len(blocks)
    if field is None or (field.count is None and suffix == _WINDOW_PATTERN):
        return None
    if field.count is None:
        return [field.items[0]] * len(blocks)
    # Where it accepts a short array at all, the loader reads the missing entries as zero.
    return [field.items[block] if block < field.count else 0 for block in blocks]


def _grow(field: Field, suffix: str, depth: int, donor: Model) -> Field | Finding:
    """`field` with room for the donor's head after `depth` blocks, or why that cannot be."""
    wanted, theirs = _head_values(donor, suffix), donor.metadata.get(field.key)
    ours = list(field.items) * depth if field.count is None else list(field.items[:depth])
    if len(ours) < depth:
        message = f"{field.key} has {len(ours)} entries for the trunk's {depth} blocks"
        return Finding("error", "layer-array", field.key, message)
    if wanted is None:
        if field.count is None:
            return field
        message = f"the trunk has {field.key} for each block, but the head does not record its own"
        return Finding("error", "layer-array", field.key, message)
    if theirs and ours and not set(wanted) <= set(ours):
        # A head may differ from the blocks before it, but then those must match the trunk's.
        before = theirs.items[: donor.head.trunk_blocks]
        if theirs.count is None or not {*filter(None, ours)} <= set(before):
            message = f"{field.key} is {_show(ours)} in the trunk and {_show(wanted)} in the head"
            if suffix in _WIDTHS and sizes_head(suffix, donor.architecture):
                return Finding("error", "width", field.key, message)
            if field.count is None:
                return Finding("warning", "setting", field.key, message)
    if field.count is None and set(wanted) <= set(field.items):
        return field
    return field.with_value(ours + wanted)


def grown(trunk: Model, donor: Model) -> tuple[Metadata, list[Finding]]:
    """The trunk's keys as they must read with the donor's head after its blocks."""
    depth, added = trunk.head.trunk_blocks, len(donor.head.blocks)
    fields, findings = [], []
    count_key, head_key = trunk.key(BLOCK_COUNT), trunk.key(HEAD_COUNT)
    per_layer = {trunk.key(suffix): suffix for suffix in PER_LAYER}
    head_count = Field.of(head_key, ValueType.UINT32, added, trunk.order)
    for key, field in trunk.metadata.items():
        result: Field | Finding = field
        if key == count_key:
            result = field.with_value(depth + added)
        elif key == head_key:
            result = head_count
        elif key in per_layer and not (per_layer[key] == _WINDOW_PATTERN and field.count is None):
            result = _grow(field, per_layer[key], depth, donor)
        if isinstance(result, Finding):
            findings.append(result)
        fields.append(result if isinstance(result, Field) else field)
        if key == count_key and head_key not in trunk.metadata:
            fields.append(head_count)
    return Metadata(fields), findings


def shrunk(metadata: Metadata, depth: int, tensor_names: Container[str]) -> Metadata:
    """The keys of a model cut back to `depth` blocks and `tensor_names`, without its head."""
    prefix = f"{metadata.string(ARCHITECTURE_KEY)}."
    changed = [
        field.with_value(field.items[:depth])
        for suffix in PER_LAYER
        if (field := metadata.get(prefix + suffix)) and (field.count or 0) > depth
    ]
    if metadata.integer(prefix + BLOCK_COUNT) is not None:
        changed.append(metadata[prefix + BLOCK_COUNT].with_value(depth))
    plain = metadata.updated(*changed).without(prefix + HEAD_COUNT, prefix=provenance.PREFIX)
    return rotation.restricted(plain, tensor_names)
