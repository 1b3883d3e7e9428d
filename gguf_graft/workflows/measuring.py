"""Measuring a model file or a running server, whichever the user has named.

All that can be refused is refused before a build, which may take an hour.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.measure.checks.suite import Checklist, CheckReport, check_url
from gguf_graft.measure.identity import comparison, saved_runs
from gguf_graft.measure.probe import speed
from gguf_graft.measure.tasks import asking
from gguf_graft.measure.tasks.scores import EvalReport
from gguf_graft.measure.transcripts import check_size
from gguf_graft.progress import Observer
from gguf_graft.results.subject import Subject
from gguf_graft.serving.tunings import untuned
from gguf_graft.workflows.checking import check_model
from gguf_graft.workflows.launch import plan_serving
from gguf_graft.workflows.naming import url_of
from gguf_graft.workflows.options import Launch, refuse

Described = Callable[[], Subject]
"""What was measured. Saying so hashes the model, so it waits until a result is saved."""


@dataclass(frozen=True)
class Measuring:
    target: str
    launch: Launch
    observer: Observer

    def probe(
        self, work: speed.Workload, baseline: str | None, model: str | None
    ) -> tuple[speed.ProbeReport, Described]:
        if url := self._url({"--baseline": baseline, "--model": model}):
            plain = baseline and (url_of(baseline) or baseline)
            report = speed.probe_url(url, work, baseline=plain, model=model, observer=self.observer)
            return report, partial(Subject.at, url, model=model)
        settings = self.launch.settings(self.target, self.observer).sized_for(work.tokens)
        settings, build = speed.with_room(settings, work), self.launch.build(self.observer)
        settings = untuned(settings, build) if settings.has_head else settings
        report = speed.probe(settings, build, work, self.observer)
        return report, partial(Subject.of, settings, build)

    def check(self, checklist: Checklist) -> tuple[CheckReport, Described]:
        if url := self._url({"--model": checklist.model}):
            report = check_url(url, checklist, self.observer)
            return report, partial(Subject.at, url, model=checklist.model)
        settings = self.launch.settings(self.target, self.observer)
        build = self.launch.build(self.observer)
        settings = plan_serving(settings, build, several=True, observer=self.observer).settings
        report = check_model(settings, build, checklist, self.observer)
        return report, partial(Subject.of, settings, build)

    def evaluate(self, exam: asking.Exam) -> EvalReport:
        if url := self._url({}):
            return asking.evaluate_url(url, exam, self.observer)
        settings = self.launch.settings(self.target, self.observer)
        if not settings.ctx_is_chosen:
            settings = replace(self.launch, ctx=exam.context).settings(self.target, self.observer)
        return asking.evaluate(settings, self.launch.build(self.observer), exam, self.observer)

    def identity(
        self, drafts: Sequence[int], size: dict[str, int], compare: Path | None
    ) -> tuple[comparison.IdentityReport, Described]:
        """`size` has `prompts` and `tokens`, where the user gave them."""
        launch, replaying = self.launch, ("server", "cache_type", "invariant")
        if url := self._url({"--compare": compare}, but=replaying):
            refuse("to a running server", {"--draft": drafts})
            if not compare:
                hint = "Give --save FILE for the plain server, then --compare FILE for the other."
                raise InputError("one running server is only half of the comparison", hint)
            refuse("with --compare", {f"--{name}": True for name in size})
            how = {name: getattr(launch, name) for name in replaying}
            report = saved_runs.compare_run(url, compare, **how, observer=self.observer)
            return report, partial(Subject.at, url)
        prompts, tokens = _size(size)
        settings = launch.settings(self.target, self.observer).sized_for(tokens)
        comparison.draft_variants(settings, drafts)
        build = launch.build(self.observer)
        settings = settings if drafts else untuned(settings, build)
        report = comparison.check_identity(
            settings, build, drafts=drafts, prompts=prompts, tokens=tokens, observer=self.observer
        )
        return report, partial(Subject.of, settings, build)

    def save_run(self, path: Path, size: dict[str, int], force: bool) -> saved_runs.SaveReport:
        url, (prompts, tokens) = self._url({"--save": path}), _size(size)
        return saved_runs.save_run(
            str(url), path, prompts=prompts, tokens=tokens, force=force, observer=self.observer
        )

    def _url(self, for_urls: Mapping[str, object], but: tuple[str, ...] = ()) -> str | None:
        """None for a file. Options that suit only the other kind of target are refused."""
        if url := url_of(self.target):
            self.launch.refuse("to a running server", but=but)
        else:
            refuse("to a model file, only to a URL", for_urls)
        return url


def _size(given: Mapping[str, int]) -> tuple[int, int]:
    prompts = given.get("prompts", comparison.DEFAULT_PROMPTS)
    check_size(prompts, tokens := given.get("tokens", comparison.DEFAULT_TOKENS))
    return prompts, tokens
