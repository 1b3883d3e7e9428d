"""What this machine offers a build: cards, cores and memory."""

import ctypes
import math
import os
import platform
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import pynvml

MIB, GIB = 1 << 20, 1 << 30

WSL_LIBRARY = Path("/usr/lib/wsl/lib/libnvidia-ml.so.1")

T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    """An accelerator, and its memory in bytes."""

    name: str
    total: int
    free: int


def mib(size: int) -> str:
    return f"{-(-size // MIB):,} MiB"


def cards() -> list[Card]:
    """The NVIDIA cards, as their driver reports them."""

    def card(handle: object) -> Card:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return Card(pynvml.nvmlDeviceGetName(handle), memory.total, memory.free)

    return _ask_cards(card)


def driver_version() -> tuple[int, ...]:
    """Empty without a driver that answers for a card."""
    versions = _ask_cards(lambda _: pynvml.nvmlSystemGetDriverVersion())
    return tuple(map(int, versions[0].split("."))) if versions else ()


def driver_fault() -> str | None:
    """Why a driver that is installed does not answer."""
    try:
        _start_driver()
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)
    return None


def card_memory_of(pid: int) -> int | None:
    """The bytes that a process holds on NVIDIA cards, if the driver says."""
    lists = _ask_cards(pynvml.nvmlDeviceGetComputeRunningProcesses)
    return sum(p.usedGpuMemory or 0 for found in lists for p in found if p.pid == pid) or None


def card_is_shared() -> bool:
    """Whether a card drives a display, or is under Windows, which pages when a card is full."""
    on_windows = sys.platform == "win32" or WSL_LIBRARY.exists()
    return on_windows or any(_ask_cards(pynvml.nvmlDeviceGetDisplayActive))


def card_architectures() -> tuple[str, ...]:
    """The compute capabilities of the NVIDIA cards, such as ("86",). Empty without a card."""
    found = set(_ask_cards(pynvml.nvmlDeviceGetCudaComputeCapability))
    return tuple(f"{major}{minor}" for major, minor in sorted(found))


def processor() -> str:
    """Differs between processors whose native code differs."""
    features = re.search(r"^(?:flags|Features)\s*:(.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return platform.machine() + (features[1] if features else platform.processor())


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups("cpu", root):
        quota = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and all(number.isdigit() for number in quota):
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def physical_cores() -> int:
    """The usable cores that are not a second thread of another."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or 1)


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes that are free, within the limit of every control group around this process."""
    limits = [
        _read(group / name)
        for group in _control_groups("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    free: int = psutil.virtual_memory().available
    return min([free, *(int(limit) for limit in limits if limit.isdigit())])


def compile_jobs(cores: int, memory: int, per_job: float) -> int:
    """One job a core, as far as memory allows."""
    return max(1, min(cores, int(memory / per_job)))


def _ask_cards(question: Callable[[object], T]) -> list[T]:
    """The answer of each card that gives one."""
    answers = []
    with suppress(pynvml.NVMLError):
        _start_driver()
        visible = visible_cards() if "CUDA_VISIBLE_DEVICES" in os.environ else None
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if visible is None or pynvml.nvmlDeviceGetUUID(handle) in visible:
                    answers.append(question(handle))
    return answers


def _start_driver() -> None:
    if WSL_LIBRARY.exists():  # its folder may not be on the search path
        ctypes.CDLL(str(WSL_LIBRARY))
    pynvml.nvmlInit()


def visible_cards() -> set[str] | None:
    """The ids of the cards that CUDA shows. It is asked, since it numbers them its own way."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    found, count, name = set(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        cuda.cuDeviceGetUuid(name, device)
        found.add(f"GPU-{uuid.UUID(bytes=name.raw)}")
    return found


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
