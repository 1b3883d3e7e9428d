"""Whether a file runs on stock llama.cpp, or needs the fork that graft builds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gguf_graft.findings import Finding
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.fields import Metadata
from gguf_graft.format.heads import ARCHITECTURE_KEY, MARKER, split_name
from gguf_graft.format.types import PQ2_0, PTQ1_0, Q2_0
from gguf_graft.storage import Tensor
from gguf_graft.surgery import rotation
from gguf_graft.surgery.head import DRAFT_VOCABULARY, EMBED_TOKENS

NEEDS_FORK = "needs-fork"

_STRIP = "`graft strip` takes the head off"


@dataclass(frozen=True)
class Need:
    """One thing in a file that only the fork can run. `code` is stable, for scripts."""

    code: str
    what: str
    way_out: str
    to_load: bool = True  # false if it matters only while the head drafts


def _needs(metadata: Metadata, tensors: Sequence[Tensor]) -> Iterator[Need]:
    types = {tensor.type for tensor in tensors}
    if own := [kind.name for kind in (PTQ1_0, PQ2_0) if kind in types]:
        way_out = f"`graft repack --to {Q2_0.name}` converts the tensors"
        yield Need("tensor-type", f"{' and '.join(own)} tensors", way_out)
    architecture = metadata.string(ARCHITECTURE_KEY)
    rules = ARCHITECTURES.get(architecture or "")
    names = {split_name(tensor.name)[1] for tensor in tensors}
    if rules is None or MARKER not in names:
        return
    if rules.layout == "shared":
        yield Need("shared-layout", f"a head for {architecture}", _STRIP)
    if DRAFT_VOCABULARY in names:
        yield Need("draft-vocabulary", "a draft vocabulary", _STRIP)
    lean = f"{EMBED_TOKENS}.weight" not in names
    is_misread = rules.layout == "upstream" and not rules.stock_unrotates
    if lean and is_misread and metadata.strings(rotation.TABLES):
        what = "a head that reads a rotated embedding table"
        yield Need("rotated-table", what, _STRIP, to_load=False)


def fork_needs(metadata: Metadata, tensors: Iterable[Tensor]) -> list[Need]:
    return list(_needs(metadata, list(tensors)))


def describe(needs: Sequence[Need]) -> str:
    return " and ".join(need.what for need in needs)


def ways_out(needs: Sequence[Need]) -> str:
    return ", and ".join(dict.fromkeys(need.way_out for need in needs))


def findings(needs: Sequence[Need], subject: str) -> list[Finding]:
    message = (
        f"stock llama.cpp cannot run a model with {describe(needs)}: it needs graft's fork, which "
        f"`graft serve` builds. For stock, {ways_out(needs)}"
    )
    return [Finding("note", NEEDS_FORK, subject, message)] if needs else []
