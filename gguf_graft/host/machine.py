"""What this machine offers a build: cards, cores and memory."""

import math
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from gguf_graft.host.programs import capture

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    """An accelerator, and its memory in bytes."""

    name: str
    total: int
    free: int


def cards() -> list[Card]:
    """The NVIDIA cards, as their driver reports them."""
    found = re.findall(r"(?m)^(.+), (\d+), (\d+)$", _ask_driver("name,memory.total,memory.free"))
    return [Card(name, int(total) << 20, int(free) << 20) for name, total, free in found]


def driver_version() -> tuple[int, ...]:
    """Empty without a driver that answers."""
    found = re.match(r"\d+(\.\d+)+", _ask_driver("driver_version"))
    return tuple(map(int, found[0].split("."))) if found else ()


def card_memory_of(pid: int) -> int | None:
    """The bytes that a process holds on NVIDIA cards, if the driver says."""
    listing = _ask_driver("pid,used_memory", "compute-apps")
    held = [int(size) << 20 for size in re.findall(rf"(?m)^{pid}, (\d+)$", listing)]
    return sum(held) if held else None


def card_architectures() -> tuple[str, ...]:
    """The compute capabilities of the NVIDIA cards, such as ("86",). Empty without a card."""
    found = re.findall(r"^\s*(\d{1,2})\.(\d)\s*$", _ask_driver("compute_cap"), re.MULTILINE)
    return tuple(sorted({major + minor for major, minor in found}, key=int))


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


def compile_jobs(cores: int, memory: int, *, cuda: bool) -> int:
    """One job a core, as far as memory allows for the largest files."""
    per_job = (2.5 if cuda else 1.5) * GIB
    return max(1, min(cores, int(memory / per_job)))


def _ask_driver(fields: str, about: str = "gpu") -> str:
    query = ["nvidia-smi", f"--query-{about}={fields}", "--format=csv,noheader,nounits"]
    ok, output = capture(query, timeout=60)
    return output.replace("\r", "") if ok else ""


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
