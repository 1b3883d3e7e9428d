"""What a measurement was made on: the model files, the build, its flags and the hardware."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil

from gguf_graft.engine.builds import Build
from gguf_graft.errors import GraftError
from gguf_graft.host import cache, machine
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.privacy import public_words
from gguf_graft.serving.client import Client
from gguf_graft.serving.drafters import Drafter
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import open_model

_ROLES = {"-m": "model", "-md": "draft", "--model-draft": "draft", "--mmproj": "mmproj"}
_PLACE_OPTIONS = ("--host", "--port")

_hashes: dict[tuple[Path, str | None], str] = {}


@dataclass(frozen=True)
class ModelFile:
    """One file or shard. Size and hash are None for a model on another machine."""

    role: str
    name: str
    size: int | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class BuildRecord:
    label: str
    source: str | None = None
    patches: list[str] = field(default_factory=list)
    cmake_flags: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, build: Build) -> "BuildRecord":
        made = build.manifest
        if made is None:
            return cls(f"{build.server.name}, not built by graft")
        return cls(build.label, made.source, made.patches, public_words(made.flags))


@dataclass(frozen=True)
class Hardware:
    processor: str
    cores: int
    memory: int
    system: str
    devices: list[str]
    """The accelerators that were used. Empty for the CPU alone, or if that is not known."""

    @classmethod
    def here(cls, devices: Sequence[str] = ()) -> "Hardware":
        name = platform.processor() or platform.machine()
        with suppress(OSError):
            found = re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
            name = found[1] if found else name
        system = f"{platform.system()} {platform.machine()}"
        cards = [device for device in devices if not device.startswith("CPU")]
        return cls(name, machine.usable_cores(), psutil.virtual_memory().total, system, cards)

    @property
    def summary(self) -> str:
        cards = [device.partition(": ")[2] or device for device in self.devices]
        return ", ".join(cards) or f"{self.processor}, {self.cores} cores"


@dataclass(frozen=True)
class Subject:
    """What cannot be known of a server that someone else started is None or empty."""

    models: list[ModelFile]
    build: BuildRecord | None = None
    flags: list[str] = field(default_factory=list)
    invariant: bool | None = None
    hardware: Hardware | None = None

    @classmethod
    def of(
        cls,
        settings: ServeSettings,
        build: Build,
        observer: Observer = SILENT,
        *,
        models: list[ModelFile] | None = None,
    ) -> "Subject":
        """A model that graft ran itself. Without `models`, this reads its files to hash them."""
        words = settings.arguments()
        paths = {_ROLES[option]: path for option, path in pairwise(words) if option in _ROLES}
        flags = [
            word
            for before, word in pairwise(["", *words])
            if before not in _PLACE_OPTIONS and word not in _PLACE_OPTIONS
        ]
        return cls(
            models
            or [file for role in paths for file in model_files(Path(paths[role]), role, observer)],
            BuildRecord.of(build),
            public_words(flags),
            settings.invariant,
            Hardware.here(Setup.of(settings, build).devices),
        )

    @classmethod
    def at(cls, url: str, observer: Observer = SILENT, model: str | None = None) -> "Subject":
        """A running server, as it describes itself."""
        client = Client(url)
        name, build, flags = "unknown", None, []
        with suppress(GraftError, LookupError, TypeError):
            name = model or client.models()[0]
            client.naming(name)
        with suppress(GraftError, LookupError, TypeError):
            properties = client.get("/props")
            name = str(properties["model_path"])
            build = BuildRecord(f"llama-server {properties['build_info']}")
            flags = ["-c", str(properties["default_generation_settings"]["n_ctx"])]
        models = [ModelFile("model", re.split(r"[/\\]", name)[-1])]
        if client.is_local and Path(name).is_absolute():
            with suppress(GraftError):
                models = model_files(Path(name), "model", observer)
        return cls(models, build, flags, hardware=Hardware.here() if client.is_local else None)


def model_files(path: Path, role: str, observer: Observer = SILENT) -> list[ModelFile]:
    """Each shard of the model at `path`. An unchanged file is hashed once in a process."""
    files = []
    for source in open_model(path).sources:
        file = Path(source.label)
        if (file, source.identity) not in _hashes:
            observer.progress(f"Hashing {source.name}")
            _hashes[file, source.identity] = cache.sha256_of(file)
        files.append(ModelFile(role, source.name, source.size, _hashes[file, source.identity]))
    return files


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
