"""This process's place among those that torchrun started."""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    """The last two count the processes on this machine."""

    @classmethod
    def from_environment(cls) -> Ranks:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return cls(*(int(os.environ[name]) for name in names))

    @property
    def leads(self) -> bool:
        """The first process keeps the checkpoint, scores the head and writes it."""
        return self.rank == 0

    def own_card(self, cards: int) -> dict[str, str]:
        """The variable that shows a child this process's own among `cards`, or none of 0."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = listed.split(",") if listed else list(map(str, range(cards)))
        return {"CUDA_VISIBLE_DEVICES": names[self.local_rank % cards] if cards else ""}
