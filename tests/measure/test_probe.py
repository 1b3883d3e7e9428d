import random
import socket

import pytest

from gguf_graft import assets
from gguf_graft.measure.drafting import Drafts

DONOR = assets.SAPLING_DONOR
SHORT = ("--runs", 1, "--tokens", 48)


def test_plain_beside_drafted(fork, command):
    result = command("probe", DONOR, "--server", fork.bin_dir, "--tokens", 32, "--json")
    report = result.json
    assert (result.code, report["passed"], report["simulated"]) == (0, True, False)
    assert report["acceptance"] > 0.5
    assert [prompt["name"] for prompt in report["prompts"]] == ["code", "prose", "shell"]
    for prompt in report["prompts"]:
        plain, drafted = prompt["plain"], prompt["drafted"]
        rates = sorted(sample["tokens_per_second"] for sample in drafted["samples"])
        assert drafted["tokens_per_second"] == dict(
            zip(["min", "median", "max"], rates, strict=True)
        )
        assert prompt["speedup"] == rates[1] / plain["tokens_per_second"]["median"]
        assert plain["first_token_ms"]["min"] > 0
        assert plain["acceptance"] is None


@pytest.mark.parametrize("damage", ["zeros", "shuffled"])
def test_a_dead_head_fails(fork, command, damaged_donor, damage):
    def change(data: bytes) -> bytes:
        rows = [data[start : start + 288] for start in range(0, len(data), 288)]
        random.Random(0).shuffle(rows)
        return bytes(len(data)) if damage == "zeros" else b"".join(rows)

    model = damaged_donor("blk.4.nextn.eh_proj.weight", change)
    result = command("probe", model, "--server", fork.bin_dir, *SHORT, "--json")
    assert (result.code, result.failures) == (1, ["dead-head"])
    assert "merge --replace" in result.err


@pytest.mark.parametrize(
    ("timings", "code"),
    [
        ({"predicted_n": 400}, "not-drafting"),
        ({"predicted_n": 635, "draft_n": 633, "draft_n_accepted": 1}, "dead-head"),
        ({"predicted_n": 400, "draft_n": 2100, "draft_n_accepted": 100}, None),
    ],
)
def test_not_drafting_and_dead_head_differ_and_long_drafts_are_not_dead(timings, code):
    failure = Drafts.from_timings(timings).failure()
    assert (failure and failure.code) == code


def test_running_servers(command, serving):
    plain, drafted = serving(draft=0), serving()
    both = command("probe", drafted, "--baseline", plain, *SHORT, "--prompt", "Explain sum.")
    assert both.code == 0
    assert [line.split()[2] for line in both.out.splitlines()[1:3]] == ["plain", "drafted"]

    alone = command("probe", plain.removeprefix("http://"), *SHORT)
    assert (alone.code, alone.out.splitlines()[-1]) == (0, "Not drafting: these are plain figures.")
    swapped = command("probe", plain, "--baseline", drafted, *SHORT, "--json")
    assert (swapped.code, swapped.failures) == (1, ["not-drafting", "no-baseline"])
    assert command("probe", plain, "--draft", 2).refused("--draft does not apply")


def test_simulated_acceptance_is_called_so_and_keys_stay_out(fork, command):
    own = ["--spec-synth-rates", "0.7", "--api-key", "secret"]
    arguments = ["probe", DONOR, "--server", fork.bin_dir, *SHORT, "--prompt", "Explain sum."]
    assert "Simulated acceptance" in command(*arguments, "--", *own).out
    report = command(*arguments, "--json", "--", *own).json
    assert report["setup"]["server_args"] == [*own[:3], "***"]


def test_a_reply_that_is_all_thinking_is_flagged(command, serving, thinking):
    result = command("probe", serving(server_args=thinking), "--runs", 1, "--tokens", 6, "--json")
    assert result.code == 1
    assert "empty-output" in result.failures
    assert result.json["prompts"][0]["drafted"]["samples"][0]["finish_reason"] == "length"


def test_nobody_listening(command):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert command("probe", f"http://127.0.0.1:{ours.getsockname()[1]}").refused("no answer")
