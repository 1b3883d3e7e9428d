import json
import shutil
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from gguf_graft import assets
from gguf_graft.engine import builds, fork
from gguf_graft.engine.builds import Manifest
from gguf_graft.engine.patches import patched_key, read_series
from gguf_graft.engine.sources import read_pin
from gguf_graft.errors import BuildError
from gguf_graft.host import machine
from gguf_graft.progress import Observer


def series(folder: Path, body: str, *, was: str = "return 1;") -> Path:
    """A folder whose one patch gives `answer` this body."""
    folder.mkdir(exist_ok=True)
    (folder / "0001-answer.patch").write_text(
        "--- a/lib/answer.c\n+++ b/lib/answer.c\n@@ -1 +1 @@\n"
        f"-int answer(void) {{ {was} }}\n+int answer(void) {{ {body} }}\n"
    )
    return folder


def answer(program: Path | str) -> str:
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout


def objects(home: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in home.glob("work/*/build/**/*.c.o")}


@pytest.fixture
def build(command, project):
    return lambda *options: command("build-fork", "--cpu", "--json", "--source", project, *options)


def test_a_changed_patch_recompiles_only_what_it_touches(build, home, tmp_path):
    first = build("--patches", series(tmp_path / "p", "return 2;")).json
    before = objects(home)
    second = build("--patches", series(tmp_path / "p", "return 3;")).json

    assert len(before) == 3
    assert [name for name, time in objects(home).items() if time != before[name]] == ["answer.c.o"]
    assert (answer(first["server"]), answer(second["server"])) == ("2", "3")
    assert "return 2;" in Path(first["source_dir"], "lib/answer.c").read_text()

    shutil.rmtree(home / "work")
    assert build("--patches", series(tmp_path / "p", "return 2;")).json == first
    assert not (home / "work").exists()


def test_progress_counts_the_work_that_is_left_and_not_its_steps(project, home, tmp_path):
    def shares(body):
        seen, observer = [], Observer()
        observer.progress = lambda label, done=0, total=None: seen.append((label, done, total))
        patches = series(tmp_path / "p", body)
        fork.build_fork(cpu=True, source=str(project), patches=patches, jobs=1, observer=observer)
        return [done for label, done, total in seen if label.startswith("Compiling") and total]

    first, resumed = shares("return 2;"), shares("return 3;")
    assert first == sorted(first) and first[-1] == resumed[-1] == 100
    assert resumed[0] > 2 * 100 / len(resumed)  # one object, and then only links


def test_a_build_runs_after_a_move_with_the_cache_gone(build, home, tmp_path):
    moved = Path(build("--stock").json["bin_dir"]).rename(tmp_path / "moved")
    shutil.rmtree(home)
    assert {answer(moved / name) for name in fork.TARGETS} == {"1"}
    assert builds.open_build(moved) == builds.open_build(moved / "llama-server")
    assert builds.open_build(moved).label.startswith("custom ")


def test_patches_apply_when_the_cache_lies_inside_a_repository(build, tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    patches = series(tmp_path / "p", "int added(void); return added();")
    assert build("--patches", patches).refused("undefined reference to `added'")

    (patches / "0002-add.patch").write_text(
        "diff --git a/lib/added.c b/lib/added.c\nnew file mode 100644\n"
        "--- /dev/null\n+++ b/lib/added.c\n@@ -0,0 +1 @@\n+int added(void) { return 7; }\n"
    )
    assert answer(build("--patches", patches).json["server"]) == "7"


def test_a_patch_that_does_not_apply_is_named(build, project, home, tmp_path):
    result = build("--patches", series(tmp_path / "p", "return 2;", was="return 9;"))
    assert result.refused("0001-answer.patch does not apply")
    assert "lib/answer.c" in result.err
    assert not (home / "builds").exists()
    assert "return 1;" in (project / "lib/answer.c").read_text()


def test_a_killed_compiler_is_explained_and_a_rerun_resumes(build, home, tmp_path, monkeypatch):
    short = tmp_path / "short-of-memory"
    short.touch()
    compiler = tmp_path / "cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in */other.c) [ -e {short} ] && exit 137;; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))

    result = build("--stock", "--jobs", 4)
    assert result.refused("lack of memory")
    assert "--jobs 2" in result.err
    assert builds.cached_builds() == []

    done = objects(home)
    short.unlink()
    assert answer(build("--stock").json["server"]) == "1"
    assert done
    assert done.items() < objects(home).items()


def test_further_targets_join_the_build_and_are_never_stale(build, tmp_path):
    patches = series(tmp_path / "p", "return 2;")
    folder = Path(build("--patches", patches).json["bin_dir"])
    assert not (folder / "test-extra").exists()
    assert build("--patches", patches, "--target", "test-extra").json["bin_dir"] == str(folder)
    assert answer(folder / "test-extra") == "2"

    later = Path(build("--patches", series(patches, "return 3;")).json["bin_dir"])
    assert not (later / "test-extra").exists()
    typo = build("--patches", patches, "--target", "test-extar")
    assert typo.refused("no cmake target")
    assert "Did you mean test-extra" in typo.err


def test_the_server_can_come_first_and_the_tools_later(build):
    folder = Path(build("--stock", "--only-server").json["bin_dir"])
    assert [path.name for path in folder.glob("llama-*")] == ["llama-server"]
    assert build("--stock").json["bin_dir"] == str(folder)
    assert answer(folder / "llama-quantize") == "1"


def test_a_folder_is_rebuilt_when_it_changes(build, project, home):
    (project / "lib/answer.c").write_text("int answer(void) { return oops; }\n")
    assert build("--stock").refused("lib/answer.c:1")
    (project / "lib/answer.c").write_text("int answer(void) { return 5; }\n")
    assert answer(build("--stock").json["server"]) == "5"
    assert len([*home.glob("work/*/build")]) == 1


def test_a_missing_compiler_is_named(build, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build("--stock").refused("no C++ compiler")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cpu", "--cuda-arch", "86"], "exclude each other"),
        (["--stock", "--patches", "."], "exclude each other"),
        (["--cuda-arch", "3060"], "not a CUDA architecture"),
        (["--cpu", "--jobs", "0"], "0 jobs"),
        (["--cpu", "--source", "no-such-thing"], "not an archive, a folder or a git URL"),
        (["--cpu", "--patches", "no-such-folder"], "not a folder"),
    ],
)
def test_bad_options(command, home, options, cause):
    assert command("build-fork", *options).refused(cause)


def test_without_a_card_the_default_is_the_cpu_and_says_so(command, project, monkeypatch):
    monkeypatch.setattr(machine, "card_architectures", tuple)
    result = command("build-fork", "--stock", "--source", project, "--json")
    assert "for the CPU" in result.err
    assert result.json["build"]["cuda_architectures"] == []
    with pytest.raises(BuildError, match="no card"):
        fork.choose_target("native")


def test_the_cached_build_that_suits_the_card_is_chosen(fork_manifest, home, monkeypatch):
    def cache(name: str, **changes) -> None:
        folder = home / "builds" / name
        folder.mkdir(parents=True)
        (folder / "llama-server").touch(0o755)
        fields = asdict(replace(fork_manifest, **changes))
        (folder / builds.MANIFEST).write_text(json.dumps({"format_version": 1, **fields}))

    def chosen(*cards: str) -> str:
        monkeypatch.setattr(machine, "card_architectures", lambda: cards)
        return fork.find_build().bin_dir.name

    cache("cpu")
    cache("ampere", cuda_architectures=["86"])
    cache("older-patches", cuda_architectures=["75"], source_key="0" * 12)
    cache("another-processor", cuda_architectures=["75"], processor_key="0" * 12)
    assert [chosen(), chosen("75"), chosen("86"), chosen("90")] == ["cpu", "cpu", *["ampere"] * 2]
    assert fork.find_build(stock=True) is None


@pytest.fixture
def fork_manifest():
    key = patched_key(read_pin().key, read_series(assets.PATCHES))
    return builds.Manifest("pin", key, ["a.patch"], [], ["llama-server"], [], None, None)


def test_only_grafts_own_series_makes_grafts_fork(build, fork, tmp_path):
    made = Manifest(**build("--patches", series(tmp_path / "p", "return 2;")).json["build"])
    assert replace(made, source=fork.manifest.source).kind == "custom"
    assert fork.manifest.kind == "patched"


def test_a_series_may_bring_whole_files_but_not_replace_any(build, tmp_path):
    patches = series(tmp_path / "p", "int added(void); return added();")
    (patches / "files/lib").mkdir(parents=True)
    for value in (4, 5):
        (patches / "files/lib/added.c").write_text(f"int added(void) {{ return {value}; }}\n")
        assert answer(build("--patches", patches).json["server"]) == str(value)
    (patches / "files/main.c").touch()
    assert build("--patches", patches).refused("files/main.c would replace a file")
