"""`train`: the model writes replies, a head learns from them, and the server scores it."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gguf_graft.engine.builds import Build
from gguf_graft.engine.diagnosis import diagnose
from gguf_graft.engine.fork import choose_build
from gguf_graft.errors import GraftError, InputError
from gguf_graft.extras import require_extra
from gguf_graft.findings import Finding
from gguf_graft.host import cache
from gguf_graft.host.jobs import run_in_child
from gguf_graft.host.programs import KILLED
from gguf_graft.measure.bindings.library import library_failure, require_library
from gguf_graft.measure.prompt_files import read_prompts
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.subject import Hardware, model_files
from gguf_graft.storage import Location, Model
from gguf_graft.storage.writer import Target
from gguf_graft.surgery.extract import extract
from gguf_graft.surgery.head import donor_name
from gguf_graft.training import child, corpus, export, inputs
from gguf_graft.training.budget import Budget, Learning, Schedule, Writing
from gguf_graft.training.lesson import Lesson, TrainOptions
from gguf_graft.training.prompting import Prompting, read_prompting
from gguf_graft.training.ranks import Ranks
from gguf_graft.training.scoring import Score, Scorer
from gguf_graft.training.work import Clock, Purpose, Work

_PROGRESS_STEPS = 100


@dataclass(frozen=True)
class TrainReport:
    output: Path
    size: int
    architecture: str | None
    model_has_head: bool
    parameters: int
    draft_vocabulary: int
    needs_fork: bool
    """Whether a graft of this head loads only on graft's build."""
    tokens: int
    """That the head learnt from, counted once."""
    epochs: float
    steps: int
    seconds: float
    writing_speed: float | None
    learning_speed: float | None
    """These two are tokens a second; None for a phase that an earlier command finished."""
    score: Score
    start_score: Score | None
    """Of the head that training began from, on the same prompts."""
    findings: Sequence[Finding]


def train(
    model: Location,
    output: Location,
    options: TrainOptions | None = None,
    *,
    start: Location | None = None,
    prompts: str | os.PathLike[str] | None = None,
    work: str | os.PathLike[str] | None = None,
    build: Build | None = None,
    force: bool = False,
    observer: Observer = SILENT,
) -> TrainReport | None:
    """Train a head for `model`, and write it to `output` as a file that `merge` takes.

    It begins from the head in `start`, else from the model's own, else from nothing. Its work
    lies beside `output`, or in the folder `work`, until it is done; the same call resumes it.
    Under torchrun, every process but the first returns None.
    """
    options, ranks = options or TrainOptions(), Ranks.from_environment()
    observer = observer if ranks.leads else SILENT
    trunk = inputs.open_trunk(model)
    first = inputs.open_start(trunk, start, observer)
    sources = [*trunk.sources, *(first.sources if first else ())]
    target = Target.of(output, sources, force or not ranks.leads)
    texts = read_prompts(prompts) if prompts is not None else []
    lesson = Lesson.of(trunk, first, options)
    folder = Work(inputs.work_folder(target.path, work))
    require_extra("train", "training", "torch")
    build = build or choose_build(observer=observer)
    require_library(build)

    began = time.time()
    hashes = [file.sha256 for file in model_files(Path(trunk.label), "model", observer)]
    origin = cache.key([file.identity or file.size for file in first.sources]) if first else None
    purpose = Purpose(cache.key(hashes), cache.key(texts), origin, lesson.draft_vocabulary)
    with folder.opened(purpose, ranks.rank) as clock:
        clock.count(time.time() - began)
        run = _Run(trunk, lesson, options, folder, clock, build, ranks, observer)
        try:
            run.prepare((start or model) if first else None, texts)
        except GraftError:
            if not folder.has_replies and ranks.count == 1:
                folder.remove()
            raise
        writing_rate = run.write()
        held_out = corpus.held_out(corpus.read_rows(folder.folder, ranks))
        if not held_out:
            message = f"{trunk.label} has written too few replies to learn from"
            raise InputError(message, "Give more --minutes or --tokens; what it wrote is kept.")
        learnt = run.learn([row.key for row in held_out])
        if not ranks.leads:
            return None
        candidate, score, before = run.score([row.prompt for row in held_out])
        epochs = round(learnt["tokens"] / learnt["written"], 2)
        record = {
            "model": donor_name(trunk),
            "model_sha256": hashes[0] if len(hashes) == 1 else hashes,
            "command": _command(trunk, target.path, options, start, prompts),
            "from": first and donor_name(first),
            "own_prompts": len(texts),
            "tokens": int(learnt["written"]),
            "epochs": epochs,
            "steps": learnt["steps"],
            "seconds": round(clock.spent),
            "processes": ranks.count,
            "hardware": Hardware.here([card.name for card in run.cards[:1]]).summary,
            "tokens_a_round": round(score.tokens_a_round, 3),
            "start_tokens_a_round": before and round(before.tokens_a_round, 3),
            "held_out_prompts": score.prompts,
        }
        size = export.write_head(candidate, record, target)
    folder.remove()
    return TrainReport(
        target.path,
        size,
        trunk.architecture,
        bool(trunk.head.blocks),
        lesson.shape.parameters,
        lesson.draft_vocabulary,
        not lesson.shape.gated or lesson.draft_vocabulary < lesson.shape.vocabulary,
        int(learnt["written"]),
        epochs,
        learnt["steps"],
        clock.spent,
        writing_rate,
        learnt["rate"] or None,
        score,
        before,
        _verdict(target.path, score, before),
    )


class _Run:
    """The phases. Each holds the card alone, in a process of its own."""

    prompting: Prompting
    writing: Writing
    learning: Learning
    schedule: Schedule
    tokens: int

    def __init__(
        self,
        trunk: Model,
        lesson: Lesson,
        options: TrainOptions,
        work: Work,
        clock: Clock,
        build: Build,
        ranks: Ranks,
        observer: Observer,
    ) -> None:
        self._trunk, self._path, self._lesson = trunk, Path(trunk.label), lesson
        self._options, self._work, self._clock = options, work, clock
        self._build, self._ranks, self._observer = build, ranks, observer
        self.cards = [] if options.cpu else build.cards()

    def prepare(self, start: Location | None, texts: Sequence[str]) -> None:
        """All that can be refused is refused here, before any time is spent."""
        work, observer = self._work, self._observer
        budget = Budget(self._trunk, self._lesson, self._options, self.cards, self._ranks)
        self.tokens, self.learning = budget.tokens(work), budget.learning(observer)
        with cache.locked(work.start, SILENT):
            if start is None:
                work.start.unlink(missing_ok=True)
            elif not (work.start.exists() and work.checkpoint.exists()):
                extract(start, work.start, embed_tokens=False, force=True)
        observer.progress("Reading the chat template")
        context = self._lesson.context
        self.prompting = read_prompting(self._path, context, texts, self._build, observer)
        self.writing = budget.writing(self.prompting.length)
        self.schedule = budget.schedule(self.writing, self.learning)
        minutes = max(self.schedule.scored - self._clock.spent, 0) / 60
        verb = "Resuming" if self._clock.earlier else "Training"
        observer.note(f"{verb} in {work.folder}, for {minutes:.1f} minutes at most")

    def write(self) -> float | None:
        rows = corpus.read_rows(self._work.folder, self._ranks)
        tokens = self.tokens - corpus.token_count(rows)
        # Of the tokens decoded, a few belong to questions that were never answered.
        is_over = self._clock.spent > self.schedule.written or tokens < self.tokens / 10
        if corpus.held_out(rows) and (is_over or self._work.checkpoint.exists()):
            return None
        request = {
            "folder": self._work.folder,
            "prompting": self.prompting,
            "plan": self.writing,
            "deadline": self._clock.at(self.schedule.written),
            "tokens": max(tokens, self.prompting.length),
            "seed": [self._lesson.seed, len(rows)],
        }
        rate: float = self._phase("writing", "1/3 Writing replies", request)["rate"]
        return rate

    def learn(self, held_out: list[int]) -> dict[str, Any]:
        request = {
            "work": self._work,
            "lesson": self._lesson,
            "held_out": held_out,
            "plan": self.learning,
            "deadline": self._clock.at(self.schedule.learnt),
        }
        return self._phase("learning", "2/3 Learning", request)

    def score(self, prompts: list[list[int]]) -> tuple[Path, Score, Score | None]:
        """The head as it will be stored, its score, and that of the one it began from."""
        work, quant = self._work, self._options.quant.upper()
        candidate = work.folder / "candidate.gguf"
        extract(
            work.donor,
            candidate,
            embed_tokens=False,
            quant=None if quant == "F16" else quant,
            force=True,
        )
        graft = work.folder / "graft.gguf"
        scorer = Scorer(self._path, graft, self._build, self._options.cpu, self._observer)
        end = self._clock.at(self.schedule.scored) - 1
        if not work.start.exists():
            return candidate, scorer.score(candidate, prompts, end, "3/3 Scoring"), None
        first = scorer.score(work.start, prompts, (time.time() + end) / 2, "3/3 Scoring the start")
        return (
            candidate,
            scorer.score(candidate, prompts[: first.prompts], math.inf, "3/3 Scoring"),
            first,
        )

    def _phase(self, phase: str, label: str, request: Mapping[str, object]) -> dict[str, Any]:
        """Run a phase in a child, and give its last event."""

        def explain(log: str, code: int) -> GraftError:
            if code == child.STOPPED:
                raise KeyboardInterrupt
            if code == KILLED:
                return child.out_of_memory(phase)
            if phase == "writing":
                return library_failure(self._build, log, code)
            return diagnose("PyTorch", log, code, "The same command resumes.")

        env = self._build.environment(invariant=False) if phase == "writing" else dict(os.environ)
        env |= self._ranks.own_card(len(self.cards))
        env.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        whole = {"phase": phase, "model": self._path, "ranks": self._ranks, **request}
        event: dict[str, Any] = {}
        noted = time.time()
        self._observer.progress(label, 0, _PROGRESS_STEPS)
        with closing(run_in_child(child.__name__, whole, env, explain)) as events:
            for event in events:
                if "note" in event:
                    self._observer.note(event["note"])
                elif "done" in event:
                    done = min(int(event["done"] * _PROGRESS_STEPS), _PROGRESS_STEPS)
                    self._observer.progress(label, done, _PROGRESS_STEPS)
                if time.time() > noted + 1:
                    noted = time.time()
                    self._clock.note()
        self._clock.note()
        return event


def _verdict(output: Path, score: Score, before: Score | None) -> list[Finding]:
    findings = []
    if before and score.tokens_a_round < before.tokens_a_round:
        message = (
            f"the new head is worse than the one it began from: {score.tokens_a_round:.2f} tokens "
            f"a round, against {before.tokens_a_round:.2f}"
        )
        findings.append(Finding("warning", "worse-head", str(output), message))
    if score.tokens_a_round < 1.3:
        message = "so few drafts are accepted that this head will hardly pay: give more --minutes"
        findings.append(Finding("warning", "weak-head", str(output), message))
    return findings


def _command(
    trunk: Model,
    output: Path,
    options: TrainOptions,
    start: Location | None,
    prompts: str | os.PathLike[str] | None,
) -> str:
    """The command that would train this head again, with no folder's name in it."""
    words = ["graft", "train", trunk.sources[0].name, output.name]
    files = {"from": start, "prompts": prompts}
    given: dict[str, object] = {
        name: file and Path(str(file).partition("?")[0]).name for name, file in files.items()
    }
    defaults = asdict(TrainOptions())
    given |= {name: value for name, value in asdict(options).items() if value != defaults[name]}
    if options.vram:
        given["vram"] = f"{options.vram / 2**30:g}G"
    for name, value in given.items():
        if value is not None:
            text = f"{value:g}" if isinstance(value, float) else str(value)
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join(words)
