"""From a source and a series of patches to a build, doing only what is not yet done."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft import assets
from gguf_graft.engine.backends import cuda
from gguf_graft.engine.builds import (
    SERVER,
    Build,
    Manifest,
    cached_builds,
    open_build,
    publish,
    read_manifest,
)
from gguf_graft.engine.cmake import WorkTree
from gguf_graft.engine.patches import Series, apply_series, patched_key, read_series
from gguf_graft.engine.sources import fetch_source, read_pin
from gguf_graft.engine.trees import sync_tree
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache, machine
from gguf_graft.progress import SILENT, Observer

TARGETS = ("llama-server", "llama-bench", "llama-quantize", "llama-gguf-split", "llama-perplexity")
WORKER = "ggml-rpc-server"  # built beside the server, if the source has it
PORTABLE_FLAG = "-DGGML_NATIVE=OFF"

_COMMON_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # this and the next keep the build off the network
    "-DLLAMA_OPENSSL=OFF",
    # These make the folder movable. A build's usual search path would end in an empty entry,
    # which loads libraries from the current folder.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DGGML_RPC=ON",
    "-DGGML_RPC_RDMA=OFF",  # would tie the build to a library that happens to be installed
    "-DLLAMA_BUILD_TESTS=ON",  # compiled only when asked for as targets
)
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")


@dataclass(frozen=True)
class Backend:
    """What to compile for, as cmake flags."""

    flags: tuple[str, ...] = _COMMON_FLAGS
    architectures: tuple[str, ...] = ()
    cuda_release: str | None = None
    portable: bool = False


def build_fork(
    *,
    cuda_arch: str | None = None,
    cpu: bool = False,
    stock: bool = False,
    source: str | None = None,
    patches: Path | None = None,
    targets: Sequence[str] = TARGETS,
    jobs: int | None = None,
    observer: Observer = SILENT,
) -> Build:
    """Build llama.cpp, or return the cached build of the same source, patches and flags.

    By default that is the pinned source with graft's patches, for this machine's card if it has
    one. `source` is `ARCHIVE`, `DIR` or `GIT_URL[@REV]`; `stock` applies no patches.
    """
    if cpu and cuda_arch is not None:
        raise InputError("--cpu and --cuda-arch exclude each other", "Give one of them.")
    if stock and patches:
        raise InputError("--stock and --patches exclude each other", "Give one of them.")
    if jobs is not None and jobs < 1:
        raise InputError(f"cannot build with {jobs} jobs", "Give --jobs 1 or more.")
    series = () if stock else read_series(patches or assets.PATCHES)
    try:
        backend = Backend() if cpu else choose_backend(cuda_arch, observer)
        return _build(source, series, backend, targets, jobs, observer)
    except OSError as error:
        raise BuildError(
            f"cannot build in {cache.home()}: {error}",
            "Free some space there, or set GRAFT_HOME to a folder that you can write.",
        ) from error


def choose_backend(cuda_arch: str | None, observer: Observer = SILENT) -> Backend:
    """A named architecture may be another machine's, so its CPU code is portable too."""
    named = cuda_arch is not None and cuda_arch.lower() != "native"
    architectures = (
        cuda.parse_architectures(cuda_arch or "") if named else machine.card_architectures()
    )
    if not architectures:
        if cuda_arch:
            raise BuildError(
                "nvidia-smi shows no card to build for",
                "Name the architecture, as in --cuda-arch 86, or build with --cpu.",
            )
        observer.note("No NVIDIA card was found, so this build is for the CPU")
        return Backend()
    toolkits = cuda.find_toolkits()
    if not toolkits and not cuda_arch:
        observer.note(
            "There is an NVIDIA card but no nvcc, so this build is for the CPU. "
            "To use the card, install the CUDA toolkit and run `graft build-fork`."
        )
        return Backend()
    toolkit = cuda.choose_toolkit(toolkits, architectures)
    flags = [*_COMMON_FLAGS, *cuda.cmake_flags(toolkit, architectures, observer)]
    if named:
        flags.append(PORTABLE_FLAG)
    return Backend(tuple(flags), architectures, toolkit.release, portable=named)


def find_build(*, stock: bool = False) -> Build | None:
    """The cached build of today's pin and patches that suits this machine best."""
    wanted = patched_key(read_pin().key, () if stock else read_series(assets.PATCHES))
    cards = machine.card_architectures()
    on_card, on_cpu = [], []
    for build in cached_builds():
        made = build.manifest
        if not made or made.source_key != wanted:
            continue
        if made.processor_key not in (None, cache.key(machine.processor())):
            continue
        if not made.cuda_architectures:
            on_cpu.append(build)
        elif cards and all(
            any(cuda.runs_on(name, card) for name in made.cuda_architectures) for card in cards
        ):
            on_card.append(build)
    return next(iter(on_card + on_cpu), None)


def existing_build(server: str | Path | None = None, *, stock: bool = False) -> Build | None:
    """The build at `server`, else the best one in the cache."""
    if server is not None and stock:
        raise InputError("--stock and --server exclude each other", "Give one of them.")
    return find_build(stock=stock) if server is None else open_build(server)


def choose_build(
    server: str | Path | None = None,
    *,
    stock: bool = False,
    observer: Observer = SILENT,
) -> Build:
    """The build at `server`, else the best one in the cache, else a new one."""
    build = existing_build(server, stock=stock)
    if build is None:
        observer.note("There is no build for this machine yet; making one, which takes a while")
        return build_fork(stock=stock, observer=observer)
    if build.manifest and build.manifest.cuda_release:
        if not build.devices():
            observer.note("Running on the CPU: this CUDA build finds no card that it can use")
    elif build.manifest and machine.card_architectures():
        observer.note("Running on the CPU: `graft build-fork` makes a build for your card")
    return build


def portable_cpu_libraries(series: Series, observer: Observer = SILENT) -> Path:
    """A folder with ggml's base and CPU libraries for any processor (on x86-64, any with AVX2).

    No other part of a build is tuned to the processor, so these make any build portable.
    """
    if tuned := [name for name in _COMPILER_VARIABLES if "=native" in os.environ.get(name, "")]:
        raise InputError(f"{tuned[0]} tunes all code to this processor", f"Unset {tuned[0]}.")
    backend = Backend((*_COMMON_FLAGS, PORTABLE_FLAG), portable=True)
    return _build(None, series, backend, ["ggml-cpu"], None, observer).bin_dir


def _build(
    where: str | None,
    series: Series,
    backend: Backend,
    targets: Sequence[str],
    jobs: int | None,
    observer: Observer,
) -> Build:
    source = apply_series(fetch_source(where, observer), series, observer)
    manifest = Manifest(
        source=source.label,
        source_key=source.key,
        patches=[patch.name for patch in series],
        flags=list(backend.flags),
        targets=sorted(set(targets)),
        cuda_architectures=list(backend.architectures),
        cuda_release=backend.cuda_release,
        processor_key=None if backend.portable else cache.key(machine.processor()),
        foreign_patches=series not in ((), read_series(assets.PATCHES)),
    )
    compilers = [os.environ.get(name, "") for name in _COMPILER_VARIABLES]
    settings = [backend.flags, backend.cuda_release, manifest.processor_key, compilers]
    kind = f"{'fork' if series else 'stock'}-{'cuda' if backend.cuda_release else 'cpu'}"
    folder = cache.home() / "builds" / f"{kind}-{cache.key(source.key, settings)}"
    work = WorkTree(
        cache.home() / "work" / f"{kind}-{cache.key(source.origin, settings)}", observer
    )

    if build := _finished(folder, targets):
        return build
    with cache.locked(work.folder, observer):
        if build := _finished(folder, targets):  # by the process that we waited for
            return build
        if earlier := read_manifest(folder):
            manifest = replace(manifest, targets=sorted({*earlier.targets, *targets}))
        sync_tree(source.tree, work.source)
        work.configure(backend.flags)
        if "llama-server" in targets and work.has_target(WORKER):
            manifest = replace(manifest, targets=sorted({*manifest.targets, WORKER}))
        outputs = work.outputs(manifest.targets)
        affordable = machine.compile_jobs(
            machine.usable_cores(), machine.usable_memory(), cuda=bool(backend.cuda_release)
        )
        work.compile(manifest.targets, jobs or affordable)
        return publish(folder, outputs, source, manifest)


def _finished(folder: Path, targets: Sequence[str]) -> Build | None:
    manifest = read_manifest(folder)
    if manifest is None or not set(targets) <= set(manifest.targets):
        return None
    if "llama-server" in targets and not (folder / SERVER).is_file():
        return None
    return Build(folder / SERVER, manifest)
