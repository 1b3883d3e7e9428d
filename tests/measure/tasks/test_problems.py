"""Task files in the layouts of the published sets. The problems themselves are made up."""

import codecs
import json

import pytest

from gguf_graft.errors import InputError
from gguf_graft.measure.tasks.problems import read_problems
from tests.builders import TRUNK

CSV = 'id,problem,answer,category\n1,"Add 2, then 5.",7,sums\n2,"Two\nlines: é",033,other\n'
GPQA = (
    "Pre-Revision Question,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,"
    "Incorrect Answer 3,Record ID,High-level domain\n"
)


noted = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def read(tmp_path):
    def call(content, name="tasks.jsonl"):
        if isinstance(content, dict | list):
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
@noted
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


@noted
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
        {"options": {"B": "y", "A": "x", "C": "z", "D": None}, "answer": "B) y"},
        {"options": {"A": "x", "C": "y", "D": "z"}, "answer": "(c)"},
        {"option1": "x", "Option 2": "y", "option_3": "z", "answer": 2},
        {"choice0": "x", "choice1": "y", "choice2": "z", "label": 1.0},
        {"choices": [{"label": k, "text": v} for k, v in ("Ax", "By", "Cz")], "answer": "Y"},
    ],
)
@noted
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
        ('{"question": "Q", "option1": "x", "option3": "z", "answer": 1}', "choices is empty"),
        ('{"question": "Q", "choices": ["x", null, "z"], "answer": 0}', "choices is empty"),
        ('{"sentence": "Fine.", "label": 1}', "no choices for `label`"),
        ('{"problem": "P", "answer": "80 (see the 2022 errata)"}', "is not a number"),
        ('{"prompt": "P", "instruction_id_list": ["a:b"]}', "no instruction called a:b"),
        ('{"prompt": "P", "instruction_id_list": ["keywords:existence"]}', "keywords of"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(read, row, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read(f'{{"problem": "P", "answer": 1}}\n\n{row}\n')


SUM = {"question": "How many now?", "answer": 5}
TOM = "Tom has 3 apples and buys 2 more."


@pytest.mark.parametrize(
    "saved", [{"version": 1, "data": [SUM, SUM]}, {key: [SUM[key]] * 2 for key in SUM}]
)
@noted
def test_rows_inside_an_object(read, saved):
    assert read(saved, "tasks.json") == read([SUM, SUM])


@pytest.mark.parametrize(
    "row",
    [
        {"context": TOM, **SUM},
        {"Passage": [TOM], **SUM},
        {"problem": TOM, **SUM},
        {"instruction": TOM, "input": SUM["question"], "answer": 5},
        {"context": TOM, "question": f"{TOM}\n\nHow many now?", "answer": 5},
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_part_of_a_problem_is_sent_once(read, row):
    assert read(row)[0].prompt.startswith(f"{TOM}\n\nHow many now?\n\nWork it out")


def test_what_is_not_used_is_named(command, tmp_path):
    tasks = tmp_path / "t.csv"
    tasks.write_text("Use base 8\nid,question,answer,Hint,,empty\n1,Q,5,,x,\n2,R,6,h,,\n")
    notes = " ".join(command("eval", TRUNK, "--tasks", tasks, "--against", "absent").err.split())
    assert "these columns are not used: column 5, Hint " in notes and "empty" not in notes
    assert "the headings are on line 2" in notes


BLOOD, COUNTS, WORDS = ["O", "AB", "A", "B"], [1, 2, 3, 4], ["w", "x", "y", "z"]


def asked(*rows, column="answer"):
    return [{"question": "Q", "choices": choices, column: answer} for choices, answer in rows]


@pytest.mark.parametrize(
    ("rows", "letter"),
    [
        (asked((BLOOD, "A"), (WORDS, "y")), "C"),
        (asked((BLOOD, "A"), (WORDS, "D")), "A"),
        (asked((BLOOD, "A"), column="answer_key"), "A"),
        (asked((BLOOD, "A"), column="answer_text"), "C"),
        (asked((COUNTS, 2), ([5, 6, 7, 8], 7)), "B"),
        (asked((COUNTS, 2), (WORDS, 0)), "C"),
        (asked((COUNTS, 2), (WORDS, 4)), "B"),
        (asked((WORDS, 2), (WORDS, 4)), "B"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_other_rows_settle_an_answer(read, rows, letter):
    assert read(rows)[0].answer == letter


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (asked((BLOOD, "A")), "ambiguous: .* 'O' or 'A'"),
        (asked((COUNTS, 2), (COUNTS, 3)), "ambiguous: .* '3' or '2'"),
        (asked((BLOOD, "A"), (WORDS, "y"), (WORDS, "D")), "ambiguous"),
        (asked((WORDS, 0), (WORDS, 4)), "counts from 1, and those of other rows do not"),
        ({"question": "Q", "A": "x", "B": "y", "answer": 1}, "ambiguous: .* 'y' or 'x'"),
    ],
)
def test_an_answer_that_nothing_settles_is_refused(read, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(rows)


def test_an_index_counts_from_0_and_that_is_said(read):
    with pytest.warns(UserWarning, match="so they count from 0"):
        assert read(asked((WORDS, 2)))[0].answer == "C"


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("080 or 081 (both were accepted)", ["80", "81"]),
        ("80 (81 was also accepted)", ["80", "81"]),
        ("Either 1, 2, or 3.", ["1", "2", "3"]),
        ("x=2 or x=3", ["x=2 or x=3"]),
    ],
)
@noted
def test_several_answers_that_count(read, answer, right):
    [problem] = read({"problem": "P", "answer": answer})
    assert [problem.answer, *problem.alternatives] == right


def test_no_two_problems_share_an_id(read):
    found = read([{"id": name, **SUM} for name in ("1", "1 (2)", "1", "1")])
    assert [problem.id for problem in found] == ["1", "1 (2)", "1 (3)", "1 (4)"]
