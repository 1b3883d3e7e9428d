"""Graft a head onto a trunk, whose tensors keep their bytes and offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format import ollama
from gguf_graft.format.fields import Field, Metadata, Value, ValueType
from gguf_graft.format.header import Header, TensorInfo, padded, parse
from gguf_graft.format.heads import split_name
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Model, Tensor, open_model
from gguf_graft.storage.layout import Layout, Margins
from gguf_graft.storage.model import SPLIT_PREFIX, read_shard
from gguf_graft.storage.plan import HashSlot, OutputSlot, Plan, PlannedSource
from gguf_graft.storage.writer import Target, check_space
from gguf_graft.surgery import (
    compatibility,
    draft_vocabulary,
    health,
    layers,
    provenance,
    rotation,
    seal,
    stock,
    zeros,
)
from gguf_graft.surgery.donors import open_donor
from gguf_graft.surgery.head import EMBED_TOKENS, donor_name, loadable, require_head, with_tables
from gguf_graft.surgery.provenance import TrunkLayout
from gguf_graft.surgery.strip import plan_strip

_SHA256_DIGITS = 64
_LOADER_NAME_LIMIT = 63
_LOADER_BLOCK_LIMIT = 512


@dataclass(frozen=True)
class MergePlan:
    """What a merge writes; sizes are in bytes."""

    size: int
    download_size: int
    trunk_tensor_count: int
    trunk_size: int
    head_tensor_count: int
    head_size: int
    head_blocks: Sequence[int]
    embed_tokens: bool
    changed_keys: Sequence[str]


@dataclass(frozen=True)
class MergeReport:
    output: Path | None
    written: bool
    compatible: bool
    architecture: str | None
    donor: str
    plan: MergePlan | None  # None when the head does not suit the trunk
    trunk_sha256: Sequence[str]  # as recorded in the output, one for each shard
    findings: Sequence[Finding]


def planned_model(plans: Sequence[Plan], like: Model) -> Model:
    """The model that `plans` would write, one for each shard."""
    return Model([read_shard(PlannedSource(plan, like.sources[0])) for plan in plans])


def _bare_trunk(model: Model, replacing: bool) -> tuple[Model, list[Finding]]:
    """The model without any head, and what the user should know of that."""
    if (
        model.head.blocks
        and not model.head.has_trunk
        and provenance.TRUNK_LAYOUT not in model.metadata
    ):
        message = f"{model.label} is only a head, not a trunk"
        raise InputError(message, "Give the trunk first, then the head.")
    if obstacle := ollama.obstacle(model.metadata, model.tensors):
        raise InputError(f"{model.label} cannot be a trunk: {obstacle}", ollama.WAY_OUT)
    if not model.head.blocks:
        return model, list(health.structure_findings(model))
    if not replacing:
        message = f"{model.label} already has a head"
        raise InputError(message, "Add --replace to swap it, or give the trunk first.")
    provenance.check_version(model)
    trunk = planned_model(plan_strip(model), model)
    if any(key.startswith(provenance.PREFIX) for key in model.metadata):
        return trunk, []
    message = "the model's own head is dropped, and no strip brings it back: keep the original"
    return trunk, [Finding("warning", "own-head-replaced", model.label, message)]


def _check_trunk(trunk: Model) -> None:
    depth, key = trunk.head.trunk_blocks, trunk.key(layers.BLOCK_COUNT)
    hint = "Check the file with `graft inspect`; `graft edit` can correct its keys."
    if trunk.metadata.integer(key) is None or not 0 <= depth < _LOADER_BLOCK_LIMIT:
        raise InputError(f"{trunk.label} has no usable {key}", hint)
    for name in trunk.tensors:
        block = split_name(name)[0]
        if block is not None and block >= depth:
            raise InputError(f"{trunk.label} has {name} where the head must go", hint)
    if any(shard.alignment != trunk.alignment for shard in trunk.shards):
        raise InputError(
            f"the shards of {trunk.label} differ in alignment, so a strip could not restore them",
            "Join them first: `graft edit SHARD JOINED.gguf`.",
        )


def _renumbered(tensor: Tensor, donor: Model, depth: int) -> Tensor:
    block, rest = split_name(tensor.name)
    name = f"blk.{depth + donor.head.blocks.index(block)}.{rest}"
    if len(name) > max(_LOADER_NAME_LIMIT, len(tensor.name)):
        raise InputError(f"the name {name} is too long for llama.cpp", "Use another donor.")
    return replace(tensor, name=name)


class _Graft:
    """A head that suits its trunk, and the file that the two make."""

    def __init__(self, trunk: Model, donor: Model, tensors: list[Tensor], keys: Metadata) -> None:
        depth = trunk.head.trunk_blocks
        self.trunk, self.donor = trunk, donor
        self.blocks = list(range(depth, depth + len(donor.head.blocks)))
        self.head = [_renumbered(tensor, donor, depth) for tensor in tensors]
        rotated = rotation.rotated_names(donor.metadata)
        names = [
            new.name for old, new in zip(tensors, self.head, strict=True) if old.name in rotated
        ]
        table = draft_vocabulary.missing_table(trunk, self.head)
        if table and table.is_rotated:
            names.append(table.name)
        own_keys = keys.without(prefix=provenance.PREFIX).without(prefix=SPLIT_PREFIX)
        self.keys = rotation.extended(own_keys, names)
        self.margins = [Margins.of(shard) for shard in trunk.shards]
        stripped = layers.shrunk(self.keys, depth, trunk.tensors)
        self.trunk_layout = TrunkLayout.of(trunk, self.margins, stripped)
        self.data = Layout(trunk.version, trunk.order, trunk.alignment)
        for shard in trunk.shards:
            self.data.add_run(shard.tensors, shard.data_start)
        for tensor in self.head:
            self.data.add(tensor)
        self.head_sizes = [tensor.size for tensor in self.head]
        if table:
            self.data.add_rows(table.name, table.rows)
            for scale in table.scales:
                self.data.add(scale)
            self.head_sizes += [table.rows.size, *(t.size for t in table.scales)]

    def _published_keys(self, tool: str) -> Metadata:
        rows: list[tuple[str, ValueType, Value]] = [
            (provenance.DONOR_NAME, ValueType.STRING, donor_name(self.donor)),
            (provenance.HEAD_BLOCKS, ValueType.UINT32, self.blocks),
            (provenance.HEAD_TENSOR_COUNT, ValueType.UINT32, len(self.head_sizes)),
            (provenance.TOOL, ValueType.STRING, tool),
        ]
        fields = (Field.of(*row, self.trunk.order) for row in rows)
        return self.keys.updated(*fields, *provenance.training_fields(self.donor))

    def reference_plan(self) -> Plan:
        keys = self._published_keys(provenance.PUBLISHED_MERGE)
        return self.data.plan(keys, Margins(short=self.data.final_zeros))

    @cached_property
    def rows(self) -> Sequence[TensorInfo]:
        """The output's table of tensors."""
        return parse(next(self.data.plan(self.keys).stream())).tensors

    def _seal(self, earlier: Model | None, head_sha256: str) -> list[Field]:
        order, fields = self.trunk.order, [seal.keys_field(self.trunk)]
        if earlier:  # these go with its hash, and say nothing of tensors that were converted
            kept = earlier.metadata.get(provenance.TRUNK_KEYS)
            fields = [kept] if kept and not seal.is_converted(earlier) else []
        types = seal.types_checksum(row.type_id for row in self.rows)
        fields.append(Field.of(provenance.TYPES, ValueType.UINT32, types, order))
        if all(tensor.type.known for tensor in self.head):  # or else its ends are not known
            fields.append(Field.of(provenance.HEAD_SHA256, ValueType.STRING, head_sha256, order))
        return fields

    def _head_slot(self, keys: Metadata) -> OutputSlot:
        version, order, rows = self.trunk.version, self.trunk.order, self.rows
        so_far = keys.without(provenance.TRUNK_LAYOUT, provenance.TRUNK_SHA256)
        offset = len(Header(version, order, so_far, ()).encode()) - _SHA256_DIGITS
        start = padded(len(Header(version, order, keys, rows).encode()), self.trunk.alignment)
        head = zip(rows[len(self.trunk.tensors) :], self.head_sizes, strict=True)
        by_name = sorted((row.name, start + row.offset, size) for row, size in head)
        return OutputSlot(offset, [(at, size) for _, at, size in by_name])

    def plan(self, version: int, earlier: Model | None, head_sha256: str | None = None) -> Plan:
        """What is not known, from an `earlier` graft on this trunk, is hashed as it is copied."""
        known_hashes = earlier.metadata.strings(provenance.TRUNK_SHA256) if earlier else []
        unknown = "?" * _SHA256_DIGITS
        order, sources = self.trunk.order, self.trunk.sources
        hashes = known_hashes or [unknown] * len(sources)
        keys = self._published_keys(provenance.tool("merge", version)).updated(
            provenance.version_field(self.trunk, version),
            *(self._seal(earlier, head_sha256 or unknown) if version > 1 else ()),
            Field.of(provenance.TRUNK_LAYOUT, ValueType.STRING, self.trunk_layout.encode(), order),
            Field.of(
                provenance.TRUNK_SHA256,
                ValueType.STRING,
                hashes if len(hashes) > 1 else hashes[0],
                order,
            ),
        )
        body = self.data.plan(keys)
        trailers = [margins.trailer for margins in self.margins if margins.trailer]
        parts = [*body.parts, *trailers]
        own = self._head_slot(keys) if keys.string(provenance.HEAD_SHA256) == unknown else None
        if known_hashes:
            return Plan(parts, own=own)
        # The hashes are the last key's last bytes, each after its 8-byte length.
        end = len(Header(self.trunk.version, order, keys, ()).encode())
        starts = range(end - _SHA256_DIGITS, 0, -(8 + _SHA256_DIGITS))[: len(sources)]
        slots = [HashSlot(*slot) for slot in zip(reversed(starts), sources, strict=True)]
        return Plan(parts, slots, own)

    def summary(self, plan: Plan) -> MergePlan:
        return MergePlan(
            size=plan.size,
            download_size=plan.remote_size,
            trunk_tensor_count=len(self.trunk.tensors),
            trunk_size=sum(tensor.size for tensor in self.trunk.tensors.values()),
            head_tensor_count=len(self.head_sizes),
            head_size=sum(self.head_sizes),
            head_blocks=self.blocks,
            embed_tokens=any(EMBED_TOKENS in tensor.name for tensor in self.head),
            changed_keys=[
                k for k, field in self.keys.items() if self.trunk.metadata.get(k) != field
            ],
        )


def plan_again(grafted: Model, bare: Model, head: Model, version: int | None) -> Plan:
    """The merge of `head` and `bare`, with the hashes of `grafted`. No version: as published."""
    tensors, _ = loadable(head, with_tables(head, []))
    graft = _Graft(bare, head, tensors, layers.grown(bare, head)[0])
    if version is None:
        return graft.reference_plan()
    return graft.plan(version, grafted, grafted.metadata.string(provenance.HEAD_SHA256))


def merge(
    trunk: Location,
    head: Location,
    output: Location | None = None,
    *,
    embed_tokens: bool = False,
    replace: bool = False,
    reference_layout: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    graft_format: int = provenance.FORMAT_VERSION,
) -> MergeReport:
    """Write `trunk` with the head of `head`: a head file, a sidecar or a whole donor.

    `embed_tokens` gives the head the donor's embedding table. `replace` swaps a head that the
    trunk already has. A head that does not suit raises InputError, except in a `dry_run`, which
    writes nothing and reports every finding. `graft_format` 1 gives the bytes of earlier releases.
    """
    if not 1 <= graft_format <= provenance.FORMAT_VERSION:
        hint = f"Give 1 to {provenance.FORMAT_VERSION}."
        raise InputError(f"there is no graft format {graft_format}", hint)
    if output is None and not dry_run:
        raise InputError("no output file was given", "Name it last, or add --dry-run.")
    model, donor = open_model(trunk), open_donor(head)
    inputs = [*model.sources, *donor.sources]
    target = None if output is None else Target.of(output, inputs, force)
    bare, findings = _bare_trunk(model, replace)
    require_head(donor, "Give the trunk first, then a head file or a model that has a head.")

    tensors: list[Tensor] = []
    keys = bare.metadata
    unrelated = compatibility.kinship(bare, donor)
    findings += unrelated
    if not unrelated:
        _check_trunk(bare)
        tensors, dropped = loadable(donor, with_tables(donor, [EMBED_TOKENS] * embed_tokens))
        keys, layer_findings = layers.grown(bare, donor)
        findings += compatibility.check(bare, donor, tensors) + layer_findings + dropped
        findings += [*donor.findings, *health.type_findings(bare), *health.head_findings(donor)]
        findings += [*zeros.tail_findings(model), *zeros.tail_findings(donor)]

    def report(plan: MergePlan | None, hashes: Sequence[str] = ()) -> MergeReport:
        path, suits = target.path if target else None, plan is not None
        name = donor_name(donor)
        return MergeReport(
            path, not dry_run, suits, model.architecture, name, plan, hashes, findings
        )

    if errors := [finding.message for finding in findings if finding.severity == "error"]:
        if dry_run:
            return report(None)
        raise InputError(
            f"{donor.label} does not suit {model.label}: {errors[0]}",
            "Take the head from the trunk's own base model. --dry-run lists every finding.",
        )

    graft = _Graft(bare, donor, tensors, keys)
    needs = stock.fork_needs(graft.keys, [*bare.tensors.values(), *graft.head])
    findings += stock.findings(needs, str(target.path) if target else model.label)
    # A graft's recorded hash is carried over: hashing afresh would vouch for any damage since.
    known = model.metadata.strings(provenance.TRUNK_SHA256) if bare is not model else []
    earlier = model if known else None
    plan = graft.reference_plan() if reference_layout else graft.plan(graft_format, earlier)
    if reference_layout and not graft.trunk_layout.is_plain:
        message = "the published layout cannot record all that a strip needs to restore this trunk"
        findings.append(Finding("warning", "not-reversible", model.label, message))
    if target and not dry_run:
        hashes = target.write(plan, progress).slots
        return report(graft.summary(plan), hashes or ([] if reference_layout else known))
    if target:
        check_space(target.path.parent, plan.size)
    return report(graft.summary(plan))
