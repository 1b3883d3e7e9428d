"""Keys as reports show them, and how two sets of keys differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gguf_graft.format.fields import Field, Metadata, Scalar

SHOWN_ITEMS = 16

Change = Literal["added", "removed", "changed"]


@dataclass(frozen=True)
class KeySummary:
    """A key's stored type and value; of an array of `count` items, only the first sixteen."""

    type: str
    count: int | None
    value: Scalar | Sequence[Scalar]

    @classmethod
    def of(cls, field: Field) -> KeySummary:
        value = field.value if field.count is None else list(field.first(SHOWN_ITEMS))
        return cls(field.type_name, field.count, value)


@dataclass(frozen=True)
class KeyChange:
    key: str
    change: Change
    before: KeySummary | None
    after: KeySummary | None
    # For two arrays or two strings: where they first differ, and for arrays in how many items.
    first_difference: int | None = None
    items_changed: int | None = None


def _changed(old: Field, new: Field) -> KeyChange | None:
    # Bytes are compared, not values: NaN is unequal to itself, and -0.0 is equal to 0.0.
    same_order = (
        new if new.order == old.order else Field.of(new.key, new.type, new.value, old.order)
    )
    if same_order == old:
        return None
    before, after, first, count = old.value, new.value, None, None
    if isinstance(before, (list, str)) and isinstance(after, (list, str)):
        shorter, longer = sorted((len(before), len(after)))
        places = [i for i in range(shorter) if repr(before[i]) != repr(after[i])]
        places += range(shorter, longer)
        first = min(places, default=None)
        count = len(places) if isinstance(before, list) and isinstance(after, list) else None
    return KeyChange(old.key, "changed", KeySummary.of(old), KeySummary.of(new), first, count)


def key_changes(before: Metadata, after: Metadata) -> list[KeyChange]:
    changes = [
        _changed(field, after[key])
        if key in after
        else KeyChange(key, "removed", KeySummary.of(field), None)
        for key, field in before.items()
    ]
    added = after.without(*before).values()
    changes += [KeyChange(field.key, "added", None, KeySummary.of(field)) for field in added]
    return [change for change in changes if change]
