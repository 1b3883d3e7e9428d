"""Sampling from a shortlist gives what sampling from the whole vocabulary gives."""

import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings

# Raising any token turns the shortlist off, and by this much it changes no logit.
WHOLE_VOCABULARY = [[5, 1e-30]]


@pytest.fixture(scope="module")
def sample(fork):
    settings = serve_settings(assets.SAPLING_TRUNK, ctx=256)
    with start_server(settings, fork) as server:

        def candidates(**options):
            request = {"prompt": "def parse(", "n_predict": 12, "seed": 1, "cache_prompt": False}
            request |= {"n_probs": 200, "post_sampling_probs": True, "top_p": 1, "min_p": 0}
            reply = server.client.post("/completion", request | options)
            return [
                (step["id"], [(top["id"], top["prob"]) for top in step["top_probs"]])
                for step in reply["completion_probabilities"]
            ]

        yield candidates


@pytest.mark.parametrize("top_k", [1, 20, 128, 129, 0])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"presence_penalty": 1.5},
        {"samplers": ["temperature", "top_k"]},
        {"grammar": "root ::= [0-9]+"},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_samplers_see_the_same_candidates(sample, top_k, options):
    found = sample(top_k=top_k, **options)
    assert found
    assert found == sample(top_k=top_k, logit_bias=WHOLE_VOCABULARY, **options)


@pytest.mark.parametrize("repeats", [1, 2])
def test_lowered_tokens_make_room_for_others(sample, repeats):
    (_, best), *_ = unbiased = sample(top_k=30)
    biases = [[token, -4.0] for token, _ in best] * repeats
    found = sample(top_k=3, logit_bias=biases)
    assert found[0][1] != unbiased[0][1][:3]
    assert found == sample(top_k=3, logit_bias=biases + WHOLE_VOCABULARY)
