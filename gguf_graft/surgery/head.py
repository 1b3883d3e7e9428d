"""A donor's head: its tensors, and the vocabulary tables that may be added to it."""

from __future__ import annotations

from dataclasses import replace

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format import ollama
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.heads import ARCHITECTURE_KEY, ASSISTANT_MARKER, MARKER, split_name
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.model import SHARD_NAME
from gguf_graft.surgery import provenance, rotation

EMBED_TOKENS = "nextn.embed_tokens"
SHARED_HEAD = "nextn.shared_head_head"
DRAFT_VOCABULARY = "nextn.d2t"  # the token of each row of SHARED_HEAD; it has no `.weight`


def require_head(model: Model, hint: str) -> None:
    provenance.check_version(model)
    if model.architecture is None:
        raise InputError(f"{model.label} has no {ARCHITECTURE_KEY}, so it is not a model", hint)
    if ASSISTANT_MARKER in model.tensors:
        raise InputError(
            f"{model.label} is a {model.architecture} head, which runs only as a file of its own",
            "Give it to `graft serve MODEL --draft-model`.",
        )
    if not model.head.blocks and (obstacle := ollama.obstacle(model.metadata, model.tensors)):
        has_head = ollama.has_head(model.metadata, model.tensors)
        what = "is not a graft" if has_head else "has no MTP head"
        raise InputError(f"{model.label} {what}; {obstacle}", ollama.WAY_OUT if has_head else hint)
    if not model.head.blocks:
        promise = ", though its keys declare one" if model.head.state != "none" else ""
        raise InputError(f"{model.label} has no MTP head (no {MARKER} tensor){promise}", hint)


def head_tensors(model: Model) -> list[Tensor]:
    """Every tensor of the head's blocks, in the model's order."""
    blocks = set(model.head.blocks)
    return [tensor for name, tensor in model.tensors.items() if split_name(name)[0] in blocks]


def donor_name(donor: Model) -> str:
    """The file name of the whole model that the head came from."""
    recorded = donor.metadata.string(provenance.DONOR_NAME)
    if recorded and not donor.head.has_trunk:
        return recorded
    name = donor.sources[0].name
    shard = SHARD_NAME.fullmatch(name)
    return f"{shard[1]}.gguf" if shard and len(donor.shards) > 1 else name


def table_origin(model: Model, table: str) -> str:
    return "output" if table == SHARED_HEAD and "output.weight" in model.tensors else "token_embd"


def table_tensors(model: Model, table: str) -> list[Tensor]:
    """The model's own matrix that a head's `table` stands in for, and then its scales."""
    parts = ("weight",) if table == EMBED_TOKENS else ("weight", "scale", "input_scale")
    names = (f"{table_origin(model, table)}.{part}" for part in parts)
    return [model.tensors[name] for name in names if name in model.tensors]


def _lacking(donor: Model, table: str) -> list[int]:
    return [b for b in donor.head.blocks if f"blk.{b}.{table}.weight" not in donor.tensors]


def table_obstacle(donor: Model, table: str) -> str | None:
    """Why the head cannot be given `table` from the donor's own, if it lacks one and cannot."""
    origin = table_origin(donor, table)
    architecture = ARCHITECTURES.get(donor.architecture or "")
    if not _lacking(donor, table):
        return None
    if not (architecture and architecture.own_tables):
        return f"llama.cpp does not read {table} in a {donor.architecture} head"
    if f"{origin}.weight" not in donor.tensors:
        return f"{donor.label} has no {origin}.weight"
    if f"{origin}.weight" in rotation.rotated_names(donor.metadata):
        return (
            f"{origin}.weight is stored rotated in {donor.label}, and a copy would be read as plain"
        )
    if table == EMBED_TOKENS and f"{origin}.scale" in donor.tensors:
        return f"{origin}.weight needs {origin}.scale, which a head's table cannot have"
    return None


def loadable(donor: Model, tensors: list[Tensor]) -> tuple[list[Tensor], list[Finding]]:
    """Without tables that another tool added where the loader would refuse the file for them."""
    architecture = ARCHITECTURES.get(donor.architecture or "")
    if architecture is None or architecture.own_tables:
        return tensors, []
    kept = [t for t in tensors if not split_name(t.name)[1].startswith((EMBED_TOKENS, SHARED_HEAD))]
    message = f"the head's own tables are left out: llama.cpp refuses them for {donor.architecture}"
    dropped = Finding("warning", "tables-dropped", donor.label, message)
    return kept, [dropped] * (len(kept) < len(tensors))


def with_tables(donor: Model, tables: list[str]) -> list[Tensor]:
    """The head's tensors, followed by a copy of each of `tables` for each block that lacks it."""
    tensors = head_tensors(donor)
    for table in tables:
        if obstacle := table_obstacle(donor, table):
            option = "--embed-tokens" if table == EMBED_TOKENS else "--shared-head"
            hint = f"Leave out {option}: the head then shares the trunk's."
            raise InputError(f"cannot add {table}: {obstacle}", hint)
    for block in donor.head.blocks:
        for table in tables:
            for tensor in table_tensors(donor, table) if block in _lacking(donor, table) else ():
                part = tensor.name.rpartition(".")[2]
                tensors.append(replace(tensor, name=f"blk.{block}.{table}.{part}"))
    return tensors
