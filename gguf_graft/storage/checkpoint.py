"""A safetensors checkpoint: its JSON documents, its shards, and which shard holds a tensor."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.format.header import DAMAGED, INCOMPLETE
from gguf_graft.format.safetensors import Entry, read_table, refuse_pointer
from gguf_graft.storage.documents import decode_text
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.plan import Span
from gguf_graft.storage.source import LocalSource, Source

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SUFFIXES = (".safetensors", ".json")

Document = dict[str, Any]


def read_json(folder: Folder, name: str) -> Document:
    """Empty if there is no such file."""
    data = folder.read(name)
    refuse_pointer(data or b"", name)
    try:
        document = {} if data is None else json.loads(decode_text(data, name, DAMAGED))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}", DAMAGED) from None
    if not isinstance(document, dict):
        raise InputError(f"{name} is not a JSON object", DAMAGED)
    return document


def shard_names(folder: Folder, name: str | None) -> tuple[list[str], Document]:
    """The files that make one checkpoint with the file called `name`, and their index if any."""
    named_index = name is not None and name.endswith(".json")
    index = read_json(folder, name if name and named_index else INDEX)
    places = index.get("weight_map") if index else {}
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise InputError(f"{INDEX} has no usable weight_map", DAMAGED)
    files = sorted(set(places.values()))
    if name and not named_index and name not in [file.rpartition("/")[2] for file in files]:
        return [name], {}
    return (files, index) if index else (folder.names("*.safetensors") or ["model.safetensors"], {})


def open_shards(folder: Folder, names: list[str], required: bool) -> list[Source]:
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(names, pool.map(folder.find, names), strict=True))
    if required and (missing := [name for name in names if not found[name]]):
        message = f"{len(missing)} of {len(names)} shards are missing, first {missing[0]}"
        raise InputError(message, INCOMPLETE)
    return [source for source in found.values() if source]


@dataclass(frozen=True)
class Stored:
    """One tensor, and what its file says wrote it, such as `pt` or `mlx`."""

    entry: Entry
    span: Span
    writer: str


class Checkpoint:
    """Opens a shard only when one of its tensors is asked for, so the others may be absent."""

    def __init__(self, folder: Folder, name: str | None) -> None:
        self.folder = folder
        self._shards: dict[str, dict[str, Stored]] = {}
        self._opened: list[Source] = []
        self.homes: dict[str, str] = {}  # the file of each tensor
        files, self.index = shard_names(folder, None if name == CONFIG else name)
        if self.index:
            self.homes.update(self.index["weight_map"])
        else:
            self.include(files)

    def include(self, files: list[str]) -> None:
        """Add the tensors of those of `files` that exist and are not listed yet."""
        for file in sorted(set(files) - set(self.homes.values())):
            for name in self._shard(file) or {}:
                if self.homes.setdefault(name, file) != file:
                    message = f"{name} is in both {self.homes[name]} and {file}"
                    raise InputError(message, "Name the file to use, or keep one model a folder.")

    def _shard(self, file: str) -> dict[str, Stored] | None:
        if file not in self._shards and (source := self.folder.find(file)):
            entries, writer = read_table(source.read, source.size, source.label)
            self._opened.append(source)
            self._shards[file] = {
                entry.name: Stored(entry, Span(source, entry.start, entry.size), writer)
                for entry in entries
            }
        return self._shards.get(file)

    def tensor(self, name: str) -> Stored:
        file = self.homes[name]
        shard = self._shard(file)
        if shard is None:
            raise InputError(f"{self.folder.label} lacks {file}, which holds {name}", INCOMPLETE)
        if name not in shard:
            message = f"{self.folder.label}: the index puts {name} in {file}, where it is not"
            raise InputError(message, DAMAGED)
        return shard[name]

    @property
    def size(self) -> int:
        """The bytes of all its tensors, as the index states them, else of those seen."""
        claims = self.index.get("metadata")
        claimed = claims.get("total_size") if isinstance(claims, dict) else None
        if type(claimed) is int and 0 < claimed < 2**63:
            return claimed
        return sum(found.span.size for shard in self._shards.values() for found in shard.values())

    @property
    def sources(self) -> list[Source]:
        """The shards that were opened, and on this machine every other file of the checkpoint."""
        if not isinstance(place := self.folder.place, Path):
            return self._opened
        names = {*self.homes.values(), *self.folder.names("*.json")} - set(self._shards)
        paths = [place / name for name in sorted(names)]
        return [*self._opened, *(LocalSource(path) for path in paths if path.is_file())]
