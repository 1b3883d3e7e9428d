"""What a graft of format 2 records so that a later change can be found, and told from damage."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Sequence

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.fields import Field, Metadata, ValueType
from gguf_graft.format.header import Header, parse
from gguf_graft.progress import Progress
from gguf_graft.storage import Model
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.writer import sha256_of
from gguf_graft.surgery import provenance
from gguf_graft.surgery.head import head_tensors
from gguf_graft.surgery.health import not_checked

_LARGEST_KEPT = 32 << 10  # room for a chat template, but not for a vocabulary
_STAND_IN = "graft-sha256:"


def types_checksum(type_ids: Iterable[int]) -> int:
    return zlib.crc32(",".join(map(str, sorted(type_ids))).encode())


def is_converted(model: Model) -> bool:
    """Whether tensors were given other types since the merge. Quantisers keep the old hashes."""
    found = types_checksum(tensor.type.id for tensor in model.tensors.values())
    return model.metadata.integer(provenance.TYPES) not in (None, found)


def head_findings(model: Model, progress: Progress | None = None) -> list[Finding]:
    """Hash the head, if the model records what that should give."""
    recorded = model.metadata.string(provenance.HEAD_SHA256)
    if recorded is None:
        return []
    tensors = sorted(head_tensors(model), key=lambda tensor: tensor.name)  # tools reorder them
    [found] = sha256_of([Plan(Span(t.source, t.start, t.size) for t in tensors)], progress)
    if found == recorded:
        return []
    if is_converted(model):
        return [
            not_checked("head", "the head's hash, since tensors were converted after the merge")
        ]
    message = f"the head has changed: it has sha256 {found}, but the merge recorded {recorded}"
    hint = "Fetch the file again, or put the head back with `graft merge --replace`."
    return [Finding("error", "head-changed", provenance.HEAD_SHA256, message, hint)]


def _kept(field: Field) -> Field:
    if len(field.raw) <= _LARGEST_KEPT:
        return field
    digest = _STAND_IN + hashlib.sha256(field.encode()).hexdigest()
    return Field.of(field.key, ValueType.STRING, digest, field.order)


def keys_field(trunk: Model) -> Field:
    """The trunk's keys as the hex of a header, with a hash in place of each large value."""
    keys = Metadata(map(_kept, trunk.shards[0].header.metadata.values()))
    text = Header(3, trunk.order, keys, ()).encode().hex()
    return Field.of(provenance.TRUNK_KEYS, ValueType.STRING, text, trunk.order)


def original_keys(model: Model) -> Metadata | None:
    """The trunk's keys at the merge. A large value that has changed is left as its hash."""
    try:
        kept = parse(bytes.fromhex(model.metadata.string(provenance.TRUNK_KEYS) or "")).metadata
    except (ValueError, InputError):
        return None
    now = model.metadata
    return Metadata(
        now[key] if key in now and _kept(now[key]) == field else field
        for key, field in kept.items()
    )


def lost_keys(original: Metadata) -> Sequence[str]:
    """Those of `original_keys` whose values cannot be put back."""
    return [key for key in original if (original.string(key) or "").startswith(_STAND_IN)]
