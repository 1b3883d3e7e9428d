"""Copy a donor's head into a small file of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.architectures import has_shared_layout
from gguf_graft.format.fields import Field, Metadata, Value, ValueType
from gguf_graft.format.header import alignment_of
from gguf_graft.format.heads import ARCHITECTURE_KEY, split_name
from gguf_graft.format.types import FILE_TYPE_KEY, FILE_TYPES
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Model, Tensor
from gguf_graft.storage.layout import Conversion, Layout, Margins, rewrite
from gguf_graft.storage.model import SPLIT_PREFIX
from gguf_graft.storage.writer import Target
from gguf_graft.surgery import health, layers, provenance, rotation, vocabulary, zeros
from gguf_graft.surgery.donors import open_donor
from gguf_graft.surgery.head import (
    EMBED_TOKENS,
    SHARED_HEAD,
    donor_name,
    head_tensors,
    require_head,
    table_obstacle,
    with_tables,
)

_PUBLISHED_WIDTHS = (
    "embedding_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "feed_forward_length",
)
# What a sidecar needs from outside the blocks in order to load and run alone.
_SIDECAR_PREFIXES = ("token_embd.", "output.", "output_norm.", "output_hc_", "rope_")


@dataclass(frozen=True)
class ExtractReport:
    output: Path
    size: int
    architecture: str | None
    donor: str
    head_blocks: Sequence[int]
    tensor_count: int
    requantized: int  # tensors
    findings: Sequence[Finding]


def _head_counts(donor: Model) -> list[Field]:
    counts = {
        layers.BLOCK_COUNT: donor.head.blocks[-1] + 1,
        layers.HEAD_COUNT: len(donor.head.blocks),
    }
    return [Field.of(donor.key(k), ValueType.UINT32, n, donor.order) for k, n in counts.items()]


def _donor_size(donor: Model) -> int:
    """As one file, so that a head is the same whether or not its donor was split."""
    recorded = donor.metadata.integer(provenance.DONOR_SIZE)
    if recorded and not donor.head.has_trunk:
        return recorded
    return rewrite(donor, donor.metadata).size if len(donor.shards) > 1 else donor.size


def _provenance(donor: Model, tool: str) -> list[Field]:
    rows: list[tuple[str, ValueType, Value]] = [
        (provenance.DONOR_NAME, ValueType.STRING, donor_name(donor)),
        (provenance.DONOR_SIZE, ValueType.UINT64, _donor_size(donor)),
        (provenance.HEAD_BLOCKS, ValueType.UINT32, donor.head.blocks),
        (provenance.TOOL, ValueType.STRING, tool),
    ]
    return [Field.of(*row, donor.order) for row in rows]


def _published_keys(donor: Model, tool: str) -> Metadata:
    suffix = " nextn head"
    name = (donor.metadata.string("general.name") or "unknown").removesuffix(suffix) + suffix
    copied = ["general.quantized_by", FILE_TYPE_KEY, *map(donor.key, _PUBLISHED_WIDTHS)]
    return Metadata(
        [
            donor.metadata[ARCHITECTURE_KEY],
            Field.of("general.type", ValueType.STRING, "mtp-head", donor.order),
            Field.of("general.name", ValueType.STRING, name, donor.order),
            *_head_counts(donor),
            *_provenance(donor, tool),
            *(donor.metadata[key] for key in copied if key in donor.metadata),
        ]
    )


def _head_keys(donor: Model, rotated: bool) -> Metadata:
    """The published keys, and all that a merge needs to check the head against a trunk."""
    keys = _published_keys(donor, provenance.tool("extract"))
    more = [f for k, f in donor.metadata.items() if k.startswith(donor.key("")) and k not in keys]
    if rotated:
        more += rotation.fields(donor.metadata.without(rotation.TABLES))
    if found := vocabulary.vocabulary_of(donor):
        more.append(Field.of(provenance.VOCABULARY_SIZE, ValueType.UINT64, found.size, donor.order))
    if found and found.checksums:
        checksums = Field.of(
            provenance.TOKEN_CHECKSUMS, ValueType.UINT32, found.checksums, donor.order
        )
        more.append(checksums)
    return keys.updated(*more, provenance.version_field(donor), *provenance.training_fields(donor))


def _sidecar_keys(donor: Model) -> Metadata:
    own = donor.metadata.without(prefix=provenance.PREFIX).without(prefix=SPLIT_PREFIX)
    origin = [*_provenance(donor, provenance.tool("extract")), *provenance.training_fields(donor)]
    return own.updated(*_head_counts(donor), *origin, provenance.version_field(donor))


def _sidecar_tensors(donor: Model) -> list[Tensor]:
    if donor.converted:
        raise InputError(
            f"a sidecar needs all the keys of a GGUF for llama.cpp, and {donor.label} is not one",
            "Leave out --sidecar and merge the head, or make a GGUF first with `graft convert`.",
        )
    if has_shared_layout(donor.architecture):
        raise InputError(
            f"llama.cpp cannot load the {donor.architecture} head of {donor.label} as a sidecar",
            "Leave out --sidecar, and merge the head.",
        )
    if "token_embd.weight" not in donor.tensors:
        message = f"a sidecar needs token_embd.weight, which {donor.label} does not have"
        raise InputError(message, "Extract it from the whole model.")
    return [
        tensor
        for name, tensor in donor.tensors.items()
        if name.startswith(_SIDECAR_PREFIXES) or split_name(name)[0] in donor.head.blocks
    ]


def _require_readable(donor: Model, embed_tokens: bool, shared_head: bool) -> None:
    tied = "output.weight" not in {*donor.tensors, *donor.unreadable}
    wanted = {
        "--embed-tokens": embed_tokens and "token_embd.weight",
        "--shared-head": shared_head and ("token_embd.weight" if tied else "output.weight"),
    }
    for option, table in wanted.items():
        if table and table in donor.unreadable:
            hint = f"Leave out {option}: the head then shares the trunk's."
            raise InputError(f"cannot copy {table}: {donor.unreadable[table]}", hint)


def _refuse_together(first: str, others: Mapping[str, object]) -> None:
    for option, given in others.items():
        if given:
            raise InputError(f"{first} cannot be combined with {option}", "Leave one of them out.")


def extract(
    donor: Location,
    output: Location,
    *,
    embed_tokens: bool | None = None,
    shared_head: bool = False,
    sidecar: bool = False,
    quant: str | None = None,
    reference_layout: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ExtractReport:
    """Write the head of `donor` to `output`, reading no more of the donor than that takes.

    `donor` is a GGUF, or a safetensors checkpoint of the Qwen3.5 family. With `embed_tokens` the
    head gets a copy of the donor's embedding table where it can use one: by default from a GGUF,
    but not from a checkpoint, whose table is unquantised and several times the head's size.
    `shared_head` adds a copy of the output matrix. A `sidecar` is a model that llama.cpp loads by
    itself as a drafter. `quant` is Q8_0 or Q4_0.
    """
    if reference_layout:
        _refuse_together("--reference-layout", {"--sidecar": sidecar, "--quant": quant})
    if sidecar:
        tables = {"--no-embed-tokens": embed_tokens is False, "--shared-head": shared_head}
        _refuse_together("--sidecar", tables)
    model = open_donor(donor)
    target = Target.of(output, model.sources, force)
    require_head(model, "Use a GGUF that kept its head; `graft inspect` shows whether one did.")
    findings = [*model.findings, *health.head_findings(model), *zeros.tail_findings(model)]

    if sidecar:
        tensors, metadata = _sidecar_tensors(model), _sidecar_keys(model)
    else:
        embed_tokens = not model.converted if embed_tokens is None else embed_tokens
        _require_readable(model, embed_tokens, shared_head)
        if embed_tokens and (obstacle := table_obstacle(model, EMBED_TOKENS)):
            embed_tokens, message = False, f"the head gets no embedding table: {obstacle}"
            findings.append(Finding("warning", "no-embedding-table", EMBED_TOKENS, message))
        tensors = with_tables(model, [EMBED_TOKENS] * embed_tokens + [SHARED_HEAD] * shared_head)
        rotated = rotation.rotated_names(model.metadata) & {t.name for t in head_tensors(model)}
        if not reference_layout:
            metadata = _head_keys(model, bool(rotated))
        elif rotated:
            message = f"{min(rotated)} is stored rotated, which the published layout cannot record"
            raise InputError(message, "Leave out --reference-layout.")
        else:
            metadata = _published_keys(model, provenance.PUBLISHED_EXTRACT)
    metadata = rotation.restricted(metadata, {tensor.name for tensor in tensors})

    conversions: Mapping[str, Conversion] = {}
    if quant:
        from gguf_graft.surgery.requantize import requantized

        conversions, notes = requantized(model, tensors, quant)
        findings += notes
        if conversions:
            file_type = FILE_TYPES[quant.upper()]
            metadata = metadata.updated(Field.of(FILE_TYPE_KEY, ValueType.UINT32, file_type))

    layout = Layout(3, model.order, alignment_of(metadata, model.label))
    for tensor in tensors:
        layout.add(tensor, conversion=conversions.get(tensor.name))
    plan = layout.plan(metadata, Margins(short=layout.final_zeros if reference_layout else 0))
    target.write(plan, progress)
    return ExtractReport(
        target.path,
        plan.size,
        model.architecture,
        donor_name(model),
        model.head.blocks,
        len(tensors),
        len(conversions),
        findings,
    )
