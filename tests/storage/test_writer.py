import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import gguf_graft as graft
from gguf_graft.storage.source import LocalSource
from tests import builders
from tests.builders import DONOR, TRUNK, listing, sha256

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def old(tmp_path) -> Path:
    path = tmp_path / "out.gguf"
    path.write_bytes(b"old")
    return path


def untouched(old: Path) -> bool:
    return old.read_bytes() == b"old" and listing(old.parent) == [old.name]


def test_an_existing_output_needs_force(old, command):
    assert command("extract", DONOR, old).refused("already exists")
    assert untouched(old)
    assert command("extract", DONOR, old, "--force").code == 0
    assert graft.inspect(old).kind == "head"
    assert listing(old.parent) == [old.name]


@pytest.mark.parametrize("alias", [None, os.link, os.symlink])
def test_an_input_is_never_the_output(tmp_path, command, alias):
    merged = graft.merge(TRUNK, DONOR, tmp_path / "merged.gguf").output
    before, out = sha256(merged), tmp_path / "alias.gguf" if alias else merged
    if alias:
        alias(merged, out)
    for arguments in (
        ("extract", merged, out),
        ("merge", merged, DONOR, out, "--replace"),
        ("merge", TRUNK, merged, out),
        ("strip", merged, out),
        ("strip", DONOR, out, "--against", merged),
        ("edit", merged, out),
        ("edit", TRUNK, out, "--set-file", f"a={merged}"),
        ("repack", merged, out, "--to", "Q2_0"),
    ):
        assert command(*arguments, "--force").refused("is one of the inputs")
    assert sha256(merged) == sha256(out) == before


def test_shards_from_a_shell_glob_are_refused(tmp_path, command):
    shards = builders.model(head=1).write_split(tmp_path / "m", 3, 3)
    before = [sha256(path) for path in shards]
    assert command("merge", *shards, "--force", "--replace").refused("is one of the inputs")
    assert command("extract", *shards[:2], "--force").refused("is one of the inputs")
    assert command("extract", *shards, "--force").refused("extra argument")
    assert [sha256(path) for path in shards] == before


def test_unusable_outputs(tmp_path, command):
    assert command("extract", DONOR, tmp_path, "--force").refused("not a regular file")
    assert command("extract", DONOR, tmp_path / "absent" / "h.gguf").refused("is not a folder")
    assert command("extract", DONOR, "hf://o/r/h.gguf").refused("must be a local file")
    assert command("extract", DONOR, tmp_path / ("n" * 300)).refused("cannot write")
    assert command("extract", DONOR, tmp_path / ("n" * 250)).code == 0


# Stops itself halfway through the output, as a user or the system might.
STOPPED = """
import os, sys, contextlib
from gguf_graft.cli import main, output
def stop(done, total):
    if done > total // 2:
        os.kill(os.getpid(), {number})
output.progress = lambda *_, **__: contextlib.nullcontext(stop)
main.main()
"""


def merge_in_child(script: str, out: Path):
    command = [sys.executable, "-c", script, "merge", TRUNK, DONOR, out, "--force"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(old, number):
    # A shell's background job ignores SIGINT, and its children inherit that.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    result = merge_in_child(prelude + STOPPED.format(number=int(number)), old)
    assert (result.returncode, result.stderr) == (130, "error: interrupted\n")
    assert untouched(old)


@posix_only
def test_a_kill_leaves_the_old_output_and_the_next_run_tidies_up(old):
    assert merge_in_child(STOPPED.format(number=9), old).returncode == -9
    assert old.read_bytes() == b"old"
    assert len(listing(old.parent)) == 2
    graft.merge(TRUNK, DONOR, old, force=True)
    assert listing(old.parent) == [old.name]
    assert graft.strip(old, verify=True).verified


@posix_only
def test_a_write_that_fails_midway_leaves_nothing(old):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (10**6, 10**6))"
    result = merge_in_child(f"{limit}; from gguf_graft.cli.main import main; main()", old)
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: cannot write {old}: File too large\nhint: ")
    assert untouched(old)


def test_a_failed_sync_is_not_published(old, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(graft.OutputError, match="No space left"):
        graft.extract(DONOR, old, force=True)
    assert untouched(old)


def test_space_is_checked_first(old, monkeypatch):
    usage = shutil.disk_usage(old.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for dry_run in (True, False):
        with pytest.raises(graft.OutputError, match="has 1,000 bytes free"):
            graft.merge(TRUNK, DONOR, old, force=True, dry_run=dry_run)
    assert untouched(old)


def test_a_second_writer_is_turned_away(tmp_path):
    out, refusals = tmp_path / "out.gguf", []

    def rival(done, total):
        with pytest.raises(graft.OutputError, match="another graft is writing") as refusal:
            graft.edit(DONOR, out)
        refusals.append(refusal)

    graft.edit(TRUNK, out, progress=rival)
    assert refusals
    assert sha256(out) == sha256(TRUNK)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    out = tmp_path / "out.gguf"
    with pytest.raises(graft.OutputError, match="already exists"):
        graft.edit(TRUNK, out, progress=lambda *_: out.write_bytes(b"old"))
    assert untouched(out)


def test_an_input_that_changes_midway_is_refused(tmp_path):
    model = shutil.copyfile(DONOR, tmp_path / "in.gguf")
    with pytest.raises(graft.InputError, match="changed while it was being read"):
        graft.edit(model, tmp_path / "out.gguf", progress=lambda *_: os.utime(model, (1, 1)))
    assert listing(tmp_path) == ["in.gguf"]


def test_merge_reads_the_trunks_tensors_once(tmp_path, monkeypatch):
    read, stream = Counter(), LocalSource.stream

    def counting(self, start, size):
        read[self.path] += size
        return stream(self, start, size)

    monkeypatch.setattr(LocalSource, "stream", counting)
    assert graft.merge(TRUNK, DONOR, tmp_path / "out.gguf").trunk_sha256 == [sha256(TRUNK)]
    assert 1 <= read[TRUNK] / TRUNK.stat().st_size < 1.2  # only the header is read twice
