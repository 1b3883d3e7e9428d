"""Task files in the layouts of the published sets. The problems themselves are made up."""

import codecs
import json

import pytest

from gguf_graft.errors import InputError
from gguf_graft.measure.tasks.problems import read_problems

CSV = 'id,problem,answer,category\n1,"Add 2, then 5.",7,sums\n2,"Two\nlines: é",033,other\n'
GPQA = (
    "Pre-Revision Question,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,"
    "Incorrect Answer 3,Record ID,High-level domain\n"
)


@pytest.fixture
def read(tmp_path):
    def call(content, name="tasks.jsonl"):
        if isinstance(content, dict):
            content = json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(tmp_path / name)

    return call


@pytest.mark.parametrize(
    "saved",
    [
        CSV,
        codecs.BOM_UTF8 + CSV.replace("\n", "\r\n").encode(),
        CSV.encode("utf-16"),
        CSV.replace("sums\n", "sums\n\n,,,\n"),
        CSV.replace("id,problem,answer,category", "ID, Problem, ANSWER, Category"),
        CSV.replace(",", ";").replace("2; then", "2, then"),
        f"My problems\n\n{CSV}",
    ],
)
def test_a_table_as_people_save_it(read, saved):
    first, second = read(saved, "tasks.csv")
    assert (first.id, first.answer, first.categories) == ("1", "7", ["sums"])
    assert (first.kind, second.answer) == ("numeric", "33")
    assert first.prompt.startswith("Add 2, then 5.\n\n")
    assert second.prompt.startswith("Two\nlines: é\n\n")


def test_json_lines_as_people_save_them(read):
    rows = [{"ID": "2024-I-1", "Problem": "One?", "Answer": 0}, {"question": "Two?", "answer": "2"}]
    lines = "\r\n\r\n".join(map(json.dumps, rows))
    found = read(codecs.BOM_UTF8 + lines.encode())
    assert [(problem.id, problem.answer) for problem in found] == [("2024-I-1", "0"), ("2", "2")]
    assert read(json.dumps(rows, indent=2), "tasks.json") == found


def test_other_digits_and_letter_case_in_values(read):
    found = read("problem;answer;category\nOne?;\uff14;Sums\nTwo?;2.0;SUMS\n", "tasks.csv")
    assert [(p.answer, p.categories) for p in found] == [("4", ["Sums"]), ("2", ["Sums"])]


def test_gpqa_choices_are_shuffled_the_same_way_each_time(read):
    rows = "".join(f"Old,Which {n}?,right,a,b,c,rec{n},Physics\n" for n in range(40))
    problems = read(GPQA + rows, "gpqa.csv")
    assert {problem.answer for problem in problems} == set("ABCD")
    assert all(f"\n{problem.answer}) right\n" in problem.prompt for problem in problems)
    assert (problems[0].id, problems[0].categories) == ("rec0", ["Physics"])
    assert [problem.answer for problem in problems[:6]] == list("DADDCB")


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["x", "y", "z"], "answer": 1},
        {"options": ["x", "y", "z"], "answer": "(b)"},
        {"choices": "['x', 'y', 'z']", "answer": "y"},
        {"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": "x", "B": "y", "C": "z", "answer": "B"},
    ],
)
def test_other_layouts_of_choices(read, row):
    [problem] = read({"question": "Which?", **row})
    assert (problem.kind, problem.answer) == ("choice", "B")
    assert "A) x\nB) y\nC) z" in problem.prompt


def test_ifeval_with_the_hubs_null_arguments(read):
    ids = ["punctuation:no_comma", "length_constraints:number_words"]
    tables = [{"num_words": None}, {"num_words": 3.0, "relation": "at least", "letter": None}]
    [problem] = read(
        {"key": 1000, "prompt": "Write.", "instruction_id_list": ids, "kwargs": tables}
    )
    assert (problem.id, problem.prompt) == ("1000", "Write.")
    assert [i.is_followed("one, two three") for i in problem.instructions] == [False, True]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"problem": "P"', "not JSON"),
        ('{"problem": "P"}', "there is no answer"),
        ('{"answer": 1}', "there is no question"),
        ('{"problem": "P", "answer": "Paris"}', "is not a number"),
        ('{"problem": "P", "answer": "1,234"}', "more than one way"),
        ('{"problem": "P", "answer": "(3)"}', "more than one way"),
        ('{"question": "Q", "choices": ["x", "y"], "answer": "E"}', "none of the choices"),
        ('{"question": "Q", "choices": ["1", "2"], "answer": "1"}', "an index or a choice"),
        ('{"prompt": "P", "instruction_id_list": ["a:b"]}', "no instruction called a:b"),
        ('{"prompt": "P", "instruction_id_list": ["keywords:existence"]}', "keywords of"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(read, row, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read(f'{{"problem": "P", "answer": 1}}\n\n{row}\n')
