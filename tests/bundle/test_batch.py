"""A bundle for Windows, as far as it can be checked without running it."""

import shutil
from pathlib import Path

import pytest

import gguf_graft as graft
from gguf_graft.bundle.batch import batch_launcher
from gguf_graft.bundle.quants import Quant
from gguf_graft.errors import InputError
from tests.builders import DONOR

SAMPLES = Path(__file__).parents[1] / "samples/publishing"


def script(*words: str) -> str:
    settings = graft.serve_settings(DONOR, server_args=words)
    return batch_launcher(settings, [Quant("Q4", DONOR, None)]).decode()


def test_arguments_stay_text():
    assert script("--alias", "a&b %PATH% ^").count('"--alias" "a&b %%PATH%% ^" %*\r\n') == 2


@pytest.mark.parametrize("word", ['a" & calc "', "two\nlines", "имя", "folder\\"])
def test_what_a_batch_file_cannot_hold_is_refused(word):
    with pytest.raises(InputError, match="cannot be written into"):
        script("--alias", word)


def test_the_frozen_record(tmp_path):
    shutil.copyfile(SAMPLES / "validation-v3.json", tmp_path / "validation.json")
    (tmp_path / "SHA256SUMS").write_text(f"{'0' * 64}  README.md\n")
    report = graft.audit(tmp_path)
    lacking = {finding.subject for finding in report.findings if finding.code == "no-checksum"}
    assert report.bundle == "full"
    assert {"serve.cmd", "bin/llama-server.exe"} <= lacking and "serve.sh" not in lacking
