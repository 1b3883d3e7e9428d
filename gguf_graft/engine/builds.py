"""A finished build: one movable folder of programs, libraries, bindings and a manifest."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from gguf_graft.engine.backends import backend_of
from gguf_graft.engine.backends.cpu import Backend, Target
from gguf_graft.engine.patches import OWN_FILES
from gguf_graft.engine.sources import Source
from gguf_graft.engine.trees import sync_tree
from gguf_graft.errors import InputError
from gguf_graft.host import cache
from gguf_graft.host.machine import Card
from gguf_graft.host.programs import capture
from gguf_graft.storage.documents import parse_json, read_document

MANIFEST = "graft-build.json"
MANIFEST_VERSION = 1
SERVER = "llama-server.exe" if os.name == "nt" else "llama-server"
MODULES_FLAG = "-DGGML_BACKEND_DL=ON"
WINDOWS_FLAG = "-DCMAKE_SYSTEM_NAME=Windows"

_INVARIANT = "GGML_CUDA_BATCH_INVARIANT"  # the fork honours it on the CPU too


@dataclass(frozen=True)
class Manifest:
    """What went into a build."""

    source: str
    source_key: str
    """Names the source with its patches applied."""
    patches: list[str]
    flags: list[str]
    targets: list[str]
    cuda_architectures: list[str]
    cuda_release: str | None
    processor_key: str | None
    """Names the processor that the code is tuned to. None for a portable build."""
    foreign_patches: bool = False
    """The series is not graft's, so none of the fork's promises hold."""
    chat_page: bool = False

    @property
    def kind(self) -> str:
        if self.foreign_patches or not self.source.startswith("llama-cpp-python "):
            return "custom"
        return "patched" if self.patches else "stock"

    @property
    def target(self) -> Target:
        return Target(tuple(self.flags), tuple(self.cuda_architectures), self.cuda_release)

    @property
    def backend(self) -> Backend:
        return backend_of(self.target)

    @property
    def label(self) -> str:
        return f"{self.kind} {self.source_key}, {self.backend.label(self.target)}"

    @property
    def server(self) -> str:
        return "llama-server.exe" if WINDOWS_FLAG in self.flags else SERVER

    @property
    def has_modules(self) -> bool:
        """Whether it loads its back ends, and its processor's code, at run time."""
        return MODULES_FLAG in self.flags


@dataclass(frozen=True)
class Build:
    """A llama-server and what lies beside it. Only builds made by graft have a manifest."""

    server: Path
    manifest: Manifest | None = None

    @property
    def bin_dir(self) -> Path:
        return self.server.parent

    @property
    def source_dir(self) -> Path | None:
        """The source as it was compiled, if this machine's cache has it."""
        if self.manifest is None:
            return None
        tree = Source(self.manifest.source, "", self.manifest.source_key).tree
        return tree if tree.is_dir() else None

    def program(self, name: str) -> Path:
        """Where another of llama.cpp's programs would be."""
        return self.server.with_name(name + self.server.suffix)

    @property
    def bindings_dir(self) -> Path:
        """The folder to put on `sys.path` for the `llama_cpp` that matches these libraries."""
        return self.bin_dir / "bindings"

    @property
    def label(self) -> str:
        return self.manifest.label if self.manifest else str(self.server)

    def devices(self) -> list[str]:
        """The accelerators that this build finds here. Without any, it computes on the CPU."""
        seen = frozenset(os.environ.items())  # variables hide and show devices
        if seen not in self._devices:
            self._devices[seen] = [card.name for card in self.cards()]
        return list(self._devices[seen])

    @cached_property
    def _devices(self) -> dict[frozenset[tuple[str, str]], list[str]]:
        """Asking starts the card's driver, which is slow."""
        return {}

    def cards(self) -> list[Card]:
        """The same, with the memory that is free once the build has started to use them."""
        listing = capture([self.server, "--list-devices"], env=self.environment(), timeout=120)[1]
        pattern = r"(?m)^  (\w+: .*?) \(([1-9]\d*) MiB, (\d+) MiB free"
        found = re.findall(pattern, listing.partition("Available devices:")[2])
        return [Card(name, int(total) << 20, int(free) << 20) for name, total, free in found]

    @property
    def is_fork(self) -> bool:
        return self.manifest is not None and self.manifest.kind == "patched"

    def has(self, file: str) -> bool:
        """Whether it is the fork, of a release that has this source file of ours."""
        return self.is_fork and bool(self.manifest and OWN_FILES + file in self.manifest.patches)

    @property
    def is_invariant(self) -> bool:
        """Whether the whole promise holds on all that it computes on."""
        return self.is_fork and all(name.startswith(("CUDA", "BLAS")) for name in self.devices())

    @property
    def identity(self) -> str:
        """Changes with the code and its flags, but not when the folder moves."""
        if made := self.manifest:
            return cache.key(made.source_key, made.flags, made.cuda_release, made.processor_key)
        files = sorted({self.server, *self.bin_dir.glob("*ggml*"), *self.bin_dir.glob("*llama.*")})
        return cache.key([(file.name, file.stat().st_size) for file in files if file.is_file()])

    @property
    def supplied_libraries(self) -> list[Path]:
        return self.manifest.backend.libraries(self.manifest.target) if self.manifest else []

    def environment(self, *, invariant: bool = True) -> dict[str, str]:
        """The environment for this build's programs, or for a Python that imports its bindings."""
        env = dict(os.environ, LLAMA_CPP_LIB_PATH=str(self.bin_dir))
        env.pop(_INVARIANT, None)
        env |= mode_variables(invariant=invariant)

        def prepend(name: str, *folders: Path) -> None:
            env[name] = os.pathsep.join(filter(None, [*map(str, folders), env.get(name)]))

        if self.manifest:  # LD_LIBRARY_PATH outranks the programs' own search path
            prepend("LD_LIBRARY_PATH", self.bin_dir, *self.supplied_libraries)
        prepend("PYTHONPATH", self.bindings_dir)
        return env


def mode_variables(*, invariant: bool) -> dict[str, str]:
    """Off is unset, not 0: other forks only test whether the variable exists."""
    return {_INVARIANT: "1"} if invariant else {}


def open_build(path: str | Path) -> Build:
    """The build at `path`: a llama-server, its folder, or the folder above its `bin`."""
    given = Path(path).expanduser()
    if not given.exists():
        given = Path(shutil.which(path) or given)
    for server in (given, given / SERVER, given / "bin" / SERVER):
        if server.is_file():
            if not os.access(server, os.X_OK):
                raise InputError(
                    f"{server} is not executable",
                    "--server takes llama-server or its folder. If this is it, `chmod +x` it.",
                )
            server = server.resolve()
            return Build(server, read_manifest(server.parent))
    raise InputError(
        f"there is no llama-server at {path}",
        "--server takes llama-server or its folder; `graft build-fork` makes one.",
    )


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    hint = "Delete it and run `graft build-fork`."
    return read_document(
        path, parse_json, Manifest, kind="a build's manifest", version=MANIFEST_VERSION, hint=hint
    )


def cached_builds() -> list[Build]:
    """The usable builds in the cache, newest first."""
    found = []
    manifests = (cache.home() / "builds").glob(f"*/{MANIFEST}")
    for path in sorted(manifests, key=lambda path: -path.stat().st_mtime_ns):
        try:
            found.append(open_build(path.parent))
        except InputError:
            continue
    return found


def publish(folder: Path, outputs: Iterable[Path], source: Source, manifest: Manifest) -> Build:
    """Copy a compile's outputs to `folder`. The manifest goes last, and marks it as finished.

    Files are renamed into place, because a server may be running from this folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / ".partial"
    for output in outputs:
        versions = output.parent.glob(f"{output.name.split('.')[0]}.*")
        for file in {output, *(file for file in versions if file.resolve() == output.resolve())}:
            scratch.unlink(missing_ok=True)
            shutil.copy(file, scratch, follow_symlinks=False)
            scratch.replace(folder / file.name)
    build = Build(folder / manifest.server, manifest)
    if source.bindings.is_dir():
        sync_tree(source.bindings, build.bindings_dir / "llama_cpp")
    scratch.write_text(
        json.dumps({"format_version": MANIFEST_VERSION, **asdict(manifest)}, indent=2)
    )
    scratch.replace(folder / MANIFEST)
    return build
