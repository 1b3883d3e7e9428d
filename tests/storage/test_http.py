import os
import shutil
import subprocess
import sys
import time

import pytest

import gguf_graft as graft
from gguf_graft.storage import http, open_model
from gguf_graft.storage.source import TransferError
from tests import builders
from tests.builders import DONOR, TRUNK, listing, sha256

HEADER = open_model(DONOR).shards[0].header_size
OVERSHOOT = 2 * HEADER + 50_000  # header reads double, and the head's norms are read twice


@pytest.fixture
def local_head(tmp_path):
    shutil.copyfile(DONOR, tmp_path / "donor.gguf")
    return graft.extract(tmp_path / "donor.gguf", tmp_path / "local.gguf").output


def test_extract_fetches_only_the_head(site, tmp_path, local_head):
    report = graft.extract(site.url("donor.gguf"), tmp_path / "head.gguf")
    assert sha256(report.output) == sha256(local_head)
    assert site.sent < report.size + OVERSHOOT < DONOR.stat().st_size / 3


def test_merge_fetches_the_trunk_once(site, tmp_path):
    report = graft.merge(site.url("trunk.gguf"), site.url("donor.gguf"), tmp_path / "out.gguf")
    assert report.trunk_sha256 == [sha256(TRUNK)]
    assert report.plan.download_size < site.sent < report.plan.size + OVERSHOOT
    assert graft.strip(report.output, against=site.url("trunk.gguf")).verified


def test_inspect_dry_run_and_diff_fetch_no_more_than_they_need(site):
    donor = site.url("donor.gguf")
    assert graft.inspect(donor).head.state == "present"
    assert graft.merge(TRUNK, donor, dry_run=True).compatible
    assert graft.diff(donor, TRUNK, headers_only=True).different
    assert graft.diff(donor, DONOR, only=["*.enorm.*"]).equal_tensors == 1
    assert site.sent < 4 * OVERSHOOT
    site.sent = 0
    assert not graft.diff(DONOR, donor).different
    assert site.sent < DONOR.stat().st_size + OVERSHOOT


def test_a_large_header_is_overshot_by_little(site):
    file = builders.model(keys={"x": ("s", ["x" * 1000] * 17_000)})
    file.tensors["large"] = ((20 << 20,), builders.I8, bytes(20 << 20))
    site.etags = False  # spares the server hashing it for each request
    file.write(site.folder / "large.gguf")
    open_model(site.url("large.gguf"))
    assert site.sent <= len(file.header()) + (4 << 20)


@pytest.mark.parametrize("quant", [None, "Q8_0"])
def test_a_table_that_several_blocks_share_is_fetched_once(site, tmp_path, quant):
    donor = builders.model(head=3, arch="step35", width=2048, tokens=200)
    path = donor.write(site.folder / "three.gguf")
    local = graft.extract(path, tmp_path / "local.gguf", quant=quant)
    remote = graft.extract(site.url("three.gguf"), tmp_path / "remote.gguf", quant=quant)
    assert sha256(remote.output) == sha256(local.output)
    assert site.sent < 1.3 * len(donor.tensors["token_embd.weight"][2])


def test_shards_are_found_beside_the_one_given(site, tmp_path):
    paths = builders.model(head=1).write_split(site.folder / "my model", 3, 5)
    local = graft.extract(paths[0], tmp_path / "local.gguf")
    remote = graft.extract(site.url(paths[2].name) + "?download=true", tmp_path / "remote.gguf")
    assert sha256(remote.output) == sha256(local.output)
    paths[1].unlink()
    with pytest.raises(graft.InputError, match=r"00002-of-00003.*404"):
        graft.inspect(site.url(paths[0].name))


def test_survives_rate_limits_stalls_and_drops(site, tmp_path, local_head, pauses, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT", 0.5)
    site.faults += [429, 503, "hang-up", "drop", "stall", *["drop", 500] * 5]
    graft.extract(site.url("donor.gguf"), tmp_path / "head.gguf")
    assert sha256(tmp_path / "head.gguf") == sha256(local_head)
    assert pauses[0] == 1  # as Retry-After asked


def test_a_dropped_connection_resumes_where_it_broke(site):
    source = http.HttpSource(site.url("donor.gguf"))
    site.sent = 0
    site.faults += ["drop"] * 12  # more than ATTEMPTS, but each one gains bytes
    assert source.read(1_000_000, 2_000_000) == DONOR.read_bytes()[1_000_000:3_000_000]
    assert site.sent == 2_000_000


@pytest.mark.filterwarnings("ignore:.*trying again")
def test_gives_up_on_a_server_that_keeps_failing(site, pauses):
    site.faults += [503] * 20
    with pytest.raises(TransferError, match="503"):
        graft.inspect(site.url("donor.gguf"))
    assert len(site.file_requests) == http.ATTEMPTS
    assert pauses == sorted(set(pauses))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ignore-range", "ignores range requests"),
        ("gzip", "ignores range requests"),
        ("wrong-range", "the server sent 'bytes"),
        ("html", "is an HTML page"),
        (403, "403"),
    ],
)
@pytest.mark.parametrize("after", [0, 2])
def test_refuses_a_wrong_answer(site, tmp_path, command, fault, cause, after):
    site.faults += [None] * after + [fault]
    assert command("extract", site.url("donor.gguf"), tmp_path / "head.gguf").refused(cause)
    assert listing(tmp_path) == ["served"]


@pytest.mark.parametrize(("etags", "tail"), [(True, b"!"), (False, b"longer")])
def test_refuses_a_file_that_changes_midway(site, tmp_path, etags, tail):
    def change(done, total):
        (site.folder / "donor.gguf").write_bytes(DONOR.read_bytes()[:-1] + tail)

    site.etags = etags
    with pytest.raises(graft.InputError, match="changed on the server"):
        graft.extract(site.url("donor.gguf"), tmp_path / "head.gguf", progress=change)
    assert listing(tmp_path) == ["served"]


def test_messages_hold_no_password_or_signature(site, command):
    address = site.url("absent.gguf").replace("//", "//me:secret@") + "?sig=secret"
    outcome = command("inspect", address)
    assert outcome.refused("absent.gguf")
    assert "secret" not in outcome.err


def interrupt_at(share):
    def progress(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    return progress


def test_merge_resumes_after_a_kill(site, tmp_path):
    trunk = builders.model()
    trunk.tensors["large"] = ((8 << 20,), builders.I8, os.urandom(8 << 20))
    path = trunk.write(site.folder / "large.gguf")
    donor, out = builders.model(head=1).write(tmp_path / "donor.gguf"), tmp_path / "out.gguf"
    site.faults += [None, "stall"]
    arguments = ["merge", site.url("large.gguf"), donor, out]
    with subprocess.Popen([sys.executable, "-m", "gguf_graft", *arguments]) as process:
        try:
            assert site.stalled.wait(60)
            for _ in range(600):
                marks = [
                    int(file.read_text().split()[1]) for file in tmp_path.glob(".*/checkpoint")
                ]
                if max(marks, default=0) > 4e6:
                    break
                time.sleep(0.05)
        finally:
            process.kill()
    assert not out.exists()
    site.sent = 0
    assert graft.merge(*arguments[1:]).trunk_sha256 == [sha256(path)]
    assert site.sent < 4.5e6
    assert sha256(out) == sha256(graft.merge(path, donor, tmp_path / "local.gguf").output)
    assert not list(tmp_path.glob(".*"))


def test_a_conversion_resumes_after_ctrl_c(site, tmp_path):
    out = tmp_path / "out.gguf"
    with pytest.raises(KeyboardInterrupt):
        graft.repack(site.url("trunk.gguf"), out, to="Q2_0", progress=interrupt_at(0.6))
    (checkpoint,) = tmp_path.glob(".*/checkpoint")
    fingerprint, size = checkpoint.read_text().split()
    checkpoint.write_text(f"{fingerprint} {int(size) - 2001}")  # inside a block
    site.sent = 0
    graft.repack(site.url("trunk.gguf"), out, to="Q2_0")
    assert sha256(out) == sha256(builders.TRUNKS["Q2_0"])
    assert site.sent < 0.55 * TRUNK.stat().st_size


def test_a_resumed_strip_is_still_verified(site, tmp_path):
    graft.merge(TRUNK, DONOR, site.folder / "merged.gguf")
    arguments = site.url("merged.gguf"), tmp_path / "out.gguf"
    with pytest.raises(KeyboardInterrupt):
        graft.strip(*arguments, verify=True, progress=interrupt_at(0.5))
    assert (
        graft.strip(*arguments, verify=True).files[0].sha256
        == sha256(TRUNK)
        == sha256(arguments[1])
    )


@pytest.mark.parametrize("etags", [True, False])
def test_never_resumes_from_another_version_of_the_file(site, tmp_path, etags):
    site.etags, out = etags, tmp_path / "out.gguf"
    with pytest.raises(KeyboardInterrupt):
        graft.edit(site.url("donor.gguf"), out, progress=interrupt_at(0.8))
    changed = bytearray(DONOR.read_bytes())
    changed[1_000_000] ^= 1
    (site.folder / "donor.gguf").write_bytes(changed)
    graft.edit(site.url("donor.gguf"), out)
    assert out.read_bytes() == changed


def test_diff_resumes(site, tmp_path):
    donor, journals = site.url("donor.gguf"), tmp_path / "journals"
    whole = graft.diff(donor, TRUNK)
    with pytest.raises(KeyboardInterrupt):
        graft.diff(donor, TRUNK, resume_dir=journals, progress=interrupt_at(0.9))
    site.file_requests.clear()
    assert graft.diff(donor, TRUNK, resume_dir=journals) == whole
    assert len(site.file_requests) < 10
    assert not listing(journals)
