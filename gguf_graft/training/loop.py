"""The head learns from the corpus. This runs in a child, with no trunk loaded."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from gguf_graft.errors import InputError
from gguf_graft.host.jobs import Events
from gguf_graft.storage import open_model
from gguf_graft.training.batches import Batch, batches
from gguf_graft.training.budget import Learning
from gguf_graft.training.corpus import Row, read_rows, token_count
from gguf_graft.training.export import write_donor
from gguf_graft.training.learner import Learner, Staged
from gguf_graft.training.lesson import Lesson
from gguf_graft.training.ranks import Ranks
from gguf_graft.training.team import Team
from gguf_graft.training.work import Work

_STEPS, _LEAST_STEPS = 4000, 600  # that a run aims at, within these tokens a step
_STEP_TOKENS = (1024, 32_768)
_BUSY_CARD = 1e11  # tokens times parameters
_CHECKPOINT_SECONDS = 15
_CHECKPOINT_SHARE = 0.05  # of the time, at most


def learn(
    model: Path,
    work: Work,
    lesson: Lesson,
    held_out: list[int],
    plan: Learning,
    ranks: Ranks,
    deadline: float,
    stop: threading.Event,
) -> Events:
    """Learn until `deadline` or the last epoch, and leave the head as `work.donor`."""
    torch.set_num_threads(plan.threads)
    # cuDNN compiles its attention anew for each length of batch, which takes longer than a step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    on_card = plan.on_card and torch.cuda.is_available()
    if plan.on_card and not on_card:
        yield {"note": "This PyTorch cannot use the card, so the head learns on the CPU"}
    team, trunk = Team(ranks, torch.device("cuda:0" if on_card else "cpu")), open_model(model)
    with team.joined():
        unseen = set(team.leaders(held_out))
        rows = [row for row in read_rows(work.folder, ranks) if row.key not in unseen]
        written, idle = team.total(token_count(rows), not rows)
        if idle:
            raise InputError("a process has no replies to learn from", "Give more --minutes.")
        learner = Learner(trunk, work, lesson, rows, team)
        if learner.was_damaged:
            yield {"note": f"{work.checkpoint} is damaged, so learning begins again"}
        began, before = time.time(), learner.progress.tokens
        yield from _steps(learner, rows, lesson, plan, lesson.epochs * written, deadline, stop)
        rate = (learner.progress.tokens - before) / max(time.time() - began, 1e-3)
    if ranks.leads and learner.progress.done == 1:
        arrays = {name: weight.cpu().numpy() for name, weight in learner.optimizer.exact.items()}
        is_short = len(learner.vocabulary) < lesson.shape.vocabulary
        write_donor(trunk, arrays, learner.vocabulary if is_short else None, work.donor)
    yield {**asdict(learner.progress), "written": written, "on_card": on_card, "rate": rate}


def _steps(
    learner: Learner,
    rows: Sequence[Row],
    lesson: Lesson,
    plan: Learning,
    tokens: float,
    deadline: float,
    stop: threading.Event,
) -> Events:
    """The run is as far along as the clock or the count of `tokens` says, whichever is ahead."""
    team, progress = learner.team, learner.progress
    own_share = _step_tokens(tokens, lesson.shape.parameters, team)
    parts = math.ceil(own_share / plan.batch)
    random = np.random.default_rng([lesson.seed, team.ranks.rank, progress.steps])
    source = _ahead(learner, batches(rows, int(own_share / parts), lesson.context, random))

    began, resumed_at = time.time(), progress.done
    next_save, stopping = began + _CHECKPOINT_SECONDS, 0.0
    while progress.done < 1 and not stopping:
        seen = 0
        for _ in range(parts):
            size, staged = next(source)
            learner.add_gradient(staged)
            seen += size
        learner.step()
        timed = (time.time() - began) / max(deadline - began, 1e-3) * team.ranks.leads
        all_seen, timed, stopping = team.total(seen, timed, stop.is_set())
        progress.tokens += all_seen
        progress.done = min(1, max(progress.tokens / tokens, resumed_at + (1 - resumed_at) * timed))
        if stopping or progress.done == 1 or time.time() > next_save:
            saving = time.time()
            learner.save()
            pause = max(_CHECKPOINT_SECONDS, (time.time() - saving) / _CHECKPOINT_SHARE)
            next_save = time.time() + pause
        yield {"done": progress.done}


def _step_tokens(tokens: float, parameters: int, team: Team) -> float:
    """This process's share of a step. A card spends a small head's short steps on launches."""
    least, most = _STEP_TOKENS
    busy = _BUSY_CARD / parameters if team.device.type == "cuda" else 0
    each = tokens / team.ranks.count
    return max(min(each / _STEPS, most / team.ranks.count), min(busy, each / _LEAST_STEPS), least)


def _ahead(learner: Learner, source: Iterator[Batch]) -> Iterator[tuple[int, Staged]]:
    """Each batch's size and tensors. The next is read from disk meanwhile."""

    def fetch() -> tuple[int, Staged]:
        batch = next(source)
        return batch.size, learner.staged(batch)

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(fetch)
        while True:
            ready, coming = coming.result(), pool.submit(fetch)
            yield ready
