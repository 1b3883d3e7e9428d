"""Compiling for Windows on Debian or Ubuntu, with the package g++-mingw-w64-x86-64-posix."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from gguf_graft.engine.builds import WINDOWS_FLAG
from gguf_graft.engine.portable import COMPILER_LICENCES
from gguf_graft.host import cache
from gguf_graft.host.programs import find_program

PREFIX = "x86_64-w64-mingw32-"
RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
TERMS = ("doc/gcc-mingw-w64-base/copyright", "doc/mingw-w64-common/copyright")
# GCC spills wide vectors with aligned moves, to a stack that on Windows is not aligned for them.
# It also keeps values in the registers that one file's copy of an inline function leaves alone,
# though the linker may take another file's copy.
CODE = "-Wa,-muse-unaligned-vector-move -fno-ipa-ra -D_WIN32_WINNT=0x0A00"


def cmake_flags(*, vulkan: bool) -> list[str]:
    return [
        *(WINDOWS_FLAG, "-DCMAKE_SYSTEM_PROCESSOR=AMD64"),
        f"-DCMAKE_C_COMPILER={find_program(f'{PREFIX}gcc-posix')}",
        f"-DCMAKE_CXX_COMPILER={find_program(f'{PREFIX}g++-posix')}",
        *(f"-DCMAKE_{language}_FLAGS={CODE}" for language in ("C", "CXX")),
        *(f"-DCMAKE_{kind}_LINKER_FLAGS=-s" for kind in ("EXE", "SHARED", "MODULE")),
        *(_vulkan_flags() if vulkan else ()),
    ]


def runtime_files() -> dict[str, bytes]:
    """The compiler's libraries that must lie beside the programs, and their licences."""
    files = {}
    for name in RUNTIME:
        path = subprocess.check_output([f"{PREFIX}g++-posix", f"-print-file-name={name}"]).strip()
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([f"{PREFIX}strip", "-o", Path(scratch, name), path], check=True)
            files[name] = Path(scratch, name).read_bytes()
    texts = (Path("/usr/share", name) for name in (*TERMS, "common-licenses/GPL-3"))
    return files | {COMPILER_LICENCES: b"\n".join(path.read_bytes() for path in texts)}


def _vulkan_flags() -> list[str]:
    """Vulkan's headers apart from Linux's, and a list of what the driver's loader offers."""
    sdk = Path(os.environ.get("VULKAN_SDK", "/usr"))
    core = (sdk / "include/vulkan/vulkan_core.h").read_text()
    folder = cache.home() / "mingw" / cache.key(core)
    library = folder / "libvulkan-1.a"
    if not library.exists():
        for name in ("vulkan", "vk_video", "spirv"):
            shutil.copytree(sdk / "include" / name, folder / name, dirs_exist_ok=True)
        names = re.findall(r"VKAPI_CALL (vk\w+)", core)
        (folder / "vulkan.def").write_text("\n".join(["LIBRARY vulkan-1.dll", "EXPORTS", *names]))
        command = [f"{PREFIX}dlltool", "-d", "vulkan.def", "-l", library.name]
        subprocess.run(command, cwd=folder, check=True)
    return [
        f"-DVulkan_INCLUDE_DIR={folder}",
        f"-DVulkan_LIBRARY={library}",
        f"-DGGML_VULKAN_SPIRV_INCLUDE_DIR={folder}",
        f"-DSPIRV-Headers_DIR={sdk / 'share/cmake/SPIRV-Headers'}",
    ]
