"""Addresses as people paste them, and files on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

from huggingface_hub import constants, get_token, hf_hub_url, parse_hf_uri, try_to_load_from_cache
from huggingface_hub.errors import HfUriError

from gguf_graft.errors import InputError
from gguf_graft.storage.http import HttpSource, display
from gguf_graft.storage.source import LocalSource, NotFound, Source, TransferError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_FORMS = "Name a file: hf://OWNER/REPO:QUANT, hf://OWNER/REPO[@REVISION]/FILE.gguf, or its link."


@dataclass(frozen=True)
class HubFile:
    repo: str
    file: str
    revision: str = "main"
    kind: str = "model"

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = "" if self.revision == "main" else f"@{quote(self.revision, safe='')}"
        return f"hf://{kind}{self.repo}{revision}/{self.file}"

    def beside(self, name: str) -> HubFile:
        return replace(self, file=posixpath.join(posixpath.dirname(self.file), name))

    def url(self) -> str:
        return hf_hub_url(self.repo, self.file, repo_type=self.kind, revision=self.revision)

    def in_cache(self) -> Path | None:
        path = try_to_load_from_cache(self.repo, self.file, None, self.revision, self.kind)
        return Path(path) if isinstance(path, str) else None

    def cached(self) -> Source | None:
        return _CachedFile(path, self) if (path := self.in_cache()) else None


def parse_place(address: str) -> HubFile | None:
    """The Hub's file, folder or repository that `address` names. None for any other server."""
    sites = rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co|{re.escape(constants.ENDPOINT)}"
    site = re.match(rf"(?:{sites})(?=/|$)", address, re.I)
    if not (site or address.startswith("hf://")):
        return None
    link = f"https://hf.co{address[site.end() :]}" if site else ""
    message = f"{display(address)} is not a repository, and does not name a file on the Hub"
    refusal = InputError(message, _FORMS)
    try:
        uri = parse_hf_uri(link or address)
    except HfUriError:
        raise refusal from None
    [file, *_] = parse_qs(urlsplit(link).query).get("show_file_info", [uri.path_in_repo])
    if uri.type == "bucket" or ".." in file.split("/"):
        raise refusal
    return HubFile(uri.id, file, uri.revision or "main", uri.type)


def is_folder(address: str, place: HubFile) -> bool:
    """Whether `place`, which `address` names, is a repository or a folder in one."""
    is_tree = re.match(r"(?!hf:)(?!.*/(blob|resolve|raw)/)[^?]*$", address)
    return bool(address.endswith("/") or is_tree or not place.file)


def parse_address(address: str) -> HubFile | None:
    """The Hub's file that `address` names. None for any other server."""
    found = parse_place(address)
    if found and is_folder(address, found):
        raise InputError(f"{display(address)} does not name a file on the Hub", _FORMS)
    return found


class _CachedFile(LocalSource):
    def __init__(self, path: Path, file: HubFile) -> None:
        super().__init__(path)
        # The cache keeps a file at snapshots/COMMIT/FILE.
        self._file = replace(file, revision=path.parents[file.file.count("/")].name)
        self.permalink = str(self._file)

    def sibling(self, name: str) -> Source:
        return open_file(self._file.beside(name))


class _HubSource(HttpSource):
    access_hint = (
        "Check the repository, revision and file name. For a gated or private model, "
        "accept its terms and run `hf auth login` or set HF_TOKEN."
    )

    def __init__(self, file: HubFile) -> None:
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        super().__init__(
            file.url(), {"Authorization": f"Bearer {token}"} if token else {}, str(file)
        )
        # A branch may move during a long job, so the rest is read from the commit that answered.
        commit = self.first_headers.get("X-Repo-Commit", "")
        self.file = replace(file, revision=commit) if _COMMIT.fullmatch(commit) else file
        self.url, self.permalink = self.file.url(), str(self.file)
        stated = re.fullmatch(r'"?([0-9a-f]{64})"?', self.first_headers.get("X-Linked-Etag", ""))
        self.stated_sha256 = stated[1] if stated else None

    def sibling(self, name: str) -> Source:
        return open_file(self.file.beside(name))


def open_file(file: HubFile) -> Source:
    cached = file.cached()
    if cached and (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(file.revision)):
        return cached
    if constants.HF_HUB_OFFLINE:
        raise NotFound(f"{file} is not in the Hub's cache", "Unset HF_HUB_OFFLINE to fetch it.")
    try:
        source = _HubSource(file)
    except TransferError:
        if cached:
            return cached
        raise
    return source.file.cached() or source


def open_address(address: str) -> Source:
    try:
        if file := parse_address(address):
            return open_file(file)
        scheme = urlsplit(address).scheme
    except ValueError as error:
        raise InputError(f"{display(address)}: {str(error).strip()}", _FORMS) from None
    if scheme not in ("http", "https"):
        raise InputError(
            f"{display(address)}: {scheme}:// addresses are not supported",
            "Use a path, or an hf://, https:// or http:// address.",
        )
    return HttpSource(address)
