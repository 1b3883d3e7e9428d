"""One step of a recipe: the surgery that it stands for, and the record of those that are done."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.progress import Progress
from gguf_graft.recipe.schema import Edit, Extract, Fetch, Fingerprint, Merge, Repack
from gguf_graft.storage import open_model
from gguf_graft.storage.documents import encode_json, parse_json, read_document
from gguf_graft.storage.locations import open_source
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.source import Location
from gguf_graft.storage.writer import Target, write_bytes
from gguf_graft.surgery.edit import edit
from gguf_graft.surgery.extract import extract
from gguf_graft.surgery.merge import merge

JOURNAL = ".graft-steps.json"
JOURNAL_VERSION = 1


def perform(
    step: Fetch | Extract | Merge | Repack | Edit,
    files: Mapping[str, Location],
    output: Path,
    progress: Progress,
) -> Sequence[Finding]:
    """Write the step's file to `output`. `files` has the place of each of its sources."""
    match step:
        case Fetch():
            copy(files[step.input], output, progress)
            return []
        case Extract():
            return extract(
                files[step.donor],
                output,
                embed_tokens=step.embed_tokens,
                shared_head=step.shared_head,
                sidecar=step.sidecar,
                quant=step.quant,
                reference_layout=step.reference_layout,
                force=True,
                progress=progress,
            ).findings
        case Merge():
            return merge(
                files[step.trunk],
                files[step.head],
                output,
                embed_tokens=step.embed_tokens,
                replace=step.replace,
                reference_layout=step.reference_layout,
                force=True,
                progress=progress,
                graft_format=getattr(step, "graft_format", 1),
            ).findings
        case Repack():
            from gguf_graft.surgery.repack import repack

            model = files[step.model]
            return repack(model, output, to=step.to, force=True, progress=progress).findings
        case Edit():
            return edit(
                files[step.model],
                output,
                values=step.set,
                delete=step.delete,
                force=True,
                progress=progress,
            ).findings


def weights_sha256(path: Path) -> str:
    """A hash of the tensors and the vocabulary, whatever their order and the other keys."""
    model = open_model(path)
    vocabulary = [model.metadata.strings(f"tokenizer.ggml.{key}") for key in ("tokens", "merges")]
    digest = hashlib.sha256(json.dumps(vocabulary).encode())
    for name, tensor in sorted(model.tensors.items()):
        digest.update(json.dumps([name, tensor.type.id, tensor.shape]).encode())
        for chunk in tensor.source.stream(tensor.start, tensor.size):
            digest.update(chunk)
    return digest.hexdigest()


def copy(location: Location, output: Path, progress: Progress | None = None) -> None:
    """Copy or download one whole file. An interrupted download resumes."""
    source = open_source(location)
    Target.of(output, [source], force=True).write(Plan([Span(source, 0, source.size)]), progress)


@dataclass(frozen=True)
class Journal:
    """What each finished step gave, under a key of the step and all that it was made from."""

    format: Literal["graft-steps"] = "graft-steps"
    format_version: int = JOURNAL_VERSION
    done: dict[str, Fingerprint] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        """Without a usable journal, steps that have no expected hash are only done again."""
        try:
            return read_document(
                folder / JOURNAL, parse_json, cls, kind="", version=JOURNAL_VERSION, hint=""
            )
        except InputError:
            return cls()

    def record(self, folder: Path, key: str, found: Fingerprint) -> None:
        self.done[key] = found
        write_bytes(folder / JOURNAL, encode_json(self), force=True)
