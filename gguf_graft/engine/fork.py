"""From a source and a series of patches to a build, doing only what is not yet done."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gguf_graft import assets
from gguf_graft.engine.backends import BACKENDS, backend_of, best_backend, best_target
from gguf_graft.engine.backends.cpu import CPU, Backend, Target
from gguf_graft.engine.backends.cuda import CUDA
from gguf_graft.engine.backends.vulkan import VULKAN
from gguf_graft.engine.builds import (
    Build,
    Manifest,
    cached_builds,
    open_build,
    publish,
    read_manifest,
)
from gguf_graft.engine.cmake import WorkTree
from gguf_graft.engine.page import APP, LICENCES, chat_page
from gguf_graft.engine.patches import Series, apply_series, patched_key, read_series
from gguf_graft.engine.sources import fetch_source, read_pin
from gguf_graft.engine.trees import sync_tree
from gguf_graft.engine.wheels import installed_builds
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache, machine
from gguf_graft.progress import SILENT, Observer

TARGETS = ("llama-server", "llama-bench", "llama-quantize", "llama-gguf-split", "llama-perplexity")
SERVER_ONLY = TARGETS[:1]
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
    f"-DCMAKE_INSTALL_RPATH={'@loader_path' if sys.platform == 'darwin' else '$ORIGIN'}",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DGGML_RPC=ON",
    "-DGGML_RPC_RDMA=OFF",  # would tie the build to a library that happens to be installed
    "-DLLAMA_BUILD_TESTS=ON",  # compiled only when asked for as targets
)
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")


def build_fork(
    *,
    cuda_arch: str | None = None,
    cpu: bool = False,
    vulkan: bool = False,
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
    asked = {"--cpu": cpu, "--vulkan": vulkan, "--cuda-arch": cuda_arch is not None}
    if len(given := [name for name in asked if asked[name]]) > 1:
        raise InputError(f"{' and '.join(given)} exclude each other", "Give one of them.")
    if stock and patches:
        raise InputError("--stock and --patches exclude each other", "Give one of them.")
    if jobs is not None and jobs < 1:
        raise InputError(f"cannot build with {jobs} jobs", "Give --jobs 1 or more.")
    series = () if stock else read_series(patches or assets.PATCHES)
    try:
        target = VULKAN.target() if vulkan else Target()
        if not (cpu or vulkan):
            target = choose_target(cuda_arch, observer)
        return compile_source(source, series, target, targets, jobs, observer)
    except OSError as error:
        raise BuildError(
            f"cannot build in {cache.home()}: {error}",
            "Free some space there, or set GRAFT_HOME to a folder that you can write.",
        ) from error


def choose_target(cuda_arch: str | None, observer: Observer = SILENT) -> Target:
    return best_target(observer) if cuda_arch is None else CUDA.target(cuda_arch, observer)


def find_build(*, stock: bool = False, backend: Backend | None = None) -> Build | None:
    """The build of today's pin and patches that suits this machine best.

    For each back end, an engine wheel comes before the cache. With `backend`, only its builds
    count, and they need not find a card here.
    """
    wanted = patched_key(read_pin().key, () if stock else read_series(assets.PATCHES))
    usable = []
    for build in (*installed_builds(), *cached_builds()):
        made = build.manifest
        if not made or made.source_key != wanted or backend not in (None, made.backend):
            continue
        if made.processor_key not in (None, cache.key(machine.processor())):
            continue
        if backend or made.backend.runs_here(made.target):
            usable.append((BACKENDS.index(made.backend), build))
        elif made.has_modules and not made.backend.cards():  # it has the CPU's code too
            usable.append((len(BACKENDS), build))
    return min(usable, key=lambda pair: pair[0])[1] if usable else None


def existing_build(server: str | Path | None = None, *, stock: bool = False) -> Build | None:
    """The build at `server`, else the best one here."""
    if server is not None and stock:
        raise InputError("--stock and --server exclude each other", "Give one of them.")
    return find_build(stock=stock) if server is None else open_build(server)


def choose_build(
    server: str | Path | None = None,
    *,
    stock: bool = False,
    tool: str | None = None,
    observer: Observer = SILENT,
) -> Build:
    """The build at `server`, else the best one here, else a new one of the server alone.

    `tool` is another program that is needed, which a build in the cache gets now if it lacks it.
    """
    build, targets = existing_build(server, stock=stock), [*SERVER_ONLY, *filter(None, [tool])]
    if build is None:
        for other in () if stock else installed_builds():
            observer.note(f"The engine in {other.bin_dir} is not for this graft and this machine")
        observer.note("There is no build for this machine yet; making one, which takes a while")
        return build_fork(stock=stock, targets=targets, observer=observer)
    if tool and not server and build.manifest and not build.program(tool).is_file():
        return _build_on(build.manifest.backend, stock, targets, observer)
    if build.manifest and build.manifest.backend is not CPU:
        if not build.devices():
            observer.note("Running on the CPU: this build finds no card that it can use")
    elif build.manifest and best_backend() is not CPU:
        observer.note("Running on the CPU: `graft build-fork` makes a build for your card")
    return build


def build_for(backend: Backend, *, stock: bool = False, observer: Observer = SILENT) -> Build:
    """One back end's build from a wheel or the cache, else a new one of the server alone."""
    found = find_build(stock=stock, backend=backend)
    return found or _build_on(backend, stock, SERVER_ONLY, observer)


def _build_on(backend: Backend, stock: bool, targets: Sequence[str], observer: Observer) -> Build:
    cpu, vulkan = backend is CPU, backend is VULKAN
    return build_fork(cpu=cpu, vulkan=vulkan, stock=stock, targets=targets, observer=observer)


def portable_cpu_libraries(series: Series, observer: Observer = SILENT) -> Path:
    """A folder with ggml's base and CPU libraries for any processor (on x86-64, any with AVX2).

    No other part of a build is tuned to the processor, so these make any build portable.
    """
    if tuned := [name for name in _COMPILER_VARIABLES if "=native" in os.environ.get(name, "")]:
        raise InputError(f"{tuned[0]} tunes all code to this processor", f"Unset {tuned[0]}.")
    return compile_source(None, series, Target(portable=True), ["ggml-cpu"], None, observer).bin_dir


def compile_source(
    where: str | None,
    series: Series,
    target: Target,
    targets: Sequence[str],
    jobs: int | None,
    observer: Observer,
) -> Build:
    """`where` is as `fetch_source` takes it."""
    source = apply_series(fetch_source(where, observer), series, observer)
    flags = [*_COMMON_FLAGS, *target.flags, *[PORTABLE_FLAG] * target.portable]
    manifest = Manifest(
        source=source.label,
        source_key=source.key,
        patches=[patch.name for patch in series],
        flags=flags,
        targets=sorted(set(targets)),
        cuda_architectures=list(target.architectures),
        cuda_release=target.release,
        processor_key=None if target.portable else cache.key(machine.processor()),
        foreign_patches=series not in ((), read_series(assets.PATCHES)),
    )
    compilers = [os.environ.get(name, "") for name in _COMPILER_VARIABLES]
    settings = [flags, target.release, manifest.processor_key, compilers]
    kind = f"{'fork' if series else 'stock'}-{backend_of(target).name}"
    folder = cache.home() / "builds" / f"{kind}-{cache.key(source.key, settings)}"
    work = WorkTree(
        cache.home() / "work" / f"{kind}-{cache.key(source.origin, settings)}", observer
    )

    page = chat_page(source, observer) if "llama-server" in targets else None
    if build := _finished(folder, targets, page):
        return build
    with cache.locked(work.folder, observer):
        if build := _finished(folder, targets, page):  # by the process that we waited for
            return build
        if earlier := read_manifest(folder):
            manifest = replace(manifest, targets=sorted({*earlier.targets, *targets}))
            page = page or (chat_page(source, observer) if earlier.chat_page else None)
        sync_tree(source.tree, work.source)
        if page:
            sync_tree(page / "dist", work.source / APP / "dist")
        work.configure(flags)
        if "llama-server" in targets and work.has_target(WORKER):
            manifest = replace(manifest, targets=sorted({*manifest.targets, WORKER}))
        outputs = work.outputs(manifest.targets)
        affordable = machine.compile_jobs(
            machine.usable_cores(), machine.usable_memory(), backend_of(target).compiler_memory
        )
        work.compile(manifest.targets, jobs or affordable)
        outputs += [page / LICENCES] if page else []
        return publish(folder, outputs, source, replace(manifest, chat_page=bool(page)))


def _finished(folder: Path, targets: Sequence[str], page: Path | None) -> Build | None:
    manifest = read_manifest(folder)
    if manifest is None or not set(targets) <= set(manifest.targets):
        return None
    if page and not manifest.chat_page:
        return None
    if "llama-server" in targets and not (folder / manifest.server).is_file():
        return None
    return Build(folder / manifest.server, manifest)
