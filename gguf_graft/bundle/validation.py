"""validation.json: what a bundle holds, what it needs, and what was checked when it was made."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gguf_graft.findings import Finding
from gguf_graft.results.series import stem_of
from gguf_graft.results.subject import BuildRecord, ModelFile

BUNDLE_VERSION = 3
"""Written only for Windows; and 2 only for several quants, or copies for stock llama.cpp."""

VALIDATION = "validation.json"
CARD = "README.md"
LAUNCHER = "serve.sh"
WINDOWS_LAUNCHER = "serve.cmd"
RECIPE = "recipe.toml"
PROGRAMS = "bin/"
RESULTS = "results/"
SOURCE = "source/"
LICENSES = "licenses/"
NOTICE = f"{LICENSES}NOTICE"


@dataclass(frozen=True)
class Check:
    name: str
    passed: Literal[True] | None
    """None if it was not run. No bundle is made after a check that fails."""
    detail: str


@dataclass(frozen=True)
class Platform:
    """The server in `bin/`, and all that it needs of a machine."""

    build: BuildRecord
    machine: str
    glibc: str
    cuda_release: str | None
    cuda_architectures: list[str]
    driver_libraries: list[str]
    system: str = "Linux"

    @property
    def is_windows(self) -> bool:
        return self.system == "Windows"

    @property
    def launcher(self) -> str:
        return WINDOWS_LAUNCHER if self.is_windows else LAUNCHER

    @property
    def server(self) -> str:
        return f"{PROGRAMS}llama-server{'.exe' * self.is_windows}"


@dataclass(frozen=True)
class Validation:
    format: Literal["graft-bundle"]
    format_version: int
    kind: Literal["full", "thin"]
    name: str
    created: str
    graft_version: str
    models: list[ModelFile]
    """By role: `model`, `stock`, `draft`, `mmproj`; or `head`, `trunk` and their `model`."""
    platform: Platform | None
    checks: list[Check]
    findings: list[Finding]
    results: list[str]
    """The files from which the card's figures come."""

    def __post_init__(self) -> None:
        if not self.shipped:
            raise ValueError("it names no weights")

    def files(self, *roles: str) -> list[ModelFile]:
        return [file for file in self.models if file.role in roles]

    @property
    def shipped(self) -> list[ModelFile]:
        """The weights that are in the folder, those that the audit counts first."""
        return self.files("head") if self.kind == "thin" else self.models


def by_model(files: Iterable[ModelFile], *roles: str) -> list[list[ModelFile]]:
    """The files in these roles, with each model's shards together."""
    models: dict[str, list[ModelFile]] = {}
    for file in files:
        if file.role in roles:
            models.setdefault(stem_of(file.name), []).append(file)
    return list(models.values())
