"""Choosing a CUDA toolkit and host compiler, and filling in what the toolkit lacks."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.engine.backends import cuda_wheels
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache
from gguf_graft.host.pip import install_wheels
from gguf_graft.host.programs import capture, telling_line
from gguf_graft.progress import Observer

INSTALL_ROOTS = (Path("/usr/local"), Path("/opt"))

_ARCHITECTURE = re.compile(r"(\d{2,3})[af]?(?:-real|-virtual)?")
_FIRST_TOOLKIT = {
    80: "11.0", 86: "11.1", 87: "11.4", 88: "13.0", 89: "11.8", 90: "11.8",
    100: "12.8", 103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9",
}  # fmt: skip
_OLDEST = (11, 8)  # that compiles the patches
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_WHEEL_WITH = {"cublas_v2.h": "nvidia-cublas", "nvml.h": "nvidia-nvml-dev"}


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, int]
    architectures: frozenset[int]

    @property
    def release(self) -> str:
        return "{}.{}".format(*self.version)


def parse_architectures(text: str) -> tuple[str, ...]:
    """`86`, `8.6`, `sm_86`, `86-virtual`, or a list of those, in cmake's spelling."""
    words = [word for word in re.split(r"[,;\s]+", text.lower()) if word]
    names = [word.removeprefix("sm_").replace(".", "") for word in words]
    if not names or not all(
        _ARCHITECTURE.fullmatch(name) and capability(name) >= 50 for name in names
    ):
        raise InputError(
            f"{text!r} is not a CUDA architecture",
            "Give native, a compute capability such as 86 (RTX 30) or 86-virtual, or a list "
            "such as 86,89.",
        )
    return tuple(sorted(set(names), key=lambda name: (capability(name), name)))


def capability(architecture: str) -> int:
    return int(re.split(r"\D", architecture)[0])


def runs_on(architecture: str, card: str) -> bool:
    """Device code runs within its generation; PTX on any later card too."""
    built, actual = capability(architecture), capability(card)
    if built // 10 == 12 or re.match(r"\d+[af]", architecture):  # llama.cpp turns 12X into 12Xa
        return built == actual
    return built <= actual and (built // 10 == actual // 10 or not architecture.endswith("-real"))


def runs(release: str, driver: int | None) -> bool:
    """Whether the driver runs what that release of CUDA compiles."""
    major = int(release.partition(".")[0])
    return driver is None or driver >= _FIRST_DRIVER.get(major, max(_FIRST_DRIVER.values()))


def find_toolkits() -> list[Toolkit]:
    """Every nvcc that answers: named by the environment, on PATH, in usual places, then ours."""
    named = [os.environ.get(name) for name in ("CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH")]
    folders: list[Path | str] = [
        *(Path(root, "bin") for root in named if root),
        *os.get_exec_path(),
        *(folder for root in INSTALL_ROOTS for folder in sorted(root.glob("cuda*/bin"))[::-1]),
        cuda_wheels.root() / "bin",
    ]
    programs = [os.environ.get("CUDACXX"), *(shutil.which("nvcc", path=each) for each in folders)]
    candidates = map(Path, filter(None, programs))
    found = (_ask(nvcc) for nvcc in dict.fromkeys(candidates) if nvcc.is_file())
    return list(dict.fromkeys(toolkit for toolkit in found if toolkit))


def obtain_toolkit(architectures: Sequence[str], driver: int | None, observer: Observer) -> Toolkit:
    """One that is installed, or else NVIDIA's wheels where they suit."""
    try:
        return choose_toolkit(find_toolkits(), architectures, driver)
    except BuildError as error:
        if not cuda_wheels.suit(map(capability, architectures), driver):
            raise
        observer.note(error.message[0].upper() + error.message[1:])
    cuda_wheels.fetch(observer)
    return choose_toolkit(find_toolkits(), architectures, driver)


def choose_toolkit(
    toolkits: Sequence[Toolkit], architectures: Iterable[str], driver: int | None = None
) -> Toolkit:
    """The first toolkit that can compile for all of `architectures`, and that `driver` can run."""
    wanted = {capability(name) for name in architectures}
    usable = [each for each in toolkits if each.version >= _OLDEST and runs(each.release, driver)]
    if not usable:
        cause = "the CUDA compiler nvcc was not found"
        for first in toolkits[:1]:
            fault = "too old for graft's kernels"
            fault = fault if first.version < _OLDEST else f"too new for driver {driver}"
            cause = f"CUDA {first.release} ({first.nvcc}) is {fault}"
        release = "12.9" if runs("12.9", driver) else "11.8"
        hint = f"Install the CUDA toolkit {release} and point CUDA_HOME at it"
        if cuda_wheels.suit(wanted, None):
            hint += (
                f", or driver {cuda_wheels.DRIVER} or newer, with which graft fetches a compiler"
            )
        raise BuildError(cause, f"{hint}; or build with --cpu.")
    toolkits = usable
    for toolkit in toolkits:
        if wanted <= toolkit.architectures:
            return toolkit
    newest = max(toolkits, key=lambda toolkit: toolkit.version)
    unknown = max(wanted - newest.architectures)
    if unknown in _FIRST_TOOLKIT:
        hint = f"Install CUDA {_FIRST_TOOLKIT[unknown]} or newer"
    elif unknown < min(newest.architectures, default=0):
        hint = "Install CUDA 12, the last that supports this card"
    else:
        hint = f"Choose from {', '.join(map(str, sorted(newest.architectures)))}"
    raise BuildError(
        f"CUDA {newest.release} ({newest.nvcc}) cannot compile for architecture {unknown}",
        f"{hint}, or build with --cpu.",
    )


def cmake_flags(toolkit: Toolkit, architectures: Sequence[str], observer: Observer) -> list[str]:
    flags = [
        "-DGGML_CUDA=ON",
        "-DGGML_CUDA_FA_QUANTS=q4_0-q4_0;q8_0-q8_0;f16-f16",
        "-DGGML_CUDA_NCCL=OFF",
        f"-DCMAKE_CUDA_COMPILER={toolkit.nvcc}",
        f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(architectures)}",
    ]
    for runtime in sorted(toolkit.nvcc.parent.parent.glob("lib*/libcudart.so*"))[:1]:
        # cmake leaves the toolkit's own folder out of the search path, and so may the system.
        flags.append(f"-DCMAKE_INSTALL_RPATH=$ORIGIN;{runtime.parent}")
    if not _has_driver_stub(toolkit):
        flags.append("-DGGML_CUDA_NO_VMM=ON")
    if host := host_compiler(toolkit):
        observer.note(f"Using {host} as the host compiler of CUDA {toolkit.release}")
        flags.append(f"-DCMAKE_CUDA_HOST_COMPILER={host}")
    missing = [name for name in _WHEEL_WITH if not _preprocess(toolkit, host, name)[0]]
    return flags + (_supply(missing, toolkit, observer) if missing else [])


def host_compiler(toolkit: Toolkit) -> str | None:
    """None if nvcc takes its default compiler, else the newest g++ beside it that it does take."""
    chosen = os.environ.get("CUDAHOSTCXX") or None
    ok, output = _preprocess(toolkit, chosen)
    if ok:
        return chosen
    versioned = [
        (int(match[1]), str(path))
        for folder in os.get_exec_path()
        for path in Path(folder).glob("g++-*")
        if (match := re.fullmatch(r"g\+\+-(\d+)", path.name))
    ]
    for _, compiler in sorted(versioned, key=lambda pair: -pair[0]):
        if _preprocess(toolkit, compiler)[0]:
            return compiler
    raise BuildError(
        f"CUDA {toolkit.release} accepts none of the C++ compilers here: "
        + telling_line(output, "unsupported", "error"),
        "Install a g++ that it supports beside the default one, or a newer CUDA toolkit.",
    )


def supplied_libraries(release: str) -> list[Path]:
    """Folders of the libraries that were installed for a toolkit which lacked them."""
    return sorted({path.parent for path in _supplies(release).glob("nvidia/*/lib/libcublas.so*")})


def _supplies(release: str) -> Path:
    return cache.home() / "cuda" / release


def _supply(headers: Sequence[str], toolkit: Toolkit, observer: Observer) -> list[str]:
    folder, major = _supplies(toolkit.release), toolkit.version[0]
    with cache.creating(folder, observer) as scratch:
        if scratch:
            observer.note(f"CUDA {toolkit.release} lacks {' and '.join(headers)}; see {folder}")
            observer.progress("Downloading cuBLAS and NVML")
            suffix = f"-cu{major}" if major < 13 else ""
            wheels = [f"{wheel}{suffix}=={toolkit.release}.*" for wheel in _WHEEL_WITH.values()]
            install_wheels(wheels, scratch)

    def find(pattern: str) -> Path:
        for path in folder.glob(f"nvidia/*/{pattern}"):
            return path
        raise BuildError(f"{folder} has no {pattern}", "Delete that folder and run this again.")

    includes = dict.fromkeys(find(f"include/{header}").parent for header in headers)
    flags = ["-DCMAKE_CUDA_FLAGS=" + shlex.join(f"-I{include}" for include in includes)]
    if "cublas_v2.h" in headers:
        for name in ("cublas", "cublasLt"):
            flags.append(f"-DCUDA_{name}_LIBRARY={find(f'lib/lib{name}.so.{major}')}")
    return flags


def _ask(nvcc: Path) -> Toolkit | None:
    release = re.search(r"release (\d+)\.(\d+)", capture([nvcc, "--version"])[1])
    if release is None:
        return None
    known = re.findall(r"compute_(\d+)", capture([nvcc, "--list-gpu-arch"])[1])
    # The nvcc on PATH may be a wrapper script, beside which cmake would find no toolkit.
    steps = capture([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])[1]
    here = re.search(r"_HERE_=(.+)", steps)
    if here and Path(here[1], "../include/cuda_runtime.h").is_file():
        nvcc = Path(here[1], nvcc.name)
    version = int(release[1]), int(release[2])
    return Toolkit(nvcc.resolve(), version, frozenset(map(int, known)))


def _preprocess(toolkit: Toolkit, host: str | None, header: str = "cuda.h") -> tuple[bool, str]:
    command = [str(toolkit.nvcc), *(["-ccbin", host] if host else [])]
    return capture([*command, "-include", header, "-E", "-x", "cu", os.devnull, "-o", os.devnull])


def _has_driver_stub(toolkit: Toolkit) -> bool:
    root = toolkit.nvcc.parent.parent
    places = ("lib*/stubs/libcuda.so", "lib/*/stubs/libcuda.so", "targets/*/lib/stubs/libcuda.so")
    return any(any(root.glob(place)) for place in (*places, "lib/x64/cuda.lib"))
