"""Dead stretches: zeros where weights should be, as a download leaves where it has not written.

A sound model has zeros too: biases, and rows for padding or for unused tokens. Those follow the
edges of rows, which a download knows nothing of.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gguf_graft.findings import Finding, Severity
from gguf_graft.format.heads import split_name
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.plan import Span

PAGE = 4096

_NEEDLE = bytes(256)
_RUN = re.compile(rb"\0*")
_SLACK = 32  # the bytes beside a row of zeros may be zero by chance
_TABLE = re.compile(r"embd|embed|^output\.|lm_head|shared_head|\bw[tp]e\b")
_MAY_BE_EMPTY = re.compile(r"lora_b|_exps\.|\.experts\.|shexp|shared_expert", re.IGNORECASE)
_NEEDED_NORM = re.compile(r"((attn|ffn|output|post_attention)_norm|nextn\.\w*norm)\.weight")
_NAMED = 5


@dataclass(frozen=True)
class Rows:
    """A tensor that cannot be all zeros in a working model. `row` is in bytes."""

    name: str
    span: Span
    row: int

    @classmethod
    def of(cls, tensor: Tensor) -> Rows | None:
        is_matrix = sum(size > 1 for size in tensor.shape) > 1 and "bias" not in tensor.name
        is_needed = is_matrix or _NEEDED_NORM.fullmatch(split_name(tensor.name)[1])
        if not (is_needed and tensor.type.known and tensor.size and tensor.shape):
            return None
        span = Span(tensor.source, tensor.start, tensor.size)
        return cls(tensor.name, span, tensor.type.size_of(tensor.shape[0]))


@dataclass
class Run:
    """Zeros from `start` to `end` of a tensor, both counted from its first byte."""

    rows: Rows
    start: int
    end: int

    @property
    def is_whole(self) -> bool:
        return self.end - self.start == self.rows.span.size

    @property
    def cuts_rows(self) -> bool:
        row = self.rows.row
        off_edge = max(-self.start % row, self.end % row) > min(_SLACK, row // 8)
        return off_edge and self.end - self.start >= max(PAGE, 2 * row)

    @property
    def is_suspect(self) -> bool:
        if self.is_whole or self.cuts_rows:
            return True
        is_padding = self.end == self.rows.span.size or _TABLE.search(self.rows.name)
        return not is_padding and self.end - self.start >= max(PAGE, 16 * self.rows.row)


def add_runs(runs: list[Run], rows: Rows, offset: int, data: bytes) -> None:
    """Add the zeros in `data`, which lies at `offset` of `rows` and follows what was given last."""
    position = 0
    while position < len(data):
        start = data.find(_NEEDLE, position) if position else 0
        if start < 0:
            start = max(position, len(data.rstrip(b"\0")))
        found = _RUN.match(data, start)
        end = found.end() if found else start
        if runs and runs[-1].rows is rows and runs[-1].end == offset + start:
            runs[-1].end = offset + end
        elif end > start:
            if runs and not runs[-1].is_suspect:
                runs.pop()
            runs.append(Run(rows, offset + start, offset + end))
        position = end + 1


def _stretches(runs: Sequence[Run], tensors: Sequence[Rows]) -> list[list[Run]]:
    """Runs that go on from one tensor into the next, joined."""
    following = dict(pairwise(tensors))
    stretches: list[list[Run]] = []
    for run in filter(lambda run: run.is_suspect, runs):
        last = stretches[-1][-1] if stretches else None
        if (
            last
            and (following.get(last.rows), last.rows.span.source)
            == (run.rows, run.rows.span.source)
            and (last.end, run.start) == (last.rows.span.size, 0)
        ):
            stretches[-1].append(run)
        else:
            stretches.append([run])
    return stretches


def _finding(stretch: Sequence[Run], severity: Severity) -> Finding:
    first, last = stretch[0], stretch[-1]
    start, end = first.rows.span.start + first.start, last.rows.span.start + last.end
    where = first.rows.name if first is last else f"{first.rows.name} to {last.rows.name}"
    source = first.rows.span.source
    message = (
        f"{source.name} has only zeros from byte {start:,}, for {end - start:,} bytes ({where})"
    )
    if any(run.cuts_rows for run in stretch) or len(stretch) > 2:
        message += ": a download or copy seems to have stopped before it wrote them"
    return Finding(severity, "dead-stretch", first.rows.name, message, "Fetch the file again.")


def findings(runs: Sequence[Run], tensors: Sequence[Rows], all_used: bool) -> list[Finding]:
    """`tensors` are in file order. Unless `all_used`, a lone empty one may be so on purpose."""
    found = []
    for stretch in _stretches(runs, tensors):
        empty = [r for r in stretch if r.is_whole and not _MAY_BE_EMPTY.search(r.rows.name)]
        is_dead = any(run.cuts_rows for run in stretch) or len(empty) > (0 if all_used else 2)
        found.append(_finding(stretch, "error" if is_dead else "warning"))
    found.sort(key=lambda finding: finding.severity != "error")
    if len(found) > _NAMED + 1:
        message = f"{len(found) - _NAMED:,} more stretches are only zeros"
        found[_NAMED:] = [Finding(found[_NAMED].severity, "dead-stretch", "", message)]
    return found


def _runs_before(end: int, tensors: Sequence[Rows]) -> Iterator[Run]:
    """The zeros that lead up to `end`, found in growing steps, so that few pages are read."""
    source, first = tensors[0].span.source, tensors[0].span.start
    pages = range(end - PAGE, first - 1, -PAGE)

    def is_written(page: int) -> bool:
        return any(source.read(page, PAGE))

    empty = tried = 0
    while tried < len(pages) and not is_written(pages[tried]):
        empty, tried = tried, tried + 1 + tried // 4
    if not tried:
        return
    start = pages[bisect_left(pages, True, empty, min(tried, len(pages)), key=is_written) - 1]
    before = source.read(max(first, start - PAGE), min(PAGE, start - first))
    start -= len(before) - len(before.rstrip(b"\0"))
    for rows in tensors:
        if start < rows.span.start + rows.span.size <= end:
            yield Run(rows, max(start - rows.span.start, 0), rows.span.size)


def tail_findings(model: Model) -> list[Finding]:
    """Warnings from a look at the end of each local file, and at the end of a graft's trunk."""
    found: dict[str, Finding] = {}
    for shard in () if model.converted else model.shards:
        tensors = sorted(filter(None, map(Rows.of, shard.tensors)), key=lambda t: t.span.start)
        trunk = [rows for rows in tensors if split_name(rows.name)[0] not in model.head.blocks]
        for last in () if shard.source.remote else dict.fromkeys(tensors[-1:] + trunk[-1:]):
            runs = list(_runs_before(last.span.start + last.span.size, tensors))
            for stretch in _stretches(runs, tensors):
                found.setdefault(stretch[0].rows.name, _finding(stretch, "warning"))
    return list(found.values())
