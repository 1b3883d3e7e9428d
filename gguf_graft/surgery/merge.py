"""Graft a head onto a trunk, whose tensors keep their bytes and offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.fields import Field, Metadata, Value, ValueType
from gguf_graft.format.header import Header
from gguf_graft.format.heads import split_name
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Model, Tensor, open_model
from gguf_graft.storage.layout import Layout, Margins
from gguf_graft.storage.model import SPLIT_PREFIX, read_shard
from gguf_graft.storage.plan import HashSlot, Plan, PlannedSource
from gguf_graft.storage.writer import Target, check_space
from gguf_graft.surgery import (
    compatibility,
    draft_vocabulary,
    health,
    layers,
    provenance,
    rotation,
    stock,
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


def _bare_trunk(model: Model, replacing: bool) -> tuple[Model, list[Finding]]:
    """The model without any head, and what the user should know of that."""
    if (
        model.head.blocks
        and not model.head.has_trunk
        and provenance.TRUNK_LAYOUT not in model.metadata
    ):
        message = f"{model.label} is only a head, not a trunk"
        raise InputError(message, "Give the trunk first, then the head.")
    if not model.head.blocks:
        return model, list(health.structure_findings(model))
    if not replacing:
        message = f"{model.label} already has a head"
        raise InputError(message, "Add --replace to swap it, or give the trunk first.")
    provenance.check_version(model)
    sources = [PlannedSource(plan, model.sources[0]) for plan in plan_strip(model)]
    trunk = Model([read_shard(source) for source in sources])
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

    def plan(self, known_hashes: Sequence[str]) -> Plan:
        """Without `known_hashes`, the trunk is hashed while it is copied."""
        order, sources = self.trunk.order, self.trunk.sources
        hashes = known_hashes or ["?" * _SHA256_DIGITS] * len(sources)
        keys = self._published_keys(provenance.tool("merge")).updated(
            provenance.version_field(self.trunk),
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
        if known_hashes:
            return Plan([*body.parts, *trailers])
        # The hashes are the last key's last bytes, each after its 8-byte length.
        end = len(Header(self.trunk.version, order, keys, ()).encode())
        starts = range(end - _SHA256_DIGITS, 0, -(8 + _SHA256_DIGITS))[: len(sources)]
        slots = [HashSlot(*slot) for slot in zip(reversed(starts), sources, strict=True)]
        return Plan([*body.parts, *trailers], slots)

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


def plan_again(grafted: Model, head: Model, reference_layout: bool) -> Plan:
    """What merging `head` into the trunk under `grafted` would write, without that trunk's file."""
    bare, _ = _bare_trunk(grafted, replacing=True)
    tensors, _ = loadable(head, with_tables(head, []))
    graft = _Graft(bare, head, tensors, layers.grown(bare, head)[0])
    known = grafted.metadata.strings(provenance.TRUNK_SHA256)
    return graft.reference_plan() if reference_layout else graft.plan(known)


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
) -> MergeReport:
    """Write `trunk` with the head of `head`: a head file, a sidecar or a whole donor.

    `embed_tokens` gives the head the donor's embedding table. `replace` swaps a head that the
    trunk already has. A head that does not suit raises InputError, except in a `dry_run`, which
    writes nothing and reports every finding.
    """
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
    plan = graft.reference_plan() if reference_layout else graft.plan(known)
    if reference_layout and not graft.trunk_layout.is_plain:
        message = "the published layout cannot record all that a strip needs to restore this trunk"
        findings.append(Finding("warning", "not-reversible", model.label, message))
    if target and not dry_run:
        hashes = target.write(plan, progress).slots
        return report(graft.summary(plan), hashes or ([] if reference_layout else known))
    if target:
        check_space(target.path.parent, plan.size)
    return report(graft.summary(plan))
