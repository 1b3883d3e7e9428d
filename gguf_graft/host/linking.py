"""What a Linux program asks of the dynamic loader, read from its file without running it."""

import re
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from gguf_graft.errors import InputError

C_LIBRARY = re.compile(r"lib(c|m|mvec|dl|rt|pthread|util)\.so\.\d+|ld(-linux[\w-]*|64)\.so\.\d+")
DRIVER = re.compile(r"lib(cuda|vulkan|nvidia-[\w-]+)\.so\.\d+")

Version = tuple[int, ...]


@dataclass(frozen=True)
class Needs:
    libraries: list[str]
    glibc: Version
    """The oldest that will do. Empty if the file names none."""

    @property
    def to_ship(self) -> list[str]:
        """Those that are neither the C library nor the GPU's driver."""
        return [n for n in self.libraries if not (C_LIBRARY.fullmatch(n) or DRIVER.fullmatch(n))]


def needs_of(path: Path) -> Needs:
    libraries: list[str] = []
    versions: list[str] = []
    try:
        with path.open("rb") as file:
            for section in ELFFile(file).iter_sections():
                if isinstance(section, DynamicSection):
                    libraries += [vars(tag)["needed"] for tag in section.iter_tags("DT_NEEDED")]
                elif isinstance(section, GNUVerNeedSection):
                    versions += [one.name for _, group in section.iter_versions() for one in group]
    except (ELFError, ValueError, OverflowError) as error:
        message = f"{path} is not a Linux program or library: {error}"
        raise InputError(message, "Bundles are made on Linux, and for it.") from None
    numbers = (re.fullmatch(r"GLIBC_(\d+(?:\.\d+)*)", name) for name in versions)
    return Needs(
        libraries, max((tuple(map(int, n[1].split("."))) for n in numbers if n), default=())
    )
