"""Telling what a second file can do for a model: draft for it, or give it eyes."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gguf_graft.errors import InputError
from gguf_graft.format import ollama
from gguf_graft.format.architectures import has_shared_layout
from gguf_graft.format.heads import ASSISTANT_MARKER
from gguf_graft.storage import Model

DrafterKind = Literal["sidecar", "dflash", "dflash2", "dspark", "eagle3", "model"]

TOKENS_KEY = "tokenizer.ggml.tokens"

# llama.cpp's own tolerances for a small model's vocabulary.
_SPECIAL_TOKENS = 5
_VOCABULARY_SLACK = 128
_ANOTHER = "Give a drafter that was made for this model."


@dataclass(frozen=True)
class Drafter:
    """A file that drafts in place of the model's own head."""

    location: str
    kind: DrafterKind
    longest: int | None = None
    """The longest draft that it can make, if it has a limit."""

    @property
    def spec_type(self) -> str:
        """llama-server's name for it. `draft-dflash` runs that whole family."""
        names = {"sidecar": "mtp", "model": "simple", "eagle3": "eagle3"}
        return f"draft-{names.get(self.kind, 'dflash')}"


def location_of(model: Model) -> str:
    """Where a program that runs in another folder finds the first shard."""
    local = Path(model.label)
    return os.fspath(local.absolute()) if local.is_file() else model.label


def detect_drafter(drafter: Model, target: Model) -> Drafter:
    """What kind of drafter this is. One that cannot serve `target` is refused."""
    kind = _kind(drafter)
    if kind in ("model", "sidecar"):
        _check_vocabulary(drafter, target)
    is_assistant = ASSISTANT_MARKER in drafter.tensors
    wanted = f"{target.architecture}{'-assistant' * is_assistant}"
    if kind == "sidecar" and drafter.architecture != wanted:
        raise _mismatch(drafter, "architecture", drafter.architecture, wanted)
    if kind == "sidecar" and not is_assistant:
        _check_sidecar(drafter, target)
    if kind != "model":
        stated = "embedding_length_out" if is_assistant else "target_hidden_size"
        reads = _number(drafter, stated) or _number(drafter, "embedding_length")
        if reads != (width := _number(target, "embedding_length")):
            raise _mismatch(drafter, "width", reads, width)
    taps = drafter.metadata.integers(drafter.key("target_layers"))
    if max(taps, default=0) > target.head.trunk_blocks:
        raise InputError(
            f"{drafter.label} reads block {max(taps)}, "
            f"but the model has {target.head.trunk_blocks} blocks",
            _ANOTHER,
        )
    longest = None
    if kind in ("dflash", "dflash2"):  # a block is the last token, and then the draft
        longest = (_number(drafter, "block_size") or 16) - 1
    return Drafter(location_of(drafter), kind, longest)


def check_projector(projector: Model) -> None:
    if projector.architecture != "clip":
        raise InputError(
            f"{projector.label} is not a projector: its architecture is {projector.architecture}",
            "--mmproj takes the mmproj-*.gguf that is published beside the model.",
        )


def _kind(drafter: Model) -> DrafterKind:
    if drafter.architecture == "eagle3":
        return "eagle3"
    if drafter.architecture == "dflash":
        if "markov_w1.weight" in drafter.tensors:
            return "dspark"
        return "dflash2" if "selector_hidden.weight" in drafter.tensors else "dflash"
    if drafter.architecture == "clip":
        raise InputError(f"{drafter.label} is a projector, not a drafter", "Give it to --mmproj.")
    if obstacle := ollama.obstacle(drafter.metadata, drafter.tensors):
        raise InputError(f"{drafter.label} cannot draft: {obstacle}", ollama.WAY_OUT)
    if drafter.head.has_trunk:
        return "model"
    if not drafter.head.blocks:
        raise InputError(
            f"{drafter.label} holds neither a model nor a head", "`graft inspect` shows what it is."
        )
    if TOKENS_KEY not in drafter.metadata:
        raise InputError(
            f"{drafter.label} is a bare head, which llama-server cannot load",
            "Graft it on with `graft merge`, or make a sidecar with `graft extract --sidecar`.",
        )
    return "sidecar"


def _check_sidecar(drafter: Model, target: Model) -> None:
    """llama-server loads a sidecar as a model by itself: it borrows nothing from its target."""
    hint = f"Graft it on: `graft merge {shlex.join([target.label, drafter.label])} OUT.gguf"
    hint += " --replace`." if target.head.blocks else "`."
    if has_shared_layout(drafter.architecture):
        message = f"llama-server cannot load a {drafter.architecture} head as a file of its own"
        raise InputError(f"{drafter.label}: {message}", hint)
    shared = ("token_embd.weight", "output_norm.weight")
    if lacking := [name for name in shared if name in target.tensors.keys() - drafter.tensors]:
        raise InputError(
            f"{drafter.label} leaves {' and '.join(lacking)} to its model, "
            "and llama-server cannot load it without",
            hint,
        )


def _check_vocabulary(drafter: Model, target: Model) -> None:
    ours, theirs = (model.metadata.strings(TOKENS_KEY) for model in (drafter, target))
    if abs(len(ours) - len(theirs)) > _VOCABULARY_SLACK:
        raise _mismatch(drafter, "vocabulary size", len(ours), len(theirs))
    for index in range(_SPECIAL_TOKENS, min(len(ours), len(theirs))):
        if ours[index] != theirs[index]:
            raise _mismatch(drafter, f"token {index}", repr(ours[index]), repr(theirs[index]))


def _number(model: Model, suffix: str) -> int | None:
    return model.metadata.integer(model.key(suffix))


def _mismatch(drafter: Model, what: str, ours: object, theirs: object) -> InputError:
    message = f"{drafter.label} cannot draft for this model: its {what} is {ours}, not {theirs}"
    return InputError(message, _ANOTHER)
