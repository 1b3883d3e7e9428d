"""A CUDA compiler from NVIDIA's wheels, for a machine that has a driver but no toolkit for it."""

import platform
from collections.abc import Iterable
from pathlib import Path

from gguf_graft.host import cache
from gguf_graft.host.pip import install_wheels
from gguf_graft.progress import Observer

# The wheels of CUDA 12 have no nvcc. Later ones of 13 write PTX that driver 580 cannot compile.
RELEASE, DRIVER = "13.0", 580
_ARCHITECTURES = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}
_WHEELS = ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-runtime", "cuda-cccl")


def suit(capabilities: Iterable[int], driver: int | None) -> bool:
    """`driver` is None if the build is for another machine."""
    is_new = driver is None or driver >= DRIVER
    return platform.system() == "Linux" and is_new and set(capabilities) <= _ARCHITECTURES


def root() -> Path:
    return cache.home() / "cuda" / f"nvcc-{RELEASE}" / "nvidia" / "cu13"


def fetch(observer: Observer) -> None:
    folder = root().parents[1]
    with cache.creating(folder, observer) as scratch:
        if scratch:
            observer.note(f"Fetching NVIDIA's compiler for CUDA {RELEASE} into {folder}")
            observer.progress("Downloading the CUDA compiler")
            install_wheels([f"nvidia-{name}=={RELEASE}.*" for name in _WHEELS], scratch)
            # A wheel can hold no links, and nvcc and cmake look for these.
            toolkit = scratch / root().relative_to(folder)
            (toolkit / "lib64").symlink_to("lib")
            (toolkit / "lib/libcudart.so").symlink_to("libcudart.so.13")
