"""Sampling from a shortlist gives what sampling from the whole vocabulary gives."""

import random
from contextlib import ExitStack

import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tools.engine import requests

WORD, PATTERN = 1, 2
# A bias this large swallows the logit, so that all these tokens tie.
TIES = [[token, 1e12] for token in range(40, 4000, 25)]

CHANGES = {
    "plain": {},
    "presence": {"presence_penalty": 1.5},
    "long window": {"presence_penalty": -9, "repeat_last_n": 200, "prompt": list(range(500, 600))},
    "repeat": {"repeat_penalty": 1.5, "frequency_penalty": 0.5},
    "rewards": {"repeat_penalty": 0.5, "frequency_penalty": -4},
    "dry": {"dry_multiplier": 9, "dry_allowed_length": 1, "prompt": "a = b + a = b + a = b"},
    "lowered": {"logit_bias": [[token, -4] for token in range(3, 700)]},
    "raised twice": {"logit_bias": [[token, 6] for token in range(3000, 3020)] * 2},
    "ties": {"logit_bias": TIES},
    "top-k last": {"samplers": ["temperature", "top_k"]},
}
GRAMMARS = {
    "none": {},
    "few tokens": {"grammar": "root ::= [0-9]+"},
    "most tokens": {"grammar": "root ::= [^e ]+"},
    "beyond ASCII": {"grammar": 'root ::= ("é" | "日本" | "a" [^\\x00-\\x7f])+'},
    "token rules": {"grammar": "root ::= (<[900]> [a-f] !<[901]> | <[50-55]>)+"},
    "nested": {"grammar": 'root ::= "(" root+ ")" | "[]"'},
    "lazy": {"grammar": 'root ::= "e" [^0-9]? [0-9]+', "grammar_lazy": True}
    | {"grammar_triggers": [{"type": PATTERN, "value": "e"}]},
    "schema": {
        "json_schema": requests.schema_request()["response_format"]["json_schema"]["schema"]
    },
    "budget": {"grammar": 'root ::= "~" .*', "reasoning_budget_start_tag": "~"}
    | {"reasoning_budget_end_tags": ["Enough!"], "reasoning_budget_message": ""}
    | {"reasoning_budget_tokens": 2},
}


@pytest.fixture(scope="module")
def servers(fork):
    """One with the shortlist, one that also has the tops of the logits, and one with neither."""
    settings = serve_settings(assets.SAPLING_TRUNK, ctx=256, server_args=["-lv", "4"])
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        started = []
        for off, tops in ("00", "01", "10"):
            patch.setenv("LLAMA_NO_SHORTLIST", off)
            patch.setenv("LLAMA_LOGIT_TOPS", tops)
            started.append(stack.enter_context(start_server(settings, fork)))
        patch.undo()
        yield started


def steps(server, options):
    """Each token that is sampled, with the candidates that it was drawn from, in their order."""
    request = {"prompt": "def parse(", "n_predict": 8, "cache_prompt": False, "seed": 1}
    request |= {"n_probs": 200, "post_sampling_probs": True, "top_p": 1, "min_p": 0}
    reply = server.client.post("/completion", request | {"return_tokens": True} | options)
    assert reply["tokens"]
    return reply["tokens"], reply.get("completion_probabilities")


def assert_same(servers, options):
    short, by_tops, whole = (steps(server, options) for server in servers)
    assert short == by_tops == whole


@pytest.mark.parametrize("change", CHANGES)
def test_biases_and_penalties(servers, change):
    for top_k in (3, 20):
        assert_same(servers, CHANGES[change] | {"top_k": top_k})


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_grammars_with_other_settings(servers, grammar):
    chance = random.Random(grammar)
    for seed, change in enumerate(["plain", "ties", chance.choice(list(CHANGES))]):
        options = {"seed": seed, "top_k": chance.choice([2, 20, 40]), "temperature": 1 + seed}
        assert_same(servers, CHANGES[change] | GRAMMARS[grammar] | options)


@pytest.mark.parametrize("top_k", [1, 128, 129, 0])
def test_the_ends_of_top_k(servers, top_k):
    options = CHANGES["ties"] | GRAMMARS["most tokens"] | {"top_k": top_k}
    assert_same(servers, options)
    assert_same(servers, options | {"temperature": 0, "n_probs": 0})


def test_the_budget_is_what_ends_the_thought(servers):
    request = {"prompt": "def parse(", "n_predict": 12, "temperature": 0} | GRAMMARS["budget"]
    assert "Enough!" in servers[0].client.post("/completion", request)["content"]


@pytest.mark.parametrize(("text", "triggers"), [("a.b", True), ("axb", False)])
def test_a_trigger_word_is_no_pattern(servers, text, triggers):
    tokens = [servers[0].client.post("/tokenize", {"content": c})["tokens"][0] for c in text + "z"]
    request = {"prompt": "#", "n_predict": 4, "temperature": 0, "presence_penalty": 1000}
    request |= {"logit_bias": [[token, 800 - 100 * i] for i, token in enumerate(tokens)]}
    request |= {"grammar": 'root ::= "a.b!"', "grammar_lazy": True}
    request |= {"grammar_triggers": [{"type": WORD, "value": "a.b"}]}
    reply = servers[0].client.post("/completion", request)
    assert reply["content"] == text + ("!" if triggers else "z")


def test_penalties_and_biases_are_served_from_the_shortlist(servers):
    def uses(words):
        return [server.log.read_bytes().count(words) for server in servers]

    options = CHANGES["presence"] | CHANGES["dry"] | CHANGES["ties"] | {"top_k": 20}
    count = uses(b"a shortlist of")[0] + 1
    assert_same(servers, options)
    assert uses(b"a shortlist of")[::2] == [count, 0]
    assert [found > 0 for found in uses(b"by their tops")] == [False, True, False]
