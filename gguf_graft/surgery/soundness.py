"""Whether a model's header says that it loads and can chat.

gguf-py may be older than the engine, and does not say what is optional. So a name that it lacks is
no fault by itself: what is not certain is reported as not checked, and left to the engine's loader.
"""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator

from gguf import MODEL_ARCH_NAMES, MODEL_TENSORS, TENSOR_NAMES, Keys

from gguf_graft.findings import Finding
from gguf_graft.format import ollama
from gguf_graft.format.architectures import ARCHITECTURES, Architecture
from gguf_graft.format.fields import ValueType
from gguf_graft.format.heads import ARCHITECTURE_KEY, MARKER, split_name
from gguf_graft.storage import Model
from gguf_graft.surgery import chat, layers, shared_layout
from gguf_graft.surgery.head import DRAFT_VOCABULARY
from gguf_graft.surgery.health import not_checked

_LISTED = {
    name: {TENSOR_NAMES[tensor] for tensor in MODEL_TENSORS.get(architecture, ())}
    for architecture, name in MODEL_ARCH_NAMES.items()
}
_SPELLINGS = {*TENSOR_NAMES.values(), f"blk.{{bid}}.{DRAFT_VOCABULARY}"}
_SUFFIX = re.compile(r"\.(weight|bias|scale|input_scale)$")
_SIZES = (Keys.LLM.BLOCK_COUNT, Keys.LLM.CONTEXT_LENGTH, Keys.LLM.EMBEDDING_LENGTH)
_OF_A_DECODER = (Keys.Attention.HEAD_COUNT, Keys.Attention.LAYERNORM_RMS_EPS)
_COMPANIONS = {
    "clip": "a projector",
    "dflash": "a drafter",
    "eagle3": "a drafter",
    "controlvector": "a control vector",
}
_TYPES = {"adapter": "an adapter", "imatrix": "an importance matrix"}
_NAMED = 5


def companion_kind(model: Model) -> str | None:
    """What the file is, if it is not meant to load by itself."""
    kind = _TYPES.get(model.metadata.string(Keys.General.TYPE) or "")
    if kind := kind or _COMPANIONS.get(model.architecture or ""):
        return kind
    if not model.tensors:
        return "a file without tensors"
    if model.head.blocks and not model.head.has_trunk:
        return "a head"
    is_llama_cpps = any(name.startswith(("blk.", "enc.blk.")) for name in model.tensors)
    return None if is_llama_cpps or Keys.Tokenizer.MODEL in model.metadata else "no language model"


def _pattern(name: str) -> str:
    return re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "{bid}", _SUFFIX.sub("", name), count=1)


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _misspelt(model: Model) -> Iterator[Finding]:
    """Names that differ from one of llama.cpp's only in letter case or punctuation."""
    spellings = {_bare(name): name for name in sorted(_SPELLINGS)}
    for name in model.tensors:
        pattern = _pattern(name)
        if pattern not in _SPELLINGS and (right := spellings.get(_bare(pattern))):
            right = right.removeprefix("blk.{bid}.")
            yield Finding(
                "error", "tensor-name", name, f"{name} is misspelt: llama.cpp has {right}"
            )


def _lacking(model: Model, rules: Architecture) -> Iterator[str]:
    """Tensors that the head or the whole needs, or that all the blocks like one have but it."""
    blocks: dict[int, set[str]] = {}
    for block, rest in map(split_name, model.tensors):
        if block is not None and not rest.endswith("scale"):
            blocks.setdefault(block, set()).add(rest)
    for block in model.head.blocks:
        if MARKER in blocks[block] and rules.layout == "upstream":
            yield from (f"blk.{block}.nextn.{norm}.weight" for norm in ("enorm", "hnorm"))
    if not (rules.sketched and model.head.has_trunk):
        return
    yield from ("token_embd.weight", "output_norm.weight")
    kinds = {
        block: frozenset(name for name in names if not name.startswith("nextn."))
        for block, names in blocks.items()
        if rules.layout == "upstream" or block not in model.head.blocks
    }
    counts = Counter(kinds.values())
    for block, names in kinds.items():
        known = {name for name in names if _pattern(f"blk.0.{name}") in _SPELLINGS}
        common = (kind for kind, count in counts.most_common(8) if count >= counts[names])
        like = (kind for kind in common if known <= kind and len(kind - names) == 1)
        for rest in next(like, names) - names:
            # Biases are optional, but for the one that stands without a weight.
            if not (rest.endswith(".bias") and rest.replace(".bias", ".weight") in names):
                is_known = _pattern(f"blk.0.{rest}") in _LISTED.get(model.architecture or "", ())
                yield from [f"blk.{block}.{rest}"] * is_known


def _shapes(model: Model, rules: Architecture) -> Iterator[Finding]:
    sizes = ["embedding_length", "feed_forward_length", "attention.head_count"]
    width, feed_forward, heads = (model.metadata.integer(model.key(size)) for size in sizes)
    per_block = len(model.metadata.integers(model.key("attention.head_count_kv"))) > 1
    if not (rules.sketched and width and feed_forward and heads) or per_block:
        return
    wanted = shared_layout.shapes(model, feed_forward)
    del wanted["attn_q.weight"]  # it may hold a gate too
    for name, tensor in model.tensors.items():
        block, rest = split_name(name)
        shape = wanted.get(rest, tensor.shape)
        if name in ("token_embd.weight", "output.weight", "output_norm.weight"):
            shape = (width, *tensor.shape[1:])
        is_checked = rules.layout == "shared" and block in model.head.blocks
        if not is_checked and [n for n in shape if n != 1] != [n for n in tensor.shape if n != 1]:
            message = f"{name} is {list(tensor.shape)}, and the model's keys call for {list(shape)}"
            yield Finding("error", "tensor-shape", name, message)
            return


def _tensors(model: Model) -> Iterator[Finding]:
    misspelt = list(_misspelt(model))
    yield from misspelt[:_NAMED]
    unknown = [name for name in model.tensors if _pattern(name) not in _SPELLINGS]
    if rules := ARCHITECTURES.get(model.architecture or ""):
        explained = {_bare(finding.subject) for finding in misspelt}
        lacking = (name for name in _lacking(model, rules) if name not in model.tensors)
        for name in [name for name in lacking if _bare(name) not in explained][:_NAMED]:
            close = difflib.get_close_matches(name, unknown, 1)
            message = f"{name} is missing" + "".join(f", and there is a {c}" for c in close)
            yield Finding("error", "missing-tensor", name, message)
        yield from _shapes(model, rules)
    if unknown and not misspelt:
        message = f"{len(unknown):,} tensor name(s) that gguf-py does not know, first {unknown[0]}"
        yield not_checked("loading", message)


def _keys(model: Model) -> Iterator[Finding]:
    keys, architecture = model.metadata, model.architecture
    suffix = f".{layers.BLOCK_COUNT}"
    counted = [key.removesuffix(suffix) for key in keys if re.fullmatch(rf"[^.]+\{suffix}", key)]
    if architecture is None or (counted and architecture not in counted):
        owner = f", but the keys are those of {counted[0]}" if counted else ""
        message = f"{ARCHITECTURE_KEY} is {architecture or 'missing'}{owner}"
        yield Finding("error", "architecture", ARCHITECTURE_KEY, message)
        return
    if architecture not in {*_LISTED, *ARCHITECTURES}:
        yield not_checked("loading", f"the keys of {architecture}, which gguf-py does not know")
        return
    sizes = [key.format(arch=architecture) for key in _SIZES]
    needed = [*sizes, Keys.Tokenizer.MODEL]
    if keys.string(Keys.Tokenizer.MODEL) not in ("none", "no_vocab"):
        needed.append(Keys.Tokenizer.LIST)
    if ARCHITECTURES.get(architecture, Architecture()).sketched:
        needed += [key.format(arch=architecture) for key in _OF_A_DECODER]
        needed += [Keys.Tokenizer.MERGES] * (keys.string(Keys.Tokenizer.MODEL) == "gpt2")
    for key in needed:
        if key not in keys:
            yield Finding("error", "missing-key", key, f"{key} is missing, and llama.cpp needs it")
        elif key in sizes and keys[key].type_name != ValueType.UINT32.name:
            message = f"{key} is {keys[key].type_name}, and llama.cpp loads only UINT32"
            yield Finding("error", "key-type", key, message)
    sections = keys.get(key := Keys.Rope.DIMENSION_SECTIONS.format(arch=architecture))
    if sections and sections.count not in (None, 4):
        message = f"{key} has {sections.count} entries, and llama.cpp loads only 4"
        yield Finding("error", "key-type", key, message)


def _stored(model: Model) -> Iterator[Finding]:
    """Where the keys count blocks or tokens that the tensors do not have."""
    stored = {split_name(name)[0] for name in model.tensors}
    blocks = range(min(model.head.trunk_blocks, 10_000) if model.head.has_trunk else 0)
    if missing := [block for block in blocks if block not in stored]:
        message = f"{len(missing)} of {len(blocks)} blocks have no tensors, first blk.{missing[0]}"
        yield Finding("error", "missing-blocks", f"blk.{missing[0]}", message)
    count = model.metadata.integer(key := model.key(layers.BLOCK_COUNT))
    last = max(filter(None, stored), default=-1)
    if model.architecture in ARCHITECTURES and count is not None and last >= count:
        yield Finding("error", "extra-blocks", key, f"{key} is {count}, but there is a blk.{last}")
    tokens, table = model.metadata.get(Keys.Tokenizer.LIST), model.tensors.get("token_embd.weight")
    if tokens and tokens.count and table and table.shape[-1:] not in ((), (tokens.count,)):
        message = f"{table.name} has {table.shape[-1]:,} rows for {tokens.count:,} tokens"
        yield Finding("error", "vocabulary-size", table.name, message)


def findings(model: Model) -> list[Finding]:
    """Faults, and as notes with the code `not-checked` what a header cannot settle."""
    if obstacle := ollama.obstacle(model.metadata, model.tensors):
        return [Finding("error", "ollama-layout", model.label, obstacle, ollama.WAY_OUT)]
    if kind := companion_kind(model):
        alone = not_checked("companion", f"whether it loads, since this is {kind}")
        return [*_stored(model), *(_tensors(model) if kind == "a head" else ()), alone]
    return [*_stored(model), *_keys(model), *_tensors(model), *chat.findings(model.metadata)]
