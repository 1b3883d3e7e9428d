"""The `graft.*` keys: where a head came from, and what a strip needs to give back its trunk."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.fields import Field, Metadata, ValueType
from gguf_graft.format.header import Header, parse
from gguf_graft.storage import Model
from gguf_graft.storage.layout import Margins

FORMAT_VERSION = 2
HEAD_VERSION = 1  # format 2 changed only grafted models

PREFIX = "graft."
DONOR_NAME = "graft.donor.name"
DONOR_SIZE = "graft.donor.size"
HEAD_BLOCKS = "graft.head_blocks"
HEAD_TENSOR_COUNT = "graft.head_tensor_count"
TOOL = "graft.tool"
# The rest are not in the published layout.
VERSION = "graft.format_version"
VOCABULARY_SIZE = "graft.donor.vocab_size"
TOKEN_CHECKSUMS = "graft.donor.token_checksums"
TRUNK_LAYOUT = "graft.trunk.layout"
TRUNK_SHA256 = "graft.trunk.sha256"
TRAINING = "graft.training"
# Since format 2.
TRUNK_KEYS = "graft.trunk.keys"
TYPES = "graft.types_checksum"
HEAD_SHA256 = "graft.head.sha256"

PUBLISHED_EXTRACT = "bonsai2-mtp extract_head 1"
PUBLISHED_MERGE = "bonsai2-mtp merge 1"


def tool(command: str, version: int = HEAD_VERSION) -> str:
    """Without the package's version, so that an upgrade does not change a file's hash."""
    return f"gguf-graft {command} {version}"


def version_field(model: Model, version: int = HEAD_VERSION) -> Field:
    return Field.of(VERSION, ValueType.UINT32, version, model.order)


def check_version(model: Model) -> None:
    version = model.metadata.integer(VERSION) or FORMAT_VERSION
    if version > FORMAT_VERSION:
        raise InputError(
            f"{model.label} has graft format {version}; this graft knows up to {FORMAT_VERSION}",
            "Upgrade graft.",
        )


def training_fields(model: Model) -> list[Field]:
    """How the head was trained, which goes wherever the head does."""
    return [model.metadata[TRAINING]] if TRAINING in model.metadata else []


def stale_hash(model: Model) -> list[Finding]:
    """The warning that a changed copy of a grafted model needs."""
    if TRUNK_SHA256 not in model.metadata:
        return []
    message = "this changes a grafted trunk: `strip --verify` will fail until the change is undone"
    if TRUNK_KEYS in model.metadata:
        message += f", and {TRUNK_KEYS} still holds the old values, to prove the tensors by"
    return [Finding("warning", "trunk-changed", TRUNK_SHA256, message)]


@dataclass(frozen=True)
class TrunkFile:
    """One file of a trunk. The trailers of all of them, in order, end the merged file."""

    tensors: int
    header: Header | None = None  # a later shard's own version and keys
    lead: bytes = b""
    short: int = 0
    trailer: int = 0


@dataclass(frozen=True)
class TrunkLayout:
    """What merely removing the head would not give back."""

    files: Sequence[TrunkFile]
    fields: Sequence[tuple[int, Field]] = ()  # the trunk's, with their places among its keys

    @classmethod
    def of(cls, trunk: Model, margins: Sequence[Margins], stripped: Metadata) -> TrunkLayout:
        """`stripped` is the metadata that a strip would arrive at without help."""
        files = [
            TrunkFile(
                len(shard.tensors),
                Header(shard.header.version, trunk.order, shard.header.metadata, ()) if i else None,
                margin.lead,
                margin.short,
                margin.trailer.size if margin.trailer else 0,
            )
            for i, (shard, margin) in enumerate(zip(trunk.shards, margins, strict=True))
        ]
        original = enumerate(trunk.shards[0].header.metadata.values())
        return cls(files, [(i, field) for i, field in original if stripped.get(field.key) != field])

    @property
    def has_plain_file(self) -> bool:
        return list(self.files) == [TrunkFile(self.files[0].tensors)]

    @property
    def is_plain(self) -> bool:
        return not self.fields and self.has_plain_file

    def restore(self, stripped: Metadata) -> Metadata:
        fields = list(stripped.without(*(field.key for _, field in self.fields)).values())
        for place, field in self.fields:
            fields.insert(place, field)
        return Metadata(fields)

    def encode(self) -> str:
        """JSON without its defaults; keys are held as the hex of a GGUF header with no tensors."""
        files = []
        for file in self.files:
            header = file.header.encode().hex() if file.header else ""
            extras = {
                "header": header,
                "lead": file.lead.hex(),
                "short": file.short,
                "trailer": file.trailer,
            }
            files.append({"tensors": file.tensors} | {k: v for k, v in extras.items() if v})
        record: dict[str, object] = {"files": files}
        if self.fields:
            places, fields = zip(*self.fields, strict=True)
            keys = Header(3, fields[0].order, Metadata(fields), ())
            record |= {"keys": keys.encode().hex(), "places": places}
        return json.dumps(record, separators=(",", ":"))

    @classmethod
    def read(cls, model: Model) -> TrunkLayout | None:
        """The layout that a merge recorded in `model`, if any."""
        if TRUNK_LAYOUT not in model.metadata:
            return None

        def count(value: Any) -> int:
            if not isinstance(value, int) or not 0 <= value < 2**63:
                raise ValueError(value)
            return value

        def header(text: str) -> Header:
            found = parse(bytes.fromhex(text))
            if found.order != model.order:
                raise ValueError(found.order)
            return found

        try:
            record = json.loads(model.metadata.string(TRUNK_LAYOUT) or "")
            files = [
                TrunkFile(
                    count(file["tensors"]),
                    header(file["header"]) if index else None,
                    bytes.fromhex(file.get("lead", "")),
                    count(file.get("short", 0)),
                    count(file.get("trailer", 0)),
                )
                for index, file in enumerate(record["files"])
            ]
            fields = header(record["keys"]).metadata.values() if "keys" in record else ()
            saved = list(zip(map(count, record.get("places", ())), fields, strict=True))
            if not files:
                raise ValueError(files)
        except (ValueError, TypeError, KeyError, RecursionError, InputError):
            raise InputError(
                f"{model.label}: {TRUNK_LAYOUT} is damaged",
                f"Remove it with `graft edit --delete {TRUNK_LAYOUT}`, and strip the result.",
            ) from None
        return cls(files, saved)
