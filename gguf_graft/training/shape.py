"""The head that a model gets: its layout, its sizes and the names of its tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gguf_graft.errors import InputError
from gguf_graft.format.architectures import ARCHITECTURES, has_shared_layout
from gguf_graft.serving.memory.geometry import Geometry
from gguf_graft.storage import Model

TRAINABLE = [name for name, rules in ARCHITECTURES.items() if rules.trainable]

_WIDEST_FFN = 4  # times the model's width
_SHORT_VOCABULARY = (16_384, 32_768)


@dataclass(frozen=True)
class HeadShape:
    gated: bool
    """Upstream's layout for qwen35, whose queries carry a gate; else the shared one."""
    width: int
    ffn: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rope_size: int
    rope_base: float
    epsilon: float
    vocabulary: int

    @classmethod
    def of(cls, model: Model, start: Model | None = None) -> HeadShape:
        """The head for `model`, as wide as the one in `start` if there is one."""
        if model.architecture not in TRAINABLE:
            hint = f"It trains heads for {', '.join(TRAINABLE)}."
            if model.architecture in ARCHITECTURES:
                hint += " For this one, take the base model's head with `graft merge`."
            message = f"graft cannot train a head for {model.label}, a {model.architecture} model"
            raise InputError(message, hint)
        sizes, gated = Geometry(model), not has_shared_layout(model.architecture)
        ffn = max(model.metadata.integers(model.key("feed_forward_length")), default=0)
        if not gated:
            ffn = min(ffn or 3 * sizes.width, _WIDEST_FFN * sizes.width)
        if start and (up := start.tensors.get(f"blk.{start.head.blocks[0]}.ffn_up.weight")):
            ffn = up.shape[-1]

        def real(suffix: str, default: float) -> float:
            field = model.metadata.get(model.key(suffix))
            return field.value if field and isinstance(field.value, float) else default

        return cls(
            gated,
            sizes.width,
            ffn,
            max(block.heads for block in sizes.trunk),
            max(block.kv_heads for block in sizes.trunk),
            sizes.key_size,
            sizes.value_size,
            (gated and sizes.number("rope.dimension_count")) or sizes.key_size,
            real("rope.freq_base", 10_000.0),
            real("attention.layer_norm_rms_epsilon", 1e-6),
            sizes.vocabulary,
        )

    @property
    def ffn_norm(self) -> str:
        return "post_attention_norm" if self.gated else "ffn_norm"

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """By their names within the block, less `.weight`. Rows come first."""
        width = self.width
        return {
            "nextn.enorm": (width,),
            "nextn.hnorm": (width,),
            "nextn.eh_proj": (width, 2 * width),
            "attn_norm": (width,),
            "attn_q": (self.heads * self.key_size * (2 if self.gated else 1), width),
            "attn_k": (self.kv_heads * self.key_size, width),
            "attn_v": (self.kv_heads * self.value_size, width),
            "attn_q_norm": (self.key_size,),
            "attn_k_norm": (self.key_size,),
            "attn_output": (width, self.heads * self.value_size),
            self.ffn_norm: (width,),
            "ffn_gate": (self.ffn, width),
            "ffn_up": (self.ffn, width),
            "ffn_down": (width, self.ffn),
            "nextn.shared_head_norm": (width,),
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @property
    def usual_draft_vocabulary(self) -> int:
        """A short one where the file needs our fork anyway, and where it spares half or more."""
        least, most = _SHORT_VOCABULARY
        short = min(max(self.vocabulary // 3 // 1024 * 1024, least), most)
        return self.vocabulary if self.gated or 2 * short > self.vocabulary else short
