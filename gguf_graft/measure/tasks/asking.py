"""Putting problems to a model, and saving each answer as it comes."""

import re
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError, ServerError
from gguf_graft.measure.completions import STREAMED, complete, user
from gguf_graft.measure.tasks.answers import (
    Answer,
    Heading,
    Sampling,
    answer_log,
    load_run,
    version_for,
)
from gguf_graft.measure.tasks.grading import check_answers, check_libraries
from gguf_graft.measure.tasks.problems import Problem, read_problems
from gguf_graft.measure.tasks.scores import EvalReport, score_answers
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.subject import Subject
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import Server, start_server
from gguf_graft.serving.settings import ServeSettings


@dataclass(frozen=True)
class Exam:
    """What to ask. Making one reads the task file, and refuses what could not be scored."""

    tasks: Path
    answers: Path | None = None
    """Where they are saved; by default, here, under the names of the tasks and the model."""
    sampling: Sampling = field(default_factory=Sampling)
    samples: int = 1
    limit: int | None = None
    """Ask only the first so many problems."""
    against: Path | None = None
    problems: list[Problem] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if min(self.samples, self.sampling.tokens, 1 if self.limit is None else self.limit) < 1:
            hint = "Give --samples, --tokens and --limit of 1 or more."
            raise InputError("there would be nothing to score", hint)
        if self.samples > 1 and self.sampling.temperature == 0:
            hint = "Leave out --samples, or raise --temperature."
            raise InputError("at temperature 0, every sample would be the same", hint)
        object.__setattr__(self, "problems", read_problems(self.tasks))
        check_libraries(self.problems)
        check_answers(self.problems)
        if self.against:
            load_run(self.against)

    @property
    def context(self) -> int:
        """Enough for the longest prompt and its answer: a token is rarely under two bytes."""
        longest = max(len(problem.prompt.encode(errors="replace")) for problem in self.problems)
        return self.sampling.tokens + longest // 2 + 1024


def evaluate(
    settings: ServeSettings, build: Build, exam: Exam, observer: Observer = SILENT
) -> EvalReport:
    """Serve the model and ask what has not been answered yet."""
    subject = Subject.of(settings, build, observer)
    return _sit(exam, subject, lambda: start_server(settings, build), observer)


def evaluate_url(url: str, exam: Exam, observer: Observer = SILENT) -> EvalReport:
    """The same, of any server with OpenAI's chat API."""
    client = Client(url)
    client.get("/v1/models")  # nothing is written for a server that is not there
    return _sit(exam, Subject.at(url, observer), lambda: nullcontext(client), observer)


def _sit(
    exam: Exam,
    subject: Subject,
    connect: Callable[[], AbstractContextManager[Server | Client]],
    observer: Observer,
) -> EvalReport:
    model = re.sub(r"[^\w.-]", "_", subject.models[0].name.removesuffix(".gguf"))[:80]
    path = exam.answers or Path(f"{exam.tasks.stem}.{model}.answers.jsonl")
    version = version_for(exam.problems)
    heading = Heading(
        "graft-answers", version, exam.tasks.stem, subject, exam.sampling, exam.problems
    )
    # Round by round, so that an interrupted run has covered the problems evenly.
    wanted = [(p, sample) for sample in range(exam.samples) for p in exam.problems[: exam.limit]]
    with answer_log(path, heading) as log:
        left = [(p, sample) for p, sample in wanted if (p.id, sample) not in log.run.answers]
        if len(left) < len(wanted):
            observer.note(
                f"{len(wanted) - len(left)} of {len(wanted)} answers are in {path} already"
            )
        if left:
            with connect() as connection:
                client = connection.client if isinstance(connection, Server) else connection
                request = _request(client, exam.sampling)
                for done, (problem, sample) in enumerate(left, len(wanted) - len(left)):
                    observer.progress("Answering", done, len(wanted))
                    log.add(_ask(client, request, problem, sample))
        early = [
            answer
            for answer in log.run.answers.values()
            if answer.finish_reason == "length" and 0 < (answer.tokens or 0) < exam.sampling.tokens
        ]
    if early:
        observer.note(f"The context, not the token limit, cut off {len(early)} answers")
    return score_answers(path, against=exam.against, limit=exam.limit, samples=exam.samples)


def _request(client: Client, sampling: Sampling) -> dict[str, Any]:
    request: dict[str, Any] = {
        "max_tokens": sampling.tokens,
        "seed": sampling.seed,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "model": next(iter(client.models()), None),
        **STREAMED,
    }
    if sampling.thinking is not None:
        request["chat_template_kwargs"] = {"enable_thinking": sampling.thinking}
    if client.properties():  # llama-server: reuse would make an answer depend on the last
        request["cache_prompt"] = False
    return {name: value for name, value in request.items() if value is not None}


def _ask(client: Client, request: dict[str, Any], problem: Problem, sample: int) -> Answer:
    seed = zlib.crc32(f"{request['seed']} {problem.key} {sample}".encode()) >> 1
    try:
        found = complete(client, {**request, "seed": seed, "messages": [user(problem.prompt)]})
        if not found.finish_reason:
            raise ServerError("the reply broke off", "See the server's log.")
    except ServerError as error:
        message = f"problem {problem.id}: {error.message}"
        raise ServerError(message, f"{error.hint} The same command resumes.") from error
    tokens = found.usage.get("completion_tokens")
    return Answer(problem.id, sample, tokens, found.finish_reason, found.content, found.reasoning)
