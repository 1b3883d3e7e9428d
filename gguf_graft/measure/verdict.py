"""What every report says: why it failed, if it did, and what it was measured on."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

from gguf_graft.errors import CheckFailed
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.settings import ServeSettings

REPORT_VERSION = 1


@dataclass(frozen=True)
class Failure:
    code: str
    message: str
    hint: str


def raise_first(failures: Sequence[Failure]) -> None:
    if failures:
        raise CheckFailed("\n".join(failure.message for failure in failures), failures[0].hint)


@dataclass(frozen=True)
class Setup:
    """What graft ran. It is absent from reports on servers that someone else started."""

    model: str
    build: str
    devices: list[str]
    invariant: bool
    cache_type: str
    server_args: list[str]

    @classmethod
    def of(cls, settings: ServeSettings, build: Build) -> "Setup":
        words = settings.server_args
        public = [
            "***" if before in ("--api-key", "--hf-token", "-hft") else word
            for before, word in zip(("", *words), words, strict=False)
        ]
        kept_off = (
            settings.given("-ngl", "--gpu-layers", "--n-gpu-layers") == "0"
            or settings.given("-dev", "--device") == "none"
        )
        return cls(
            str(settings.model),
            build.label,
            ([] if kept_off else build.devices()) or [f"CPU ({platform.machine()})"],
            settings.invariant,
            settings.given("-ctk", "--cache-type-k") or settings.serving.cache_type,
            public,
        )
