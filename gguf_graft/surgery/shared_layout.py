"""The one head block that graft's build runs for architectures to which upstream gives none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gguf_graft.findings import Finding
from gguf_graft.format.architectures import has_shared_layout
from gguf_graft.format.heads import split_name
from gguf_graft.storage import Model, Tensor
from gguf_graft.surgery.head import DRAFT_VOCABULARY, EMBED_TOKENS, SHARED_HEAD

_NORMS = ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm", "attn_norm", "ffn_norm")
_OPTIONAL = (DRAFT_VOCABULARY, f"{EMBED_TOKENS}.weight", f"{SHARED_HEAD}.weight")
_COMPANIONS = (".scale", ".input_scale")


def shapes(model: Model, feed_forward: int) -> dict[str, tuple[int, ...]]:
    """The required tensors of a head for `model`, without `blk.N.`, in ggml's order."""

    def number(suffix: str) -> int:
        return next(reversed(model.metadata.integers(model.key(suffix))), 0)

    width, heads = number("embedding_length"), number("attention.head_count")
    kv_heads = number("attention.head_count_kv") or heads
    key, value = (
        number(f"attention.{side}_length") or width // max(heads, 1) for side in ("key", "value")
    )
    block: dict[str, tuple[int, ...]] = {
        "nextn.eh_proj": (2 * width, width),
        **dict.fromkeys(_NORMS, (width,)),
        "attn_q": (width, heads * key),
        "attn_k": (width, kv_heads * key),
        "attn_v": (width, kv_heads * value),
        "attn_q_norm": (key,),
        "attn_k_norm": (key,),
        "attn_output": (heads * value, width),
        "ffn_gate": (width, feed_forward),
        "ffn_up": (width, feed_forward),
        "ffn_down": (feed_forward, width),
    }
    return {f"{name}.weight": shape for name, shape in block.items()}


def _faults(model: Model, tensors: Sequence[Tensor]) -> Iterator[tuple[str, str]]:
    block, *others = sorted({split_name(tensor.name)[0] or 0 for tensor in tensors})
    if others:
        yield (
            f"blk.{others[0]}",
            f"a {model.architecture} head has one block, not {1 + len(others)}",
        )
        return
    found = {split_name(tensor.name)[1]: tensor for tensor in tensors}
    gate = found.get("ffn_gate.weight") or found.get("ffn_up.weight")
    wanted = shapes(model, gate.shape[-1] if gate and gate.shape else 0)
    if missing := [name for name in wanted if name not in found]:
        yield f"blk.{block}.{missing[0]}", f"the head lacks {', '.join(missing)}"
    for name, tensor in found.items():
        if name in wanted and tensor.shape != wanted[name]:
            needed = f"a {model.architecture} head of these widths needs {list(wanted[name])}"
            yield tensor.name, f"{tensor.name} is {list(tensor.shape)}, and {needed}"
        elif name not in (*wanted, *_OPTIONAL) and not name.endswith(_COMPANIONS):
            yield tensor.name, f"{tensor.name} is no part of a {model.architecture} head"


def faults(model: Model, tensors: Sequence[Tensor]) -> list[Finding]:
    """Why the loader would refuse `tensors` as the head of a model with these keys."""
    if not (tensors and has_shared_layout(model.architecture)):
        return []
    return [Finding("error", "head-layout", *fault) for fault in _faults(model, tensors)]
