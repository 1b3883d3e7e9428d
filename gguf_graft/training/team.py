"""What the processes that share one training agree on. Alone, each of these changes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed

from gguf_graft.training.ranks import Ranks

T = TypeVar("T")

_PATIENCE = timedelta(days=1)  # another may still be building the engine, or writing replies


@dataclass(frozen=True)
class Team:
    ranks: Ranks
    device: torch.device

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self.ranks.count == 1:
            yield
            return
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_PATIENCE)
        yield
        distributed.destroy_process_group()

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.ranks.count > 1 else ():
            distributed.all_reduce(tensor)

    def total(self, *numbers: float) -> list[float]:
        if self.ranks.count == 1:
            return list(numbers)
        shared = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(shared)
        return shared.tolist()

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the leader's."""
        for tensor in tensors if self.ranks.count > 1 else ():
            distributed.broadcast(tensor, 0)

    def leaders(self, value: T) -> T:
        shared = [value]
        if self.ranks.count > 1:
            distributed.broadcast_object_list(shared, 0)
        return shared[0]
