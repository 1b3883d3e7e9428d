"""The PyTorch head against the engine's draft graph, by way of the files that training writes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gguf_graft import assets, merge
from gguf_graft.storage import open_model
from gguf_graft.training import weights
from gguf_graft.training.export import write_donor
from gguf_graft.training.head import Head, random_weights
from gguf_graft.training.shape import HeadShape
from tools import tiny_models

LENGTH, ORIGIN, STEPS = 16, 11, 3


def trunk_of(name, folder):
    if name == "sapling":
        return assets.SAPLING_TRUNK
    if name == "qwen35":
        return tiny_models.headless(tiny_models.FAMILIES[name]()).write(folder / "trunk.gguf")
    return tiny_models.headless(tiny_models.shared(name)).write(folder / "trunk.gguf")


class Pair:
    """One head, in PyTorch and on the engine."""

    def __init__(self, name, short, on_engine, folder):
        model = open_model(trunk_of(name, folder))
        self.shape, random = HeadShape.of(model), np.random.default_rng(0)
        self.weights = {
            name: (weight if weight.ndim > 1 else torch.rand_like(weight) + 0.5).half().float()
            for name, weight in random_weights(self.shape, 0).items()
        }
        every = np.arange(self.shape.vocabulary, dtype=np.int32)
        self.vocabulary = np.sort(random.choice(every, 96, replace=False)) if short else every
        arrays = {name: weight.numpy() for name, weight in self.weights.items()}
        write_donor(model, arrays, self.vocabulary if short else None, folder / "donor.gguf")
        merge(model.label, folder / "donor.gguf", folder / "graft.gguf")

        tokens = random.integers(self.shape.vocabulary, size=LENGTH)
        self.states = random.standard_normal((LENGTH, self.shape.width), np.float32)
        self.embeddings = weights.whole(model, "token_embd.weight")[tokens]
        self.matrix = weights.whole(model, weights.output_name(model))[self.vocabulary]
        inputs = {"tokens": tokens, "states": self.states, "origin": ORIGIN, "steps": STEPS}
        self.engine = on_engine("draft_graph", model=folder / "graft.gguf", **inputs)

    def errors(self, shape=None):
        """For each step, the worst relative distance between the two."""
        inputs = (self.embeddings, self.states, np.arange(LENGTH))
        head = Head(shape or self.shape, self.weights)
        outputs = head.unrolled(*(torch.from_numpy(part)[None] for part in inputs), STEPS)
        worst = [0.0] * STEPS
        for row in self.engine:
            ours = self.matrix @ outputs[row["step"], 0, row["position"]].numpy()
            theirs = np.array(row["logits"])[self.vocabulary]
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            worst[row["step"]] = max(worst[row["step"]], error)
        return worst


@pytest.mark.parametrize(
    ("name", "short", "tolerance"),
    [
        ("llama", True, 0.005),
        ("qwen2", False, 0.005),
        ("qwen3", False, 0.005),
        ("qwen3moe", True, 0.005),
        ("gemma3", False, 0.005),
        ("qwen35", False, 0.005),
        # Rotated ternary tables, whose product rounds its input to 8 bits.
        ("sapling", False, 0.02),
        ("sapling", True, 0.02),
    ],
)
def test_pytorch_and_the_engine_give_the_same_logits(name, short, tolerance, on_engine, tmp_path):
    torch.manual_seed(0)
    pair = Pair(name, short, on_engine, tmp_path)
    assert [row["step"] for row in pair.engine] == [0] * (ORIGIN + 1) + [1, 2]
    assert max(pair.errors()) < tolerance
    for row in pair.engine:
        assert np.flatnonzero(np.isfinite(row["logits"])).tolist() == pair.vocabulary.tolist()
    # The comparison sees a head that merely turns its keys at another rate.
    assert min(pair.errors(replace(pair.shape, rope_base=50.0))) > 2 * tolerance
