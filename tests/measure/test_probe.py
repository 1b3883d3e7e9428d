import math
import random
import socket

import pytest

from gguf_graft import assets
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.probe import speed
from gguf_graft.measure.samples import Sample, Spread
from gguf_graft.results.files import load_result
from tests.measure.chat_server import chat_server

DONOR = assets.SAPLING_DONOR
SHORT = ("--runs", 1, "--tokens", 48)


def test_plain_beside_drafted(fork, command):
    result = command(
        "probe", DONOR, "--server", fork.bin_dir, "--tokens", 32, "--draft", 1, "--json"
    )
    report = result.json
    assert (result.code, report["failures"], report["simulated"]) == (0, [], False)
    speedups = [prompt["speedup"] for prompt in report["prompts"]]
    assert report["speedup"] == pytest.approx(math.prod(speedups) ** (1 / 3))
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


def test_a_sound_head_is_not_called_dead_whether_or_not_the_server_uses_it(fork, command):
    result = command("probe", DONOR, "--server", fork.bin_dir, *SHORT, "--json")
    assert (result.code, result.failures, result.json["draft"]) == (0, [], None)


@pytest.mark.parametrize(("rate", "passed"), [(120, True), (99.9, True), (90, None)])
def test_a_loss_is_not_a_pass(rate, passed):
    def side(rate: float, drafts: Drafts):
        samples = [Sample("text", "stop", rate, 1, drafts)]
        return speed._Side({"code": speed.Timing(Spread.of([rate]), None, None, samples)})

    report = speed._report(speed.Workload(), side(100, Drafts(9)), side(rate, Drafts(9, 5, 4)))
    assert (report.passed, report.failures) == (passed, [])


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


def test_simulated_acceptance_is_called_so_and_keys_stay_out(fork, command, monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_API_KEY", "sesame")
    own = ["--result", tmp_path / "probe.json", "--", "--spec-synth-rates", "0.7"]
    arguments = ["probe", DONOR, "--server", fork.bin_dir, *SHORT, "--prompt", "Explain sum."]
    assert "Simulated acceptance" in command(*arguments, *own).out
    saved = (tmp_path / "probe.json").read_text()
    assert ("simulated acceptance" in saved, "sesame" in saved) == (True, False)


def test_depths(fork, command, tmp_path):
    options = [
        "--depth",
        "1k,0",
        "--runs",
        2,
        "--tokens",
        20,
        "--draft",
        1,
        "--server",
        fork.bin_dir,
    ]
    result = command("probe", DONOR, *options, "--result", tmp_path / "depth.json")
    assert [line.split()[:2] for line in result.out.splitlines()[2:7]] == [
        *(["depth", "mode"], ["0", "plain"], ["0", "draft"], ["1,024", "plain"], ["1,024", "draft"])
    ]
    saved = load_result(tmp_path / "depth.json")
    shallow, deep = saved.data["depths"]
    assert (shallow["prompt_tokens"] < 64, deep["prompt_tokens"]) == (True, 1024)
    for side in (deep["plain"], deep["drafted"]):
        reading_ms = 1000 * 1024 / side["prefill_tokens_per_second"]
        assert side["first_token_ms"] > reading_ms > 0  # the client's clock spans the server's
        assert len(side["samples"]) == 2
    assert deep["drafted"]["acceptance"] > 0
    assert [[point.x for point in curve.points] for curve in saved.curves] == [[0, 1024]] * 6


def test_a_depth_that_the_context_cannot_hold(command, serving):
    assert command("probe", DONOR, "--depth", "1k", "--ctx", 1100).refused("cannot hold a depth")
    assert command("probe", serving(), "--depth", "1k").refused("context of 512 tokens")


def test_a_reply_that_is_all_thinking_is_flagged(command, serving, thinking):
    result = command("probe", serving(server_args=thinking), "--runs", 1, "--tokens", 6, "--json")
    assert result.code == 1
    assert "empty-output" in result.failures
    assert result.json["prompts"][0]["drafted"]["samples"][0]["finish_reason"] == "length"


def test_nobody_listening(command):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert command("probe", f"http://127.0.0.1:{ours.getsockname()[1]}").refused("no answer")


def test_a_server_with_several_models_is_told_which(command):
    with chat_server("has two models") as url:
        assert command("probe", url).refused("serves 2 models")
        assert command("probe", url, "--model", "scripted", "--runs", 1).code == 0


def test_no_gain_is_claimed_where_nothing_was_drafted(fork, command):
    options = ["--draft", 0, "--lookup", 3, "--prompt", "Explain mean.", "--tokens", 4, "--runs", 1]
    report = command(
        "probe", assets.SAPLING_DONOR, *options, "--server", fork.bin_dir, "--json"
    ).json
    [prompt] = report["prompts"]
    assert prompt["drafted"]["tokens_per_second"] and not report["drafts"]["drafted"]
    assert prompt["speedup"] is None
