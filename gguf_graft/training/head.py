"""The head in PyTorch: what the engine's draft graph computes, for whole rows at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from gguf_graft.training.shape import HeadShape


@dataclass(frozen=True)
class Head:
    shape: HeadShape
    weights: Mapping[str, Tensor]

    def unrolled(self, embeddings: Tensor, states: Tensor, positions: Tensor, steps: int) -> Tensor:
        """The normed outputs of the first `steps` drafts, as [step, row, position, width].

        Position p holds token p's embedding and the model's state after it. Each output there is
        to predict token p + 1: the first draft from the model's state at p - 1, and a later one
        from the draft before it. As in serving, a draft attends to first drafts up to where its
        round began, and to the drafts of its own round.
        """
        length, device = embeddings.shape[1], embeddings.device
        behind = torch.arange(length, device=device)[:, None] - torch.arange(length, device=device)
        turns = self._turns(positions, embeddings.dtype)
        from_token, from_state = self.weights["nextn.eh_proj"].chunk(2, dim=1)
        token_part = functional.linear(self._norm("nextn.enorm", embeddings), from_token)
        outputs: list[Tensor] = []
        keys: list[Tensor] = []
        values: list[Tensor] = []
        for step in range(steps):
            previous = functional.pad(outputs[-1] if outputs else states, (0, 0, 1, -1))
            x = token_part + functional.linear(self._norm("nextn.hnorm", previous), from_state)
            own_round = (behind == step - earlier for earlier in range(1, step + 1))
            seen = torch.cat([behind >= step, *own_round], dim=1)
            x = x + self._attend(self._norm("attn_norm", x), turns, keys, values, seen)
            y = self._norm(self.shape.ffn_norm, x)
            y = functional.silu(self._times("ffn_gate", y)) * self._times("ffn_up", y)
            outputs.append(self._norm("nextn.shared_head_norm", x + self._times("ffn_down", y)))
        return torch.stack(outputs)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.shape.epsilon)

    def _times(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[name])

    def _turns(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        pairs = torch.arange(0, self.shape.rope_size, 2, device=positions.device)
        angles = positions[..., None, None] * self.shape.rope_base ** (
            -pairs / self.shape.rope_size
        )
        return angles.cos().to(dtype), angles.sin().to(dtype)

    def _rotated(self, x: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
        half, (cos, sin) = self.shape.rope_size // 2, turns
        low, high, rest = torch.split(x, [half, half, x.shape[-1] - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    def _attend(
        self,
        x: Tensor,
        turns: tuple[Tensor, Tensor],
        keys: list[Tensor],
        values: list[Tensor],
        seen: Tensor,
    ) -> Tensor:
        """Adds this step's keys and values to the lists, and attends to those that are `seen`."""
        shape = self.shape

        def by_head(name: str, heads: int) -> Tensor:
            return torch.unflatten(self._times(name, x), -1, (heads, -1))

        query = by_head("attn_q", shape.heads)
        query, gate = query[..., : shape.key_size], query[..., shape.key_size :]
        query = self._rotated(self._norm("attn_q_norm", query), turns)
        key = by_head("attn_k", shape.kv_heads)
        keys.append(self._rotated(self._norm("attn_k_norm", key), turns))
        values.append(by_head("attn_v", shape.kv_heads))

        def for_each_head(parts: list[Tensor]) -> Tensor:
            shared = torch.cat(parts, dim=1).repeat_interleave(shape.heads // shape.kv_heads, dim=2)
            return shared.transpose(1, 2)

        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2), for_each_head(keys), for_each_head(values), seen
        ).transpose(1, 2)
        return self._times(
            "attn_output", (mixed * gate.sigmoid() if shape.gated else mixed).flatten(2)
        )


def random_weights(shape: HeadShape, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(size, generator=generator) * size[1] ** -0.5
        if len(size) > 1
        else torch.ones(size)
        for name, size in shape.tensors.items()
    }
