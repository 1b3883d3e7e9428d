"""A repository on the Hub: its list of files, and whole files by way of the Hub's own cache."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, hf_hub_download, scan_cache_dir
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from gguf_graft.errors import GraftError, InputError, OutputError
from gguf_graft.progress import Progress
from gguf_graft.storage.http import Hiccup
from gguf_graft.storage.hub import HubFile, open_file
from gguf_graft.storage.plan import Plan, Span
from gguf_graft.storage.source import NotFound, Source, TransferError, Unavailable
from gguf_graft.storage.staging import staged_size
from gguf_graft.storage.writer import check_space, write

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_SMALL = 1 << 20  # a file that is not worth resuming

Result = TypeVar("Result")


def list_folder(file: HubFile) -> tuple[HubFile, dict[str, int]]:
    """`file` at the commit that its revision names, and the sizes of all files under its folder."""
    folder = posixpath.dirname(file.file)

    def ask() -> tuple[str | None, dict[str, int]]:
        api = HfApi()
        commit = api.repo_info(file.repo, revision=file.revision, repo_type=file.kind).sha
        entries = api.list_repo_tree(
            file.repo, folder or None, recursive=True, revision=commit, repo_type=file.kind
        )
        return commit, {
            posixpath.relpath(entry.path, folder or "."): entry.size
            for entry in entries
            if isinstance(entry, RepoFile)
        }

    commit, sizes = _patiently(file, ask)
    return replace(file, revision=commit or file.revision), sizes


def list_beside(file: HubFile) -> tuple[HubFile, dict[str, int]]:
    """The same, for a small `file`, which is fetched.

    If the Hub cannot be reached but the cache has `file`, they are the files that the cache has.
    """
    try:
        pinned, sizes = list_folder(file)
        if posixpath.basename(file.file) in sizes:
            # Asked for by a branch's name, the cache learns its commit, for a run offline.
            download({file: 0}, lambda done, total: None)
    except TransferError:
        if not (held := file.in_cache()):
            raise
        pinned = replace(file, revision=held.parents[file.file.count("/")].name)
        paths = filter(Path.is_file, held.parent.rglob("*"))
        sizes = {path.relative_to(held.parent).as_posix(): path.stat().st_size for path in paths}
    return pinned, sizes


def check_access(file: HubFile) -> None:
    """Say at once why the Hub would not give `file`, unless the cache has it."""
    if not file.in_cache():
        _patiently(file, partial(HfApi().get_hf_file_metadata, url=file.url()))


def cached_files() -> Iterator[tuple[HubFile, frozenset[str], Path]]:
    """Each file in the cache: at its commit, the branches and tags that name that, and its path."""
    with suppress(errors.CacheNotFound):
        for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos:
            for revision in repo.revisions:
                for path in (file.file_path for file in revision.files):
                    name = path.relative_to(revision.snapshot_path).as_posix()
                    file = HubFile(repo.repo_id, name, revision.commit_hash, repo.repo_type)
                    yield file, revision.refs, path


def remove_cached(paths: Collection[Path]) -> int:
    """Take these out of the cache, and give the bytes freed. Those that others share are kept."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    files = (file for repo in cache.repos for each in repo.revisions for file in each.files)
    removal = cache.delete_files(*(file for file in files if file.file_path in paths))
    removal.execute()
    return removal.expected_freed_size


def download(sizes: dict[HubFile, int], progress: Progress) -> list[Path]:
    """Each file's place in the cache. Only what is not there yet takes space and time."""
    needed = {file: size for file, size in sizes.items() if not file.in_cache()}
    total, done = sum(needed.values()), 0
    cache = Path(constants.HF_HUB_CACHE).absolute()
    blobs = {file: blob for file in needed if (blob := _blob(file, needed[file], cache))}
    missing = total - sum(
        source.size if path.exists() else staged_size(path) for source, path in blobs.values()
    )
    try:
        check_space(cache, missing)
    except OutputError:
        message = f"the Hub's cache, {cache}, has no room for {missing:,} more bytes"
        raise OutputError(message, "Free some space there, or set HF_HUB_CACHE.") from None

    class Relay(tqdm):
        """Stands in for the bar that huggingface_hub would print."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(min(done + int(self.n), total), total)

    def advance(size: int, _: int) -> None:
        progress(done + size, total)

    paths = []
    for file in sizes:
        fetched = file in blobs and _fetch(*blobs[file], advance)
        place = {"repo_type": file.kind, "revision": file.revision, "tqdm_class": Relay}
        path = Path(_patiently(file, partial(hf_hub_download, file.repo, file.file, **place)))
        if fetched and not path.is_symlink():
            blobs[file][1].unlink(missing_ok=True)  # where there are no links, it has been copied
        paths.append(path)
        done += needed.get(file, 0)
    return paths


def _blob(file: HubFile, size: int, cache: Path) -> tuple[Source, Path] | None:
    """A large file, and where the cache keeps its bytes, which is under their hash.

    huggingface_hub deletes a download that stops midway, so graft puts these there itself.
    """
    if size > _SMALL:
        with suppress(Unavailable):  # huggingface_hub will say why
            if (source := open_file(file)).stated_sha256:
                repo = repo_folder_name(repo_id=file.repo, repo_type=file.kind)
                return source, cache / repo / "blobs" / source.stated_sha256
    return None


def _fetch(source: Source, blob: Path, progress: Progress) -> bool:
    """False if it is there already."""
    if blob.exists():
        return False
    blob.parent.mkdir(parents=True, exist_ok=True)
    plans = {blob: Plan([Span(source, 0, source.size)])}
    [written] = write(
        plans, inputs=[], force=True, progress=progress, accept=lambda found: blob.name in found
    )
    if written.sha256 != blob.name:
        message = f"{source.label} came with sha256 {written.sha256}; the Hub states {blob.name}"
        raise InputError(message, "Run the command again to fetch it afresh.")
    return True


def _patiently(file: HubFile, call: Callable[[], Result]) -> Result:
    """Call huggingface_hub, which gives up at once on most of a server's passing faults."""
    failures = 0
    while True:
        try:
            with _explained(file):
                return call()
        except Hiccup as hiccup:
            hiccup.wait(str(file), failures := failures + 1)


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
        if answer is not None and (hiccup := Hiccup.of(answer.status_code, answer.headers)):
            raise hiccup from None
        cause = f"HTTP {status}" if status else str(error.__cause__ or error).partition("\n")[0]
        hint = "Check the connection and the free space, then run this again."
        raise TransferError(f"cannot fetch {file}: {cause}", hint) from None
