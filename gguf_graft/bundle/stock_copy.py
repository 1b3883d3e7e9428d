"""A copy of a model that stock llama.cpp runs, in which no weight has changed."""

import re
from collections.abc import Sequence
from pathlib import Path

from gguf_graft.findings import Finding
from gguf_graft.format.types import PQ2_0, PTQ1_0, Q2_0
from gguf_graft.host import cache
from gguf_graft.progress import Observer, Progress, in_megabytes
from gguf_graft.results.series import stem_of
from gguf_graft.results.subject import ModelFile
from gguf_graft.storage import open_model
from gguf_graft.storage.assembly import Assembly
from gguf_graft.surgery.diff import diff
from gguf_graft.surgery.repack import repack
from gguf_graft.surgery.stock import fork_needs
from gguf_graft.surgery.strip import strip

_TYPES = "tensor-type"  # the one need that a repack meets. The others go with the head


def add_stock_copies(
    assembly: Assembly, models: Sequence[Path], observer: Observer
) -> tuple[list[ModelFile], list[Finding]]:
    """One for each model that needs the fork. Two packings of the same weights share one."""
    copies: list[ModelFile] = []
    findings = []
    for model in models:
        if not _needs(model):
            message = f"{model.name} needs no copy: stock llama.cpp runs it as it is"
            findings.append(Finding("note", "no-stock-copy", model.name, message))
            continue
        progress = in_megabytes(observer, f"Copying {model.name} for stock")
        stem = _stem(model)
        twins: list[Path] = []
        while same := [n for n in assembly.hashes if stem_of(n).casefold() == stem.casefold()]:
            stem, twins = f"{stem}_", [*twins, assembly.folder / same[0]]
        paths = _write(model, assembly.folder / f"{stem}.gguf", assembly.scratch, progress)
        is_repeated = any(not diff(twin, paths[0]).tensors for twin in twins)
        for path in paths:
            if is_repeated:
                path.unlink()
                continue
            assembly.hashes[path.name] = digest = cache.sha256_of(path)
            copies.append(ModelFile("stock", path.name, path.stat().st_size, digest))
    return copies, findings


def _needs(path: Path) -> set[str]:
    model = open_model(path)
    return {need.code for need in fork_needs(model.metadata, model.tensors.values())}


def _stem(model: Path) -> str:
    """It names neither a type nor a head that the copy has lost."""
    stem = re.sub(f"(?i){PTQ1_0.name}|{PQ2_0.name}", Q2_0.name, stem_of(model.name))
    if _needs(model) - {_TYPES}:
        stem = re.sub(r"(?i)[-_. ]mtp\b", "", stem)
    return f"{stem}-stock"


def _write(model: Path, target: Path, scratch: Path, progress: Progress) -> list[Path]:
    """Several files if the trunk was in shards, and needs no repack."""
    stripped: list[Path] = []
    if _needs(model) - {_TYPES}:
        files = strip(model, scratch / target.name, progress=progress).files
        stripped = [file.output for file in files if file.output]
        model = stripped[0]
    if not _needs(model):
        return [path.rename(target.with_name(path.name)) for path in stripped]
    repack(model, target, to=Q2_0.name, progress=progress)
    for path in stripped:
        path.unlink()
    return [target]
