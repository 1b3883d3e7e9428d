"""A reply has the same bits whether its start was cached, restored or read afresh.

Batches are of 64 tokens here, which is wider than the invariant mode's, and keeps prompts short.
"""

import shutil
import stat
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pytest

from gguf_graft import assets
from gguf_graft.errors import InputError, ServerError
from gguf_graft.host.machine import MIB
from gguf_graft.measure.completions import PATH, assistant, user
from gguf_graft.measure.prompts import filler, questions
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.serving.states import state_variables
from tools.engine.lab import made_up_prompt
from tools.tiny_models import FAMILIES

DONOR = assets.SAPLING_DONOR
BATCH = 64
LONG = [user(filler(1, 12))]


@dataclass
class Answer:
    text: str
    scores: list
    prompt: int
    reused: int = field(compare=False)


def ask(server, talk, tokens=8, **options) -> Answer:
    request = {"messages": talk, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    reply = server.client.post(PATH, {**request, "logprobs": True, "top_logprobs": 5, **options})
    [choice], reused = reply["choices"], reply["timings"]["cache_n"]
    assert choice["logprobs"]["content"]
    found = choice["message"]["content"], choice["logprobs"]["content"]
    return Answer(*found, reply["usage"]["prompt_tokens"], reused)


def cold(server, talk, **options) -> Answer:
    answer = ask(server, talk, cache_prompt=False, **options)
    assert answer.reused == 0
    return answer


def settings_of(model=DONOR, *arguments, **choices):
    return serve_settings(model, ctx=2048, server_args=["-ub", str(BATCH), *arguments], **choices)


def converse(server, turns=4) -> list[tuple[Answer, Answer]]:
    """Every turn resumed, and only then every turn cold. Odd turns are sampled."""
    talk, asked = [], []
    for turn in range(turns):
        talk = [*talk, user(filler(turn, 1 + 2 * turn))]
        options = {"tokens": 40, "temperature": turn % 2, "seed": turn}
        asked.append((talk, options, ask(server, talk, **options)))
        talk = [*talk, assistant(asked[-1][2].text)]
    return [(resumed, cold(server, talk, **options)) for talk, options, resumed in asked]


@pytest.fixture(scope="module")
def slots(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def drafting(fork, slots):
    with start_server(settings_of(DONOR, "--slot-save-path", str(slots), draft=3), fork) as server:
        yield server


def test_resumed_equals_cold_and_little_more_than_the_reply_is_read_again(fork, drafting):
    pairs = converse(drafting)
    assert all(resumed == fresh for resumed, fresh in pairs)
    assert pairs[-1][0].prompt > 256  # past the padding of the cache
    for (before, _), (resumed, _) in pairwise(pairs):
        assert 0 < before.prompt - resumed.reused < 8

    with start_server(settings_of(draft=0), fork) as plain:
        assert converse(plain) == pairs


def test_without_the_grid_it_does_not(fork, monkeypatch):
    monkeypatch.setenv("LLAMA_NO_PROMPT_GRID", "1")
    with start_server(settings_of(draft=0), fork) as server:
        assert any(resumed != fresh for resumed, fresh in converse(server, 2))


def test_a_prompt_may_end_anywhere_around_a_cut(drafting):
    text = drafting.client.tokenize(filler(2, 20))

    def read(length, cached):
        request = {"prompt": text[:length], "n_predict": 2, "n_probs": 5, "temperature": 0}
        reply = drafting.client.post("/completion", {**request, "cache_prompt": cached})
        return reply["completion_probabilities"], reply["timings"]["cache_n"]

    lengths = [63, 64, 65, 128, 129, 129, 255, 256, 257, 290, 256]
    resumed = [read(length, True) for length in lengths]
    assert [reused for _, reused in resumed] == [0, 0, 0, 64, 64, 128, 128, 192, 192, 256, 192]
    assert [scores for scores, _ in resumed] == [read(length, False)[0] for length in lengths]


@pytest.mark.parametrize("shared_lines", [0, 8])
def test_a_conversation_comes_back_after_a_side_request(drafting, shared_lines):
    system = [{"role": "system", "content": filler(3, shared_lines)}] if shared_lines else []
    talk = [*system, user(filler(4, 6))]
    first = ask(drafting, talk)
    ask(drafting, [*system, user(questions()[7])])
    talk += [assistant(first.text), user(questions()[8])]
    back = ask(drafting, talk)
    assert first.prompt - back.reused < 8
    assert back == cold(drafting, talk)


def test_a_slot_s_file_keeps_its_cuts(drafting):
    talk = [user(filler(5, 6))]
    first = cold(drafting, talk)
    saved = drafting.client.post("/slots/0?action=save", {"filename": "a"})
    drafting.client.post("/slots/0?action=erase", {})
    restored = drafting.client.post("/slots/0?action=restore", {"filename": "a"})
    assert restored["n_read"] == saved["n_written"]
    again = ask(drafting, talk)
    assert (again, first.prompt - again.reused < 8) == (first, True)


@pytest.fixture
def keeping(fork, tmp_path, monkeypatch):
    """Start a server that keeps its conversations in `tmp_path / "states"`."""

    @contextmanager
    def start(settings=None, limit=64 * MIB, **variables):
        settings = settings or settings_of(draft=3)
        settings = replace(settings, keep_bytes=limit, keep_folder=tmp_path / "states")
        variables = state_variables(settings, fork) | variables
        monkeypatch.setattr("gguf_graft.serving.server.state_variables", lambda *_: variables)
        with start_server(settings, fork) as server:
            yield server

    return start


def await_line(server, line: bytes, count=1):
    for _ in range(3000):
        if server.log.read_bytes().count(line) >= count:
            return
        time.sleep(0.01)
    pytest.fail(f"the server never logged {line!r}")


def test_a_conversation_outlives_the_server_unless_its_state_is_unfit(
    keeping, tmp_path, damaged_donor
):
    model = shutil.copyfile(DONOR, tmp_path / "model.gguf")
    settings = settings_of(model, draft=3)
    with keeping(settings) as server:
        first = ask(server, LONG)
        await_line(server, b"saved a conversation")
        talk = [*LONG, assistant(first.text), user("Go on.")]
        expected = cold(server, talk)
    [file] = (tmp_path / "states").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    sound = file.read_bytes()

    def restarted(state: bytes, **variables) -> tuple[Answer, bool]:
        for each in file.parent.iterdir():
            each.unlink()
        file.write_bytes(state)
        with keeping(settings, **variables) as server:
            return ask(server, talk), b"it is damaged" in server.log.read_bytes()

    back, dropped = restarted(sound)
    assert (back, first.prompt - back.reused < 8, dropped) == (expected, True, False)

    for at in (7, len(sound) // 2):
        back, dropped = restarted(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert (back, back.reused, dropped) == (expected, 0, True)
    back, dropped = restarted(sound[:-1])
    assert (back, back.reused, dropped) == (expected, 0, True)

    assert restarted(sound, LLAMA_STATE_KEY="another build")[0].reused == 0
    other = damaged_donor("output_norm.weight", lambda data: bytes(4) + data[4:])
    shutil.copyfile(other, model)
    assert restarted(sound)[0].reused == 0


def test_the_folder_keeps_to_its_limit_and_to_its_own_files(keeping, tmp_path):
    folder = tmp_path / "states"
    folder.mkdir(mode=0o700)
    (folder / "notes.state").write_text("mine")

    def kept(server, talk, number):
        ask(server, talk)
        await_line(server, b"saved a conversation", number)
        return {file: file.stat().st_size for file in folder.glob("*-*")}

    with keeping() as server:
        kept(server, LONG, 1)
        [(oldest, size)] = kept(server, [*LONG, assistant("Yes."), user(filler(6, 4))], 2).items()
    limit = (2 * size // MIB + 1) * MIB
    with keeping(limit=limit) as server:
        for number in range(1, 6):
            files = kept(server, [user(filler(10 + number, 12))], number)
            assert sum(files.values()) <= limit
    assert (len(files) > 1, oldest in files) == (True, False)
    assert (folder / "notes.state").read_text() == "mine"


def test_a_folder_that_others_can_read_is_refused(fork, keeping, tmp_path):
    tmp_path.chmod(0o750)
    with pytest.raises(InputError, match="only you can read"):
        state_variables(replace(settings_of(), keep_bytes=MIB, keep_folder=tmp_path), fork)
    with pytest.raises(ServerError), keeping(LLAMA_STATE_DIR=str(tmp_path)):
        pass


def test_the_key_follows_the_arguments_that_change_a_state(fork, llama_config):
    def key(*arguments):
        settings = replace(settings_of(DONOR, *arguments), keep_bytes=MIB)
        return state_variables(settings, fork)["LLAMA_STATE_KEY"]

    assert key() == key("--cache-ram", "99", "--port", "1") != key("--rope-scale", "2")
    keys = {key()}
    for scale in (2, 4):
        llama_config.write_text(f"[*]\nrope-scale = {scale}\n")
        keys.add(key())
    assert len(keys) == 3


def test_serve_keeps_conversations_only_when_asked_also_in_what_it_prints(fork, command, tmp_path):
    serve = ["serve", DONOR, "--server", fork.server, "--print", "shell"]
    assert "LLAMA_STATE" not in command(*serve).out
    where = ["--conversations-dir", tmp_path / "kept"]
    printed = command(*serve, "--keep-conversations", "2G", *where).out
    assert f"LLAMA_STATE_DIR={tmp_path / 'kept'} LLAMA_STATE_MIB=2048 " in printed
    assert command(*serve, *where).refused("without --keep-conversations")


def test_a_sliding_window_that_has_gone_round_changes_nothing(fork, tmp_path):
    model = FAMILIES["gemma3"]().write(tmp_path / "model.gguf")
    stretched = ("--override-kv", "gemma3.context_length=int:2048")
    found = []
    for draft in (0, 3):
        with start_server(settings_of(model, *stretched, draft=draft), fork) as server:
            talk = [3 + token % 300 for token in made_up_prompt(330)]
            for cached in (True, True, False):
                request = {"prompt": talk, "n_predict": 60, "n_probs": 3, "seed": 1}
                request |= {"cache_prompt": cached, "return_tokens": True}
                request["grammar"] = "root ::= [a-z ]{999}"  # half a character has no probabilities
                answer = server.client.post("/completion", request)
                found.append((answer["completion_probabilities"], answer["timings"]["cache_n"]))
                talk = (talk + answer["tokens"])[:390]
    opening, resumed, fresh = found[:3]
    assert (resumed[0], resumed[1] > 0) == (fresh[0], True)
    assert found[3:] == [opening, resumed, fresh]


@pytest.mark.parametrize("more", [(), ("--swa-full",)], ids=["ring", "full"])
def test_a_sliding_window_comes_back_from_before_a_long_reply(fork, tmp_path, more):
    model = FAMILIES["gemma3"]().write(tmp_path / "model.gguf")
    settings = settings_of(model, "--override-kv", "gemma3.context_length=int:2048", *more, draft=0)
    request = {"prompt": [3 + token % 300 for token in made_up_prompt(330)], "n_probs": 3}
    request |= {"n_predict": 300, "seed": 1, "grammar": "root ::= [a-z ]{1999}"}
    side = {"prompt": [7] * 20, "n_predict": 1}
    with start_server(settings, fork) as server:
        first, _, again = (server.client.post("/completion", r) for r in (request, side, request))
    assert again["timings"]["cache_n"] == 5 * BATCH
    assert again["completion_probabilities"] == first["completion_probabilities"]
