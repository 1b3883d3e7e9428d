"""The devices that Vulkan's drivers report. Another process asks, since a driver may crash."""

import ctypes
import json
import struct
import sys
from dataclasses import asdict, dataclass
from functools import cache

from gguf_graft.host.jobs import python_command
from gguf_graft.host.programs import capture

LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"

_KINDS = {1: "integrated", 2: "discrete"}
_VERSION_1_2 = 1 << 22 | 2 << 12  # the oldest that llama.cpp takes
_MARK = "devices: "


@dataclass(frozen=True)
class Device:
    name: str
    kind: str
    """integrated, discrete, or other, which is also one too old to use."""
    memory: int


@cache
def devices() -> list[Device]:
    """In Vulkan's own order."""
    try:
        ctypes.CDLL(LOADER)
    except OSError:
        return []
    lines = capture(python_command(__name__), timeout=60)[1].splitlines()
    return [Device(**json.loads(x.removeprefix(_MARK))) for x in lines if x.startswith(_MARK)]


def main() -> None:
    """The child's side. The structures are those of Vulkan 1.0, for a 64-bit program."""
    vulkan, instance = ctypes.CDLL(LOADER), ctypes.c_void_p()
    request = struct.pack("I60x", 1)  # VkInstanceCreateInfo, empty but for its type
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return
    handles = (ctypes.c_void_p * 64)()
    count = ctypes.c_uint32(len(handles))
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles):
        return
    for handle in map(ctypes.c_void_p, handles[: count.value]):
        answer = ctypes.create_string_buffer(1024)
        vulkan.vkGetPhysicalDeviceProperties(handle, answer)
        version, number, name = struct.unpack_from("I12xI256s", answer)
        kind = _KINDS.get(number, "other") if version >= _VERSION_1_2 else "other"
        vulkan.vkGetPhysicalDeviceMemoryProperties(handle, answer)
        [n_heaps] = struct.unpack_from("I", answer, 260)
        heaps = struct.iter_unpack("QI4x", answer.raw[264 : 264 + 16 * n_heaps])
        memory = max(size for size, flags in heaps if flags & 1)  # those on the device
        found = Device(name.partition(b"\0")[0].decode(errors="replace"), kind, memory)
        print(f"\n{_MARK}{json.dumps(asdict(found))}", flush=True)
