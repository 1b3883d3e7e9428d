"""`graft eval` on the real server. Sapling cannot do sums, but it can write without commas."""

import json
from pathlib import Path

import pytest

from gguf_graft.errors import ServerError
from gguf_graft.measure.tasks.answers import load_run
from gguf_graft.results.files import load_result
from gguf_graft.serving.client import Client
from tests.builders import DONOR, TRUNK, listing, sha256


@pytest.fixture
def tasks(tmp_path, monkeypatch) -> Path:
    monkeypatch.chdir(tmp_path)
    rows = [
        {
            "prompt": f"Write a Python function. Return the {what}.",
            "instruction_id_list": ["keywords:existence"],
            "kwargs": [{"keywords": [word]}],
        }
        for what, word in (("name", "def"), ("length", "def"), ("size", "xylophone"))
    ]
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Path("tasks.jsonl")


def test_a_model_file_is_served_scored_and_not_asked_twice(command, fork, tasks):
    run = ["eval", DONOR, "--tasks", tasks, "--server", fork.bin_dir, "--temperature", 0]
    report = command(*run, "--tokens", 128, "--json", "--result", "r.json").json
    assert [row["outcomes"] for row in report["results"]] == [["correct"], ["correct"], ["wrong"]]
    assert load_result("r.json").subject.models[0].sha256 == sha256(DONOR)
    saved = Path(report["answers"]).read_bytes()
    again = command(*run, "--tokens", 128)
    assert "3 of 3 answers are in" in again.err
    assert "66.7%" in again.out
    assert command(*run, "--tokens", 64).refused("it has tokens 128, not 64")
    other = command("eval", TRUNK, *run[2:], "--tokens", 128, "--answers", report["answers"])
    assert other.refused("its model differs")
    assert Path(report["answers"]).read_bytes() == saved


def test_resuming_and_rescoring_give_what_a_fresh_run_does(command, serving, tasks, monkeypatch):
    url = serving(draft=0)

    def run(answers: str, tokens: int = 48):
        options = ["--samples", 2, "--tokens", tokens, "--answers", answers, "--json"]
        return command("eval", url, "--tasks", tasks, "--temperature", 0.7, *options)

    whole = run("whole.jsonl").json
    answers = load_run("whole.jsonl").answers
    assert len({answer.text for answer in answers.values()}) > 3

    asked, stream = [], Client.stream

    def failing(client, path, body):
        asked.append(body)
        if len(asked) == 3:
            raise ServerError("it went away")
        return stream(client, path, body)

    monkeypatch.setattr(Client, "stream", failing)
    assert "The same command resumes" in run("parts.jsonl").err
    with Path("parts.jsonl").open("a") as file:
        file.write('{"problem": "3", "sam')  # as a crash leaves it
    assert run("parts.jsonl").json["results"] == whole["results"]
    assert (load_run("parts.jsonl").answers, len(asked)) == (answers, 7)

    lengths = sorted(a.tokens for a in answers.values() if a.finish_reason == "stop")
    for limit in (lengths[0], lengths[0] - 1):
        fresh = run(f"{limit}.jsonl", limit).json
        rescored = command("rescore", "whole.jsonl", "--tokens", limit, "--json").json
        assert rescored["total"] == fresh["total"]
    assert fresh["total"]["cut_off"] == 6


def test_a_reply_that_is_all_thinking_is_counted(command, serving, thinking, tasks):
    url = serving(draft=0, server_args=[*thinking, "--ignore-eos"])
    report = command("eval", url, "--tasks", tasks, "--tokens", 8, "--json").json
    total = report["total"]
    assert (total["accuracy"], total["cut_off"]) == (0, 3)
    assert all(a.reasoning and not a.text for a in load_run(report["answers"]).answers.values())


def test_bad_input_loses_nothing(command, fork, tasks, tmp_path):
    run = ["eval", DONOR, "--tasks", tasks, "--server", fork.bin_dir]
    before = tasks.read_bytes()
    assert command(*run, "--answers", tasks).refused("not saved answers")
    assert command(*run, "--result", tasks, "--force").refused("is not a result")
    assert command(*run, "--samples", 2, "--temperature", 0).refused("would be the same")
    assert (tasks.read_bytes(), listing(tmp_path)) == (before, ["tasks.jsonl"])
    tasks.write_text("\n".join(json.dumps({"problem": "?", "answer": a}) for a in ("-1/2", "1 +")))
    assert command(*run).refused("problem 2: the answer '1 +' cannot be scored")
