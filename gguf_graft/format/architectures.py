"""What is known of each architecture that can have a head: the one place to add another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Architecture:
    several_blocks: bool = False  # whether it can draft with a head of more than one block
    own_tables: bool = True  # whether a head may have `embed_tokens` and `shared_head_head`
    # Tensors outside the blocks of which the head has a version of its own. One file cannot hold
    # both, so only a sidecar keeps them.
    shadowed: str | None = None
    # `shared`: stock llama.cpp has no head for it, and graft's build has one block for all such.
    layout: Literal["upstream", "shared"] = "upstream"
    draft_vocabulary: bool = False  # whether graft's build reads `nextn.d2t` in its head
    stock_unrotates: bool = False  # whether stock's head can share a rotated embedding table
    trainable: bool = False  # whether its head is a dense block, which `graft train` can make
    sketched: bool = False  # whether `fit` follows its graph step by step
    long_drafts: bool = False  # whether graft's build checks and undoes 31 tokens exactly, cheaply
    shares_context: bool = False  # whether its slots can, by `llama_kv_pool::suits`
    resumes_wrongly: bool = False  # whether a cached start is known to change its logits


_SHARED_TABLES = Architecture(own_tables=False)
_SEVERAL_BLOCKS = Architecture(several_blocks=True)
_DENSE = Architecture(draft_vocabulary=True, trainable=True, long_drafts=True, shares_context=True)
_SHARED_LAYOUT = replace(_DENSE, layout="shared")
_SKETCHED = replace(_SHARED_LAYOUT, sketched=True)

# By `general.architecture`. A test compares this with the pinned source.
ARCHITECTURES = {
    "bailingmoe3": _SHARED_TABLES,
    "cohere2moe": Architecture(),
    "deepseek2": Architecture(),
    "deepseek32": Architecture(),
    "deepseek4": Architecture(shadowed="output_hc_"),
    "gemma3": _SHARED_LAYOUT,
    "glm-dsa": Architecture(),
    "glm4moe": Architecture(),
    "glm5-next": Architecture(),
    "hy_v3": _SEVERAL_BLOCKS,
    "llama": _SKETCHED,
    "mellum": _SHARED_TABLES,
    "mimo2": _SEVERAL_BLOCKS,
    "nemotron_h_moe": _SHARED_TABLES,
    "qwen2": _SKETCHED,
    "qwen3": _SKETCHED,
    "qwen35": replace(_DENSE, stock_unrotates=True, sketched=True),
    "qwen35moe": Architecture(long_drafts=True, shares_context=True),
    "qwen3moe": _SHARED_LAYOUT,
    "qwen3next": Architecture(),
    "qwen4exp": replace(_SHARED_TABLES, resumes_wrongly=True),
    "step35": _SEVERAL_BLOCKS,
    "xing4_0": Architecture(),
}


def known_of(architecture: str | None) -> Architecture:
    return ARCHITECTURES.get(architecture or "", Architecture())


def has_shared_layout(architecture: str | None) -> bool:
    return known_of(architecture).layout == "shared"
