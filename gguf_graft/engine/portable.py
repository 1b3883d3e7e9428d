"""The server and every library under it, for a machine with only the C library and a driver."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft import assets
from gguf_graft.engine.builds import SERVER, Build, Manifest
from gguf_graft.engine.fork import PORTABLE_FLAG, portable_cpu_libraries
from gguf_graft.engine.page import LICENCES
from gguf_graft.engine.patches import Series, patched_key, read_series
from gguf_graft.engine.sources import fetch_source, read_pin
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host.linking import DRIVER, Needs, Version, needs_of
from gguf_graft.host.programs import capture
from gguf_graft.progress import SILENT, Observer

COMPILER_LICENCES = "compiler-licences.txt"  # in a build that carries its compiler's libraries


@dataclass(frozen=True)
class Runtime:
    files: dict[str, Path]
    """By the names under which the loader looks for them."""
    borrowed: list[str]
    """Those that are not llama.cpp's, but the compiler's or CUDA's."""
    manifest: Manifest
    series: Series
    source: Path
    glibc: Version
    driver: list[str]
    page_licences: Path | None = None
    compiler_licences: Path | None = None
    system: str = "Linux"


def portable_runtime(build: Build, observer: Observer = SILENT) -> Runtime:
    """The files of `build`, with a portable CPU back end in place of one that is tuned."""
    manifest, series = _origin(build)
    page = build.bin_dir / LICENCES if manifest.chat_page else None
    has_texts = (build.bin_dir / "licenses").is_dir()  # a wheel's, so no source need be fetched
    source = build.bin_dir if has_texts else build.source_dir or fetch_source(None, observer).tree
    if sys.platform == "win32":
        texts = build.bin_dir / COMPILER_LICENCES
        if not texts.is_file():
            hint = "Install the engine wheel, or use --thin, which ships no server."
            raise InputError("on Windows, a bundle's server must come from an engine wheel", hint)
        files = {path.name: path for path in (build.server, *sorted(build.bin_dir.glob("*.dll")))}
        made = replace(manifest, targets=[SERVER])
        return Runtime(files, [], made, series, source, (), [], page, texts, "Windows")
    modules = sorted(build.bin_dir.glob("libggml-*.so")) if manifest.has_modules else []
    places = {module.name: module for module in modules}
    for file in (build.server, *modules):
        places |= _located(file, build)
    borrowed = {name for name in places if places[name].parent != build.bin_dir}
    if manifest.processor_key is not None:
        observer.note("The bundle gets CPU code for any processor, which is compiled once")
        libraries = portable_cpu_libraries(series, observer)
        places |= {path.name: path for path in libraries.glob("libggml*")}
        manifest = replace(manifest, flags=[*manifest.flags, PORTABLE_FLAG], processor_key=None)

    found: dict[str, Needs] = {}
    pending, places[SERVER] = [SERVER, *(module.name for module in modules)], build.server
    while pending:
        name = pending.pop()
        if name not in places:
            raise BuildError(
                f"{build.server} needs {name}, which is not on this machine",
                "Install it, or name its folder in LD_LIBRARY_PATH.",
            )
        if name not in found:
            found[name] = needs_of(places[name])
            pending += found[name].to_ship
    wanted = {name for needs in found.values() for name in needs.libraries}
    return Runtime(
        files={name: places[name].resolve() for name in sorted(found)},
        borrowed=sorted(borrowed & set(found)),
        manifest=replace(manifest, targets=[SERVER]),
        series=series,
        source=source,
        glibc=max(needs.glibc for needs in found.values()),
        driver=sorted(filter(DRIVER.fullmatch, wanted)),
        page_licences=page,
    )


def check_system() -> None:
    if sys.platform not in ("linux", "win32"):
        hint = "Pack there, or use --thin, which ships no server."
        raise InputError("a bundle with a server can be made only on Linux or Windows", hint)


def _origin(build: Build) -> tuple[Manifest, Series]:
    """A bundle states its source, so that must be known to the byte."""
    for series in (read_series(assets.PATCHES), ()):
        if build.manifest and build.manifest.source_key == patched_key(read_pin().key, series):
            return build.manifest, series
    raise InputError(
        f"{build.server} was not built from this graft's pinned source and patches",
        "A bundle must name its source. Use a build from `graft build-fork`.",
    )


def _located(file: Path, build: Build) -> dict[str, Path]:
    """Where this machine's loader finds each library."""
    ok, listing = capture(["ldd", file], env=build.environment())
    if not ok:
        raise BuildError(f"ldd cannot read {file}: {listing.strip()}", "Install ldd.")
    pairs = re.findall(r"(?m)^\s*(\S+) => (/.*) \(0x[0-9a-f]+\)$", listing)
    return {name: Path(os.path.normpath(path)) for name, path in pairs}
