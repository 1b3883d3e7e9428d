"""Take a head off, and prove that what is left is the original trunk."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.errors import CheckFailed, InputError
from gguf_graft.findings import Finding
from gguf_graft.format.fields import Metadata
from gguf_graft.format.header import ALIGNMENT_KEY
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, Model, open_model
from gguf_graft.storage.layout import Layout, Margins
from gguf_graft.storage.model import SHARD_NAME, shard_name
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.writer import Target, sha256_of, write
from gguf_graft.surgery import health, layers, provenance, seal
from gguf_graft.surgery.head import head_tensors, require_head
from gguf_graft.surgery.keys import key_changes
from gguf_graft.surgery.provenance import TrunkFile, TrunkLayout

_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.IGNORECASE)
_HINTS = {
    True: "No weight is damaged. Without --verify, `graft strip` gives the trunk as edited.",
    False: "Fetch the file again, or merge it again from the original trunk.",
    None: "With --against and the original file, graft names the keys and compares the tensors.",
}


@dataclass(frozen=True)
class StrippedFile:
    output: Path | None  # None when it was only hashed
    size: int
    sha256: str


@dataclass(frozen=True)
class StripReport:
    files: Sequence[StrippedFile]  # one for each shard of the trunk
    head_blocks: Sequence[int]
    head_tensor_count: int
    verified: bool  # true only if the hashes were compared and are equal
    compared_with: str | None
    findings: Sequence[Finding]
    head_verified: bool = False  # true only if the head has the hash that the merge recorded


def _stripped_keys(model: Model) -> Metadata:
    kept = model.tensors.keys() - {tensor.name for tensor in head_tensors(model)}
    keys, layout = (
        layers.shrunk(model.metadata, model.head.trunk_blocks, kept),
        TrunkLayout.read(model),
    )
    return layout.restore(keys) if layout else keys


def plan_strip(model: Model, metadata: Metadata | None = None) -> list[Plan]:
    """The plan of each file of the trunk under the model's head; `metadata` replaces its keys."""
    recorded = TrunkLayout.read(model)
    if not (model.head.has_trunk or recorded):
        raise InputError(f"{model.label} is only a head", "Give the merged model.")
    head = {tensor.name: tensor for tensor in head_tensors(model)}
    kept = {name: tensor for name, tensor in model.tensors.items() if name not in head}
    layout = recorded or TrunkLayout([TrunkFile(len(kept))])
    promised = sum(file.tensors for file in layout.files)
    if promised != len(kept):
        raise InputError(
            f"{model.label} has {len(kept)} trunk tensors, but had {promised} when it was merged",
            f"To strip it as it is, first `graft edit --delete {provenance.TRUNK_LAYOUT}`.",
        )
    metadata = metadata or _stripped_keys(model)

    shard, tensors = model.shards[0], list(kept.values())
    head_start = min(tensor.start for tensor in head.values())
    in_place = len(model.shards) == 1 and all(t.start + t.size <= head_start for t in tensors)
    cursor = shard.data_start
    # A tool that rewrote the merged file will have dropped the trailers. The hash then tells.
    trailer = shard.source.size - sum(file.trailer for file in layout.files)
    has_trailers = in_place and all(
        t.start + t.size * t.type.known <= trailer for t in head.values()
    )
    plans = []
    for file in layout.files:
        group, tensors = tensors[: file.tensors], tensors[file.tensors :]
        version = file.header.version if file.header else model.version
        data = Layout(version, model.order, model.alignment)
        if in_place and all(tensor.start >= cursor for tensor in group):
            cursor = data.add_run(group, cursor)
        else:
            for tensor in group:
                data.add(tensor)
        tail = Span(shard.source, trailer, file.trailer) if has_trailers else None
        trailer += file.trailer
        keys = file.header.metadata if file.header else metadata
        plans.append(data.plan(keys, Margins(file.lead, file.short, tail)))
    return plans


def _shard_paths(output: Path, count: int) -> list[Path]:
    if count == 1:
        return [output]
    match = SHARD_NAME.fullmatch(output.name)
    stem = match[1] if match else output.name.removesuffix(".gguf")
    return [output.parent / shard_name(stem, index, count) for index in range(count)]


def _reference(against: Location) -> list[str] | Model:
    """The hashes that `against` spells out, one for each shard, or else the model it names."""
    matches = [_SHA256.fullmatch(part.strip()) for part in str(against).split(",")]
    if not os.path.lexists(against):
        if all(matches):
            return [match[1].lower() for match in matches if match]
        if re.fullmatch(r"[0-9a-fA-F]+", str(against)):
            message = f"{against} is neither a file nor a sha256"
            raise InputError(message, "A sha256 has 64 hexadecimal digits.")
    return open_model(against)


def _mismatch(found: Sequence[str], expected: Sequence[str], origin: str) -> str:
    if len(found) != len(expected):
        return f"the stripped trunk is {len(found)} file(s), and {origin} is for {len(expected)}"
    index = next(i for i, digest in enumerate(found) if digest != expected[i])
    what = "the stripped trunk" if len(found) == 1 else f"shard {index + 1} of the stripped trunk"
    return f"{what} has sha256 {found[index]}, but {origin} is {expected[index]}"


@dataclass(frozen=True)
class Cause:
    """Why a stripped trunk is not the original."""

    message: str
    tensors_equal: bool | None = None  # None if that cannot be told


def find_cause(
    model: Model, original: Metadata | None, expected: Sequence[str], progress: Progress | None
) -> Cause:
    """Put the `original` keys back, to see whether the hashes are then the `expected` ones."""
    converted = Cause("its tensors were converted to other types after the merge")
    if original is None:
        unknown = "it was damaged, edited or converted after its merge, or has another trunk"
        return converted if seal.is_converted(model) else Cause(unknown)
    now = _stripped_keys(model)
    changed = [change.key for change in key_changes(original, now)]
    keys = f"these keys changed: {', '.join(changed)}" if changed else "its keys were reordered"
    if seal.is_converted(model):
        return converted
    if list(original.values()) == list(now.values()):
        return Cause("its keys are the same, so its tensors have changed", False)
    if seal.lost_keys(original) or ALIGNMENT_KEY in changed:
        return Cause(f"{keys}; the tensors can be compared only with the original file")
    if sha256_of(plan_strip(model, original), progress) == list(expected):
        return Cause(f"{keys}; every tensor is the original's, byte for byte", True)
    return Cause(f"{keys}; and its tensors have changed too", False)


def strip(
    merged: Location,
    output: Location | None = None,
    *,
    verify: bool = False,
    against: Location | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> StripReport:
    """Write the model without its head to `output`, or with no output only hash it.

    `verify` compares with the hash that the merge recorded; `against` with a file or a sha256.
    Either raises CheckFailed on a difference, which names any keys that changed, or if the head
    lacks its recorded hash. Nothing is written then.
    """
    verify = verify or against is not None
    if output is None and not verify:
        raise InputError("there is nothing to do", "Give an output file, --verify, or both.")
    model = open_model(merged)
    require_head(model, "There is nothing to strip.")
    plans = plan_strip(model)
    findings = list(health.structure_findings(model))

    reference = (
        model.metadata.strings(provenance.TRUNK_SHA256) if against is None else _reference(against)
    )
    if verify and not reference:
        raise InputError(
            f"{model.label} does not record its trunk's hash, so there is nothing to compare with",
            "Add --against with the original file or its sha256.",
        )
    originals = reference.sources if isinstance(reference, Model) else []
    origin = (
        f"that of {originals[0].label}"
        if originals
        else "the given hash"
        if against
        else "the recorded hash"
    )
    paths = _shard_paths(Path(output), len(plans)) if output is not None else []
    targets = [Target.of(path, [*model.sources, *originals], force) for path in paths]
    of_head = seal.head_findings(model, progress) if verify else []
    for fault in (finding for finding in of_head if finding.severity == "error"):
        raise CheckFailed(f"{model.label}: {fault.message}", fault.hint)
    findings += [replace(item, message=f"not checked: {item.message}") for item in of_head]
    expected = [] if isinstance(reference, Model) else list(reference)
    expected += sha256_of([Plan([Span(file, 0, file.size)]) for file in originals], progress)

    if targets:
        results = write(
            dict(zip(paths, plans, strict=True)),
            inputs=targets[0].inputs,
            force=force,
            progress=progress,
            accept=lambda hashes: not verify or list(hashes) == expected,
        )
        hashes = [result.sha256 for result in results]
    else:
        hashes = sha256_of(plans, progress)
    if expected and hashes != expected:
        if isinstance(reference, Model):
            keys: Metadata | None = reference.shards[0].header.metadata
        else:
            is_recorded = expected == model.metadata.strings(provenance.TRUNK_SHA256)
            keys = seal.original_keys(model) if is_recorded else None
        cause = find_cause(model, keys, expected, progress)
        message = f"{_mismatch(hashes, expected, origin)}: {cause.message}"
        if verify:
            hint = _HINTS[cause.tensors_equal]
            raise CheckFailed(
                f"{model.label}: {message}", hint + " Nothing was written." * bool(paths)
            )
        findings.append(Finding("warning", "trunk-changed", model.label, message))
    files = [
        StrippedFile(paths[index] if paths else None, plan.size, hashes[index])
        for index, plan in enumerate(plans)
    ]
    return StripReport(
        files,
        model.head.blocks,
        len(head_tensors(model)),
        hashes == expected,
        (str(originals[0].label) if originals else origin) if expected else None,
        findings,
        verify and provenance.HEAD_SHA256 in model.metadata and not of_head,
    )
