"""On Windows, a child ends with its parent only if it is in a job that the parent holds."""

import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101


@contextmanager
def held(pid: int) -> Iterator[None]:
    """The process and all that it starts end with the block, or when we do. Elsewhere, nothing."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")  # its handles fit in an int
        job = kernel.CreateJobObjectW(None, None)
        limits = struct.pack("16xI124x", _KILL_ON_CLOSE)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
        process = kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        kernel.AssignProcessToJobObject(job, process)
        kernel.CloseHandle(process)
        try:
            yield
        finally:
            kernel.CloseHandle(job)
    else:
        yield
