"""The frozen run has scripted answers, so that every figure can be worked out by hand."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gguf_graft.measure.tasks import answers as saved
from gguf_graft.measure.tasks.problems import read_problems
from gguf_graft.measure.tasks.scores import score_answers, sign_test
from gguf_graft.results.files import load_result

SAMPLE = Path(__file__).parents[2] / "samples/publishing/answers-v1.jsonl"


def test_accuracy_and_its_error_are_over_problems():
    report = score_answers(SAMPLE)
    assert [result.outcomes for result in report.results] == [
        ["correct", "correct"],
        ["correct", "cut_off"],
        ["empty", "unreadable"],
        ["correct", "wrong"],
    ]
    total = report.total
    assert (total.problems, total.answers, total.accuracy) == (4, 8, 0.5)
    assert total.error == pytest.approx(math.sqrt(1 / 6 / 4))
    assert total.interval == pytest.approx((0.15, 0.85), abs=1e-3)
    assert (total.cut_off, total.empty, total.unreadable) == (1, 1, 1)
    scores = {score.name: score.accuracy for score in report.categories}
    assert scores == {"sums": 0.75, "colours": 0, "startend": 0.5}
    assert (report.instructions.instruction_strict, report.instructions.prompt_loose) == (0.5, 1)


def test_a_lower_limit(command, tmp_path):
    at_50 = command("rescore", SAMPLE, "--tokens", 50, "--result", tmp_path / "r.json")
    assert "at a limit of 50 tokens" in at_50.out
    result = load_result(tmp_path / "r.json")
    assert (result.figures[0].value, result.data["total"]["cut_off"]) == (37.5, 2)
    assert "boxed" not in (tmp_path / "r.json").read_text()
    assert score_answers(SAMPLE, tokens=49).total.accuracy == 0.25
    assert command("rescore", SAMPLE, "--tokens", 101).refused("limit of 100")


def test_two_runs_are_compared_by_problem_and_not_by_place(command, tmp_path):
    heading, *answers = map(json.loads, SAMPLE.read_text().splitlines())
    heading["problems"].reverse()
    texts = {"1": "0", "2": "0", "3": "Answer: B", "4": "unquoted"}
    answers = [row | {"text": texts[row["problem"]], "finish_reason": "stop"} for row in answers]
    other = tmp_path / "other.jsonl"
    other.write_text("\n".join(map(json.dumps, [heading, *answers])))
    pair = score_answers(SAMPLE, against=other).against
    assert (pair.better, pair.worse, pair.difference) == (["1", "2", "4"], ["3"], 0.25)
    assert (pair.p_value, pair.error) == (10 / 16, pytest.approx(math.sqrt(0.75 / 4)))
    assert "this could be chance" in command("rescore", SAMPLE, "--against", other).out

    other.write_text(other.read_text().replace('"prompt": "', '"prompt": "New: '))
    assert command("rescore", SAMPLE, "--against", other).refused("none of these problems")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version": 1', '"format_version": 3', "newer format"),
        ('"sample": 1', '"sample": "x"', "line 3: not saved answers"),
    ],
)
def test_answers_that_cannot_be_read(command, tmp_path, old, new, cause):
    (tmp_path / "a.jsonl").write_text(SAMPLE.read_text().replace(old, new))
    assert command("rescore", tmp_path / "a.jsonl").refused(cause)


def test_either_of_two_answers_counts():
    path = SAMPLE.with_name("answers-v2.jsonl")
    assert score_answers(path).results[0].outcomes == ["correct", "correct", "wrong"]
    versions = [saved.version_for(saved.load_run(p).heading.problems) for p in (SAMPLE, path)]
    assert versions == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_scores_and_resumes_however_it_was_saved(tmp_path, encoding):
    path, tasks = tmp_path / "a.jsonl", tmp_path / "t.json"
    path.write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert score_answers(path).results == score_answers(SAMPLE).results
    rows = [
        {"problem": "What is 2 + 2?", "answer": 4},
        {"problem": "What is 3 + 4?", "answer": 7},
        {"question": "Which is a colour?", "choices": ["three", "blue"], "answer": "B"},
        {"prompt": "Greet me, in double quotes.", "instruction_id_list": ["startend:quotation"]},
    ]
    tasks.write_text(json.dumps(rows))
    heading = replace(saved.load_run(SAMPLE).heading, problems=read_problems(tasks))
    with saved.answer_log(path, heading) as log:
        log.add(saved.Answer("3", 2, 1, "stop", "B"))
    assert score_answers(path).results[2].outcomes == ["empty", "unreadable", "correct"]


def test_too_large_a_file_or_line_is_refused(command, tmp_path, monkeypatch):
    path = shutil.copy(SAMPLE, tmp_path)
    monkeypatch.setattr(saved, "LONGEST_LINE", 1 << 20)
    for size, cause in ((1 << 30, "line 10 is too large"), (3 << 30, "limit is 2,048 MiB")):
        with Path(path).open("r+b") as file:
            file.truncate(size)
        assert command("rescore", path).refused(cause)


@pytest.mark.parametrize(("better", "worse"), [(0, 0), (3, 1), (0, 900), (700, 640)])
def test_the_sign_test_is_exact(better, worse):
    tail = sum(math.comb(better + worse, k) for k in range(min(better, worse) + 1))
    assert sign_test(better, worse) == min(1, 2 * tail / 2 ** (better + worse))


def test_the_work_of_a_comparison_is_linear(tmp_path, monkeypatch):
    monkeypatch.delattr(math, "comb")  # its work grows unseen, with the digits of its result
    heading = json.loads(SAMPLE.read_text().splitlines()[0])

    def lines_run(count):
        problems = [
            heading["problems"][2] | {"id": f"{n}", "prompt": f"{n}?", "categories": [f"{n}"]}
            for n in range(count)
        ]
        for side in (0, 1):
            row = {"sample": 0, "tokens": 1, "finish_reason": "stop"}
            rows = [row | {"problem": f"{n}", "text": "AB"[(n + side) % 2]} for n in range(count)]
            lines = map(json.dumps, [heading | {"problems": problems}, *rows])
            (tmp_path / f"{side}").write_text("\n".join(lines))
        events, before = [], sys.gettrace()

        def trace(frame, event, _):
            events.append(event)
            return trace if "gguf_graft" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            assert score_answers(tmp_path / "0", against=tmp_path / "1").against.p_value == 1
        finally:
            sys.settrace(before)
        return len(events)

    _, small, middle, large = map(lines_run, (2, 50, 100, 150))
    assert large - middle == pytest.approx(middle - small, rel=0.02)
