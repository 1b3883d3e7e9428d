"""A folder of files, on this machine or on a server."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from gguf_graft.errors import InputError
from gguf_graft.storage.locations import open_source as open_file
from gguf_graft.storage.source import LocalSource, Location, NotFound, Source, is_address

_LARGEST_DOCUMENT = 256 << 20
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")


@dataclass(frozen=True)
class Folder:
    """`place` is a path, or an address that ends just before a file's name."""

    place: Path | str

    @classmethod
    def split(cls, location: Location) -> tuple[Folder, str | None]:
        """The folder that `location` is or lies in, and the name of its file if it is one."""
        if not is_address(location):
            path = Path(location)
            return (cls(path), None) if path.is_dir() else (cls(path.parent), path.name)
        from gguf_graft.storage.hub import parse_place  # huggingface_hub is slow to import

        address = str(parse_place(str(location)) or location).partition("?")[0].rstrip("/")
        if address.lower().endswith(_FILE_SUFFIXES) and address.count("/") > 2 + (
            address.startswith("hf://")
        ):
            folder, _, name = address.rpartition("/")
            return cls(folder), name
        return cls(address), None

    @property
    def label(self) -> str:
        return re.sub(r"(?<=//)[^/]*@", "", str(self.place))

    def names(self, pattern: str) -> list[str]:
        """The files that match. A server's cannot be listed."""
        if isinstance(self.place, str):
            return []
        return sorted(path.name for path in self.place.glob(pattern) if path.name[0] != ".")

    def find(self, name: str) -> Source | None:
        """The file called `name`, which may lie in a subfolder but not outside."""
        if name.startswith("/") or re.search(r"(^|/)\.\.(/|$)|[\\:\0]", name):
            raise InputError(f"{name} points outside {self.label}", "Only files inside are read.")
        if isinstance(self.place, Path):
            return LocalSource(self.place / name) if os.path.lexists(self.place / name) else None
        try:
            return open_file(f"{self.place}/{name if self.place[:3] == 'hf:' else quote(name)}")
        except NotFound:
            return None

    def read(self, name: str) -> bytes | None:
        """A small file, whole."""
        source = self.find(name)
        if source and source.size > _LARGEST_DOCUMENT:
            raise InputError(f"{source.label} is too large for what it is", "Check that file.")
        return source.read(0, source.size) if source else None
