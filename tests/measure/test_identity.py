import json
import math

import pytest

from gguf_graft import assets
from gguf_graft.errors import InputError
from gguf_graft.measure.drafting import Drafts, Reply
from gguf_graft.measure.prompts import questions
from gguf_graft.measure.transcripts import Case, has_answer, make_cases
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings

DONOR = assets.SAPLING_DONOR
FEW = ("--prompts", 4, "--tokens", 24)


def test_identity_holds_and_fails_without_the_invariant_mode(fork, command):
    arguments = ["identity", DONOR, "--server", fork.bin_dir, "--prompts", 9, "--tokens", 64]
    result = command(*arguments, "--draft", "1,7", "--json")
    report = result.json
    assert (result.code, report["passed"], report["longest_prompt"]) == (0, True, 253)
    assert [(run["draft"], run["identical"]) for run in report["drafted"]] == [(1, 18), (7, 18)]
    assert report["control"]["drafts"]["drafted"] == 0
    resumed = [(run["name"], run["identical"]) for run in report["resumed"]]
    assert resumed == [("control", 4), ("draft 7", 4)]

    red = command(*arguments, "--draft", 7, "--no-invariant", "--json")
    assert (red.code, red.failures) == (1, ["different", "resumed-differs", "resumed-differs"])
    found = red.json["first_difference"]
    assert found["plain_token"] != found["other_token"]
    assert found["margin"]["plain_text"] != found["margin"]["other_text"]


def test_long_prompts_have_their_exact_lengths(fork):
    with start_server(serve_settings(DONOR, draft=0), fork) as server:
        cases = make_cases(server.client, 120, 128)
    assert len({tuple(case.prompt) for case in cases}) == len(set(questions())) == 120
    lengths = [len(case.prompt) for case in cases if case.ignore_eos and case.seed is None]
    assert lengths[:5] == [253, 517, 1021, 2049, 4093]
    assert max(lengths) == 6150


def test_long_prompts_keep_within_a_small_context(serving):
    client = Client(serving(draft=0))
    with pytest.raises(InputError, match="cannot hold"):
        make_cases(client, 20, 500)
    cases = make_cases(client, 20, 128)
    assert {len(case.prompt) for case in cases if case.ignore_eos} == {253, 255}


def test_a_dead_head_never_passes(fork, command, dead_head):
    result = command("identity", dead_head, "--server", fork.bin_dir, *FEW, "--json")
    assert (result.code, result.failures) == (1, ["dead-head"])
    assert result.json["drafted"][0]["identical"] == 8


def test_thinking_alone_is_never_counted_as_identical(fork, command, thinking):
    result = command("identity", DONOR, "--server", fork.bin_dir, *FEW, "--json", "--", *thinking)
    assert (result.code, result.failures[0]) == (1, "empty-output")
    [run] = result.json["drafted"]
    assert (run["identical"], len(run["empty"])) == (0, 8)


@pytest.mark.parametrize(
    ("text", "opened", "answered"),
    [
        ("", False, False),
        (" \n", False, False),
        ("<think>hmm", False, False),
        ("hmm</think>\n", True, False),
        ("hmm</think>yes", True, True),
        ("a <think> tag", False, True),
    ],
)
def test_what_counts_as_an_answer(text, opened, answered):
    case = Case(1, "", [1], 8, None, False, opened)
    assert has_answer(case, Reply([2], text, Drafts())) is answered


def test_running_servers_in_either_order(command, serving, tmp_path):
    plain, drafted = serving(draft=0), serving(draft=2)
    for first, second in ((plain, drafted), (drafted, plain)):
        saved = tmp_path / "run.json"
        assert command("identity", first, "--save", saved, "--force", *FEW).code == 0
        assert "Identical" in command("identity", second, "--compare", saved).out
        same = command("identity", first, "--compare", saved, "--json")
        assert (same.code, same.failures) == (
            1,
            ["not-drafting" if first == plain else "no-baseline"],
        )

    kept = saved.read_bytes()
    assert command("identity", plain, "--save", saved).refused("already exists")
    assert saved.read_bytes() == kept
    assert command("identity", plain).refused("half of the comparison")
    saved.write_bytes(kept[:-9])
    assert command("identity", plain, "--compare", saved).refused("not a saved identity run")


def test_one_changed_token_in_the_fourth_prompt_is_shown_with_its_margin(
    fork, command, serving, tmp_path
):
    saved, drafted = tmp_path / "run.json", serving()
    command("identity", serving(draft=0), "--save", saved, *FEW)
    run = json.loads(saved.read_text())
    original = run["replies"][6]["tokens"][3]

    def compare(*options):
        saved.write_text(json.dumps(run))
        return command("identity", drafted, "--compare", saved, "--server", fork.bin_dir, *options)

    run["replies"][6]["tokens"][3] = 5
    assert compare("--json").failures == ["unrepeatable", "different"]
    run["control"][6]["tokens"][3] = 5
    result = compare("--json")
    found = result.json["first_difference"]
    assert (result.code, result.failures) == (1, ["different"])
    assert result.json["drafted"][0]["identical"] == 7
    assert (found["position"], found["plain_token"], found["other_token"]) == (3, 5, original)

    # The replay must agree with the server about the token that it really chose.
    request = {"prompt": run["cases"][6]["prompt"], "n_predict": 4, "n_probs": 1, "temperature": 0}
    served = Client(serving(draft=0)).post("/completion", request)["completion_probabilities"][3]
    margin = found["margin"]
    assert margin["other_probability"] == pytest.approx(math.exp(served["logprob"]), rel=1e-3)
    assert (margin["plain_text"], margin["other_text"]) == ("#", served["token"])
    assert margin["logits"] < -1
    assert "token 4 of prompt 4" in compare().out

    for side in ("replies", "control"):
        run[side][6]["tokens"][3:] = []
    assert "the reply ends" in compare().out
