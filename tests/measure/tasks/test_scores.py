"""The frozen run has scripted answers, so that every figure can be worked out by hand."""

import json
import math
from pathlib import Path

import pytest

from gguf_graft.measure.tasks.scores import score_answers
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
        ('"format_version": 1', '"format_version": 2', "newer format"),
        ('"sample": 1', '"sample": "x"', "line 3: not saved answers"),
    ],
)
def test_answers_that_cannot_be_read(command, tmp_path, old, new, cause):
    (tmp_path / "a.jsonl").write_text(SAMPLE.read_text().replace(old, new))
    assert command("rescore", tmp_path / "a.jsonl").refused(cause)
