import itertools
import json
import types

import psutil
import pytest

from gguf_graft import assets
from gguf_graft.measure.checks import soak
from gguf_graft.measure.checks.suite import CHECKS
from tests.measure.chat_server import chat_server

DONOR = assets.SAPLING_DONOR
FAULTS = {
    "stream": ("drops a chunk", "the streamed content differs at character"),
    "multi-turn": ("forgets turns", "asked for the name"),
    "stop": ("streams the stop", "the streamed reply up to"),
    "limit": ("overruns", "asked for 1 tokens, the whole reply has 2"),
    "thinking": ("thinks aloud", "content holds <think>"),
    "schema": ("ignores schemas", "breaks the schema"),
    "tools": ("breaks calls", "is not a JSON object"),
    "image": ("is blind", "shown a blue square, it said 'Red.'"),
    "seed": ("ignores seeds", "the second reply with seed 7 differs"),
    "resume": ("resumes wrongly", "after 9 reused tokens differs"),
    "copy": ("miscopies", "the copy differs at character 44"),
    "key": ("truncates prompts", "asked for 58213"),
    "concurrent": ("mixes clients up", "and alone"),
    "hang-up": ("writes on", "for a client that had left"),
}


def statuses(result) -> dict[str, str]:
    return {check["name"]: check["status"] for check in result.json["checks"]}


@pytest.fixture
def rounds(monkeypatch):
    """A clock on which a minute's soak is ten rounds."""
    ticks = itertools.count(0, 3)
    monkeypatch.setattr(soak, "time", types.SimpleNamespace(monotonic=lambda: next(ticks)))


def test_a_sound_server_passes_everything(command, rounds):
    with chat_server() as url:
        result = command("check", url, "--soak", 1, "--json")
    assert (result.code, set(statuses(result).values())) == (0, {"pass"})
    assert (len(result.json["checks"]), len(result.json["soak"])) == (len(CHECKS) + 3, 10)


@pytest.mark.parametrize("name", CHECKS)
def test_each_check_fails_on_its_fault(command, name):
    fault, evidence = FAULTS[name]
    with chat_server(fault) as url:
        result = command("check", url, "--only", name, "--json")
    assert (result.code, result.failures) == (1, [name])
    assert evidence in result.json["checks"][0]["evidence"]


def test_resuming_fails_by_its_probabilities_alone(command):
    with chat_server("rounds otherwise") as url:
        result = command("check", url, "--only", "resume", "--json")
    assert (result.code, result.failures) == (1, ["resume"])
    assert "same text, but other probabilities at token 1" in result.json["checks"][0]["evidence"]


@pytest.mark.parametrize(
    ("fault", "name"),
    [("stumbles", "soak-requests"), ("leaks", "soak-memory"), ("slows", "soak-speed")],
)
def test_the_soak_fails_on_its_faults(command, rounds, fault, name):
    with chat_server(fault) as url:
        result = command("check", url, "--only", "soak", "--soak", 1, "--json")
    assert (result.code, result.failures) == (1, [name])


def test_a_reply_that_is_all_thinking_passes_nothing(command):
    with chat_server("only thinks") as url:
        result = command("check", url, "--json")
    assert "pass" not in statuses(result).values()
    assert "empty content, 4 characters of reasoning, finish reason length" in result.err


def test_what_a_strict_server_turns_down_does_not_apply(command):
    with chat_server("is strict") as url:
        found = statuses(command("check", url, "--skip", "stop", "--json"))
    absent = {name for name in found if found[name] != "pass"}
    assert absent == {"thinking", "schema", "tools", "seed", "resume"}
    assert {found[name] for name in absent} == {"not applicable"}


def test_the_key_lies_at_the_chosen_depth(command):
    with chat_server() as url:
        checks = command("check", url, "--only", "key", "--depth", "700,20k", "--json").json[
            "checks"
        ]
    depths = [int(check["evidence"].split()[3].replace(",", "")) for check in checks]
    assert depths == pytest.approx([700, 20480], rel=0.02)


def test_the_real_server_keeps_the_protocol_while_it_drafts(fork, command, rounds, tmp_path):
    options = ["--server", fork.bin_dir, "--draft", 3, "--ctx", 1024, "--tokens", 24]
    saved = ["--result", tmp_path / "check.json", "--json"]
    result = command("check", DONOR, *options, "--soak", 0.1, *saved)
    found = statuses(result)
    protocol = ["stream", "stop", "limit", "schema", "seed", "resume", "concurrent", "hang-up"]
    assert {found[name] for name in [*protocol, "soak-requests"]} == {"pass"}
    assert result.failures == ["multi-turn", "copy"]  # Sapling cannot do these
    assert {found[name] for name in ("tools", "image", "key", "soak-speed")} == {"not applicable"}
    assert result.json["soak"][0]["drafts"]["accepted"] > 0
    assert result.json["soak"][0]["host_bytes"] > DONOR.stat().st_size
    assert json.loads((tmp_path / "check.json").read_text())["passed"] is False


def test_a_server_that_dies_in_the_soak_is_explained(fork, command, rounds, monkeypatch):
    def kill_in_place_of_measuring(_):
        for child in psutil.Process().children():
            if child.name() == "llama-server" and child.pid not in others:
                child.kill()
        return None, None

    others = [child.pid for child in psutil.Process().children()]
    monkeypatch.setattr(soak, "_memory", kill_in_place_of_measuring)
    options = ["--server", fork.bin_dir, "--ctx", 512, "--tokens", 16, "--json"]
    result = command("check", DONOR, "--only", "soak", "--soak", 1, *options)
    assert (result.failures, len(result.json["soak"])) == (["died", "soak-requests"], 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--only", "steam"], "no check 'steam'"),
        (["--only", "soak"], "needs a length"),
        (["--soak", "nan"], "needs a length"),
        (["--only", "stop", "--skip", "stop"], "nothing left"),
        (["--model", "x"], "does not apply"),
    ],
)
def test_bad_input(command, options, cause):
    assert command("check", DONOR, *options).refused(cause)


@pytest.mark.parametrize(
    "options", [["--only", "tools"], ["--only", "soak", "--skip", "soak", "--soak", 1]]
)
def test_checking_nothing_is_no_pass(command, options):
    with chat_server("is strict") as url:
        done = command("check", url, *options, "--json")
    assert (done.code, done.failures) == (1, ["nothing-checked"])
