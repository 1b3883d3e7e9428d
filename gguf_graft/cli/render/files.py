"""Models and their differences as text: one fact on each line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import gguf_graft as graft
from gguf_graft.cli import output

if TYPE_CHECKING:
    from gguf_graft.surgery.diff import Movement, TensorChange
    from gguf_graft.surgery.inspect import TensorSummary
    from gguf_graft.surgery.keys import KeyChange, KeySummary

_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_SHOWN_CHARACTERS = 60


def _value(key: KeySummary, around: int = 0) -> str:
    """A long string is cut to the part near character `around`."""
    value = key.value
    if isinstance(value, str):
        start = max(0, around - _SHOWN_CHARACTERS // 3) if len(value) > _SHOWN_CHARACTERS else 0
        end = start + _SHOWN_CHARACTERS
        return "..." * (start > 0) + f'"{value[start:end]}"' + "..." * (end < len(value))
    if isinstance(value, float):
        return f"{value:.9g}"
    text = str(value)
    if key.count is not None and (len(text) > _SHOWN_CHARACTERS or key.count > text.count(",") + 1):
        return f"{text[:-1][:_SHOWN_CHARACTERS]}...] ({key.count:,} items)"
    return text


def _shape(tensor: TensorSummary) -> str:
    return " x ".join(map(str, tensor.shape))


def _fact(name: str, value: object) -> str:
    if isinstance(value, dict):
        text = ", ".join(_fact(*inner) for inner in value.items())
    elif isinstance(value, list):
        text = " ".join(map(str, value))
    else:
        text = f"{value:,}" if type(value) is int else str(value)
    cut = text[: 2 * _SHOWN_CHARACTERS]
    return f"{name.replace('_', ' ')} {cut}{'...' * (cut != text)}"


def _overview(report: graft.InspectReport) -> Iterator[tuple[str, object]]:
    head, rotation = report.head, report.rotation
    yield from (("file", file) for file in report.files)
    yield "size", f"{output.size(report.size)} ({report.size:,} bytes)"
    yield (
        "format",
        f"GGUF {report.gguf_version}, {report.byte_order}-endian, aligned to {report.alignment}",
    )
    yield "kind", report.kind
    yield "name", report.name or "none"
    yield "architecture", f"{report.architecture or 'none'}, {report.trunk_blocks} trunk blocks"
    yield "quant", report.quant or "not stated"
    yield "context", f"{report.context_length:,} tokens" if report.context_length else "not stated"
    yield "tensors", f"{report.tensor_count}, with {report.parameters:,} parameters"
    if head.blocks:
        blocks = ", ".join(map(str, head.blocks))
        own = ", own embedding table" * head.embed_tokens + ", own output matrix" * head.shared_head
        if head.draft_vocabulary is not None:
            own += f", drafts from {head.draft_vocabulary:,} tokens"
        yield "head", f"block {blocks}: {head.tensor_count} tensors, {output.size(head.size)}{own}"
    elif head.state == "ollama":
        yield "head", f"under Ollama's names: {head.tensor_count} tensors, {output.size(head.size)}"
    else:
        yield "head", head.state
    if rotation:
        table = " and the embedding table" * rotation.embedding_table
        yield (
            "rotation",
            f"Hadamard, block {rotation.block_size}: {rotation.matrices} matrices{table}",
        )
    else:
        yield "rotation", "none"
    yield from report.provenance.items()
    if report.training:
        known = report.training.items()
        facts = (_fact(k, value) for k, value in known if k != "version" and value is not None)
        yield "training", "; ".join(facts)


def show_model(report: graft.InspectReport, keys: bool) -> None:
    output.table(_overview(report))
    if report.types:
        output.line()
        rows = [
            (t.type, t.tensor_count, f"{t.parameters:,}", output.size(t.size)) for t in report.types
        ]
        output.table([("type", "tensors", "parameters", "size"), *rows], "<>>>")
    if keys:
        output.line()
        output.table((name, key.type, _value(key)) for name, key in report.metadata.items())
    if report.tensors:
        output.line()
        table = [(t.name, t.type, _shape(t), t.size, t.offset) for t in report.tensors]
        output.table([("tensor", "type", "shape", "bytes", "offset"), *table], "<<<>>")
    if report.findings:
        output.line()
        output.findings(report.findings, are_result=True)


def show_keys(changes: Sequence[KeyChange]) -> None:
    for change in changes:
        sides = [side for side in (change.before, change.after) if side]
        text = " -> ".join(
            f"{side.type} {_value(side, change.first_difference or 0)}" for side in sides
        )
        if change.items_changed:
            text += (
                f"; items changed: {change.items_changed:,}, the first at {change.first_difference}"
            )
        output.line(f"{_MARKS[change.change]} key {change.key}: {text}")


def _movement(movement: Movement) -> str:
    if not movement.changed:
        return "same values"
    relative = "from zero" if movement.relative_l2 is None else f"{100 * movement.relative_l2:.3g}%"
    not_finite = f", {movement.not_finite:,} not finite" if movement.not_finite else ""
    return (
        f"moved {relative} (L2), at most {movement.largest:.3g}; "
        f"{movement.changed:,} of {movement.weights:,} weights differ{not_finite}"
    )


def _tensor(change: TensorChange) -> str:
    sides = [f"{side.type} [{_shape(side)}]" for side in (change.before, change.after) if side]
    text = " -> ".join(dict.fromkeys(sides))
    if change.movement:
        return f"{text}, {_movement(change.movement)}"
    return f"{text}, bytes differ" if len(sides) > len(set(sides)) else text


def show_diff(report: graft.DiffReport) -> None:
    output.findings(report.findings)
    show_keys(report.keys)
    for change in report.tensors:
        output.line(f"{_MARKS[change.change]} tensor {change.name}: {_tensor(change)}")
    if report.movement:
        output.line(f"Over the changed tensors: {_movement(report.movement)}")
    rest = (
        f"{report.unread_tensors} not read"
        if report.unread_tensors
        else f"{report.equal_tensors} equal"
    )
    output.line(f"Keys: {len(report.keys)} differ. Tensors: {len(report.tensors)} differ, {rest}.")
