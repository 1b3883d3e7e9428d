"""Each of several clients gets the bits that it would get alone, in a context that they share.

The context is four pages of 256 cells, so that runs of cells are moved and replies have to wait.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from gguf_graft import assets
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.measure.completions import PATH, user
from gguf_graft.measure.identity.together import ask_alone, compare_together
from gguf_graft.measure.transcripts import make_cases
from gguf_graft.serving.client import ServerRefusal
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.serving.tunings import untuned
from gguf_graft.workflows.launch import fit
from tools.engine.lab import made_up_prompt
from tools.sapling.export import write_random
from tools.sapling.shapes import SAPLING
from tools.tiny_models import FAMILIES

DONOR = assets.SAPLING_DONOR
CTX = 1024
# The lengths of prompts and replies. The first four start together, and outgrow the context.
VISITS = [(150, 130), (9, 290), (170, 110), (70, 140), (600, 12), (33, 40)]


def settings_of(model, *arguments, ctx=CTX, **choices):
    return serve_settings(model, ctx=ctx, server_args=["-ub", "64", *arguments], **choices)


def request_of(number, vocabulary):
    prompt, reply = VISITS[number]
    tokens = [3 + (token + number) % (vocabulary - 3) for token in made_up_prompt(prompt)]
    asked = {"prompt": tokens, "n_predict": reply, "temperature": number % 2, "seed": number}
    return {**asked, "ignore_eos": True, "n_probs": 3, "cache_prompt": False}


def vocabulary_of(server):
    return server.client.get("/v1/models")["data"][0]["meta"]["n_vocab"]


def visit_all(server, clients, hang_up=False):
    vocabulary = vocabulary_of(server)

    def visit(number):
        request = request_of(number, vocabulary)
        if hang_up and number % 3 == 0:
            with closing(
                server.client.stream("/completion", {**request, "stream": True})
            ) as events:
                list(islice(events, 3))
        return server.client.post("/completion", request)

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(visit, range(len(VISITS))))


def scores(answers):
    return [answer["completion_probabilities"] for answer in answers]


@pytest.fixture(scope="module")
def alone(fork):
    with start_server(settings_of(DONOR, draft=3), fork) as server:
        return visit_all(server, 1)


def test_clients_get_their_own_bits_and_drafts_though_the_context_overflows(fork, alone):
    with start_server(settings_of(DONOR, "-np", "4", draft=3), fork) as server:
        assert server.client.context() == CTX
        together = visit_all(server, 4)
        log = server.log.read_text(errors="replace")
    assert scores(together) == scores(alone)
    assert "waits in host memory" in log

    def accepted(answers):
        return sum(answer["timings"]["draft_n_accepted"] for answer in answers)

    assert accepted(together) == pytest.approx(accepted(alone), rel=0.03)


def test_a_run_of_cells_moves_out_of_the_way_of_one_that_takes_most_of_the_context(fork, alone):
    with start_server(settings_of(DONOR, "-np", "2", "-lv", "5", draft=3), fork) as server:

        def visit(number, slot, **more):
            request = request_of(number, vocabulary_of(server))
            request |= {"id_slot": slot, "cache_prompt": True, **more}
            return server.client.post("/completion", request)

        visit(5, 0)
        visit(0, 1, n_predict=1)
        long, back = visit(4, 0), visit(0, 1)
        assert "moving 2 runs" in server.log.read_text(errors="replace")
    assert (scores([long, back]), back["timings"]["cache_n"]) == (scores(alone[4::-4]), 128)


def test_also_with_the_default_drafting_and_clients_that_hang_up(fork, alone):
    settings = untuned(settings_of(DONOR, "-np", "4"), fork)
    assert settings.adaptive
    with start_server(settings, fork) as server:
        assert scores(visit_all(server, 5, hang_up=True)) == scores(alone)


@pytest.mark.parametrize("family", ["llama", "qwen3moe", "gemma3", "qwen35moe"])
def test_also_in_other_architectures(fork, tmp_path, family):
    model = FAMILIES[family]().write(tmp_path / "model.gguf")
    stretched = ["--override-kv", f"{family}.context_length=int:{CTX}"]
    with start_server(settings_of(model, *stretched, draft=0), fork) as server:
        expected = scores(visit_all(server, 1))
    with start_server(settings_of(model, *stretched, "-np", "4", draft=2), fork) as server:
        assert server.client.properties()["independent_slots"]
        assert scores(visit_all(server, 6)) == expected


def test_also_where_a_large_vocabulary_has_the_drafts_judged_in_threads(fork, tmp_path):
    model = tmp_path / "model.gguf"
    write_random(model, "Q8_0", replace(SAPLING, vocab=65536), head=True)
    requests = [request_of(number, 4096) | {"n_predict": 12} for number in (1, 3, 5)]
    found = []
    for slots in (1, 3):
        settings = settings_of(model, "-np", str(slots), draft=1)
        with start_server(settings, fork) as server, ThreadPoolExecutor(slots) as pool:
            found.append(scores(pool.map(server.client.post, ["/completion"] * 3, requests)))
    assert found[0] == found[1]


def test_the_engine_and_the_table_agree_on_which_architectures_share(fork):
    source = (fork.source_dir / "src/llama-kv-pool.cpp").read_text()
    named = {name.lower() for name in re.findall(r"LLM_ARCH_(\w+)", source)}
    assert named == {name for name, known in ARCHITECTURES.items() if known.shares_context}


def test_identity_finds_the_difference_that_upstream_s_slots_make(fork):
    with start_server(settings_of(DONOR, "-np", "4", "-no-kvu", ctx=4096), fork) as server:
        assert not server.client.properties()["independent_slots"]
        cases = make_cases(server.client, 5, 24)
        company = compare_together(server.client, cases, ask_alone(server.client, cases))
    assert [failure.code for failure in company.failures()] == ["concurrent-differs"]


def test_several_choices_copy_their_prompt_if_the_copies_fit(fork):
    request = {"messages": [user("What is a list?")], "max_tokens": 12, "temperature": 0}
    with start_server(settings_of(DONOR, "-np", "3"), fork) as server:
        [one] = server.client.post(PATH, request)["choices"]
        three = server.client.post(PATH, {**request, "n": 3})["choices"]
        assert [choice["message"] for choice in three] == 3 * [one["message"]]
        with pytest.raises(ServerRefusal, match="3 copies of a prompt"):
            server.client.post("/completion", {"prompt": [5] * 400, "n_cmpl": 3})
        with pytest.raises(ServerRefusal, match="exceeds the available context"):
            server.client.post("/completion", {"prompt": [5] * CTX})


def test_serve_adds_the_slots_that_memory_allows(fork, command):
    def served(*more):
        return command("serve", DONOR, "--server", fork.server, "--dry-run", "--json", *more).json

    assert (served()["slots"], served()["adaptive"]) == (4, True)
    assert served("-np", 1)["slots"] == served("--no-invariant")["slots"] == 1
    assert "--kv-unified" in served("-np", 2)["command"]

    settings = serve_settings(DONOR, ctx=4096)
    one, four = (fit(settings, vram=1 << 40, several=several) for several in (False, True))
    assert (one.slots, four.slots, four.needed > one.needed) == (1, 4, True)
    sizes = one.needed, four.needed - 1, four.needed
    assert [fit(settings, vram=size, several=True).slots for size in sizes] == [1, 3, 4]
