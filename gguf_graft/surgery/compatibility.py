"""Does this head suit this trunk? An error is a certain failure; a warning costs acceptance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gguf_graft.findings import Finding
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.heads import ARCHITECTURE_KEY, split_name
from gguf_graft.storage import Model, Tensor
from gguf_graft.surgery import draft_vocabulary, layers, rotation, shared_layout, vocabulary
from gguf_graft.surgery.head import EMBED_TOKENS, SHARED_HEAD

# These decide the shapes of a head's tensors.
_WIDTHS = (
    "embedding_length",
    "attention.key_length",
    "attention.value_length",
    "attention.key_length_mla",
    "attention.value_length_mla",
    "attention.q_lora_rank",
    "attention.kv_lora_rank",
    "attention.indexer.head_count",
    "attention.indexer.key_length",
    "expert_count",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "hyper_connection.count",
    "moe_latent_size",
)
# These do not concern a head, or are checked elsewhere.
_IGNORED = (
    layers.BLOCK_COUNT,
    layers.HEAD_COUNT,
    *layers.PER_LAYER,
    "attention.indexer.types",
    "context_length",
    "full_attention_interval",
    "vocab_size",
)
_ORDERS = {"<": "little-endian", ">": "big-endian"}


def _differ(subject: str, ours: object, theirs: object) -> str:
    return f"{subject} is {ours} in the trunk and {theirs} in the head"


def kinship(trunk: Model, donor: Model) -> list[Finding]:
    """Differences beside which no other comparison means anything."""
    if trunk.order != donor.order:
        message = _differ("the byte order", _ORDERS[trunk.order], _ORDERS[donor.order])
        return [Finding("error", "byte-order", donor.label, message)]
    if trunk.architecture != donor.architecture:
        message = _differ("the architecture", trunk.architecture, donor.architecture)
        return [Finding("error", "architecture", ARCHITECTURE_KEY, message)]
    return []


def _architecture(trunk: Model, donor: Model) -> Iterator[Finding]:
    name, blocks = trunk.architecture, len(donor.head.blocks)
    rules = ARCHITECTURES.get(name or "")
    if rules is None:
        message = f"the pinned llama.cpp has no MTP graph for {name}: it will not draft with this"
        yield Finding("warning", "no-mtp-graph", ARCHITECTURE_KEY, message)
    elif blocks > 1 and not rules.several_blocks:
        message = f"llama.cpp drafts with a {name} head of one block only, and this has {blocks}"
        yield Finding("warning", "several-blocks", donor.label, message)
    if rules and rules.shadowed:
        message = (
            f"merged, a {name} head uses the trunk's {rules.shadowed}* tensors; a sidecar that has "
            "its own may have more drafts accepted when served as a separate draft model"
        )
        yield Finding("warning", "shadowed-tensors", f"{rules.shadowed}*", message)
    if trunk.head.trunk_blocks != donor.head.trunk_blocks:
        message = (
            f"the trunk has {trunk.head.trunk_blocks} blocks, "
            f"and the head's own model had {donor.head.trunk_blocks}"
        )
        yield Finding("warning", "depth", trunk.key(layers.BLOCK_COUNT), message)


def _keys(trunk: Model, donor: Model) -> Iterator[Finding]:
    prefix = trunk.key("")
    for key, ours in trunk.metadata.items():
        suffix, theirs = key.removeprefix(prefix), donor.metadata.get(key)
        if not key.startswith(prefix) or suffix in _IGNORED or theirs is None:
            continue
        if ours.raw != theirs.raw and ours.value != theirs.value:
            message = _differ(key, str(ours.value)[:80], str(theirs.value)[:80])
            if suffix in _WIDTHS and layers.sizes_head(suffix, trunk.architecture):
                yield Finding("error", "width", key, message)
            else:
                yield Finding("warning", "setting", key, message)


def _shapes(trunk: Model, tensors: Sequence[Tensor]) -> Iterator[Finding]:
    """Keys can be absent or wrong; the tensors that face the trunk cannot."""
    table = trunk.tensors.get("token_embd.weight")
    if table is None:
        return
    wanted = {f"{name}.weight": table.shape for name in (EMBED_TOKENS, SHARED_HEAD)}
    if listed := draft_vocabulary.listing(tensors):
        wanted[f"{SHARED_HEAD}.weight"] = (*table.shape[:1], listed.elements)
    wanted["nextn.enorm.weight"] = table.shape[:1]
    for tensor in tensors:
        shape = wanted.get(split_name(tensor.name)[1], tensor.shape)
        if shape != tensor.shape:
            message = f"{tensor.name} is {list(tensor.shape)}, and the trunk needs {list(shape)}"
            yield Finding("error", "shape", tensor.name, message)


def _rotation(trunk: Model, donor: Model, tensors: Sequence[Tensor]) -> Iterator[Finding]:
    rotated = rotation.rotated_names(donor.metadata)
    for tensor in tensors:
        if tensor.name not in rotated:
            continue
        ours, theirs = (rotation.basis(m.metadata, (*tensor.shape, 1)[0]) for m in (trunk, donor))
        if ours != theirs or not trunk.metadata.strings(rotation.MATRICES):
            message = f"{tensor.name} is stored rotated, in a basis that the trunk does not share"
            yield Finding("error", "rotation", tensor.name, message)
            return
    lean = not any(EMBED_TOKENS in tensor.name for tensor in tensors)
    if lean and trunk.metadata.strings(rotation.TABLES):
        message = (
            "the head shares the trunk's rotated embedding table: serve it with graft's build, or "
            "another whose draft graph applies the inverse transform"
        )
        yield Finding("note", "rotated-table", "token_embd.weight", message)


def check(trunk: Model, donor: Model, tensors: Sequence[Tensor]) -> list[Finding]:
    """Compare two models of one architecture; `tensors` are those that the merge would add."""
    return [
        *_keys(trunk, donor),
        *vocabulary.compare(vocabulary.vocabulary_of(trunk), vocabulary.vocabulary_of(donor)),
        *_shapes(trunk, tensors),
        *shared_layout.faults(trunk, tensors),
        *draft_vocabulary.faults(trunk, tensors, merging=True),
        *_rotation(trunk, donor, tensors),
        *_architecture(trunk, donor),
    ]
