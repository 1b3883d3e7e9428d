"""Muon for the matrices and signed momentum for the norms, each relative to its tensor's size."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.95
_DECAY = 0.02  # of a matrix, at a learning rate of 1
_NORM_RATE = 0.2  # of the matrices' rate
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the coefficients that Keller Jordan found for Muon


class Optimizer:
    """Keeps the weights in 32 bits, and a copy in `dtype` to compute with."""

    def __init__(self, start: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype):
        self.exact = {name: weight.to(device, copy=True) for name, weight in start.items()}
        self.weights = {n: w.detach().to(dtype).requires_grad_() for n, w in self.exact.items()}
        self._momenta = {name: torch.zeros_like(w) for name, w in self.weights.items()}
        self._sizes = {name: float(w.square().mean().sqrt()) for name, w in start.items()}

    @property
    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds. After changing these in place, call `refresh`."""
        return self.exact | {f"{name}.momentum": kept for name, kept in self._momenta.items()}

    @torch.no_grad()
    def refresh(self) -> None:
        for name, weight in self.weights.items():
            weight.copy_(self.exact[name])

    @property
    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    @torch.no_grad()
    def step(self, rate: float, norm: float) -> None:
        """`norm` is that of all the gradients. Dividing by it gives each batch the same say."""
        for (name, exact), grad in zip(self.exact.items(), self.gradients, strict=True):
            momentum = self._momenta[name].mul_(_MOMENTUM).add_(grad.div_(max(norm, 1e-30)))
            ahead = grad.add_(momentum, alpha=_MOMENTUM)
            if exact.ndim == 1:
                exact.sub_(ahead.sign(), alpha=rate * _NORM_RATE * self._sizes[name])
            else:
                length = rate * self._sizes[name] * max(exact.shape) ** 0.5
                exact.mul_(1 - rate * _DECAY).sub_(_orthogonal(ahead), alpha=length)
            self.weights[name].grad = None
        self.refresh()


def _orthogonal(matrix: Tensor) -> Tensor:
    """The same directions, with every singular value brought near to one."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-20)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(5):
        square = x @ x.T
        x = torch.addmm(
            x, torch.addmm(square, square, square, beta=cubic, alpha=quintic), x, beta=linear
        )
    return x.T if is_tall else x
