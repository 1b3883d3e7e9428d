"""Count a model's parameters and bits, and look for what is wrong with its files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gguf_graft.auditing.parameters import PARTS, Count, Inventory, Item, gguf_inventory
from gguf_graft.auditing.safetensors import pack_inventory
from gguf_graft.auditing.seals import seal_findings
from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.header import Unsupported
from gguf_graft.progress import Progress
from gguf_graft.storage import Location, open_model
from gguf_graft.storage.checkpoint import INDEX, SUFFIXES, open_shards, shard_names
from gguf_graft.storage.checksums import SUMS, check_sums, read_sums
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.locations import open_source
from gguf_graft.storage.model import SHARD_NAME
from gguf_graft.storage.source import CHUNK, TransferError, Unavailable, is_address
from gguf_graft.surgery import health, zeros

AUDIT_VERSION = 1
UNLOADED = health.not_checked(
    "loading", "whether llama.cpp loads it, which is tried on a local file if there is a build"
)

_FATAL = ("head-keys-disagree", "dead-head")  # surgery only warns of these; a release must not
_TENSORS_NAMED = 10


@dataclass(frozen=True)
class Difference:
    part: str
    parameters: int
    source_parameters: int


@dataclass(frozen=True)
class AuditReport:
    """`total` is None if the headers could not be read; `findings` then says why."""

    passed: bool
    findings: Sequence[Finding]
    format: str | None = None
    files: Sequence[str] = ()
    total: Count | None = None
    parts: Sequence[Count] = ()
    schemes: Sequence[Count] = ()
    scanned: bool = False
    """Whether the weights were read, to find numbers that are not finite."""
    verified: dict[str, str] = field(default_factory=dict)
    """The files that have the hashes which SHA256SUMS gives."""
    against: Sequence[Difference] | None = None
    bundle: str | None = None
    """`full` or `thin`, if the folder is a bundle."""
    format_version: int = AUDIT_VERSION
    loaded: bool = False
    """Whether llama.cpp loaded it, and made a prompt with its template."""
    unchecked: Sequence[Finding] = ()
    """What the audit could not settle."""

    def plus(self, findings: Sequence[Finding]) -> AuditReport:
        found = [*self.findings, *(f for f in findings if f.code != health.NOT_CHECKED)]
        unchecked = [*self.unchecked, *(f for f in findings if f.code == health.NOT_CHECKED)]
        passed = all(finding.severity != "error" for finding in found)
        return replace(self, findings=found, unchecked=unchecked, passed=passed)


class _Damaged(InputError):
    """The model is there, but its headers are not sound."""


def audit_model(
    model: Location,
    *,
    against: Location | None = None,
    scan: bool | None = None,
    sums_in: Folder | None = None,
    progress: Progress | None = None,
) -> AuditReport:
    """Audit a GGUF or a safetensors pack. `scan` reads every byte; by default, of local ones.

    With `sums_in`, every file in that folder's SHA256SUMS is checked, not just the model's.
    """
    scan = not is_address(model) if scan is None else scan
    source = _inventory(against) if against is not None else None
    folder, name = Folder.split(model)
    try:
        found = _inventory(model)
    except _Damaged as error:
        found = None
        report = AuditReport(
            False, [Finding("error", "damaged", folder.label, error.message, error.hint)]
        )
    if found:
        report = _counted(found).plus(_soundness(found))
        if source:
            report = _compared(report, source)
        if scan:
            report = replace(report, scanned=True).plus(_scan(found, progress))
        else:
            report = report.plus([health.not_checked("weights", "the weights, which --scan reads")])
    if not (sums := read_sums(sums_in or folder)):
        return report
    own = [file.name for file in found.sources] if found else [name] if name else []
    if not scan:
        message = f"{SUMS} was not checked, since that reads every byte; --scan does"
        return report.plus([Finding("note", "checksums-not-checked", SUMS, message)])
    names = list(sums.hashes) if sums_in or not name else [n for n in own if n in sums.hashes]
    matching, faults = check_sums(sums_in or folder, sums, names, progress)
    listed = {listed.rpartition("/")[2] for listed in sums.hashes}
    for absent in (file for file in own if file not in listed):
        faults.append(Finding("warning", "no-checksum", absent, f"{absent} is not in {SUMS}"))
    return replace(report, verified={file: sums.hashes[file] for file in matching}).plus(faults)


def _inventory(location: Location) -> Inventory:
    folder, name = Folder.split(location)
    named = open_source(location) if name else None
    only_gguf = None if name else _only_gguf(folder)
    try:
        if named and not named.name.lower().endswith(SUFFIXES):
            return _gguf_inventory(location)
        if only_gguf:
            return _gguf_inventory(f"{folder.place}/{only_gguf}")
        names, index = shard_names(folder, name)
        if shards := open_shards(folder, names, required=bool(index)):
            return pack_inventory(folder, shards, index)
    except (TransferError, Unavailable, Unsupported):
        raise
    except InputError as error:
        raise _Damaged(error.message, error.hint) from None
    raise InputError(
        f"there is no model in {folder.label}",
        f"Name a .gguf file, or a folder or repository with model.safetensors or {INDEX}.",
    )


def _gguf_inventory(location: Location) -> Inventory:
    found = gguf_inventory(model := open_model(location))
    return replace(found, findings=[*found.findings, *health.layout_findings(model)])


def _only_gguf(folder: Folder) -> str | None:
    """The one GGUF model of a folder that has no safetensors."""
    names = [] if folder.names("*.safetensors*") else folder.names("*.gguf")
    models = {shard[1] if (shard := SHARD_NAME.fullmatch(name)) else name for name in names}
    if len(models) > 1:
        raise InputError(f"{folder.label} holds {len(models)} GGUF models", "Name one of them.")
    return next(iter(names), None)


def _grouped(items: Sequence[Item], by: str) -> dict[str, Count]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(getattr(item, by), []).append(item)
    return {name: Count.of(name, group) for name, group in groups.items()}


def _counted(found: Inventory) -> AuditReport:
    parts = _grouped(found.items, "part")
    return AuditReport(
        passed=True,
        findings=[],
        format=found.format,
        files=[source.label for source in found.sources],
        total=Count.of("total", found.items),
        parts=[parts[name] for name in PARTS if name in parts],
        schemes=sorted(_grouped(found.items, "scheme").values(), key=lambda count: -count.size),
    ).plus(_graded(found.findings))


def _soundness(found: Inventory) -> list[Finding]:
    if found.model is None:
        return [health.not_checked("pack", "whether it loads or can chat, as it is not a GGUF")]
    from gguf_graft.surgery import soundness  # gguf-py is slow to import

    unloaded = [] if soundness.companion_kind(found.model) else [UNLOADED]
    return [*soundness.findings(found.model), *unloaded]


def _graded(findings: Sequence[Finding]) -> list[Finding]:
    return [replace(f, severity="error") if f.code in _FATAL else f for f in findings]


def _compared(report: AuditReport, source: Inventory) -> AuditReport:
    if faults := [finding for finding in source.findings if finding.severity == "error"]:
        raise InputError(f"the source is faulty: {faults[0].message}", "Audit it by itself first.")
    ours = {count.name: count.parameters for count in report.parts}
    theirs = {name: count.parameters for name, count in _grouped(source.items, "part").items()}
    rows = [Difference(part, ours.get(part, 0), theirs.get(part, 0)) for part in PARTS]
    rows = [row for row in rows if row.parameters or row.source_parameters]
    findings = []
    for row in rows:
        counts = f"{row.parameters:,} parameters here and {row.source_parameters:,} in the source"
        message = f"{row.part}: {counts}"
        whole = not row.parameters or not row.source_parameters
        if whole and row.part in ("head", "vision", "audio"):  # these are often shipped apart
            findings.append(Finding("warning", "part-absent", row.part, message))
        elif row.part == "output" and not row.source_parameters:
            message += ", which ties it to the embeddings"
            findings.append(Finding("warning", "untied-output", row.part, message))
        elif row.parameters != row.source_parameters:
            findings.append(Finding("error", "count-differs", row.part, message))
    return replace(report, against=rows).plus(findings)


def _scan(found: Inventory, progress: Progress | None) -> list[Finding]:
    items = sorted(found.items, key=lambda item: (item.span.source.label, item.span.start))
    runs: list[zeros.Run] = []
    findings = list(_read(items, runs, progress))
    if len(findings) > _TENSORS_NAMED:
        message = f"{len(findings) - _TENSORS_NAMED:,} more tensors have such numbers"
        findings[_TENSORS_NAMED:] = [Finding("error", "not-finite", "", message)]
    model, rows = found.model, [item.rows for item in items if item.rows]
    dead = zeros.findings(runs, rows, all_used=bool(model and model.architecture in ARCHITECTURES))
    if model is None:
        return findings + dead
    of_head = _graded(list(health.weight_findings(model)))
    named = {finding.subject for finding in of_head if finding.code == "dead-head"}
    dead = [fault for fault in dead if fault.subject not in named or " to " in fault.message]
    return [*findings, *dead, *of_head, *seal_findings(model, progress)]


def _read(
    items: Sequence[Item], runs: list[zeros.Run], progress: Progress | None
) -> Iterator[Finding]:
    """Give the numbers that are not finite, and add the zeros to `runs`."""
    # An attention mask may hold minus infinity on purpose.
    scanned = [item for item in items if (item.floats or item.rows) and item.part != "buffers"]
    done, total = 0, sum(item.span.size for item in scanned)
    for item in scanned:
        count, floats = 0, item.floats
        step = CHUNK - CHUNK % (floats.block if floats else 1)
        for index, blocks in enumerate(item.span.batches(step)):
            count += floats.not_finite(blocks) if floats else 0
            if item.rows:
                zeros.add_runs(runs, item.rows, index * step, blocks)
            if progress:
                progress(done := done + len(blocks), total)
        if floats and count:
            plain = item.weights and item.span.size == item.elements * floats.block
            message = f"{item.name}: {count:,} of its {'weights' if plain else 'scales'} "
            yield Finding("error", "not-finite", item.name, message + "are NaN or infinite")
