import os
import subprocess
import sys

import pytest

from gguf_graft.storage.assembly import assembling
from gguf_graft.storage.temporary import MARK, scratch_folder
from gguf_graft.storage.writer import write_bytes
from tests.builders import listing

DIES = """
import os, sys, pathlib
from gguf_graft.storage.assembly import assembling
from gguf_graft.storage.scratch import Scratch
from gguf_graft.storage.writer import Target
place = pathlib.Path(sys.argv[1])
with assembling(place / "a", lambda: None) as bundle, Scratch(Target(place / "b", [], False)) as s:
    bundle.add("weights", b"packed")
    s.draft.write_bytes(b"converted")
    os._exit(9)
"""


def test_the_next_run_clears_what_a_dead_one_left(tmp_path):
    assert subprocess.run([sys.executable, "-c", DIES, tmp_path]).returncode == 9
    assert len(listing(tmp_path)) == 2
    with assembling(tmp_path / "other", lambda: None):
        assert len(listing(tmp_path)) == 1  # before it needs the room
    assert listing(tmp_path) == ["other"]


def test_a_folder_in_use_is_left_alone(tmp_path):
    with scratch_folder("job", tmp_path) as first:
        (first / "work").touch()
        with scratch_folder("job", tmp_path):
            write_bytes(tmp_path / "out", b"")
        assert listing(first) == ["work"]
    assert listing(tmp_path) == ["out"]


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_nothing_of_the_users_is_cleared(tmp_path):
    for name in (".graft-job-mine.partial/lock", "fidelity-notes/lock", f"kept/{MARK}"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    (tmp_path / "link.partial").symlink_to(tmp_path / "kept")
    (tmp_path / "kept/notes").touch()
    before = sorted(tmp_path.rglob("*"))
    with scratch_folder("job", tmp_path) as scratch:
        (scratch.parent / "link").symlink_to(tmp_path / "kept")
    assert sorted(tmp_path.rglob("*")) == before
