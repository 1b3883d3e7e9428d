"""A repository on the Hub: its list of files, and whole files by way of the Hub's own cache."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from gguf_graft.errors import GraftError, InputError, OutputError
from gguf_graft.progress import Progress
from gguf_graft.storage.hub import HubFile
from gguf_graft.storage.source import NotFound, TransferError, Unavailable
from gguf_graft.storage.writer import check_space

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def list_beside(file: HubFile) -> tuple[HubFile, dict[str, int]]:
    """`file` at the commit that its revision names, and the sizes of all files under its folder.

    If the Hub cannot be reached but the cache has `file`, they are the files that the cache has.
    """
    folder = posixpath.dirname(file.file)
    try:
        with _explained(file):
            api = HfApi()
            commit = api.repo_info(file.repo, revision=file.revision, repo_type=file.kind).sha
            entries = api.list_repo_tree(
                file.repo, folder or None, recursive=True, revision=commit, repo_type=file.kind
            )
            sizes = {
                posixpath.relpath(entry.path, folder or "."): entry.size
                for entry in entries
                if isinstance(entry, RepoFile)
            }
        if posixpath.basename(file.file) in sizes:
            # Asked for by a branch's name, the cache learns its commit, for a run offline.
            download({file: 0}, lambda done, total: None)
    except TransferError:
        if not (held := file.in_cache()):
            raise
        commit = held.parents[file.file.count("/")].name
        paths = filter(Path.is_file, held.parent.rglob("*"))
        sizes = {path.relative_to(held.parent).as_posix(): path.stat().st_size for path in paths}
    return replace(file, revision=commit or file.revision), sizes


def download(sizes: dict[HubFile, int], progress: Progress) -> list[Path]:
    """Each file's place in the cache. Only what is not there yet takes space and time."""
    needed = {file: size for file, size in sizes.items() if not file.in_cache()}
    total, done = sum(needed.values()), 0
    cache = Path(constants.HF_HUB_CACHE).absolute()
    try:
        check_space(cache, total)
    except OutputError:
        message = f"the Hub's cache, {cache}, has no room for {total:,} more bytes"
        raise OutputError(message, "Free some space there, or set HF_HUB_CACHE.") from None

    class Relay(tqdm):
        """Stands in for the bar that huggingface_hub would print."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(min(done + int(self.n), total), total)

    paths = []
    for file in sizes:
        with _explained(file):
            path = hf_hub_download(
                file.repo, file.file, repo_type=file.kind, revision=file.revision, tqdm_class=Relay
            )
        paths.append(Path(path))
        done += needed.get(file, 0)
    return paths


@contextmanager
def _explained(file: HubFile) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        hint = f"Accept its terms at {constants.ENDPOINT}/{file.repo}, then {_LOG_IN}."
        raise Unavailable(f"{file.repo} is gated", hint) from None
    except errors.RepositoryNotFoundError:
        hint = f"Check the name. If it is private, {_LOG_IN}."
        raise NotFound(f"the Hub has no repository {file.repo}", hint) from None
    except errors.RevisionNotFoundError:
        hint = "After the @, give a branch, a tag or a commit."
        raise NotFound(f"{file.repo} has no revision {file.revision}", hint) from None
    except errors.RemoteEntryNotFoundError:
        raise NotFound(f"the Hub has no {file}", "Check the path and the revision.") from None
    except errors.HFValidationError:
        message = f"{file.repo} is not the name of a repository"
        raise InputError(message, "Write it hf://OWNER/REPO.") from None
    except GraftError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, change with the release
        if constants.HF_HUB_OFFLINE:
            hint = "Unset HF_HUB_OFFLINE to fetch it."
            raise TransferError(f"{file} is not in the Hub's cache", hint) from None
        answer = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
        status = getattr(answer, "status_code", None)
        if status in (401, 403, 404):
            hint = f"Check the name. If it is gated or private, accept its terms and {_LOG_IN}."
            raise Unavailable(f"the Hub refuses {file.repo} (HTTP {status})", hint) from None
        cause = f"HTTP {status}" if status else str(error.__cause__ or error).partition("\n")[0]
        hint = "Check the connection and the free space, then run this again."
        raise TransferError(f"cannot fetch {file}: {cause}", hint) from None
