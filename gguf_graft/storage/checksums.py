"""SHA256SUMS files, as sha256sum writes and reads them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.progress import Progress
from gguf_graft.storage.documents import decode_text
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.source import TransferError
from gguf_graft.storage.writer import sha256_of

SUMS = "SHA256SUMS"

_GNU = re.compile(r"(?P<hash>[0-9a-fA-F]{64})[ \t][ *]?(?P<name>.+)")
_BSD = re.compile(r"SHA256 ?\((?P<name>.+)\) ?= ?(?P<hash>[0-9a-fA-F]{64})")


@dataclass(frozen=True)
class Sums:
    hashes: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def encode_sums(hashes: Mapping[str, str]) -> bytes:
    return "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode()


def read_sums(folder: Folder) -> Sums | None:
    data = folder.read(SUMS)
    if data is None:
        return None
    try:
        text = decode_text(data, SUMS, "")
    except InputError as error:
        return Sums(findings=[Finding("error", "bad-checksum-line", SUMS, error.message)])
    sums = Sums()
    for number, line in enumerate(text.split("\n"), 1):
        if found := _GNU.fullmatch(line.strip()) or _BSD.fullmatch(line.strip()):
            name, digest = found["name"].removeprefix("./"), found["hash"].lower()
            if sums.hashes.setdefault(name, digest) == digest:
                continue
            message = f"{SUMS}, line {number}: {name} has another hash on an earlier line"
        elif line.strip() and not line.lstrip().startswith("#"):
            message = f"{SUMS}, line {number}: this is not a sha256 and a file name"
        else:
            continue
        sums.findings.append(Finding("error", "bad-checksum-line", SUMS, message))
    return sums


def check_sums(
    folder: Folder, sums: Sums, names: Collection[str], progress: Progress | None = None
) -> tuple[list[str], list[Finding]]:
    """Hash `names`. Gives those that match, and what is wrong with the others."""
    findings, plans = list(sums.findings), {}
    for name in names:
        try:
            if source := folder.find(name):
                plans[name] = Plan([Span(source, 0, source.size)])
                continue
            cause = f"{name} is in {SUMS}, but is missing"
        except TransferError:
            raise
        except InputError as error:
            cause = f"{SUMS}: {error.message}"
        findings.append(Finding("error", "missing-file", name, cause))
    matching = []
    for name, digest in zip(plans, sha256_of(list(plans.values()), progress), strict=True):
        if digest == sums.hashes[name]:
            matching.append(name)
        else:
            message = f"{name} has sha256 {digest}, but {SUMS} says {sums.hashes[name]}"
            findings.append(Finding("error", "checksum-mismatch", name, message))
    return matching, findings
