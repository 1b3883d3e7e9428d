"""The `prism.hadamard.*` keys, which say which matrices are stored in a rotated basis."""

from __future__ import annotations

from collections.abc import Container, Sequence

from gguf_graft.format.fields import Field, Metadata

PREFIX = "prism.hadamard."
MATRICES = f"{PREFIX}weight_names"
TABLES = f"{PREFIX}inverse_weight_names"
BLOCK_SIZE = f"{PREFIX}block_size"


def fields(metadata: Metadata) -> list[Field]:
    return [field for key, field in metadata.items() if key.startswith(PREFIX)]


def rotated_names(metadata: Metadata) -> set[str]:
    return {*metadata.strings(MATRICES), *metadata.strings(TABLES)}


def basis(metadata: Metadata, width: int) -> tuple[object, ...]:
    """Equal for two models exactly when they rotate rows of this width in the same way."""
    signs, start = None, 0
    for listed in metadata.integers(f"{PREFIX}sign_widths"):
        if listed == width:
            signs = metadata.integers(f"{PREFIX}sign_values")[start : start + width]
        start += listed
    kind = (metadata.string(PREFIX + key) for key in ("transform", "axis", "sign_mode"))
    return (metadata.integer(BLOCK_SIZE), *kind, signs)


def restricted(metadata: Metadata, names: Container[str]) -> Metadata:
    """With only `names` left in the list of rotated matrices."""
    listed = metadata.strings(MATRICES)
    left = [name for name in listed if name in names]
    return metadata if left == listed else metadata.updated(metadata[MATRICES].with_value(left))


def extended(metadata: Metadata, names: Sequence[str]) -> Metadata:
    """With `names` at the end of the list of rotated matrices."""
    if not names:
        return metadata
    return metadata.updated(metadata[MATRICES].with_value([*metadata.strings(MATRICES), *names]))
