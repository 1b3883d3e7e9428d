"""Where llama.cpp comes from: the pinned archive, another archive, a folder or a git URL."""

import re
import shutil
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from gguf_graft import assets
from gguf_graft.engine.trees import sync_tree, tree_key
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache
from gguf_graft.host.pip import download_source_archive
from gguf_graft.host.programs import git, telling_line
from gguf_graft.progress import SILENT, Observer
from gguf_graft.storage.documents import parse_toml

# An optional @REV follows the repository's path; an @ before the path belongs to a login.
_GIT_URL = re.compile(r"(?P<url>(?:[\w+]+://[^/]*/|[\w.-]+@[\w.-]+:)[^@]+)(?:@(?P<rev>[^-].*))?")
_LOGIN = re.compile(r"(?<=://)[^/@\s]*@")


@dataclass(frozen=True)
class Pin:
    """The source archive that the patches are written against."""

    package: str
    version: str
    sha256: str

    @property
    def label(self) -> str:
        return f"{self.package} {self.version}"

    @property
    def key(self) -> str:
        return self.sha256[:12]


@dataclass(frozen=True)
class Source:
    """A snapshot in the cache, never changed once it is there."""

    label: str
    origin: str
    """Stays the same while a folder or a repository moves on, so that one work tree serves it."""
    key: str
    """Changes with the content."""

    @property
    def folder(self) -> Path:
        return cache.home() / "sources" / self.key

    @property
    def tree(self) -> Path:
        return self.folder / "llama.cpp"

    @property
    def bindings(self) -> Path:
        """llama-cpp-python's package, which exists only if the source came with it."""
        return self.folder / "llama_cpp"


def read_pin() -> Pin:
    pin = parse_toml((assets.PATCHES / "upstream.toml").read_text(encoding="utf-8"))
    return Pin(pin["package"], pin["version"], pin["sha256"])


def fetch_source(where: str | None = None, observer: Observer = SILENT) -> Source:
    """Put `ARCHIVE`, `DIR`, `GIT_URL[@REV]` or, by default, the pinned source in the cache."""
    if where is None:
        return _from_pin(read_pin(), observer)
    if match := _GIT_URL.fullmatch(where):
        return _from_git(match["url"], match["rev"] or "HEAD", observer)
    path = Path(where).expanduser().resolve()
    if path.is_dir():
        return _from_folder(path, str(path), str(path), observer)
    if path.is_file():
        return _from_archive(path, observer)
    raise InputError(
        f"{_LOGIN.sub('', where)} is not an archive, a folder or a git URL",
        "--source takes ARCHIVE, DIR or GIT_URL[@REV].",
    )


def _from_pin(pin: Pin, observer: Observer) -> Source:
    source = Source(pin.label, pin.key, pin.key)
    with cache.creating(source.folder, observer) as scratch:
        if scratch:
            observer.progress(f"Downloading {pin.label}")
            archive = scratch / "source.tar.gz"
            download_source_archive(pin.package, pin.version, pin.sha256, archive)
            _unpack(archive, scratch, observer)
            archive.unlink()
    return source


def _from_archive(archive: Path, observer: Observer) -> Source:
    sha256, pin = cache.sha256_of(archive), read_pin()
    source = Source(pin.label if sha256 == pin.sha256 else archive.name, sha256[:12], sha256[:12])
    with cache.creating(source.folder, observer) as scratch:
        if scratch:
            _unpack(archive, scratch, observer)
    return source


def _unpack(archive: Path, snapshot: Path, observer: Observer) -> None:
    observer.progress("Unpacking the source")
    unpacked = snapshot / "unpacked"
    unpacked.mkdir()
    try:
        if zipfile.is_zipfile(archive):
            shutil.unpack_archive(archive, unpacked, "zip")
        else:
            with tarfile.open(archive) as tar:
                _extract_inside(tar, unpacked)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{archive} cannot be unpacked: {str(error).splitlines()[0].rstrip(':')}",
            "Give a whole .tar.gz or .zip of the source.",
        ) from error
    entries = list(unpacked.iterdir())
    root = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    for name, folder in _parts(root, archive.name).items():
        sync_tree(folder, snapshot / name)
    shutil.rmtree(unpacked)


def _extract_inside(tar: tarfile.TarFile, folder: Path) -> None:
    if hasattr(tarfile, "data_filter"):
        tar.extractall(folder, filter="data")
        return
    for member in tar:  # Python before 3.10.12 and 3.11.4
        if not (folder / member.name).resolve().is_relative_to(folder):
            raise tarfile.TarError(f"{member.name} lies outside the archive")
        if member.isfile():
            tar.extract(member, folder)


def _parts(root: Path, label: str) -> dict[str, Path]:
    """The folders that a snapshot keeps of llama.cpp, or of llama-cpp-python around it."""
    if (root / "vendor/llama.cpp/CMakeLists.txt").is_file():
        return {"llama.cpp": root / "vendor/llama.cpp", "llama_cpp": root / "llama_cpp"}
    if (root / "CMakeLists.txt").is_file():
        return {"llama.cpp": root}
    raise InputError(
        f"{label} has no CMakeLists.txt at its top",
        "Give the top folder of llama.cpp, or of llama-cpp-python.",
    )


def _from_folder(root: Path, label: str, origin: str, observer: Observer) -> Source:
    observer.progress("Reading the source")
    parts = _parts(root, label)
    source = Source(label, origin, cache.key([tree_key(folder) for folder in parts.values()]))
    with cache.creating(source.folder, observer) as scratch:
        if scratch:
            for name, folder in parts.items():
                sync_tree(folder, scratch / name)
    return source


def _from_git(url: str, revision: str, observer: Observer) -> Source:
    public = _LOGIN.sub("", url)
    clone = cache.home() / "clones" / cache.key(public)

    def must(*arguments: str) -> str:
        ok, output = git(clone, *arguments)
        if not ok:
            cause = _LOGIN.sub("", telling_line(output, "fatal:", "error:"))
            raise BuildError(
                f"cannot fetch {revision} of {public}: {cause}",
                "Check the address and the revision, written GIT_URL@REV.",
            )
        return output.strip()

    def held() -> bool:
        return git(clone, "cat-file", "-e", f"{revision}^{{commit}}")[0]

    observer.progress(f"Fetching {public}")
    with cache.locked(clone, observer):
        clone.mkdir(exist_ok=True)
        must("init", "--quiet")
        if re.fullmatch(r"[0-9a-f]{7,40}", revision) and held():
            commit = revision
        elif git(clone, "fetch", "--depth=1", url, revision)[0]:
            commit = "FETCH_HEAD"
        else:  # servers do not resolve abbreviated hashes
            everything = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]
            must("fetch", "--depth=2147483647", url, *everything)
            commit = revision
        must("checkout", "--quiet", "--force", "--detach", f"{commit}^{{commit}}")
        must("submodule", "update", "--init", "--depth=1")
        label = f"{public}@{must('rev-parse', 'HEAD')}"
        return _from_folder(clone, label, public, observer)
