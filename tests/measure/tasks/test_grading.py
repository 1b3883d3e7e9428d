import pytest

from gguf_graft.measure.tasks import instructions
from gguf_graft.measure.tasks.answers import Answer
from gguf_graft.measure.tasks.grading import grade
from gguf_graft.measure.tasks.instructions import Instruction
from gguf_graft.measure.tasks.problems import Problem

NUMBER = Problem("", "numeric", "", "33")
CHOICE = Problem("", "choice", "", "B", "ABCD")
ENGLISH = "the weather is rather pleasant this morning and we shall walk to the village"


def outcome(problem: Problem, text: str, reason: str = "stop", reasoning: str = "") -> str:
    return grade(problem, Answer("", 0, 9, reason, text, reasoning)).outcome


@pytest.mark.parametrize(
    ("problem", "text", "wanted"),
    [
        (NUMBER, r"So \boxed{033}.", "correct"),
        (NUMBER, r"$\boxed{\frac{66}{2}}$", "correct"),
        (NUMBER, "The answer is 33.", "correct"),
        (NUMBER, r"\boxed{32}. No: \boxed{33}", "correct"),
        (NUMBER, r"\boxed{33}. No: \boxed{32}", "wrong"),
        (NUMBER, r"33 is close, but \boxed{330}", "wrong"),
        (NUMBER, r"\boxed{33, 34}", "wrong"),
        (NUMBER, "I cannot say.", "unreadable"),
        (NUMBER, r"<think>\boxed{33}</think>", "empty"),
        (NUMBER, r"<think>\boxed{33}", "empty"),
        (CHOICE, "A is wrong.\nAnswer: B", "correct"),
        (CHOICE, "The answer is **(B)**.", "correct"),
        (CHOICE, r"\boxed{\text{B}}", "correct"),
        (CHOICE, "The correct option is B.", "correct"),
        (CHOICE, "B) the second", "correct"),
        (CHOICE, "Answer: B\nOn reflection, the answer is C.", "wrong"),
        (CHOICE, "Answer: B\nOption C: this one is false.", "correct"),
        (CHOICE, "Answer: C\nThe tempting option is B, which fails.", "wrong"),
        (CHOICE, "Answer: B or C", "unreadable"),
        (CHOICE, "Answer: Both", "unreadable"),
        (CHOICE, "Answer: X", "unreadable"),
    ],
)
def test_answers(problem, text, wanted):
    assert outcome(problem, text) == wanted


def test_an_unfinished_answer_is_never_right():
    assert outcome(NUMBER, r"\boxed{33}", "length") == "cut_off"
    assert outcome(NUMBER, "", "length", r"\boxed{33}") == "cut_off"
    assert outcome(NUMBER, " ", "stop", r"\boxed{33}") == "empty"


LEAST, LESS = "at least", "less than"
CASES = {
    "keywords:existence": ({"keywords": ["cat", "dog"]}, "Cat, dog", "cat"),
    "keywords:frequency": ({"keyword": "a", "relation": LEAST, "frequency": 2}, "A a", "a"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "category", "a Cat."),
    "keywords:letter_frequency": (
        {"letter": "e", "let_relation": LESS, "let_frequency": 2},
        "e",
        "Ee",
    ),
    "language:response_language": ({"language": "de"}, "Das Wetter ist heute sehr schön", ENGLISH),
    "length_constraints:number_sentences": (
        {"relation": LESS, "num_sentences": 3},
        "Dr. Lee paid 3.50 today. He left.",
        "One. Two! Three?",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a *** *** b"),
    "length_constraints:number_words": ({"relation": LEAST, "num_words": 3}, "a b c", "a - b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'a\n\n"Then, b',
        "then\n\nb",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] b]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "a\np. s. b", "a PS b"),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        "* a\n- b\n**c**",
        "* a\n* b\n* c",
    ),
    "detectable_format:constrained_response": ({}, "My answer is maybe.", "Maybe."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a**"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 a Part b",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{a: 1}"),
    "detectable_format:title": ({}, "<<A title>>", "<< >>"),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi", "Hi. Say hi."),
    "startend:end_checker": ({"end_phrase": "Bye."}, '"So, bye."', "Bye. Wait"),
    "startend:quotation": ({}, '"a\nb"', '"a" b'),
    "change_case:capital_word_frequency": (
        {"capital_relation": LEAST, "capital_frequency": 2},
        "ONE, and TWO.",
        "ONE-TWO Three",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title()),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize()),
    "punctuation:no_comma": ({}, "a b", "a, b"),
}


@pytest.mark.parametrize("name", instructions._CHECKS)
def test_each_instruction_can_be_met_and_missed(name):
    arguments, *texts = CASES[name]
    found = [Instruction(name, arguments).is_followed(text) for text in (*texts, " ")]
    assert found == [True, False, False]


def test_loose_scoring_forgives_a_preamble():
    problem = Problem("", "instructions", "", instructions=[Instruction("startend:quotation")])
    found = grade(problem, Answer("", 0, 9, "stop", 'Here it is:\n**"a"**'))
    assert (found.outcome, found.strict, found.loose) == ("wrong", (False,), (True,))
