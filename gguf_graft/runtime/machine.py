"""What this machine offers a build: cards, cores and memory."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from gguf_graft.runtime.programs import capture

GIB = 1 << 30


def card_architectures() -> tuple[str, ...]:
    """The compute capabilities of the NVIDIA cards, such as ("86",). Empty without a card."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    ok, output = capture(query, timeout=60)
    found = re.findall(r"^\s*(\d{1,2})\.(\d)\s*$", output, re.MULTILINE) if ok else []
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
