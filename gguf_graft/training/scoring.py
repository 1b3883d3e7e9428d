"""What a head is worth: tokens a round on the real server."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.measure.drafting import Drafts, continuation
from gguf_graft.progress import Observer
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.surgery.merge import merge
from gguf_graft.training.budget import DRAFTS

_REPLY = 192


@dataclass(frozen=True)
class Score:
    """Of greedy replies, with three drafts a round."""

    prompts: int
    drafts: Drafts
    tokens_a_round: float
    acceptance: float | None


@dataclass(frozen=True)
class Scorer:
    model: Path
    graft: Path
    """Where the model is joined to each head in turn."""
    build: Build
    cpu: bool
    observer: Observer

    def score(self, head: Path, prompts: Sequence[list[int]], deadline: float, label: str) -> Score:
        """On as many of `prompts` as there is time for, and on one at least."""
        self.observer.progress(label, 0, len(prompts))
        replies: list[Drafts] = []
        try:
            merge(self.model, head, self.graft, replace=True, force=True)
            settings = serve_settings(
                self.graft,
                ctx=max(map(len, prompts)) + _REPLY + DRAFTS + 1,
                draft=DRAFTS,
                cache_type="f16",
                server_args=("--device", "none") if self.cpu else (),
            )
            with start_server(settings, self.build) as server:
                began = time.time()
                for prompt in prompts:
                    replies.append(continuation(server.client, prompt, _REPLY).drafts)
                    self.observer.progress(label, len(replies), len(prompts))
                    if time.time() + (time.time() - began) / len(replies) > deadline:
                        break
        finally:
            self.graft.unlink(missing_ok=True)
        total = Drafts.total(replies)
        return Score(
            len(replies), total, total.tokens_a_round(len(replies), DRAFTS), total.acceptance
        )
