"""Surgery needs nothing that only Linux or POSIX has."""

import subprocess
import sys

from tests.builders import DONOR, TRUNK, sha256

WITHOUT_POSIX = """
import os, signal, sys
for name in (
    "pread pwrite preadv sendfile splice copy_file_range posix_fallocate posix_fadvise fdatasync "
    "fchmod fchown fork getuid link symlink sched_getaffinity O_DIRECT O_DIRECTORY O_TMPFILE"
).split():
    vars(os).pop(name, None)
del signal.SIGKILL, signal.SIGPIPE, signal.SIGHUP
import shutil
shutil._USE_CP_SENDFILE = False
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
from gguf_graft.cli.main import run
trunk, donor = sys.argv[1:]
for command in (
    ["extract", donor, "head.gguf"],
    ["merge", trunk, "head.gguf", "merged.gguf"],
    ["strip", "merged.gguf", "back.gguf", "--verify"],
):
    assert run(command) == 0, command
"""


def test_a_graft_and_its_strip_without_posix_calls(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_POSIX, TRUNK, DONOR], cwd=tmp_path, check=True)
    assert sha256(tmp_path / "back.gguf") == sha256(TRUNK)
