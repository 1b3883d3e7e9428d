"""The head of a model in Ollama's layout, seen as a head file."""

from __future__ import annotations

import re
from dataclasses import replace

import gguf

from gguf_graft.errors import InputError
from gguf_graft.format import ollama, values
from gguf_graft.format.fields import Field, Metadata, ValueType
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.plan import Span
from gguf_graft.surgery import layers, provenance
from gguf_graft.surgery.checkpoint_head import ConvertedHead, held, stacked, weights_of
from gguf_graft.surgery.head import donor_name
from gguf_graft.surgery.norm_shift import shifted_once
from gguf_graft.surgery.qwen_checkpoint import NEXTN, TABLES

_OUTSIDE = {path: name for name, path in NEXTN.items()} | {
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
    "embed_tokens": "nextn.embed_tokens",
}
_EXPERT = re.compile(r"layers\.0\.mlp\.experts\.([0-9]{1,6})\.(gate|up|down)_proj")
_ELSEWHERE = "Take the head from the model's checkpoint, or from a GGUF of llama.cpp's converter."


def _modules(model: Model) -> dict[str, Tensor]:
    """By llama.cpp's name, without block and suffix. The block's may have that, or Qwen's own."""
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35MOE, 1).mapping
    known = known | gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 1).mapping
    found: dict[str, Tensor] = {}
    experts: dict[str, dict[int, Tensor]] = {}
    for name, tensor in model.tensors.items():
        if not name.startswith(ollama.HEAD_PREFIX):
            continue
        path = name.removeprefix(ollama.HEAD_PREFIX).removesuffix(".weight")
        inner = known.get(path.replace("layers.", "blk.", 1)) or known.get(f"model.{path}")
        if expert := _EXPERT.fullmatch(path):
            experts.setdefault(f"ffn_{expert[2]}_exps", {})[int(expert[1])] = tensor
        elif path in _OUTSIDE:
            found[_OUTSIDE[path]] = tensor
        elif inner:
            found[inner[1].removeprefix("blk.0.")] = tensor
        else:
            message = f"{name} has no place in llama.cpp's {model.architecture} head"
            raise InputError(f"{model.label}: {message}", _ELSEWHERE)
    for name, group in experts.items():
        parts = [group[number] for number in range(len(group)) if number in group]
        if len(parts) < len(group) or len({(part.type, part.shape) for part in parts}) > 1:
            raise InputError(f"{model.label}: the experts of {name} do not stack", _ELSEWHERE)
        spans = [Span(part.source, part.start, part.size) for part in parts]
        found[name] = stacked(name, (len(parts), *parts[0].shape[::-1]), parts[0].type, spans)
    return found


def _keys(model: Model, depth: int) -> Metadata:
    fields = [
        Field.of(model.key(layers.BLOCK_COUNT), ValueType.UINT32, depth + 1),
        Field.of(model.key(layers.HEAD_COUNT), ValueType.UINT32, 1),
        Field.of(provenance.DONOR_NAME, ValueType.STRING, donor_name(model)),
        Field.of(provenance.DONOR_SIZE, ValueType.UINT64, model.size),
    ]
    # It is given for each block, as 0 where there is no attention.
    if counts := model.metadata.integers(key := model.key("attention.head_count_kv")):
        fields.append(Field.of(key, ValueType.UINT32, max(counts)))
    if len(sections := model.metadata.integers(key := model.key(ollama.SECTIONS))) == 3:
        fields.append(Field.of(key, ValueType.INT32, [*sections, 0]))
    return model.metadata.without(prefix=model.key("vision.")).updated(*fields)


def open_ollama_head(model: Model) -> Model:
    """Its norms are stored as in the checkpoint, and llama.cpp takes them and routers as F32."""
    depth, modules = model.head.trunk_blocks, _modules(model)
    for name in ("nextn.enorm", "nextn.hnorm", "attn_norm"):
        if name not in modules:
            raise InputError(f"{model.label}: the head lacks its {name}", _ELSEWHERE)
    small = {n: t for n, t in modules.items() if n.endswith("norm") or "gate_inp" in n}
    if model.order != "<" or not all(values.decoder(t.type, "<") for t in small.values()):
        raise InputError(f"{model.label}: graft cannot decode the head's norms", _ELSEWHERE)
    numbers = {name: weights_of(tensor) for name, tensor in small.items()}
    norms = {name: weights for name, weights in numbers.items() if name.endswith("norm")}
    shifted, findings = shifted_once(norms, True, model.label)
    modules |= {
        name: held(small[name], weights) for name, weights in {**numbers, **shifted}.items()
    }
    head = [replace(tensor, name=f"blk.{depth}.{name}.weight") for name, tensor in modules.items()]
    tables = [model.tensors[name] for name in TABLES if name in model.tensors]
    donor = ConvertedHead(_keys(model, depth), [*head, *tables], model.label)
    donor.files, donor.findings = model.sources, findings
    return donor
