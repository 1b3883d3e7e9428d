"""A checkpoint as the converter may see it: the files that it needs, and none of its code."""

from __future__ import annotations

import codecs
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.format.header import DAMAGED, INCOMPLETE
from gguf_graft.format.safetensors import read_entries, refuse_pointer
from gguf_graft.progress import Observer
from gguf_graft.storage import repository
from gguf_graft.storage.checkpoint import CONFIG, INDEX, SUFFIXES, Document, read_json
from gguf_graft.storage.documents import read_text
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.hub import HubFile, parse_address
from gguf_graft.storage.source import LocalSource, Location

_TEXTS = ("*.json", "*.jsonl", "*.jinja", "*vocab*.txt", "merges.txt", "README.md")
_BINARIES = ("*.model", "*.model.v[0-9]", "*.tiktoken")
_TOKENIZERS = ("tokenizer.json*", "*vocab*", "tekken.json", *_BINARIES)
_IN_SUBFOLDERS = ("additional_chat_templates/*.jinja", "[0-9]_*/config.json")
_LOGS = ("trainer_state.json", "*_results.json", "*.bin.index.json", ".*")
_NAMING_CODE = (CONFIG, "tokenizer_config.json")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SHARD = re.compile(r"(model.*-)(\d+)(-of-(\d{1,5})\.safetensors)")
_FORMS = "Give hf://OWNER/REPO[@REVISION], a folder of safetensors, or a GGUF file."


@dataclass(frozen=True)
class ConverterInput:
    """`place` is its folder, or its config.json on the Hub. Nothing is fetched until it is read."""

    place: Path | HubFile
    sizes: Mapping[str, int]
    name: str
    """The converter makes the model's name of this."""
    observer: Observer

    @classmethod
    def open(
        cls, location: Location, observer: Observer, only: Mapping[str, int] | None = None
    ) -> ConverterInput:
        """With `only`, which has sizes by name, no other file exists for it."""
        place = _place_of(location)
        if only is not None:
            sizes = dict(only)
        elif isinstance(place, HubFile):
            place, sizes = repository.list_beside(place)
        else:
            paths = (path for pattern in ("*", "*/*") for path in place.glob(pattern))
            sizes = {
                path.relative_to(place).as_posix(): path.stat().st_size
                for path in paths
                if path.is_file()
            }
        return cls(place, sizes, name_of(location), observer)

    @property
    def label(self) -> str:
        return str(self.place).removesuffix(f"/{CONFIG}")

    def fetch(self, names: Sequence[str]) -> list[Path]:
        if isinstance(self.place, Path):
            return [self.place / name for name in names]

        def progress(done: int, total: int) -> None:
            self.observer.progress(f"Fetching {self.name} (MB)", done // 10**6, total // 10**6)

        sizes = {self.place.beside(name): self.sizes[name] for name in names}
        return repository.download(sizes, progress)

    def document(self, name: str) -> Document:
        """Empty if there is no such file."""
        return read_json(Folder(self.fetch([name])[0].parent), name) if name in self.sizes else {}

    @property
    def architectures(self) -> list[str]:
        return list(_architectures(self.document(CONFIG)))

    @property
    def has_code(self) -> bool:
        return any("auto_map" in self.document(name) for name in _NAMING_CODE)

    def weights(self) -> list[str]:
        """The names of the shards. Refuses a checkpoint that lacks one of them."""
        if INDEX in self.sizes:
            places = self.document(INDEX).get("weight_map")
            if not isinstance(places, dict) or not places:
                raise InputError(f"{self.label}: {INDEX} has no usable weight_map", DAMAGED)
            names = sorted(set(map(str, places.values())))
        else:
            names = self._named("model*.safetensors")
            if shard := next(filter(None, map(_SHARD.fullmatch, names)), None):
                numbers = range(1, int(shard[4]) + 1)
                names = [f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in numbers]
        if missing := [name for name in names if name not in self.sizes]:
            message = f"{len(missing)} of {len(names)} shards are missing, first {missing[0]}"
            raise InputError(f"{self.label}: {message}", INCOMPLETE)
        if not names:
            raise InputError(f"{self.label} has no model.safetensors", self._instead())
        return names

    def companions(self) -> list[str]:
        """The config, the tokenizer and the card. Refuses a checkpoint without the first two."""
        if CONFIG not in self.sizes:
            raise InputError(f"{self.label} has no {CONFIG}", self._instead())
        names = {*self._named(*_TEXTS, *_BINARIES, *_IN_SUBFOLDERS)} - {*self._named(*_LOGS)}
        if names.isdisjoint(self._named(*_TOKENIZERS)):
            hint = "Copy tokenizer.json and tokenizer_config.json from the model it was made from."
            raise InputError(f"{self.label} has no tokenizer", hint)
        return sorted(names)

    def lay_out(self, parent: Path, names: Sequence[str]) -> tuple[Path, int]:
        """A folder of links to these files under the model's name, and the number of weights."""
        folder, parameters = parent / self.name, 0
        for name, path in zip(names, self.fetch(names), strict=True):
            link = folder / name
            link.parent.mkdir(parents=True, exist_ok=True)
            file = LocalSource(path)
            lead = file.read(0, min(file.size, 64))
            refuse_pointer(lead, file.label)
            if name.endswith(".safetensors"):
                entries = read_entries(file.read, file.size, file.label)
                parameters += sum(entry.elements for entry in entries)
            if name in _NAMING_CODE:  # the converter would run the code that auto_map names
                document = self.document(name)
                document.pop("auto_map", None)
                link.write_text(json.dumps(document), "utf-8")
            elif lead.startswith(_MARKS) and name in self._named(*_TEXTS, *_IN_SUBFOLDERS):
                link.write_text(read_text(path, DAMAGED), "utf-8")
            else:
                link.symlink_to(path.absolute())
        return folder, parameters

    def _named(self, *patterns: str) -> list[str]:
        return sorted(
            name
            for name in self.sizes
            if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
        )

    def _instead(self) -> str:
        if found := self._named("*.gguf", "*/*.gguf"):
            return f"To convert a GGUF, name the file, as in {self.label}/{found[0]}"
        if self._named("adapter_config.json"):
            return "It is an adapter: merge it into its model first."
        if self._named("*.bin", "*.pt", "*.pth") and not self._named("*.safetensors"):
            return "Pickled weights are not read. Save them again with save_pretrained()."
        if found := self._named(f"*/{CONFIG}"):
            return f"Name the model's own folder, as in {self.label}/{posixpath.dirname(found[0])}"
        return "Give a checkpoint as save_pretrained() writes it."


def name_of(location: Location) -> str:
    """The repository's name, even for its snapshot in the Hub's cache; else the folder's."""
    place = _place_of(location, must_exist=False)
    if isinstance(place, HubFile):
        return place.repo.rpartition("/")[2]
    folder = place.resolve()
    cached = re.search(r"/models--(?:[^/]+?--)?([^/]+)/snapshots/[0-9a-f]{40}\b", folder.as_posix())
    return cached[1] if cached else folder.name or "model"


def _place_of(location: Location, must_exist: bool = True) -> Path | HubFile:
    folder, name = Folder.split(location)
    if isinstance(folder.place, Path):
        if must_exist and not Path(location).exists():
            is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(location))
            hint = f"For the Hub's, write hf://{location}" if is_repository else _FORMS
            raise InputError(f"there is no {location}", hint)
        is_file = name and name.endswith(SUFFIXES)
        return folder.place if is_file else Path(location)
    try:
        config = parse_address(f"{folder.place}/{CONFIG}")
    except InputError:
        config = None
    if config is None:
        raise InputError(f"{folder.label} is not a repository on the Hub", _FORMS)
    return config


def _architectures(config: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(names := config.get("architectures"), list):
        yield from map(str, names)
    for value in config.values():
        if isinstance(value, dict):
            yield from _architectures(value)
