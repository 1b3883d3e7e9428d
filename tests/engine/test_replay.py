"""Rollback by replay: whatever befalls a sequence, its state is the one that plain steps give.

`python -m tests.engine.test_replay MODEL [GPU_LAYERS]`, in a build's environment, prints the counts
for any qwen35 of four blocks, in which no recurrent state depends on attention.
"""

import ctypes
import json
import os
import random
import sys
import zlib
from collections import Counter
from functools import cache

import numpy as np

from gguf_graft.engine.builds import open_build
from tools.engine.lab import run_module

DRAFTS = 31
LENGTH = 100
SEQUENCES = 3
RECURRENT_PART, ON_DEVICE = 1, 2  # LLAMA_STATE_SEQ_FLAGS
REJECTED = 7
TEXTS = [[10 + (start + i * 7919) % 250 for i in range(LENGTH)] for start in (0, 99)]


class Context:
    """Several sequences, each some way into one of the texts."""

    def __init__(self, engine, drafts, sequences=1):
        import llama_cpp

        self.llama, self.engine, self.drafts = llama_cpp, engine, drafts
        options = engine.defaults
        options.n_ctx, options.n_rs_seq, options.n_seq_max = 512, drafts, sequences
        options.kv_unified = sequences > 1
        self.context = llama_cpp.llama_init_from_model(engine.model, options)
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.batch = llama_cpp.llama_batch_init(512, 0, 1)
        self.places = {seq: (seq % len(TEXTS), 0) for seq in range(sequences)}

    def decode(self, parts):
        """`parts` gives each sequence a count of its own tokens, then of wrong ones."""
        batch, count = self.batch, 0
        for seq, (right, wrong) in parts.items():
            text, at = self.places[seq]
            for i, token in enumerate(TEXTS[text][at : at + right] + [REJECTED] * wrong):
                batch.token[count], batch.pos[count], batch.logits[count] = token, at + i, i < right
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, seq
                count += 1
            self.places[seq] = (text, at + right)
        batch.n_tokens = count
        assert self.llama.llama_decode(self.context, batch) == 0

    def logits(self, row):
        pointer = self.llama.llama_get_logits_ith(self.context, row)
        return np.ctypeslib.as_array(pointer, (self.engine.vocab_size,)).copy()

    def drop(self, seq, beyond=0):
        """Whether the sequence goes back to `beyond` tokens after its last right one."""
        return self.llama.llama_memory_seq_rm(self.memory, seq, self.places[seq][1] + beyond, -1)

    def restart(self, seq, text):
        self.places[seq] = (text, 0)
        assert self.drop(seq)

    def copy(self, source, target):
        self.restart(target, 0)
        self.llama.llama_memory_seq_cp(self.memory, source, target, -1, -1)
        self.places[target] = self.places[source]

    def save(self, seq, flags=0):
        size = self.llama.llama_state_seq_get_size_ext(self.context, seq, flags)
        data = (ctypes.c_uint8 * size)()
        assert self.llama.llama_state_seq_get_data_ext(self.context, data, size, seq, flags) == size
        return data, self.places[seq], flags

    def restore(self, seq, saved):
        data, self.places[seq], flags = saved
        assert self.llama.llama_state_seq_set_data_ext(self.context, data, len(data), seq, flags)

    def reload(self):
        """Save and restore the whole context."""
        size = self.llama.llama_state_get_size(self.context)
        data = (ctypes.c_uint8 * size)()
        assert self.llama.llama_state_get_data(self.context, data, size) == size
        assert self.llama.llama_state_set_data(self.context, data, size) == size

    def digest(self, seq):
        return zlib.crc32(memoryview(self.save(seq, RECURRENT_PART)[0])[8:])  # after the seq's id


def plain_steps(engine):
    """The state and the logits at each place."""
    plain, states, logits = Context(engine, 0), {}, {}
    for text in range(len(TEXTS)):
        plain.restart(0, text)
        for _ in range(LENGTH):
            plain.decode({0: (1, 0)})
            states[plain.places[0]], logits[plain.places[0]] = plain.digest(0), plain.logits(0)
    return states, logits


def every_width(engine, states, logits, invariant_width):
    context, found, rng = Context(engine, DRAFTS), Counter(), random.Random(0)
    for width in range(1, DRAFTS + 2):
        right = rng.choice([1, width, rng.randint(1, width)])
        if context.places[0][1] + right > LENGTH:
            context.restart(0, 0)
        context.decode({0: (right, width - right)})
        if width <= invariant_width:
            last = context.logits(right - 1)
            found["logits"] += not np.array_equal(last, logits[context.places[0]])
        found["before the rollback"] += context.digest(0) != states[context.places[0]]
        found["too far"] += context.drop(0, -right) if context.places[0][1] > right else 0
        assert context.drop(0, (width - right) // 2) and context.drop(0)
        found["states"] += context.digest(0) != states[context.places[0]]
        found["rollbacks"] += right < width
    return found


def any_order(engine, states):
    """Batches of unequal parts, between copies, removals, saves and restores."""
    context, found, rng = Context(engine, 7, SEQUENCES), Counter(), random.Random(1)
    for _ in range(100):
        seq, other = rng.sample(range(SEQUENCES), 2)
        action = rng.choice(["decode"] * 5 + ["copy", "copy", "move", "hold", "reload", "restart"])
        if action == "decode":
            parts = {}
            for chosen in rng.sample(range(SEQUENCES), rng.randint(1, SEQUENCES)):
                if context.places[chosen][1] + 10 > LENGTH:
                    context.restart(chosen, rng.randrange(len(TEXTS)))
                parts[chosen] = rng.choice([(10, 0), (rng.randint(1, 5), rng.randint(0, 3))])
            context.decode(parts)
            assert all(context.drop(chosen) for chosen in parts)
        elif action == "restart" or context.places[seq][1] == 0:
            context.restart(seq, rng.randrange(len(TEXTS)))
        elif action == "copy":
            context.copy(seq, other)
        elif action == "reload":
            context.reload()
        else:
            saved = context.save(seq, ON_DEVICE | RECURRENT_PART if action == "hold" else 0)
            context.restore(seq if action == "hold" else other, saved)
        for seq, place in context.places.items():
            if place[1]:
                found["compared"] += 1
                found["states"] += context.digest(seq) != states[place]
    return found


def prompt_after_a_record(engine):
    """Two sequences that share a start each read on, by as much as a prompt kernel needs."""
    digests = []
    for drafts in (0, DRAFTS):
        context = Context(engine, drafts, SEQUENCES)
        context.decode({2: (5, 3 if drafts else 0)})
        assert context.drop(2)
        context.copy(2, 0)
        for seq in (0, 2):
            context.decode({seq: (70, 0)})
            digests.append(context.digest(seq))
    return len(set(digests))


def beside_snapshots(engine, logits):
    """The error of the next logits, after upstream's operations take a state and return it."""
    replaying = Context(engine, DRAFTS)
    os.environ["LLAMA_NO_DELTA_STEP"] = "1"
    upstream = Context(engine, 3)
    del os.environ["LLAMA_NO_DELTA_STEP"]

    replaying.decode({0: (5, 0)})
    replaying.decode({0: (70, 0)})  # a prompt, after recorded tokens
    errors = []
    for giver, taker in [(replaying, upstream), (upstream, replaying)]:
        giver.decode({0: (3, 1)})
        assert giver.drop(0)
        taker.restore(0, giver.save(0))
        taker.decode({0: (1, 0)})
        expected = logits[taker.places[0]]
        errors.append(float(np.linalg.norm(taker.logits(0) - expected) / np.linalg.norm(expected)))
    return errors


def main(model, gpu_layers="-1"):
    from gguf_graft.measure.bindings.decoder import MAX_WIDTH, Engine

    engine = Engine(model, "f16", "f16", int(os.getenv("LLAMA_ARG_THREADS", "2")), int(gpu_layers))
    states, logits = plain_steps(engine)
    found = {
        "widths": every_width(engine, states, logits, MAX_WIDTH),
        "orders": any_order(engine, states),
        "states after a prompt": prompt_after_a_record(engine),
        "errors": beside_snapshots(engine, logits),
    }
    print(json.dumps(found))


@cache
def outcome(fork_dir, *arguments):
    return json.loads(run_module(open_build(fork_dir), "tests.engine.test_replay", *arguments))


def test_a_rollback_from_any_width_gives_the_plain_state(lab):
    found = outcome(lab.fork.bin_dir, lab.sapling("PTQ1_0"))["widths"]
    assert (found["states"], found["logits"], found["too far"]) == (0, 0, 0)
    assert found["before the rollback"] == found["rollbacks"] > 10


def test_so_do_several_sequences_in_any_order(lab):
    found = outcome(lab.fork.bin_dir, lab.sapling("PTQ1_0"))["orders"]
    assert found["states"] == 0
    assert found["compared"] > 200


def test_a_prompt_takes_up_the_record_first(lab):
    assert outcome(lab.fork.bin_dir, lab.sapling("PTQ1_0"))["states after a prompt"] == 1


def test_snapshots_and_replay_read_each_others_states(lab):
    assert max(outcome(lab.fork.bin_dir, lab.sapling("PTQ1_0"))["errors"]) < 0.02


if __name__ == "__main__":
    main(*sys.argv[1:])
