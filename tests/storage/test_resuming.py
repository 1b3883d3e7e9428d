"""Passing faults are retried, and fetched bytes outlive whatever ends a run."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import gguf_graft as graft
from gguf_graft.storage import http, repository
from gguf_graft.storage.hub import HubFile
from gguf_graft.storage.source import TransferError
from tests import hub_api
from tests.builders import DONOR, listing, sha256

pytestmark = pytest.mark.filterwarnings("ignore:.*trying again")

ADDRESS, SIZE = "hf://owner/repo/donor.gguf", DONOR.stat().st_size
LIMITED = {"RateLimit": '"resolvers";r=0;t=47'}


def halfway(action):
    """A progress callback that does this once."""
    waiting = [action]
    return lambda done, total: waiting.pop()() if waiting and done > total / 2 else None


def raising(error):
    def action():
        raise error

    return halfway(action)


def break_then(site, *faults):
    """Drop the one large request of a copy halfway, and answer the next ones with `faults`."""
    queued = []

    def progress(done, total):
        if not queued:
            queued.append(site.faults.extend(["drop", *faults]))

    return progress


def resumes(site, address, out) -> bool:
    site.faults.clear()
    site.sent = 0
    graft.edit(address, out, force=True)
    tidy = listing(out.parent) == [out.name, "served"]
    return tidy and sha256(out) == sha256(DONOR) and site.sent < 0.6 * SIZE


def test_every_5xx_is_retried(site, tmp_path):
    site.faults += [501, 507, 520, 522, 524, 599]
    assert sha256(graft.edit(ADDRESS, tmp_path / "out").output) == sha256(DONOR)


def test_a_lapsed_link_is_renewed(site, tmp_path, pauses):
    def lapse():
        site.lapsed = len(site.hub_requests) + 1

    graft.edit(ADDRESS, tmp_path / "out", progress=break_then(site, lapse))
    assert sha256(tmp_path / "out") == sha256(DONOR)
    assert len(pauses) == 3 and site.sent < 1.1 * SIZE  # the drop, and two refusals


def test_the_hubs_own_refusal_is_not_retried(site, command, pauses):
    site.hub_faults.append((403, {}))
    assert command("inspect", ADDRESS).refused("403")
    assert pauses == []


def test_a_rate_limit_is_waited_out(site, command, pauses):
    site.hub_faults += [(429, LIMITED), (503, LIMITED), (429, {"RateLimit": "nonsense"})]
    with pytest.warns(UserWarning, match="429; trying again in 47 s"):
        graft.inspect(ADDRESS)
    assert pauses == [47, 0.5, 1]
    site.hub_faults.append((429, {"RateLimit": '"api";r=0;t=4000'}))
    assert "Wait 4000 s" in command("inspect", ADDRESS).err


@pytest.mark.parametrize("fault", [403, 404, 522, "html", "ignore-range", "wrong-range"])
def test_bytes_outlive_a_refusal(site, tmp_path, fault):
    with pytest.raises(graft.InputError):
        graft.edit(ADDRESS, tmp_path / "out", progress=break_then(site, *[fault] * http.ATTEMPTS))
    assert resumes(site, ADDRESS, tmp_path / "out")


def test_a_users_own_signed_link_resumes_under_a_new_one(site, tmp_path):
    link = site.url("donor.gguf") + "?sig="
    with pytest.raises(graft.InputError) as refusal:
        graft.edit(f"{link}1", tmp_path / "out", progress=break_then(site, 403))
    assert "expired" in refusal.value.hint
    assert resumes(site, f"{link}2", tmp_path / "out")


@pytest.mark.parametrize("error", [MemoryError, BrokenPipeError, SystemExit])
def test_bytes_outlive_any_exception(site, tmp_path, error):
    with pytest.raises((error, graft.OutputError)):
        graft.edit(ADDRESS, tmp_path / "out", progress=raising(error))
    assert resumes(site, ADDRESS, tmp_path / "out")


def test_bytes_outlive_a_failed_write_and_then_a_lack_of_space(site, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(done, total):  # only while it writes, since pytest has files of its own
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE * 3 // 4, before[1]))

    try:
        with pytest.raises(graft.OutputError, match="File too large"):
            graft.edit(ADDRESS, tmp_path / "out", progress=limit)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    with monkeypatch.context() as patch, pytest.raises(graft.OutputError, match="0 bytes free"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        graft.edit(ADDRESS, tmp_path / "out")
    assert resumes(site, ADDRESS, tmp_path / "out")


def test_bytes_outlive_a_file_that_takes_the_outputs_name(site, tmp_path):
    with pytest.raises(graft.OutputError, match="already exists"):
        graft.edit(ADDRESS, tmp_path / "out", progress=halfway((tmp_path / "out").touch))
    assert resumes(site, ADDRESS, tmp_path / "out")


def test_bytes_of_a_file_that_has_changed_are_dropped(site, tmp_path):
    def change():
        (site.folder / "donor.gguf").write_bytes(DONOR.read_bytes()[:-1] + b"!")

    with pytest.raises(graft.InputError, match="changed on the server") as refusal:
        graft.edit(ADDRESS, tmp_path / "out", progress=break_then(site, change))
    assert (refusal.value.kind, listing(tmp_path)) == ("InputError", ["served"])


@contextmanager
def repository_with_a_shard(place: Path):
    with hub_api.serving(place) as hub:
        (hub.folder / "repo").mkdir()
        (shard := hub.folder / "repo/shard").write_bytes(os.urandom(2 << 20))
        hub.stated["shard"] = sha256(shard)
        yield hub, {HubFile("owner/repo", "shard"): 2 << 20}


def test_a_download_into_the_hubs_cache_resumes(tmp_path):
    with repository_with_a_shard(tmp_path) as (hub, wanted):
        with pytest.raises(KeyboardInterrupt):
            repository.download(wanted, raising(KeyboardInterrupt))
        hub.sent = 0
        [path] = repository.download(wanted, lambda *_: None)
        assert 0 < hub.sent < 1.1 * (1 << 20) and hub.fetched == []
        assert [file.in_cache() for file in wanted] == [path]
        assert [sha256(path)] == listing(path.resolve().parent) == [hub.stated["shard"]]


def test_wrong_bytes_never_reach_the_hubs_cache(tmp_path):
    with repository_with_a_shard(tmp_path) as (hub, wanted):
        hub.stated["shard"] = "0" * 64
        with pytest.raises(graft.InputError, match="the Hub states 0000"):
            repository.download(wanted, lambda *_: None)
        assert list(hub.cache.glob("*/blobs/*")) == []


def test_the_hubs_listings_and_small_files_are_retried_too(tmp_path, pauses):
    with repository_with_a_shard(tmp_path) as (hub, _):
        (hub.folder / "repo/config.json").write_text("{}")
        hub.faults = {("GET", "main"): [(429, b"", LIMITED)], ("GET", "config.json"): [(522,)]}
        file, sizes = repository.list_beside(HubFile("owner/repo", "config.json"))
        assert (sizes["config.json"], file.in_cache().read_text()) == (2, "{}")
        assert pauses == [47, 0.25]
        hub.faults = {("GET", "main"): [(522,)] * http.ATTEMPTS}
        with pytest.raises(TransferError, match="522"):
            repository.list_beside(HubFile("owner/repo", "shard"))
