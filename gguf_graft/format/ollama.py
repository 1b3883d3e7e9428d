"""Ollama's own GGUF layout, which it translates as it loads and which llama.cpp does not read."""

from __future__ import annotations

from collections.abc import Collection

from gguf_graft.format.fields import Metadata
from gguf_graft.format.heads import ARCHITECTURE_KEY, split_name

HEAD_PREFIX = "mtp."
SECTIONS = "rope.dimension_sections"
WAY_OUT = (
    "Ollama runs it. For llama.cpp, take a GGUF that its converter made, as `graft convert` does; "
    "`graft merge` can take a head from this file."
)
_QWEN = ("qwen35", "qwen35moe", "qwen3next")


def has_head(metadata: Metadata, tensor_names: Collection[str]) -> bool:
    return metadata.string(ARCHITECTURE_KEY) in _QWEN and f"{HEAD_PREFIX}fc.weight" in tensor_names


def obstacle(metadata: Metadata, tensor_names: Collection[str]) -> str | None:
    """Why llama.cpp cannot load the file, if it is in that layout."""
    architecture = metadata.string(ARCHITECTURE_KEY)
    in_blocks = {rest for block, rest in map(split_name, tensor_names) if block is not None}
    has_vision = any(name.startswith("v.blk.") for name in tensor_names)
    marks = {
        "ssm_dt has no .bias": architecture in _QWEN and "ssm_dt" in in_blocks,
        f"the head is named {HEAD_PREFIX}*": has_head(metadata, tensor_names),
        "the vision encoder (v.*) is in the model's file": bool(in_blocks) and has_vision,
    }
    found = [mark for mark, is_there in marks.items() if is_there]
    if found and len(metadata.integers(f"{architecture}.{SECTIONS}")) == 3:
        found.insert(0, f"{SECTIONS} has three entries, not four")
    why = "; ".join(found)
    return f"it is in Ollama's layout, which llama.cpp cannot load: {why}" if found else None
