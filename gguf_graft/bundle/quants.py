"""The files of one model that share a bundle, and what the results say of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.measure.fidelity.report import check_vocabularies
from gguf_graft.progress import Observer
from gguf_graft.results.files import Result
from gguf_graft.results.series import distinct, stem_of
from gguf_graft.results.speedups import is_loss, measured_speedups, times
from gguf_graft.results.subject import model_files
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.storage import Location, open_model

DRAFTING_OFF = "drafting-off"


@dataclass(frozen=True)
class Quant:
    name: str
    """What tells it from the others, as the launcher's QUANT takes it."""
    model: Path
    speedup: float | None
    """The lowest that its results show."""

    @property
    def is_slower(self) -> bool:
        return is_loss(self.speedup)

    def within(self, settings: ServeSettings) -> ServeSettings:
        return replace(settings, model=self.model)

    def as_shipped(self, settings: ServeSettings) -> ServeSettings:
        return self.within(settings.plain() if self.is_slower else settings)

    def findings(self) -> list[Finding]:
        if not (self.speedup and self.is_slower):
            return []
        message = f"{self.model.name} ships with drafting off: it measured {times(self.speedup)}"
        return [Finding("note", DRAFTING_OFF, self.model.name, message)]


def models_of(settings: ServeSettings, others: Sequence[Location]) -> list[Path]:
    """The model of `settings`, then the `others`, which must be able to stand in for it."""
    first, models = open_model(settings.model), [settings.model]
    for other in map(serve_settings, others):
        check_vocabularies(settings.model, other.model)
        model = open_model(other.model)
        shared = first.tensors.keys() & model.tensors.keys()
        differences = {
            "architectures": first.architecture != model.architecture,
            "numbers of blocks": first.head.trunk_blocks != model.head.trunk_blocks,
            "shapes": any(first.tensors[n].shape != model.tensors[n].shape for n in shared),
        }
        pair = f"{settings.model} and {other.model}"
        for what in filter(differences.get, differences):
            message = f"{pair} are not one model: their {what} differ"
            raise InputError(message, "Make a bundle for each.")
        if other.has_head != settings.has_head:
            hint = "Graft it onto both with `graft merge`. --stock-copy adds files without it."
            raise InputError(f"only one of {pair} has a head", hint)
        models.append(other.model)
    return models


def quants_of(
    models: Sequence[Path], evidence: Mapping[Path, Result], observer: Observer
) -> list[Quant]:
    """Refuses a result that is of none of the `models`."""
    quants, used = [], set()
    for name, model in zip(distinct([stem_of(m.name) for m in models]), models, strict=True):
        files = model_files(model, "model", observer) if evidence else []
        own = {path: result for path, result in evidence.items() if result.is_of(files)}
        quants.append(Quant(name, model, min(measured_speedups(own.values()), default=None)))
        used |= set(own)
    for path in (path for path in evidence if path not in used):
        names = " or ".join(model.name for model in models)
        raise InputError(
            f"{path} was not measured on {names}: the model's hash is not in it",
            "A card shows only results of its own model. Measure again, or leave it out.",
        )
    return quants
