"""The model writes questions and replies, many at once, and its hidden states are kept.

This runs in a child, on the build's bindings. Every sequence of a batch advances by one token a
step, whether that token is the template's, the user's or the model's own.
"""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_graft.errors import InputError
from gguf_graft.host.jobs import Events
from gguf_graft.measure.bindings.decoder import Engine, llama
from gguf_graft.training.budget import Writing
from gguf_graft.training.corpus import Row, write_shard
from gguf_graft.training.prompting import Frame, Prompting
from gguf_graft.training.ranks import Ranks
from gguf_graft.training.sampling import sample
from gguf_graft.training.weights import Floats, Tokens

_LONGEST_QUESTION = 128
_REPLY_TEMPERATURES = (0.0, 0.4, 0.7, 1.0)
_SHARD_SECONDS = 5


class _Batch:
    """One of the engine's contexts, in which `slots` sequences have a cache each."""

    def __init__(self, engine: Engine, slots: int, length: int) -> None:
        how = engine.defaults
        how.n_ctx, how.n_seq_max, how.kv_unified = slots * length, slots, False
        how.n_batch = how.n_ubatch = how.n_outputs_max = slots
        how.n_outputs_max_per_seq = 1
        self._context = llama.llama_init_from_model(engine.model, how)
        if not self._context:
            raise MemoryError
        llama.llama_set_embeddings_nextn(self._context, True, True)
        self.width: int = llama.llama_model_n_embd(engine.model)
        self._slots, self._vocabulary = slots, engine.vocab_size
        self._batch = batch = llama.llama_batch_init(slots, 0, 1)
        batch.n_tokens = slots
        for slot in range(slots):
            batch.n_seq_id[slot], batch.seq_id[slot][0], batch.logits[slot] = 1, slot, True
        self._tokens = np.ctypeslib.as_array(batch.token, (slots,))
        self._positions = np.ctypeslib.as_array(batch.pos, (slots,))

    def step(self, tokens: Tokens, positions: NDArray[Any]) -> tuple[Floats, Floats]:
        """Each sequence's logits and hidden state, which hold until the next step."""
        self._tokens[:], self._positions[:] = tokens, positions
        if status := llama.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama.llama_get_logits(self._context)
        states = llama.llama_get_embeddings_nextn(self._context)
        return (
            np.ctypeslib.as_array(logits, (self._slots, self._vocabulary)),
            np.ctypeslib.as_array(states, (self._slots, self.width)),
        )

    def forget(self, slot: int) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), slot, -1, -1)


class _Lane:
    """A batch of conversations, each of which makes way for a new one when it ends."""

    def __init__(
        self,
        batch: _Batch,
        slots: int,
        prompting: Prompting,
        questions: Iterator[list[int]],
        is_end: NDArray[np.bool_],
        random: np.random.Generator,
        finished: queue.SimpleQueue[Row],
    ) -> None:
        self._batch, self._prompting, self._questions = batch, prompting, questions
        self._is_end, self._random, self._finished = is_end, random, finished
        self._slots = np.arange(slots)
        self._tokens = np.zeros((slots, prompting.length + 1), np.int32)
        self._states = np.zeros((slots, prompting.length, batch.width), np.float16)
        # For each slot: the tokens decoded and known, where its reply begins (0 while the model
        # is still asking), the token that would close its question, and where that must end.
        self._read, self._known, self._reply, self._closer, self._limit = np.zeros((5, slots), int)
        self._temperature = np.ones(slots, np.float32)
        self._frames = [prompting.frames[0]] * slots
        self.written = 0
        for slot in range(slots):
            self._begin(slot)

    def run(self, stop: threading.Event, tokens: int) -> None:
        try:
            while self.written < tokens and not stop.is_set():
                self._step()
        finally:
            for slot in self._slots.tolist():
                self._keep(slot)

    def _step(self) -> None:
        slots, read = self._slots, self._read
        logits, states = self._batch.step(self._tokens[slots, read], read)
        with np.errstate(over="ignore"):
            self._states[slots, read] = states
        read += 1
        self.written += len(slots)
        drawn = sample(logits, self._temperature, self._random)
        free = read >= self._known
        self._tokens[slots[free], read[free]] = drawn[free]
        ends = self._is_end[drawn] | (drawn == self._closer) | (read >= self._limit)
        for slot in slots[free & ends]:
            if not self._reply[slot] and read[slot] > self._known[slot]:
                self._answer(slot, read[slot])
            else:  # a reply has ended, or a question before it began
                self._keep(slot)
                self._batch.forget(slot)
                self._begin(slot)

    def _begin(self, slot: int) -> None:
        frames, length = self._prompting.frames, self._prompting.length
        frame: Frame = frames[self._random.integers(len(frames))]
        question = next(self._questions)
        known = len(frame.before) + len(question)
        self._frames[slot] = frame
        self._tokens[slot, :known] = frame.before + question
        self._read[slot], self._known[slot], self._reply[slot] = 0, known, 0
        self._temperature[slot], self._closer[slot] = 1, frame.after[0]
        self._limit[slot] = known + min(_LONGEST_QUESTION, (length - known - len(frame.after)) // 2)
        if question:
            self._answer(slot, known)

    def _answer(self, slot: int, end: int) -> None:
        """Close the question at `end`, and let the model reply."""
        after = self._frames[slot].after
        self._tokens[slot, end : end + len(after)] = after
        self._known[slot] = self._reply[slot] = end + len(after)
        self._closer[slot], self._limit[slot] = -1, self._prompting.length
        self._temperature[slot] = self._random.choice(_REPLY_TEMPERATURES)

    def _keep(self, slot: int) -> None:
        end, reply = self._read[slot], int(self._reply[slot])
        if 0 < reply < end:
            tokens, states = self._tokens[slot, :end].copy(), self._states[slot, :end].copy()
            self._finished.put(Row(tokens, states, reply))


def write_replies(
    model: Path,
    folder: Path,
    prompting: Prompting,
    plan: Writing,
    ranks: Ranks,
    deadline: float,
    tokens: int,
    seed: list[int],
    stop: threading.Event,
) -> Events:
    """Write shards until `deadline`, or until about `tokens` have been decoded."""
    engine = Engine(str(model), "f16", "f16", plan.threads, plan.gpu_layers)
    is_end = np.array([llama.llama_vocab_is_eog(engine.vocab, i) for i in range(engine.vocab_size)])
    random = np.random.default_rng([*seed, ranks.rank])
    # Every other conversation is on one of the user's prompts; an empty one is the model's to ask.
    own = [prompting.questions[i] for i in random.permutation(len(prompting.questions))]
    questions = itertools.cycle([part for question in own for part in (question, [])] or [[]])
    finished: queue.SimpleQueue[Row] = queue.SimpleQueue()
    slots = max(1, min(plan.slots, tokens // (2 * prompting.length * plan.lanes)))
    batches = [_Batch(engine, slots, prompting.length) for _ in range(plan.lanes)]
    lanes = [
        _Lane(batch, slots, prompting, questions, is_end, generator, finished)
        for batch, generator in zip(batches, random.spawn(plan.lanes), strict=True)
    ]

    def save() -> None:
        rows = [finished.get() for _ in range(finished.qsize())]
        # An infinity or a NaN has all the bits of its exponent set.
        if any((row.states.view(np.uint16) & 0x7C00).max() == 0x7C00 for row in rows):
            message = f"{model} computes hidden states that are not finite"
            raise InputError(message, "The file is damaged: `graft audit` may tell where.")
        if rows:
            write_shard(folder, ranks, rows)

    began = saved = time.time()
    with ThreadPoolExecutor(plan.lanes) as pool:
        done = threading.Event()
        running = [pool.submit(lane.run, done, math.ceil(tokens / plan.lanes)) for lane in lanes]
        try:
            while not stop.is_set() and time.time() < deadline:
                if wait(running, min(0.5, deadline - time.time()), FIRST_EXCEPTION).done:
                    break
                if time.time() - saved > _SHARD_SECONDS:
                    saved = time.time()
                    save()
                written = sum(lane.written for lane in lanes)
                yield {"done": max(written / tokens, (time.time() - began) / (deadline - began))}
        finally:
            done.set()
            wait(running)
            save()
    for lane in running:
        lane.result()
    yield {"rate": sum(lane.written for lane in lanes) / (time.time() - began)}
