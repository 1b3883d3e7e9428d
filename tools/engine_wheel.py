"""Build the fork for any processor, and pack it as a wheel that graft then uses with no compiler.

    python -m tools.engine_wheel dist
    python -m tools.engine_wheel dist --cuda-arch 75,86,89,120
    python -m tools.engine_wheel dist --vulkan
    python -m tools.engine_wheel dist --vulkan --windows

It is run on Linux. A wheel for Linux needs a system at least as new as the one that built it.
"""

import argparse
import json
import platform
import stat
import sys
from dataclasses import asdict, replace
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipInfo

from wheel.wheelfile import WheelFile

import gguf_graft
from gguf_graft import assets
from gguf_graft.bundle.licensing import source_licences
from gguf_graft.cli.watch import watching
from gguf_graft.engine.backends.cpu import Target
from gguf_graft.engine.backends.cuda import CUDA
from gguf_graft.engine.backends.vulkan import VULKAN
from gguf_graft.engine.builds import MANIFEST, MANIFEST_VERSION, MODULES_FLAG, WINDOWS_FLAG, Build
from gguf_graft.engine.fork import TARGETS, compile_source
from gguf_graft.engine.patches import read_series
from gguf_graft.engine.sources import fetch_source
from gguf_graft.engine.wheels import package_of
from gguf_graft.errors import GraftError
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.privacy import public_words
from tools import mingw

# One for each set of instructions that the fork's kernels tell apart.
X86_VARIANTS = ("x64", "haswell", "alderlake", "skylakex", "cascadelake")
ARM_VARIANTS = ("armv8.0_1", "armv8.2_2", "armv8.6_1")
NVIDIA_FOLDERS = ("cu13", "cublas", "cuda_runtime")


def portable_build(target: Target, observer: Observer = SILENT, *, windows: bool = False) -> Build:
    nvidia = [f"$ORIGIN/../../nvidia/{name}/lib" for name in NVIDIA_FOLDERS if target.release]
    flags = (
        MODULES_FLAG,
        "-DGGML_CPU_ALL_VARIANTS=ON",
        f"-DGGML_CPU_VARIANTS={';'.join(X86_VARIANTS + ARM_VARIANTS)}",
        "-DGGML_OPENMP=OFF",  # libgomp comes with a compiler
        "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",  # a wheel can hold no links
        f"-DCMAKE_INSTALL_RPATH={';'.join(['$ORIGIN', *nvidia])}",
        "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=OFF",
        *(mingw.cmake_flags(vulkan=VULKAN.made(target)) if windows else ()),
    )
    target = replace(target, flags=(*target.flags, *flags), portable=True)
    return compile_source(None, read_series(assets.PATCHES), target, TARGETS, None, observer)


def platform_tag(build: Build) -> str:
    if WINDOWS_FLAG in build.manifest.flags:
        return "win_amd64"
    return f"manylinux_{platform.libc_ver()[1].replace('.', '_')}_{platform.machine()}"


def requirements(release: str | None) -> list[str]:
    if not release:
        return []
    major = int(release.split(".")[0])
    suffix = f"-cu{major}" if major < 13 else ""
    return [f"nvidia-{name}{suffix}>={release},<{major + 1}" for name in ("cublas", "cuda-runtime")]


def pack_wheel(build: Build, folder: Path) -> Path:
    tag = platform_tag(build)
    made = replace(build.manifest, flags=public_words(build.manifest.flags))
    name, version = package_of(made.backend), gguf_graft.__version__
    info = f"{name}-{version}.dist-info"
    metadata = [
        *("Metadata-Version: 2.1", f"Name: {name.replace('_', '-')}", f"Version: {version}"),
        f"Summary: graft's build of llama.cpp ({made.label})",
        "License: MIT AND Apache-2.0",
        *(f"Requires-Dist: {each}" for each in requirements(made.cuda_release)),
    ]
    about = ["Wheel-Version: 1.0", "Root-Is-Purelib: false", f"Tag: py3-none-{tag}"]
    upstream = source_licences(fetch_source().tree)
    own = {f"graft-{file.name}": file.read_bytes() for file in (assets.LICENSE, assets.NOTICE)}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-{tag}.whl"
    with WheelFile(path, "w") as wheel:

        def add(place: str, content: bytes, mode: int = 0o644) -> None:
            entry = ZipInfo(place)
            entry.external_attr, entry.compress_type = (stat.S_IFREG | mode) << 16, ZIP_DEFLATED
            wheel.writestr(entry, content)

        for file in sorted(filter(Path.is_file, build.bin_dir.rglob("*"))):
            if file.name != MANIFEST and "__pycache__" not in file.parts:
                place = f"{name}/bin/{file.relative_to(build.bin_dir).as_posix()}"
                add(place, file.read_bytes(), stat.S_IMODE(file.stat().st_mode))
        for title, content in mingw.runtime_files().items() if tag == "win_amd64" else ():
            add(f"{name}/bin/{title}", content)
        manifest = {"format_version": MANIFEST_VERSION, **asdict(made)}
        add(f"{name}/bin/{MANIFEST}", json.dumps(manifest, indent=2).encode())
        for title, text in upstream.items():  # for bundles
            add(f"{name}/bin/licenses/{title}", text)
        for title, text in (upstream | own).items():
            add(f"{info}/licenses/{title}", text)
        add(f"{info}/METADATA", "\n".join([*metadata, ""]).encode())
        add(f"{info}/WHEEL", "\n".join([*about, ""]).encode())
    return path


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the wheel goes")
    cards = parser.add_mutually_exclusive_group()
    cards.add_argument("--cuda-arch", help="as for graft build-fork")
    cards.add_argument("--vulkan", action="store_true", help="as for graft build-fork")
    parser.add_argument("--windows", action="store_true", help="cross-compile, with MinGW")
    parser.add_argument("--without-page", action="store_true", help="accept having no chat page")
    options = parser.parse_args()
    if options.windows and options.cuda_arch:
        parser.error("MinGW cannot compile for CUDA")
    try:
        with watching() as watcher:
            target = CUDA.target(options.cuda_arch, watcher) if options.cuda_arch else Target()
            target = VULKAN.target() if options.vulkan else target
            build = portable_build(target, watcher, windows=options.windows)
    except GraftError as error:
        print(f"error: {error.message}\nhint: {error.hint}", file=sys.stderr)
        return 2
    if not (build.manifest.chat_page or options.without_page):
        print(
            "error: the build has no chat page, and --without-page was not given", file=sys.stderr
        )
        return 2
    print(pack_wheel(build, options.folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
