"""The GGUF models among a repository's files, and the one that a `:QUANT` means."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches

from gguf_graft.errors import InputError
from gguf_graft.storage.hub import HubFile, is_folder, parse_place
from gguf_graft.storage.model import SHARD_NAME

_QUANT = re.compile(r"(?<![^-._])(UD-)?((I|P|T|PT)?Q\d|(BF|FP?)(16|32)|(MX|NV)FP4).*", re.I)
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.I)
_HEADROOM = 1 << 30  # for a short context and the compute buffers


class Ambiguous(InputError):
    """A name that leaves a choice. The message lists the choices, one a line."""


@dataclass(frozen=True)
class Wanted:
    """A file on the Hub; or a folder, whose `place` ends in a slash or is empty, and a quant."""

    place: HubFile
    quant: str = ""

    @classmethod
    def parse(cls, address: str) -> "Wanted | None":
        """None for another server's address."""
        tagged = re.fullmatch(r"([^?]*/[^/:?]+):([\w.-]+)", address)
        for text, quant in [*([(tagged[1], tagged[2])] if tagged else []), (address, "")]:
            if (place := parse_place(text)) and is_folder(text, place):
                folder = posixpath.join(place.file, "")
                return cls(replace(place, file=folder), quant)
        return cls(place) if place else None

    @property
    def is_file(self) -> bool:
        return bool(posixpath.basename(self.place.file))

    def __str__(self) -> str:
        return str(self.place).removesuffix("/") + f":{self.quant}" * bool(self.quant)

    def means(self, file: str, *, loosely: bool = False) -> bool:
        """Loosely, `Q4_K_M` also means `UD-Q4_K_M`, and `Q4` all that begin so."""
        if self.is_file:
            return model_of(file) == model_of(self.place.file)
        if not file.startswith(self.place.file) or _COMPANION.search(name_of(file)):
            return False
        words = rf"(?<![^-._]){re.escape(self.quant)}(?![^-._])"
        is_exact = self.quant.lower() in ("", quant_of(file).lower())
        return is_exact or (loosely and bool(re.search(words, name_of(file), re.I)))


def model_of(file: str) -> str:
    """What the shards of one model have in common: their path, without number and suffix."""
    shard = SHARD_NAME.fullmatch(file)
    return shard[1] if shard else re.sub(r"(?i)\.gguf$", "", file)


def name_of(file: str) -> str:
    return posixpath.basename(model_of(file))


def quant_of(file: str) -> str:
    """The end of its name, from the quant on, as in `PTQ1_0-mtp`."""
    found = _QUANT.search(name_of(file))
    return found[0] if found else name_of(file)


def models_in(files: Iterable[str]) -> list[list[str]]:
    """The GGUFs, with the shards of one model together and in order."""
    models: dict[str, list[str]] = {}
    for file in sorted(file for file in files if file.lower().endswith(".gguf")):
        models.setdefault(model_of(file), []).append(file)
    return list(models.values())


def choose(wanted: Wanted, sizes: Mapping[str, int]) -> list[str]:
    """The files of the one model that is `wanted`. `sizes` has those of the repository."""
    if wanted.is_file and wanted.place.file in sizes:
        return [file for file in sorted(sizes) if wanted.means(file)]
    folder = Wanted(wanted.place.beside(""))
    models = [files for files in models_in(sizes) if folder.means(files[0])]
    if not models:
        hint = "Check the name."
        if any(file.endswith(".safetensors") for file in sizes):
            hint = f"Make one of its weights: `graft convert {folder} model.gguf --type Q8_0`."
        raise InputError(f"{folder} has no GGUF model", hint)
    meant = [files for files in models if wanted.means(files[0])]
    meant = meant or [files for files in models if wanted.means(files[0], loosely=True)]
    if len(meant) == 1:
        return meant[0]

    quants = [quant_of(files[0]).lower() for files in models]
    options = {
        str(
            Wanted(folder.place, quant_of(files[0]))
            if quants.count(quant_of(files[0]).lower()) == 1
            else replace(folder.place, file=files[0])
        ): sum(sizes[file] for file in files)
        for files in meant or models
    }
    cause = f"{wanted} is {len(meant)} models" if meant else f"there is no {wanted}, but there is"
    near = [] if meant else get_close_matches(str(wanted), options, 1)
    raise _refusal(cause, options, f"Did you mean {near[0]}? " if near else "")


def _refusal(cause: str, sizes: Mapping[str, int], guess: str) -> Ambiguous:
    from gguf_graft.engine.backends import best_backend
    from gguf_graft.host import machine

    cards = best_backend().cards()
    free = sum(card.free for card in cards) if cards else machine.usable_memory()
    width = max(map(len, sizes))
    rows = [
        f"{name:{width}} {size / 1e9:7.2f} GB  {'too large' if size + _HEADROOM > free else 'fits'}"
        for name, size in sorted(sizes.items(), key=lambda pair: pair[1])
    ]
    where = "on the card" if cards else "in host memory"
    hint = f"Name one. {free / 1e9:.1f} GB are free {where}; `graft fit NAME` counts the context."
    return Ambiguous("\n".join([f"{cause}:", *rows]), guess + hint)
