"""How to draft: by default, and as `tune` found for one model on one card and build."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError
from gguf_graft.format.architectures import known_of
from gguf_graft.host import cache, machine
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.drafters import Drafter
from gguf_graft.serving.promise import keeps_apart
from gguf_graft.serving.settings import LONGEST_HEAD_DRAFT, MAX_INVARIANT_DRAFT, ServeSettings
from gguf_graft.storage import Location, open_model
from gguf_graft.storage.documents import encode_json, parse_json, read_document
from gguf_graft.storage.writer import write_bytes

TUNING_VERSION = 1

_SAMPLE = 256
_ADAPTIVE = "common/speculative-auto.cpp"


@dataclass(frozen=True)
class Drafting:
    """One way to draft. With no drafter, `draft` counts tokens from the model's own head."""

    draft: int = 0
    lookup: int = 0
    drafter: Drafter | None = None
    adaptive: bool = False

    @classmethod
    def of(cls, settings: ServeSettings) -> "Drafting":
        draft = settings.serving.draft
        return cls(draft, settings.lookup, settings.drafter if draft else None, settings.adaptive)

    @property
    def name(self) -> str:
        source = self.drafter.kind if self.drafter else "head"
        words = [f"{source} {self.draft}"] * bool(self.draft)
        name = " + ".join(words + [f"lookup {self.lookup}"] * bool(self.lookup)) or "plain"
        return f"adaptive, up to {name}" if self.adaptive else name

    def applied(self, settings: ServeSettings) -> ServeSettings:
        chosen = replace(settings, drafter=self.drafter, lookup=self.lookup, adaptive=self.adaptive)
        return chosen.with_draft(self.draft)


def untuned(settings: ServeSettings, build: Build | None) -> ServeSettings:
    """Unless the user chose the drafting, the server does, each round. None is today's fork.

    Its choices follow the clock, so this is only for where they cannot change a token.
    """
    is_open = not (settings.drafting_is_chosen or settings.has_own_drafter or settings.drafter)
    is_open = is_open and not settings.simulated  # its rates are for one length
    is_alone = settings.slots == 1 and not settings.own.switch("--kv-unified")
    is_alone = is_alone or (settings.shares and keeps_apart(build))
    is_exact = settings.invariant and is_alone and not settings.rpc
    if not (is_open and is_exact and known_of(settings.architecture).long_drafts):
        return settings
    if build and not (build.has(_ADAPTIVE) and build.is_invariant):
        return settings
    if build and build.manifest and not build.manifest.backend.keeps_promise:
        return settings  # even with no card here: a bundle may meet one
    draft = LONGEST_HEAD_DRAFT if settings.serving.draft else 0
    return Drafting(draft, MAX_INVARIANT_DRAFT, adaptive=True).applied(settings)


@dataclass(frozen=True)
class Tuning:
    format_version: int
    model: str
    ranking: list[Drafting]
    """What beat plain decoding, fastest first. Empty means: leave drafting off."""
    drafters: dict[str, str]
    """The fingerprint of each drafter that was tried, by its location."""


def fingerprint(location: Location) -> str:
    """Survives a move. Changes with the header, or with the start of any tensor."""
    model, digest = open_model(location), hashlib.sha256()
    for shard in model.shards:
        digest.update(shard.header.encode())
    for tensor in model.tensors.values():
        digest.update(tensor.source.read(tensor.start, min(tensor.size, _SAMPLE)))
    return digest.hexdigest()[:24]


def tuning_path(settings: ServeSettings, build: Build) -> Path:
    devices = ([] if settings.kept_off_card else build.devices()) or [machine.processor()]
    name = cache.key(fingerprint(settings.model), devices, settings.rpc, build.identity)
    return cache.home() / "tunings" / f"{name}.json"


def remember(settings: ServeSettings, build: Build, ranking: list[Drafting]) -> Path:
    tried = [settings.drafter.location] if settings.drafter else []
    drafters = {location: fingerprint(location) for location in tried}
    path = tuning_path(settings, build)
    path.parent.mkdir(parents=True, exist_ok=True)
    tuning = Tuning(TUNING_VERSION, settings.model.name, ranking, drafters)
    write_bytes(path, encode_json(tuning), force=True)
    return path


def load_tuning(path: Path) -> Tuning:
    hint = "Run `graft tune` again."
    return read_document(
        path, parse_json, Tuning, kind="a tuning", version=TUNING_VERSION, hint=hint
    )


def recall(settings: ServeSettings, build: Build, observer: Observer = SILENT) -> list[Drafting]:
    """The tuned ways to draft that still apply, fastest first. Empty if there is no answer."""
    if not any((cache.home() / "tunings").glob("*.json")):
        return []
    path = tuning_path(settings, build)
    try:
        tuning = load_tuning(path) if path.is_file() else None
    except InputError as error:
        observer.note(f"Ignoring what `graft tune` found: {error.message}")
        return []
    if tuning is None:
        return []
    unchanged = set()
    for location, before in tuning.drafters.items():
        with suppress(InputError):
            unchanged |= {location} if fingerprint(location) == before else set()
    if settings.drafter:  # it was asked for, so only its length is left to choose
        if settings.drafter.location not in unchanged:
            return []
        return [way for way in tuning.ranking if way.drafter == settings.drafter]
    usable = [way for way in tuning.ranking if not way.drafter or way.drafter.location in unchanged]
    if usable != tuning.ranking:
        observer.note("The drafter that `graft tune` chose has changed or is gone")
    return usable or [Drafting()]
