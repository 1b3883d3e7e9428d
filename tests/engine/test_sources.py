import io
import shutil
import subprocess
import tarfile

import pytest

from gguf_graft.engine import sources
from gguf_graft.engine.sources import Pin, fetch_source
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache


def tarball(path, files: dict[str, str]):
    with tarfile.open(path, "w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return path


@pytest.fixture
def index(tmp_path, home, monkeypatch):
    """pip's settings point at a folder with one source archive, and the pin at that archive."""
    files = {
        "PKG-INFO": "Metadata-Version: 2.1\nName: tiny_bindings\nVersion: 1.0\n",
        "pyproject.toml": '[build-system]\nrequires = ["not-on-this-index"]\n'
        'build-backend = "scikit_build_core.build"\n',
        "setup.py": "raise SystemExit('the build ran')\n",
        "llama_cpp/__init__.py": "",
        "vendor/llama.cpp/CMakeLists.txt": "",
        "vendor/llama.cpp/.git": "gitdir: nowhere",
    }
    folder = tmp_path / "index"
    folder.mkdir()
    archive = folder / "tiny_bindings-1.0.tar.gz"
    tarball(archive, {f"tiny_bindings-1.0/{name}": text for name, text in files.items()})
    pin = Pin("tiny-bindings", "1.0", cache.sha256_of(archive))
    monkeypatch.setattr(sources, "read_pin", lambda: pin)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return archive


def test_the_pin_comes_through_pips_settings_once_and_unbuilt(index):
    source = fetch_source()
    assert [path.name for path in source.tree.iterdir()] == ["CMakeLists.txt"]
    assert (source.bindings / "__init__.py").is_file()
    assert fetch_source(str(index)) == source
    index.unlink()
    assert fetch_source() == source


def test_an_archive_with_another_hash_is_refused(index, home):
    index.write_bytes(index.read_bytes() + b"\0")
    with pytest.raises(BuildError, match="sha256 is not the pinned"):
        fetch_source()
    assert not [path for path in (home / "sources").iterdir() if path.is_dir()]


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_archives(project, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "source", kind, tmp_path, "tiny")
    assert (fetch_source(archive).tree / "main.c").read_text() == (project / "main.c").read_text()


def test_unusable_archives(project, tmp_path):
    whole = tarball(tmp_path / "whole.tgz", {"CMakeLists.txt": "", "data": str(7**4000)})
    (tmp_path / "cut.tgz").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "page.tgz").write_text("<html>Not found</html>")
    tarball(tmp_path / "escapes.tgz", {"../../outside": ""})
    for name in ("cut.tgz", "page.tgz", "escapes.tgz"):
        with pytest.raises(InputError, match="cannot be unpacked"):
            fetch_source(str(tmp_path / name))
    with pytest.raises(InputError, match="no CMakeLists"):
        fetch_source(str(tarball(tmp_path / "other.tgz", {"README": ""})))


def test_a_folders_build_output_is_not_source(project):
    before = fetch_source(str(project))
    (project / "build").mkdir()
    (project / "build/CMakeCache.txt").touch()
    assert fetch_source(str(project)) == before


def test_git_revisions(project):
    def git(*arguments: str) -> str:
        identity = ["-c", "user.name=test", "-c", "user.email=test@graft.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=project, text=True)

    def commit(text: str) -> str:
        (project / "main.c").write_text(text)
        git("add", ".")
        git("commit", "--quiet", "--message", text)
        return git("rev-parse", "HEAD").strip()

    def fetched(suffix: str) -> str:
        return (fetch_source(project.as_uri() + suffix).tree / "main.c").read_text()

    git("init", "--quiet")
    first, second = commit("one"), commit("two")
    git("tag", "--annotate", "--message", "release", "release/2")
    commit("three")

    assert fetched("") == "three"
    assert fetched("@release/2") == "two"
    assert fetched(f"@{first[:8]}") == "one"
    commit("four")
    assert fetched("") == "four"
    with pytest.raises(BuildError, match="cannot fetch nonesuch"):
        fetched("@nonesuch")
    shutil.rmtree(project)
    assert fetched(f"@{second}") == "two"


@pytest.mark.parametrize(
    ("where", "url", "revision"),
    [
        ("https://git.invalid/a/b.git@v1", "https://git.invalid/a/b.git", "v1"),
        ("https://me:secret@git.invalid/a/b", "https://me:secret@git.invalid/a/b", "HEAD"),
        ("git@git.invalid:a/b.git", "git@git.invalid:a/b.git", "HEAD"),
        ("git@git.invalid:a/b.git@fix/mtp", "git@git.invalid:a/b.git", "fix/mtp"),
    ],
)
def test_the_at_of_a_login_is_not_a_revision(monkeypatch, where, url, revision):
    monkeypatch.setattr(sources, "_from_git", lambda url, revision, _: (url, revision))
    assert fetch_source(where) == (url, revision)
