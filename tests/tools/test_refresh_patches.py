import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools/refresh_patches.py"


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    def call(*arguments: str) -> subprocess.CompletedProcess:
        command = [sys.executable, TOOL, *arguments, "--patches", "series"]
        return subprocess.run(command, capture_output=True, text=True)

    return call


def commit(tree: str, subject: str, text: str) -> None:
    Path(tree, "CMakeLists.txt").write_text(text)
    git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@graft.invalid"]
    subprocess.run([*git, "add", "."], check=True)
    subprocess.run([*git, "commit", "--quiet", "--message", subject], check=True)


def series() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in Path("series").glob("*.patch")}


def test_a_tree_and_its_series_turn_into_each_other(tool):
    subprocess.run(["git", "init", "--quiet", "first"], check=True)
    commit("first", "base", "a\n")
    assert tool("export", "first").returncode == 2
    subprocess.run(["git", "-C", "first", "tag", "upstream"], check=True)
    commit("first", "add b", "a\nb\n")
    Path("series").mkdir()
    Path("series/0009-dropped.patch").touch()
    Path("series/upstream.toml").touch()
    assert tool("export", "first").returncode == 0
    written = series()
    assert list(written) == ["0001-add-b.patch"]
    assert Path("series/upstream.toml").exists()

    Path("source").mkdir()
    Path("source/CMakeLists.txt").write_text("a\n")
    assert tool("checkout", "second", "--source", "source").returncode == 0
    assert Path("second/CMakeLists.txt").read_text() == "a\nb\n"
    assert tool("export", "second", "--check").returncode == 0
    assert "not empty" in tool("checkout", "second", "--source", "source").stderr

    commit("second", "add c", "a\nb\nc\n")
    assert tool("export", "second", "--check").returncode == 1
    assert series() == written
    assert tool("export", "second").stdout == "wrote 0002-add-c.patch\n"

    Path("second/src").mkdir()
    Path("second/src/ours.c").write_bytes(b"int ours;\r\n")
    commit("second", "only ours", "a\nb\nc\n")
    assert tool("export", "second").stdout == "wrote files/src/ours.c\n"
    assert tool("checkout", "again", "--source", "source").returncode == 0
    assert Path("again/src/ours.c").read_bytes() == b"int ours;\r\n"
    assert tool("export", "again", "--check").returncode == 0

    Path("again/src/ours.c").rename("again/ours.c")
    commit("again", "move ours", "a\nb\nc\n")
    assert tool("export", "again").stdout == "wrote files/ours.c\nremoved files/src/ours.c\n"

    Path("source/CMakeLists.txt").write_text("z\n")
    assert "0001 add b" in tool("checkout", "third", "--source", "source").stderr
    assert tool("export", "third").returncode == 2
    assert len(series()) == 2
