"""A head in training: its weights, one step of learning, and its checkpoint."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from gguf_graft.errors import InputError
from gguf_graft.storage import Model, open_model
from gguf_graft.training import loss, tables, weights
from gguf_graft.training.batches import Batch
from gguf_graft.training.budget import DRAFTS
from gguf_graft.training.corpus import Row
from gguf_graft.training.head import Head, random_weights
from gguf_graft.training.lesson import Lesson
from gguf_graft.training.optimizer import Optimizer
from gguf_graft.training.team import Team
from gguf_graft.training.work import Work, replacing

Staged = list[torch.Tensor]

_WARM_UP = 20  # steps, or a tenth of a run that has few
_DECLINE = 0.7  # the share of the run over which the rate falls to nothing
_LARGEST = 65_504  # that a file's 16 bits hold


@dataclass
class Progress:
    steps: int = 0
    tokens: float = 0
    done: float = 0


class Learner:
    def __init__(
        self, model: Model, work: Work, lesson: Lesson, rows: Sequence[Row], team: Team
    ) -> None:
        self.work, self.team, device = work, team, team.device
        self._rate = lesson.rate
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.bfloat16 if has_bf16 else torch.float32
        start = open_model(work.start) if work.start.exists() else None
        self.optimizer = Optimizer(_first_weights(model, start, lesson), device, self.dtype)
        self.head = Head(lesson.shape, self.optimizer.weights)

        counts = tables.token_counts(rows, lesson.shape.vocabulary, replies_only=True).to(device)
        team.add_up([counts])
        vocabulary = weights.draft_tokens(start) if start else None
        if vocabulary is None or len(vocabulary) != lesson.draft_vocabulary:
            ends = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot")]
            always = [token for key in ends for token in model.metadata.integers(key)]
            vocabulary = tables.commonest(counts, lesson.draft_vocabulary, always)
        self.progress, self.vocabulary = Progress(), vocabulary
        self.was_damaged = team.ranks.leads and work.checkpoint.exists() and not self._restore()
        self.progress, self.vocabulary = team.leaders((self.progress, self.vocabulary))
        team.follow(self.optimizer.state.values())
        self.optimizer.refresh()
        self.embeddings = tables.embeddings(model, rows, device, self.dtype)
        self.output = tables.output(model, self.vocabulary, device, self.dtype)

    def _restore(self) -> bool:
        try:
            saved = torch.load(self.work.checkpoint, "cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, pickle.UnpicklingError):
            return False
        for name, tensor in self.optimizer.state.items():
            tensor.copy_(saved["state"][name])
        self.progress = Progress(**saved["progress"])
        self.vocabulary = saved["vocabulary"].numpy().copy()
        return True

    def save(self) -> None:
        if not all(weight.abs().max() < _LARGEST for weight in self.optimizer.exact.values()):
            raise self._diverged()
        if self.team.ranks.leads:
            saved = {
                "state": self.optimizer.state,
                "progress": asdict(self.progress),
                "vocabulary": torch.from_numpy(self.vocabulary),
            }
            with replacing(self.work.checkpoint) as file:
                torch.save(saved, file)

    def staged(self, batch: Batch) -> Staged:
        """A batch as tensors that the card can fetch while it computes."""
        tokens, table = torch.from_numpy(batch.tokens), self.embeddings
        arrays = (batch.states, batch.positions, batch.scored)
        parts = [tokens, *map(torch.from_numpy, arrays)]
        if table.matrix.device.type != self.team.device.type:
            parts.append(table.matrix[table.index[tokens]])
        return [part.pin_memory() for part in parts] if self.team.device.type == "cuda" else parts

    def add_gradient(self, staged: Staged) -> None:
        moved = (part.to(self.team.device, non_blocking=True) for part in staged)
        tokens, states, positions, scored, *looked_up = moved
        table, states = self.embeddings, states.to(self.dtype)
        embedded = looked_up[0] if looked_up else table.matrix[table.index[tokens]]
        outputs = self.head.unrolled(embedded, states, positions, DRAFTS).flatten(1, 2)
        following = self.output.index[tokens.flatten()[scored + 1]]
        wanted = states.flatten(0, 1)[scored]
        moves = loss.gradient(outputs.detach()[:, scored], wanted, following, self.output.matrix)
        torch.autograd.backward(outputs, torch.zeros_like(outputs).index_copy_(1, scored, moves))

    def step(self) -> None:
        gradients, progress = self.optimizer.gradients, self.progress
        self.team.add_up(gradients)
        norm = float(torch.nn.utils.get_total_norm(gradients))
        if not math.isfinite(norm):
            raise self._diverged()
        progress.steps += 1
        warmth = max(progress.steps / _WARM_UP, 10 * progress.done)
        share = min(1, warmth, (1.01 - progress.done) / _DECLINE)
        self.optimizer.step(self._rate * share, norm)

    def _diverged(self) -> InputError:
        return InputError(
            f"the loss turned to NaN or overflowed by step {self.progress.steps + 1}",
            f"Run it again with --learning-rate {min(self._rate / 4, 0.01):.2g}. The replies and "
            f"the last sound checkpoint are kept in {self.work.folder}.",
        )


def _first_weights(model: Model, start: Model | None, lesson: Lesson) -> dict[str, torch.Tensor]:
    found = {"nextn.shared_head_norm": weights.whole(model, "output_norm.weight")}
    if start:
        names = weights.head_names(start, lesson.shape)
        found |= {name: weights.whole(start, stored) for name, stored in names.items()}
    given = {name: torch.from_numpy(array) for name, array in found.items()}
    every = given if start else random_weights(lesson.shape, lesson.seed) | given
    return {name: every[name] for name in lesson.shape.tensors}
