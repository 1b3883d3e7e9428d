"""Change a model's keys, leaving its tensors' bytes alone."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.fields import Field, Value, to_text
from gguf_graft.format.header import ALIGNMENT_KEY, MAX_HEADER_BYTES, alignment_of
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Model, open_model
from gguf_graft.storage.layout import rewrite
from gguf_graft.storage.model import SPLIT_PREFIX
from gguf_graft.storage.source import LocalSource
from gguf_graft.storage.writer import Target
from gguf_graft.surgery import health, provenance
from gguf_graft.surgery.assignments import assigned
from gguf_graft.surgery.keys import KeyChange, key_changes


@dataclass(frozen=True)
class EditReport:
    output: Path
    size: int
    keys: Sequence[KeyChange]
    findings: Sequence[Finding]


def _text_of(file: LocalSource) -> str:
    if file.size > MAX_HEADER_BYTES:
        message = f"{file.label} has {file.size:,} bytes; a header holds {MAX_HEADER_BYTES:,}"
        raise InputError(message, "Check that this is the file you meant.")
    return to_text(file.read(0, file.size))


def _check(model: Model, fields: Sequence[Field], delete: Sequence[str]) -> None:
    for key, times in Counter([*(field.key for field in fields), *delete]).items():
        if times > 1:
            raise InputError(f"{key} is named more than once", "Set or delete each key once.")
    for key in delete:
        if key not in model.metadata:
            close = difflib.get_close_matches(key, list(model.metadata), n=1)
            hint = f"Did you mean {close[0]}?" if close else "`graft inspect --keys` lists them."
            raise InputError(f"{model.label} has no key {key}", hint)
    for field in fields:
        if field.key.startswith(SPLIT_PREFIX):
            message = f"cannot set {field.key}: the output is one file"
            raise InputError(message, "Split it afterwards with llama-gguf-split.")


def _new_faults(before: Model, after: Model) -> list[Finding]:
    """As warnings: one edit may be a step towards another."""
    from gguf_graft.surgery import soundness  # gguf-py is slow to import

    def faults(model: Model) -> dict[str, Finding]:
        found = [*soundness.findings(model), *health.structure_findings(model)]
        return {f.message: f for f in (*found, *health.layout_findings(model))}

    now = faults(after)
    old = faults(before) if now else {}
    prefix = {health.NOT_CHECKED: "not checked: "}
    return [
        replace(
            fault,
            severity="note" if fault.severity == "note" else "warning",
            message=prefix.get(fault.code, "") + message,
        )
        for message, fault in now.items()
        if message not in old
    ]


def edit(
    model: Location,
    output: Location,
    *,
    values: Mapping[str, Value] | None = None,
    files: Mapping[str, Location] | None = None,
    delete: Sequence[str] = (),
    force: bool = False,
    progress: Progress | None = None,
) -> EditReport:
    """Write `model` as one file, with keys set from `values` and `files`, and `delete` gone.

    A key keeps its stored type unless it is written `KEY:TYPE`, and text is parsed as that type.
    """
    found = open_model(model)
    contents = {name: LocalSource(Path(path)) for name, path in (files or {}).items()}
    target = Target.of(output, [*found.sources, *contents.values()], force)
    old = found.metadata
    fields = [
        assigned(key, value, old, found.order, False) for key, value in (values or {}).items()
    ]
    fields += [
        assigned(key, _text_of(file), old, found.order, True) for key, file in contents.items()
    ]
    _check(found, fields, delete)
    new = old.without(*delete).updated(*fields)
    try:
        alignment_of(new, "cannot set it")
    except InputError as error:
        raise InputError(error.message, f"For example, --set {ALIGNMENT_KEY}=64.") from None
    plan = rewrite(found, new)
    target.write(plan, progress)
    changes = key_changes(old, new)
    in_trunk = any(not change.key.startswith(provenance.PREFIX) for change in changes)
    findings = _new_faults(found, open_model(target.path))
    findings += provenance.stale_hash(found) if in_trunk else []
    return EditReport(target.path, plan.size, changes, findings)
