"""The qwen35 models imitated in tests: Sapling, and Ternary Bonsai 2 and 2.5 27B."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

GROUP = 128  # weights that share one scale in PTQ1_0 and PQ2_0


@dataclass(frozen=True)
class Shape:
    blocks: int
    embd: int
    ffn: int
    heads: int
    kv_heads: int
    k_heads: int
    v_heads: int
    vocab: int
    context: int
    hadamard_block: int
    head_dim: int = 256
    state: int = 128
    rope_dims: int = 64
    rope_base: float = 1e7
    eps: float = 1e-6
    gate_type: str = "BF16"  # of ssm_alpha and ssm_beta in a ternary model
    head_type: str | None = None  # of its head's matrices; None is a donor's mixture

    @property
    def inner(self) -> int:
        return self.v_heads * self.state

    @property
    def conv_width(self) -> int:
        return self.inner + 2 * self.k_heads * self.state

    def is_recurrent(self, block: int) -> bool:
        return block < self.blocks and (block + 1) % 4 != 0

    def is_ternary(self, name: str) -> bool:
        return not any(part in name for part in ("norm", "conv1d", "ssm_a", "ssm_beta", "ssm_dt"))

    def signs(self, width: int) -> NDArray[np.int32]:
        return np.random.RandomState(width).choice(np.array([-1, 1], np.int32), width)

    def tensors(self, head: bool) -> dict[str, tuple[int, ...]]:
        """Tensor names in file order with numpy shapes (rows first)."""
        e, qk = self.embd, self.head_dim
        table: dict[str, tuple[int, ...]] = {
            "output.weight": (self.vocab, e),
            "output_norm.weight": (e,),
            "token_embd.weight": (self.vocab, e),
        }
        for i in range(self.blocks + head):
            block: dict[str, tuple[int, ...]] = {
                "attn_norm.weight": (e,),
                "post_attention_norm.weight": (e,),
                "ffn_down.weight": (e, self.ffn),
                "ffn_gate.weight": (self.ffn, e),
                "ffn_up.weight": (self.ffn, e),
            }
            if self.is_recurrent(i):
                block |= {
                    "attn_gate.weight": (self.inner, e),
                    "attn_qkv.weight": (self.conv_width, e),
                    "ssm_a": (self.v_heads,),
                    "ssm_alpha.weight": (self.v_heads, e),
                    "ssm_beta.weight": (self.v_heads, e),
                    "ssm_conv1d.weight": (self.conv_width, 4),
                    "ssm_dt.bias": (self.v_heads,),
                    "ssm_norm.weight": (self.state,),
                    "ssm_out.weight": (e, self.inner),
                }
            else:
                block |= {
                    "attn_k.weight": (self.kv_heads * qk, e),
                    "attn_k_norm.weight": (qk,),
                    "attn_output.weight": (e, self.heads * qk),
                    "attn_q.weight": (2 * self.heads * qk, e),
                    "attn_q_norm.weight": (qk,),
                    "attn_v.weight": (self.kv_heads * qk, e),
                }
            if i == self.blocks:
                block["nextn.eh_proj.weight"] = (e, 2 * e)
                block |= {f"nextn.{n}.weight": (e,) for n in ("enorm", "hnorm", "shared_head_norm")}
            table |= {f"blk.{i}.{name}": block[name] for name in sorted(block)}
        return table


SAPLING = Shape(
    blocks=4,
    embd=256,
    ffn=768,
    heads=2,
    kv_heads=1,
    k_heads=2,
    v_heads=6,
    vocab=4096,
    context=32768,
    hadamard_block=256,
)
BONSAI_2 = Shape(
    blocks=64,
    embd=5120,
    ffn=17408,
    heads=24,
    kv_heads=4,
    k_heads=16,
    v_heads=48,
    vocab=248320,
    context=262144,
    hadamard_block=1024,
)
BONSAI_2_5 = replace(BONSAI_2, gate_type="F32", head_type="Q4_0")
BONSAIS = {"2": BONSAI_2, "2.5": BONSAI_2_5}
