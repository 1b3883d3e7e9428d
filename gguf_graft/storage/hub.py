"""Addresses as people paste them, and files on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, get_token, hf_hub_url, try_to_load_from_cache

from gguf_graft.errors import InputError
from gguf_graft.storage.http import HttpSource, display
from gguf_graft.storage.source import LocalSource, NotFound, Source, TransferError

_HUB_LINK = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REPO = r"(?:models/)?(?:(?P<kind>dataset|space)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_URI = re.compile(rf"hf://{_REPO}(?:@{_REVISION})?/(?P<file>.*[^/])")
_PAGE = re.compile(rf"/{_REPO}/(?:blob|resolve|raw)/{_REVISION}/(?P<file>.*[^/])")
_INFO_PAGE = re.compile(
    rf"/{_REPO}(?:/tree/{_REVISION}[^?]*)?/?\?(?:.*&)?show_file_info=(?P<file>[^&]+).*"
)
_FORMS = "Name a file: hf://OWNER/REPO[@REVISION]/FILE.gguf, or the link to its page."


@dataclass(frozen=True)
class HubFile:
    repo: str
    file: str
    revision: str = "main"
    kind: str = "model"

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://{kind}{self.repo}{revision}/{self.file}"

    def beside(self, name: str) -> HubFile:
        return replace(self, file=posixpath.join(posixpath.dirname(self.file), name))

    def url(self) -> str:
        return hf_hub_url(self.repo, self.file, repo_type=self.kind, revision=self.revision)

    def cached(self) -> Source | None:
        path = try_to_load_from_cache(self.repo, self.file, None, self.revision, self.kind)
        return _CachedFile(Path(path), self) if isinstance(path, str) else None


def parse_address(address: str) -> HubFile | None:
    """The Hub file that `address` names, or None if it points at some other server."""
    site = re.match(rf"(?:{_HUB_LINK}|{re.escape(constants.ENDPOINT)})(?=/|$)", address, re.I)
    if site:
        rest = address[site.end() :].partition("#")[0]
        match = _PAGE.fullmatch(rest.partition("?")[0]) or _INFO_PAGE.fullmatch(rest)
    elif address.startswith("hf://"):
        match = _URI.fullmatch(address)
    else:
        return None
    file = match and (unquote(match["file"]) if site else match["file"])
    if not match or not file or ".." in file.split("/"):
        raise InputError(f"{display(address)} does not name a file on the Hub", _FORMS)
    return HubFile(
        match["repo"], file, unquote(match["revision"] or "main"), match["kind"] or "model"
    )


class _CachedFile(LocalSource):
    def __init__(self, path: Path, file: HubFile) -> None:
        super().__init__(path)
        # The cache keeps a file at snapshots/COMMIT/FILE.
        self._file = replace(file, revision=path.parents[file.file.count("/")].name)
        self.permalink = str(self._file)

    def sibling(self, name: str) -> Source:
        return _open(self._file.beside(name))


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
        return _open(self.file.beside(name))


def _open(file: HubFile) -> Source:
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
            return _open(file)
        scheme = urlsplit(address).scheme
    except ValueError as error:
        raise InputError(f"{display(address)}: {str(error).strip()}", _FORMS) from None
    if scheme not in ("http", "https"):
        raise InputError(
            f"{display(address)}: {scheme}:// addresses are not supported",
            "Use a path, or an hf://, https:// or http:// address.",
        )
    return HttpSource(address)
