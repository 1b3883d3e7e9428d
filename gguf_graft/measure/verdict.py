"""What every report says: why it failed, if it did, and what it was measured on."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

from gguf_graft.errors import CheckFailed
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.drafters import Drafter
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
    drafter: Drafter | None = None

    @classmethod
    def of(cls, settings: ServeSettings, build: Build) -> "Setup":
        devices = [] if settings.kept_off_card else build.devices()
        devices += [f"RPC: {worker}" for worker in settings.rpc]
        return cls(
            str(settings.model),
            build.label,
            devices or [f"CPU ({platform.machine()})"],
            settings.invariant,
            settings.cache_types[0],
            list(settings.server_args),
            settings.drafter,
        )
