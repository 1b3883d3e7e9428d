"""Accuracy over problems, and the comparison of two runs on the same ones."""

import decimal
import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import REPORT_VERSION
from gguf_graft.measure.tasks.answers import Answer, Run, Sampling, load_run
from gguf_graft.measure.tasks.grading import Grade, Outcome, check_libraries, grade
from gguf_graft.measure.tasks.problems import Problem
from gguf_graft.results.files import Figure
from gguf_graft.results.subject import Subject

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Score:
    """A problem scores the share of its samples that are right. Errors are over problems."""

    name: str
    problems: int
    answers: int
    accuracy: float
    error: float | None
    interval: tuple[float, float]
    """Wilson's, at 95%. Unlike the error, it is not zero when all are right or all wrong."""
    cut_off: int
    empty: int
    unreadable: int


@dataclass(frozen=True)
class InstructionScores:
    """IFEval's other three figures. Its strict accuracy by prompt is the main score."""

    prompt_loose: float
    instruction_strict: float
    instruction_loose: float


@dataclass(frozen=True)
class Pairing:
    """This run less the other, on the problems that both answered."""

    other: str
    other_tokens: int
    problems: int
    accuracy: float
    other_accuracy: float
    difference: float
    error: float | None
    better: list[str]
    worse: list[str]
    p_value: float
    """The exact two-sided sign test; with one sample each, that is McNemar's."""


@dataclass(frozen=True)
class ProblemResult:
    """It holds no text, since the makers of some sets ask that theirs is not republished."""

    id: str
    outcomes: list[Outcome]
    tokens: list[int | None]


@dataclass(frozen=True)
class EvalReport:
    answers: Path
    tasks: str
    subject: Subject
    sampling: Sampling
    """Its token limit is the one at which the answers were scored."""
    problems_in_file: int
    total: Score
    categories: list[Score]
    instructions: InstructionScores | None
    against: Pairing | None
    results: list[ProblemResult]
    format_version: int = REPORT_VERSION

    def figures(self) -> list[Figure]:
        total = self.total
        rows = [
            *(
                Figure(
                    f"{self.tasks}, {score.name}",
                    100 * score.accuracy,
                    "%",
                    _shown_error(score.error),
                )
                for score in (total, *self.categories)
            ),
            Figure("95% interval of all, from", 100 * total.interval[0], "%"),
            Figure("95% interval of all, to", 100 * total.interval[1], "%"),
            Figure("problems scored", total.problems),
            Figure("problems in the file", self.problems_in_file),
            Figure("answers", total.answers),
            Figure("token limit", self.sampling.tokens),
            Figure("answers cut off", total.cut_off),
            Figure("answers empty", total.empty),
            Figure("answers unreadable", total.unreadable),
        ]
        if pair := self.against:
            name = f"difference from {pair.other}"
            rows.append(Figure(name, 100 * pair.difference, "points", _shown_error(pair.error)))
        return rows


@dataclass(frozen=True)
class _Graded:
    problem: Problem
    answers: list[Answer]
    grades: list[Grade]

    @property
    def share(self) -> float:
        return statistics.fmean(grade.outcome == "correct" for grade in self.grades)


def score_answers(
    answers: str | os.PathLike[str],
    *,
    tokens: int | None = None,
    against: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    samples: int | None = None,
) -> EvalReport:
    """Score saved answers, at a lower limit of `tokens` if that is given.

    `limit` and `samples` keep only the first so many problems, and answers to each.
    """
    run = load_run(answers)
    heading, graded = run.heading, _grade_run(run, answers, tokens, limit, samples)
    groups: dict[str, list[_Graded]] = {}
    for item in graded:
        for name in set(item.problem.categories):
            groups.setdefault(name, []).append(item)
    return EvalReport(
        answers=Path(answers),
        tasks=heading.tasks,
        subject=heading.subject,
        sampling=replace(heading.sampling, tokens=tokens or heading.sampling.tokens),
        problems_in_file=len(heading.problems),
        total=_score("all", graded),
        categories=[_score(name, groups[name]) for name in sorted(groups)],
        instructions=_instruction_scores(graded),
        against=_pair(graded, against, tokens) if against else None,
        results=[
            ProblemResult(
                g.problem.id, [x.outcome for x in g.grades], [a.tokens for a in g.answers]
            )
            for g in graded
        ],
    )


def _grade_run(
    run: Run, path: object, tokens: int | None, limit: int | None = None, samples: int | None = None
) -> list[_Graded]:
    allowed = run.heading.sampling.tokens
    if tokens is not None and not 0 < tokens <= allowed:
        message = f"{path} was made with a limit of {allowed} tokens, so {tokens} cannot be scored"
        raise InputError(message, f"Give --tokens 1 to {allowed}.")
    if tokens and any(answer.tokens is None for answer in run.answers.values()):
        message = f"{path} cannot be scored at another limit: the server counted no tokens"
        raise InputError(message, "Run `graft eval` again with that limit.")
    by_problem: dict[str, list[Answer]] = {}
    for (name, sample), answer in sorted(run.answers.items()):
        if samples is None or sample < samples:
            by_problem.setdefault(name, []).append(answer)
    problems = [problem for problem in run.heading.problems[:limit] if problem.id in by_problem]
    if not problems:
        raise InputError(f"{path} holds no answers yet", "Run `graft eval` again to resume.")
    check_libraries(problems)
    return [
        _Graded(problem, found, [grade(problem, answer, tokens) for answer in found])
        for problem in problems
        for found in [by_problem[problem.id]]
    ]


def _error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _shown_error(share: float | None) -> float | None:
    """An error of zero only says that all problems went alike, so it is not shown."""
    return 100 * share if share else None


def _score(name: str, graded: Sequence[_Graded]) -> Score:
    shares, count = [item.share for item in graded], len(graded)
    outcomes = Counter(grade.outcome for item in graded for grade in item.grades)
    mean = statistics.fmean(shares)
    middle = (count * mean + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    interval = round(max(0.0, middle - half), 12), round(min(1.0, middle + half), 12)
    faults = outcomes["cut_off"], outcomes["empty"], outcomes["unreadable"]
    return Score(name, count, outcomes.total(), mean, _error(shares), interval, *faults)


def _instruction_scores(graded: Sequence[_Graded]) -> InstructionScores | None:
    grades = [grade for item in graded for grade in item.grades if grade.strict]
    if not grades:
        return None
    return InstructionScores(
        statistics.fmean(all(grade.loose) for grade in grades),
        statistics.fmean(met for grade in grades for met in grade.strict),
        statistics.fmean(met for grade in grades for met in grade.loose),
    )


def _pair(graded: Sequence[_Graded], path: str | os.PathLike[str], tokens: int | None) -> Pairing:
    other = load_run(path)
    theirs = {item.problem.key: item.share for item in _grade_run(other, path, tokens)}
    pairs = {
        g.problem.id: (g.share, theirs[g.problem.key]) for g in graded if g.problem.key in theirs
    }
    if not pairs:
        raise InputError(f"{path} answers none of these problems", "Give a run of the same tasks.")
    differences = [ours - others for ours, others in pairs.values()]
    better = [name for name, (ours, others) in pairs.items() if ours > others]
    worse = [name for name, (ours, others) in pairs.items() if ours < others]
    return Pairing(
        other=Path(path).name,
        other_tokens=tokens or other.heading.sampling.tokens,
        problems=len(pairs),
        accuracy=statistics.fmean(ours for ours, _ in pairs.values()),
        other_accuracy=statistics.fmean(others for _, others in pairs.values()),
        difference=statistics.fmean(differences),
        error=_error(differences),
        better=better,
        worse=worse,
        p_value=sign_test(len(better), len(worse)),
    )


def sign_test(better: int, worse: int) -> float:
    """Each binomial term comes from the last, in decimals, since a float would underflow."""
    count = better + worse
    with decimal.localcontext(decimal.Context(prec=60, Emin=decimal.MIN_EMIN)):
        tail = term = decimal.Decimal(2) ** -count
        for k in range(min(better, worse)):
            term = term * (count - k) / (k + 1)
            tail += term
        return min(1.0, float(2 * tail))
