"""Drafting changes none of the probabilities in a reply."""

import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings

REQUEST = {"prompt": "def parse(", "n_predict": 24, "n_probs": 5, "seed": 1, "cache_prompt": False}
CASES = {
    "before-sampling": {"temperature": 0},
    "greedy": {"temperature": 0, "post_sampling_probs": True},
    "seeded": {"temperature": 0.7, "presence_penalty": 1.5, "post_sampling_probs": True},
    "grammar": {"temperature": 0.7, "grammar": "root ::= [a-z ,]+", "post_sampling_probs": True},
}


def replies(fork, **choices):
    with start_server(serve_settings(assets.SAPLING_DONOR, ctx=256, **choices), fork) as server:
        post = server.client.post
        return {name: post("/completion", REQUEST | case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def plain(fork):
    return replies(fork, draft=0)


@pytest.fixture(scope="module")
def drafted(fork):
    return replies(fork, draft=3)


@pytest.mark.parametrize("case", CASES)
def test_drafted_tokens_have_the_rows_of_plain_decoding(plain, drafted, case):
    assert drafted[case]["timings"]["draft_n_accepted"] > 0
    rows = drafted[case]["completion_probabilities"]
    assert all(row.get("top_probs") or row.get("top_logprobs") for row in rows)
    assert rows == plain[case]["completion_probabilities"]


def test_replies_name_the_model_and_not_its_folder(plain):
    assert plain["greedy"]["model"] == assets.SAPLING_DONOR.stem
