"""A head drafts in one graph what it drafts step by step, and a context keeps its graphs."""

import re
import subprocess
from contextlib import contextmanager

import pytest

from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tools.server_log import read_log
from tools.tiny_models import FAMILIES, VOCAB, rotated, with_draft_vocabulary

DRAFT = re.compile(r"draft candidate +0, pos +(\d+): +(\d+) \( *([\d.]+)\)")
PROMPT = [5, 80, 200, 9]
HEADS = {
    "gated, rotated": (lambda: rotated(FAMILIES["qwen35"]()), []),
    "with a vocabulary, among slots": (
        lambda: with_draft_vocabulary(FAMILIES["llama"](), range(VOCAB - 1, 0, -2)),
        ["-np", "2", "--kv-unified"],
    ),
    "beside a window, without flash attention": (FAMILIES["gemma3"], ["-fa", "off"]),
}


@contextmanager
def serving(fork, model, *arguments, draft=3):
    arguments = ["--verbose", "--no-warmup", "-t", "1", *map(str, arguments)]
    settings = serve_settings(model, ctx=512, draft=draft, cache_type="f16", server_args=arguments)
    with start_server(settings, fork) as server:
        yield server


def complete(server, prompt, length):
    request = {"prompt": prompt, "n_predict": length, "temperature": 0, "ignore_eos": True}
    request |= {"return_tokens": True, "id_slot": 0}
    return server.client.post("/completion", request)["tokens"]


def last_log(server, n_tokens):
    return read_log(server, f"stop processing: n_tokens = {n_tokens},")


def accepting(*rates):
    return ["--spec-synth-rates", ",".join(map(str, rates))]


@pytest.mark.parametrize("head", HEADS)
def test_one_graph_drafts_what_single_steps_do(fork, tmp_path, monkeypatch, head):
    make, arguments = HEADS[head]
    model = make().write(tmp_path / "model.gguf")
    # Past 256 cells the graphs are built again. Seven accepted drafts are too many for the next.
    prompt, rates = PROMPT * 55, [0.9, 0.8, 0.7, 0.6, 0.5, 0.45, 0.4]
    found = {}
    for chain in ("yes", "no"):
        monkeypatch.setenv("LLAMA_MTP_CHAIN", "1" if chain == "yes" else "0")
        with serving(fork, model, *arguments, *accepting(*rates), "--seed", 1, draft=7) as server:
            complete(server, prompt, 70)
            log = last_log(server, len(prompt) + 69)
        assert f"drafts in one graph: {chain}" in log
        found[chain] = DRAFT.findall(log)
    assert [draft[:2] for draft in found["yes"]] == [draft[:2] for draft in found["no"]]
    assert len({token for _, token, _ in found["yes"]}) > 5
    # Single steps share the probability among their ten best tokens alone.
    pairs = [(float(a[2]), float(b[2])) for a, b in zip(*found.values(), strict=True)]
    assert all(0 < whole <= best_ten for whole, best_ten in pairs)


def test_a_short_vocabulary_learns_tokens_and_gives_way(fork, tmp_path, monkeypatch):
    model = rotated(FAMILIES["qwen35"]()).write(tmp_path / "model.gguf")

    def drafts_around(aside, first, misses):
        """A reply's tokens, and each round's first draft before and after another request."""
        monkeypatch.setenv("LLAMA_MTP_VOCAB", str(first))
        monkeypatch.setenv("LLAMA_MTP_VOCAB_MISSES", str(misses))
        with serving(fork, model, *accepting(0, 0), draft=2) as server:
            for prompt in ([7], aside):
                complete(server, prompt, 1)
                # A prompt's first token is paired with the last state of the request before.
                complete(server, [8], 1)
                reply = complete(server, PROMPT, 30)
            complete(server, [7] * 99, 1)
            log = last_log(server, 99)
        drafts = [int(token) for place, token, _ in DRAFT.findall(log) if place == "0"]
        return reply, drafts[: len(drafts) // 2], drafts[len(drafts) // 2 :]

    first = VOCAB * 3 // 4
    reply, whole, _ = drafts_around([7], 0, 1)
    rare = {token for token in whole if token >= first + first // 8} - set(reply)
    assert rare
    _, before, after = drafts_around([token for token in whole if token >= first], first, 1)
    assert not rare & set(before)
    assert after == whole
    assert rare & set(drafts_around([7], first, 0)[1])


def test_a_saved_slot_holds_what_the_head_had_put_off(fork, tmp_path, monkeypatch):
    model = FAMILIES["llama"]().write(tmp_path / "model.gguf")
    for chain in "01":
        monkeypatch.setenv("LLAMA_MTP_CHAIN", chain)
        with serving(fork, model, "--slot-save-path", tmp_path) as server:
            reply = complete(server, PROMPT, 20)
            server.client.post("/slots/0?action=save", {"filename": chain})
            complete(server, [7, 7], 3)
            server.client.post("/slots/0?action=restore", {"filename": chain})
            assert complete(server, PROMPT + reply[:-1] + [7], 5)
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


def test_batches_of_changing_width_reuse_their_graphs(fork, tmp_path, monkeypatch):
    model = FAMILIES["qwen35"]().write(tmp_path / "model.gguf")
    found = []
    for disabled in "10":
        monkeypatch.setenv("LLAMA_GRAPH_REUSE_DISABLE", disabled)
        with serving(fork, model, "--spec-draft-p-min", 0.15) as server:
            tokens = complete(server, PROMPT, 100)
            log = last_log(server, len(PROMPT) + 99)
        found.append((tokens, DRAFT.findall(log)))
    assert found[0] == found[1]
    widths = re.findall(r"accepted \d+/(\d+) draft tokens", log)
    assert len(set(widths)) > 1
    assert int(re.findall(r"graphs reused = +(\d+)", log)[-1]) > 85


def test_a_kept_graph_is_dropped_when_its_buffer_grows(fork, linked):
    assert subprocess.check_output([linked("plans")], env=fork.environment()) == b"10"
