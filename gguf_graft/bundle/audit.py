"""Auditing whatever a path or an address holds: a model, or a whole bundle."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gguf_graft.auditing.report import AuditReport, audit_model
from gguf_graft.bundle.loading import with_loading
from gguf_graft.bundle.validation import by_model
from gguf_graft.bundle.verify import bundle_faults, is_bundle, read_validation
from gguf_graft.findings import Finding
from gguf_graft.host import cache
from gguf_graft.progress import SILENT, Observer, in_megabytes
from gguf_graft.results.files import Figure, Result, make_result
from gguf_graft.results.subject import ModelFile, Subject
from gguf_graft.storage import Location
from gguf_graft.storage.folders import Folder


def audit(
    target: Location,
    *,
    against: Location | None = None,
    scan: bool | None = None,
    observer: Observer = SILENT,
) -> AuditReport:
    """Audit a GGUF, a safetensors pack or a bundle. `against` compares counts with another model.

    `scan` reads every byte, for hashes and for numbers that are not finite; by default, only of
    what is on this machine. A local GGUF is then also loaded, if there is a build.
    """
    progress = in_megabytes(observer, "Reading")
    folder, name = Folder.split(target)
    if name or not is_bundle(folder.place):
        report = audit_model(target, against=against, scan=scan, progress=progress)
        return with_loading(report, observer)
    found = read_validation(folder)
    if isinstance(found, Finding):
        return AuditReport(False, [found])
    model = found.shipped[0].name
    if folder.find(model):
        place = f"{folder.place}/{model}"
        report = audit_model(place, against=against, scan=scan, sums_in=folder, progress=progress)
    else:
        report = AuditReport(
            False, [Finding("error", "missing-file", model, f"{model} is missing")]
        )
    for first, *_ in by_model(found.shipped, "model", "stock"):
        if first.name != model and folder.find(first.name):
            other = audit_model(f"{folder.place}/{first.name}", scan=scan, progress=progress)
            report = report.plus([each for each in other.findings if each not in report.findings])
    return replace(report, bundle=found.kind).plus(list(bundle_faults(folder, found)))


def audit_result(
    report: AuditReport,
    models: Sequence[ModelFile] | None = None,
    *,
    label: str | None = None,
    command: Sequence[str] = (),
) -> Result:
    """Without `models`, the files that are on this machine are hashed."""
    if models is None:
        models = [
            ModelFile("model", path.name, path.stat().st_size, cache.sha256_of(path))
            if path.is_file()
            else ModelFile("model", path.name)
            for path in map(Path, report.files)
        ]
    figures = []
    for count in [report.total, *report.parts] if report.total else []:
        figures.append(Figure(f"parameters, {count.name}", count.parameters))
        figures.append(Figure(f"bits a weight, {count.name}", count.bits_per_weight))
    if report.total:
        figures.append(Figure("stored elements", report.total.stored_elements))
    return make_result(
        "audit",
        Subject(list(models)),
        figures=figures,
        data=report,
        passed=report.passed,
        label=label,
        command=command,
    )
