"""Where a multi-token-prediction head lies in a model, by its keys and by its tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gguf_graft.format.fields import Metadata

ARCHITECTURE_KEY = "general.architecture"
MARKER = "nextn.eh_proj.weight"  # llama.cpp takes a head to be present only if this is
ASSISTANT_MARKER = "nextn.pre_projection.weight"  # every block of such a file is its head

_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.(.+)", re.DOTALL)

HeadState = Literal["none", "present", "missing", "inconsistent", "ollama"]


def split_name(name: str) -> tuple[int | None, str]:
    """A tensor's block, if it is in one, and the rest of its name."""
    match = _BLOCK.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


@dataclass(frozen=True)
class HeadLocation:
    """`missing`: the keys promise a head that is not there. `inconsistent`: the two disagree."""

    state: HeadState
    blocks: tuple[int, ...]  # the blocks that hold the head's tensors
    trunk_blocks: int  # the number of blocks that come before a head
    has_trunk: bool  # false for a head file or a sidecar


def locate_head(metadata: Metadata, tensor_names: Iterable[str]) -> HeadLocation:
    architecture = metadata.string(ARCHITECTURE_KEY)
    count = metadata.integer(f"{architecture}.block_count") or 0
    declared = metadata.integer(f"{architecture}.nextn_predict_layers") or 0
    names = list(tensor_names)
    parts = [(block, rest) for block, rest in map(split_name, names) if block is not None]
    stored = sorted({block for block, _ in parts})
    if ASSISTANT_MARKER in names and stored:
        agree = len(stored) == declared == count
        return HeadLocation("present" if agree else "inconsistent", tuple(stored), 0, False)
    marked = [block for block, rest in parts if rest == MARKER]
    first = min(marked, default=count - declared)
    blocks = tuple(block for block in stored if block >= first) if marked else ()
    state: HeadState
    if marked:
        agree = len(blocks) == declared and (first, blocks[-1]) == (count - declared, count - 1)
        state = "present" if agree else "inconsistent"
    elif declared:
        vacant = 0 < declared <= count and all(block < first for block in stored)
        state = "missing" if vacant else "inconsistent"
    else:
        state = "none"
    return HeadLocation(state, blocks, first, any(block < first for block in stored))
