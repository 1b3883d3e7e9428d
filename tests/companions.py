"""Files that go beside a model, and a model of the 27B's shape that takes no room on disk."""

import math
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gguf

from tests.engine.drafters import dflash
from tools.sapling import export
from tools.sapling.shapes import BONSAI_2
from tools.tiny_models import EMBD, VOCAB, Spec, own_keys


def hollow_27b(path: Path, **changes) -> Path:
    """The lean graft's header, and a hole where the weights would be."""
    shape = replace(BONSAI_2, **changes)
    with mock.patch.object(gguf.GGUFWriter, "write_tensor_data"):
        export.write(path, "Hollow", shape, "PTQ1_0", True, lambda *_: None)
    sizes = [path.stat().st_size]
    for name, dims in shape.tensors(head=True).items():
        sizes.append(export.stored_type(name, dims, shape, "PTQ1_0").size_of(math.prod(dims)))
    os.truncate(path, sum(size + -size % 32 for size in sizes))
    return path


def small_llama(blocks=2) -> Spec:
    block = {"attn_norm": (EMBD,), "ffn_norm": (EMBD,), "attn_k": (64, EMBD), "attn_v": (64, EMBD)}
    block |= dict.fromkeys(
        ["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], (EMBD, EMBD)
    )
    tensors = {"token_embd": (VOCAB, EMBD), "output_norm": (EMBD,)}
    tensors |= {f"blk.{i}.{name}": dims for i in range(blocks) for name, dims in block.items()}
    named = {f"{name}.weight": dims for name, dims in tensors.items()}
    return Spec("llama", own_keys({"block_count": blocks}), named)


def dflash2() -> Spec:
    """DFlash, with the convolutions and the selector of its second version."""
    rank, kernel, group = 16, 2, 16
    sizes = {"selector_rank": rank, "selector_top_k": 4}
    sizes |= {"conv_kernel_size": kernel, "conv_group_size": group}
    tensors = {
        "selector_predecessor.weight": (VOCAB, rank),
        "selector_successor.weight": (VOCAB, rank),
        "selector_hidden.weight": (rank, EMBD),
    }
    for part in ("attn", "ffn"):
        tensors[f"blk.0.{part}_conv_base"] = (2, kernel, EMBD)
        tensors[f"blk.0.{part}_conv_proj.weight"] = (2 * kernel * EMBD // group, EMBD)
    first = dflash()
    keys = {f"{{arch}}.{name}": size for name, size in sizes.items()}
    return replace(first, keys={**first.keys, **keys}, tensors={**first.tensors, **tensors})


def projector(width: int) -> Spec:
    """A one-block vision encoder with random weights, for a model of this `width`."""
    inner, patch, side = 64, 8, 64
    vision = {
        "embedding_length": inner,
        "feed_forward_length": 2 * inner,
        "block_count": 1,
        "projection_dim": width,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
        "image_size": side,
        "patch_size": patch,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    keys = {"clip.projector_type": "gemma3", "clip.has_vision_encoder": True}
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (inner, inner))
    block |= {"ln1": (inner,), "ln2": (inner,)}
    block |= {"ffn_up": (2 * inner, inner), "ffn_down": (inner, 2 * inner)}
    tensors = {
        "v.patch_embd": (inner, 3, patch, patch),
        "v.position_embd": ((side // patch) ** 2, inner),
        "mm.input_projection": (inner, width),
        "mm.soft_emb_norm": (inner,),
        **{f"v.blk.0.{name}": dims for name, dims in block.items()},
    }
    return Spec(
        "clip",
        keys | {f"clip.vision.{name}": value for name, value in vision.items()},
        {f"{name}.weight": dims for name, dims in tensors.items()},
    )


def qwen_projector(width: int) -> Spec:
    """The same in Qwen3-VL's kind, where an image's tokens share their positions."""
    plain, inner = projector(width), 64
    keys = {"clip.projector_type": "qwen3vl_merger", "clip.vision.patch_size": 16}
    weights = {
        "v.patch_embd": (inner, 3, 16, 16),
        "v.blk.0.attn_qkv": (3 * inner, inner),
        "mm.0": (inner, 4 * inner),
        "mm.2": (width, inner),
    }
    dropped = ("mm.", "v.blk.0.attn_q", "v.blk.0.attn_k", "v.blk.0.attn_v")
    tensors = {name: dims for name, dims in plain.tensors.items() if not name.startswith(dropped)}
    tensors["v.patch_embd.weight.1"] = weights["v.patch_embd"]
    for name, dims in weights.items():
        tensors |= {f"{name}.weight": dims, f"{name}.bias": dims[:1]}
    return Spec("clip", {**plain.keys, **keys}, tensors)
