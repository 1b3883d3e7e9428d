"""The head of a Qwen3.5-family checkpoint in GGUF's terms: keys from its config, and names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gguf_graft.errors import InputError
from gguf_graft.format.fields import Field, Value, ValueType
from gguf_graft.format.heads import ARCHITECTURE_KEY
from gguf_graft.storage.checkpoint import CONFIG, Document
from gguf_graft.surgery import layers

_FAMILIES = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"}
_SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_DENSE_SIZES = {"intermediate_size": "feed_forward_length"}
_EXPERT_SIZES = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_ANCHOR = "pre_fc_norm_embedding.weight"
_BLOCK = "layers.0."

TABLES = {"token_embd.weight": "embed_tokens.weight", "output.weight": "lm_head.weight"}
NEXTN = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


@dataclass(frozen=True)
class Module:
    """Where a matrix or norm is in the checkpoint's head, and its shape there, rows first."""

    path: str
    shape: tuple[int, ...]


def head_prefix(names: Iterable[str]) -> str | None:
    """What the head's names start with: `mtp.` in any wrapper, or nothing in a head alone."""
    names = list(names)
    found = (re.match(r"(?:model\.|language_model\.)*mtp\.", name) for name in names)
    return next((match[0] for match in found if match), "" if _ANCHOR in names else None)


def table_name(names: Iterable[str], table: str) -> str | None:
    pattern = re.compile(rf"(?:model\.|language_model\.)*{re.escape(TABLES[table])}")
    return next(filter(pattern.fullmatch, names), None)


class Config:
    """A config.json, text-only or multimodal."""

    def __init__(self, document: Document, label: str) -> None:
        inner = document.get("text_config")
        self.values = document | inner if isinstance(inner, dict) else document
        self.label = label
        kind = str(self.values.get("model_type", "unnamed"))
        if kind.removesuffix("_text") not in _FAMILIES:
            raise InputError(
                f"{label} is a {kind[:80]} checkpoint; from safetensors, graft reads the heads of "
                f"{', '.join(_FAMILIES)} only",
                "Give a GGUF of the model; `graft convert` makes one.",
            )
        self.architecture = _FAMILIES[kind.removesuffix("_text")]
        self.has_experts = self.architecture != "qwen35"

    def count(self, key: str) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 0 < value < (1 << 12 if "layers" in key else 1 << 24):
            message = f"{self.label}: {CONFIG} has no usable {key}"
            raise InputError(message, f"Use the {CONFIG} that was published with the weights.")
        return value

    def keys(self) -> list[Field]:
        """Those by which a merge tells whether the head suits a trunk."""
        sizes = _SIZES | (_EXPERT_SIZES if self.has_experts else _DENSE_SIZES)
        counts = {
            layers.BLOCK_COUNT: self.count("num_hidden_layers") + 1,
            layers.HEAD_COUNT: 1,
            **{key: self.count(name) for name, key in sizes.items()},
            "attention.value_length": self.count("head_dim"),
        }
        rows: list[tuple[str, ValueType, Value]]
        rows = [(key, ValueType.UINT32, count) for key, count in counts.items()]
        rope = self.values.get("rope_parameters")
        settings = self.values | rope if isinstance(rope, dict) else self.values
        for name, key in (
            ("rope_theta", "rope.freq_base"),
            ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
        ):
            if isinstance(settings.get(name), (int, float)):
                rows.append((key, ValueType.FLOAT32, settings[name]))
        share = settings.get("partial_rotary_factor")
        if isinstance(share, (int, float)) and 0 < share <= 1:
            rotated = int(self.count("head_dim") * share)
            rows.append(("rope.dimension_count", ValueType.UINT32, rotated))
        return [
            Field.of(ARCHITECTURE_KEY, ValueType.STRING, self.architecture),
            *(Field.of(f"{self.architecture}.{key}", kind, value) for key, kind, value in rows),
        ]

    def modules(self) -> dict[str, Module]:
        """By GGUF name, without block and suffix. Routed experts have three dimensions."""
        width, head = self.count("hidden_size"), self.count("head_dim")
        queries, keys = (head * self.count(f"num_{of}_heads") for of in ("attention", "key_value"))
        found = {
            name: Module(path, (width, 2 * width) if path == "fc" else (width,))
            for name, path in NEXTN.items()
        }
        block = {
            "attn_norm": ("input_layernorm", (width,)),
            "post_attention_norm": ("post_attention_layernorm", (width,)),
            "attn_q_norm": ("self_attn.q_norm", (head,)),
            "attn_k_norm": ("self_attn.k_norm", (head,)),
            "attn_q": ("self_attn.q_proj", (2 * queries, width)),  # with the output's gate
            "attn_k": ("self_attn.k_proj", (keys, width)),
            "attn_v": ("self_attn.v_proj", (keys, width)),
            "attn_output": ("self_attn.o_proj", (width, queries)),
        }

        def feed_forward(suffix: str, path: str, size: str, *experts: int) -> None:
            up = (self.count(size), width)
            for part, shape in (("gate", up), ("up", up), ("down", up[::-1])):
                block[f"ffn_{part}{suffix}"] = (f"{path}.{part}_proj", (*experts, *shape))

        if self.has_experts:
            experts = self.count("num_experts")
            block["ffn_gate_inp"] = ("mlp.gate", (experts, width))
            block["ffn_gate_inp_shexp"] = ("mlp.shared_expert_gate", (1, width))
            feed_forward("_exps", "mlp.experts", "moe_intermediate_size", experts)
            feed_forward("_shexp", "mlp.shared_expert", "shared_expert_intermediate_size")
        else:
            feed_forward("", "mlp", "intermediate_size")
        return found | {name: Module(_BLOCK + path, shape) for name, (path, shape) in block.items()}
