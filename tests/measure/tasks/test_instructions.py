"""The instruction checks beside lm-eval's, on texts put together at random."""

import importlib
import importlib.util
import random
import sys
from pathlib import Path
from types import ModuleType

import nltk
import pytest

from gguf_graft.measure.tasks.instructions import Instruction
from tests.measure.tasks.test_grading import CASES

# lm-eval needs Punkt's trained tables for these, which are a download.
SPLIT_SENTENCES = {"length_constraints:number_sentences", "change_case:capital_word_frequency"}
SLOW = {
    "language:response_language",
    "change_case:english_capital",
    "change_case:english_lowercase",
}
GAPS = ("", " ", " ", "\n", "\n\n", "\n***\n", "\n******\n", ", ", "* ", '"')


@pytest.fixture(scope="module")
def oracle():
    """Its checks alone, without the packages above them, which import much and go online."""
    package = importlib.util.find_spec("lm_eval")
    assert package, "tools/check.sh installs lm-eval"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nltk, "download", lambda *_: None)
        for name in ("lm_eval", "lm_eval.tasks", "lm_eval.tasks.ifeval"):
            module = ModuleType(name)
            module.__path__ = [str(Path(package.origin).parent.joinpath(*name.split(".")[1:]))]
            patch.setitem(sys.modules, name, module)
        return importlib.import_module(
            "lm_eval.tasks.ifeval.instructions_registry"
        ).INSTRUCTION_DICT


def test_no_check_is_missing(oracle):
    assert set(oracle) == set(CASES)


@pytest.mark.parametrize("name", sorted(set(CASES) - SPLIT_SENTENCES))
def test_the_verdicts_are_lm_evals(oracle, name):
    arguments, *examples = CASES[name]
    ours, theirs = Instruction(name, arguments), oracle[name](name)
    theirs.build_description(**arguments)
    draw = random.Random(name)
    pieces = [*examples, *" ".join(examples).split()]
    texts = examples + [
        "".join(draw.choice(pieces) + draw.choice(GAPS) for _ in range(draw.randint(1, 4)))
        for _ in range(0 if name in SLOW else 300)
    ]
    verdicts = {text: ours.is_followed(text) for text in texts}
    assert verdicts == {text: bool(theirs.check_following(text)) for text in texts}
    assert set(verdicts.values()) == {True, False}
