"""From a checkpoint or a GGUF to a GGUF of the type asked for, by llama.cpp's own programs."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.engine import converters
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import choose_build
from gguf_graft.engine.sources import fetch_source
from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format.types import OLD_PQ2_0, TERNARY
from gguf_graft.progress import SILENT, Observer, in_megabytes
from gguf_graft.storage import Location, Model, open_model, repository
from gguf_graft.storage.checkpoint import CONFIG, SUFFIXES
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.hub import parse_address
from gguf_graft.storage.model import shard_name
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.scratch import Scratch
from gguf_graft.storage.source import is_address
from gguf_graft.storage.staging import check_target
from gguf_graft.storage.writer import Target, check_space
from gguf_graft.surgery import provenance
from gguf_graft.workflows.converter_input import ConverterInput


@dataclass(frozen=True)
class ConvertReport:
    output: Path
    size: int
    source: str
    """With its commit, if it is the Hub's."""
    name: str | None
    architecture: str | None
    type: str
    tensor_types: dict[str, int]
    """How many tensors have each type."""
    findings: Sequence[Finding]


def convert(
    source: Location,
    output: Location,
    *,
    type: str | None = None,
    build: Build | None = None,
    force: bool = False,
    observer: Observer = SILENT,
) -> ConvertReport:
    """Write a Hub repository, a folder of safetensors or a GGUF as one GGUF of this `type`.

    Without a type, a checkpoint keeps its 16 bits. `build` has the quantiser; by default that is
    graft's own, which is compiled only if the converter cannot write the type itself.
    """
    kind = None if type is None else converters.parse_type(type)
    if _is_gguf(source):
        return _from_gguf(open_model(source), output, kind, build, force, observer)
    Target.of(output, [], force)  # before any request
    checkpoint, named = ConverterInput.open(source, observer), Folder.split(source)[1] or ""
    if named.endswith(".safetensors") and named not in checkpoint.weights():
        hint = f"To convert that model, give {checkpoint.label}"
        raise InputError(f"{named} is not among the weights of the model beside it", hint)
    return convert_checkpoint(checkpoint, output, kind, build, force)


def convert_checkpoint(
    checkpoint: ConverterInput,
    output: Location,
    kind: str | None,
    build: Build | None = None,
    force: bool = False,
) -> ConvertReport:
    observer, label = checkpoint.observer, checkpoint.label
    target = Target.of(output, [], force)
    names = [*checkpoint.companions(), *checkpoint.weights()]
    converters.require_converter()
    tree = fetch_source(observer=observer).tree
    converters.check_architectures(tree, checkpoint.architectures, label)
    target = replace(target, inputs=checkpoint.fetch(names))
    check_target(target.path, target.inputs, force)
    findings = _too_narrow(kind)
    if checkpoint.document(CONFIG).keys() & {"quantization_config", "quantization"} and kind:
        findings.append(_requantized(label, "quantised weights", kind))
    second = None if kind in converters.CONVERTER_TYPES else kind

    # The links are not beside the output, whose file system may have none.
    with Scratch(target) as scratch, tempfile.TemporaryDirectory(prefix="graft-") as links:
        folder, parameters = checkpoint.lay_out(Path(links), names)
        passes = ["F16", second] if second else [kind or "F16"]
        check_space(target.path.parent, sum(converters.size_as(t, parameters) for t in passes))
        quantizer = _quantizer(build, observer) if second else None
        wide = scratch.folder / "wide.gguf" if second else scratch.draft
        findings += converters.run_converter(
            tree,
            folder,
            wide,
            None if second else kind,
            label=label,
            has_code=checkpoint.has_code,
            observer=observer,
        )
        if quantizer and second:
            findings += converters.run_quantizer(
                quantizer, wide, scratch.draft, second, label=label, observer=observer
            )
        return _publish(scratch, label, kind, findings)


def _from_gguf(
    model: Model,
    output: Location,
    kind: str | None,
    build: Build | None,
    force: bool,
    observer: Observer,
) -> ConvertReport:
    target = Target.of(output, model.sources, force)
    if kind is None:
        hint = f"Say what to make of it with --type: {', '.join(converters.TYPES)}."
        raise InputError(f"{model.label} is a GGUF already", hint)
    stored = _main_type(model)
    if stored == OLD_PQ2_0.name:
        hint = "`graft repack` with --to PQ2_0 rewrites it without loss."
        raise InputError(f"{model.label} is in an old layout that llama.cpp cannot read", hint)
    findings = provenance.stale_hash(model)
    if {stored, kind} <= {ternary.name for ternary in TERNARY}:
        message = f"`graft repack` makes {kind} of {stored} without changing any weight"
        findings.append(Finding("note", "repack-is-exact", model.label, message))
    if stored not in converters.TERNARY_TYPES:
        findings += _too_narrow(kind)
    if stored not in ("F32", "F16", "BF16"):
        findings.append(_requantized(model.label, stored, kind))

    with Scratch(target) as scratch:
        needed = converters.size_as(kind, sum(tensor.elements for tensor in model.tensors.values()))
        on_hub = parse_address(model.sources[0].permalink or "")
        copied = 0 if on_hub else sum(source.size for source in model.sources if not source.path)
        check_space(target.path.parent, needed + copied)
        quantizer = _quantizer(build, observer)
        first = _on_disk(model, scratch.folder, observer)
        findings += converters.run_quantizer(
            quantizer, first, scratch.draft, kind, label=model.label, observer=observer
        )
        return _publish(scratch, model.sources[0].permalink or model.label, kind, findings)


def _is_gguf(source: Location) -> bool:
    """Any file but a checkpoint's own is taken for one, whatever its name."""
    folder, name = Folder.split(source)
    if name and name.endswith(SUFFIXES):
        return False
    if is_address(source):
        return bool(name) or not str(folder.place).startswith("hf://")
    return Path(source).is_file() or (name or "").lower().endswith(".gguf")


def _on_disk(model: Model, scratch: Path, observer: Observer) -> Path:
    """The first shard, with the others beside it."""
    first = model.sources[0]
    progress = in_megabytes(observer, f"Fetching {first.name}")
    files = {parse_address(source.permalink or ""): source.size for source in model.sources}
    if None not in files:
        return repository.download({file: n for file, n in files.items() if file}, progress)[0]
    if first.path:
        return first.path
    count = len(model.sources)
    for index, source in enumerate(model.sources):
        whole = Plan([Span(source, 0, source.size)])
        Target(scratch / shard_name("source", index, count), [], False).write(whole, progress)
    return scratch / shard_name("source", 0, count)


def _quantizer(build: Build | None, observer: Observer) -> Build:
    build = build or choose_build(tool=converters.QUANTIZER, observer=observer)
    converters.find_quantizer(build)
    return build


def _main_type(model: Model) -> str:
    weights: Counter[str] = Counter()
    for tensor in model.tensors.values():
        weights[tensor.type.name] += tensor.elements
    return max(weights, key=weights.__getitem__, default="F32")


def _requantized(label: str, stored: str, kind: str) -> Finding:
    message = (
        f"{label} is already quantised ({stored}): {kind} made from it keeps that loss, "
        "and may add its own. 16-bit weights give a better file"
    )
    return Finding("warning", "requantized", label, message)


def _too_narrow(kind: str | None) -> list[Finding]:
    if kind not in converters.TERNARY_TYPES:
        return []
    message = f"{kind} suits only weights that were trained for it; it ruins any others"
    return [Finding("warning", "ternary-type", kind, message)]


def _publish(
    scratch: Scratch, source: str, kind: str | None, findings: Sequence[Finding]
) -> ConvertReport:
    model = open_model(scratch.draft)  # which refuses a file that is cut short
    counts = Counter(tensor.type.name for tensor in model.tensors.values())
    scratch.publish()
    return ConvertReport(
        scratch.target,
        model.size,
        source,
        model.metadata.string("general.name"),
        model.architecture,
        kind or _main_type(model),
        dict(counts.most_common()),
        findings,
    )
