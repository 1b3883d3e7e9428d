import shutil

import pytest
from huggingface_hub import constants

import gguf_graft as graft
from gguf_graft.storage import open_model
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.hub import HubFile, parse_address
from tests import builders
from tests.hub_server import COMMIT

ADDRESS = "hf://owner/repo/donor.gguf"


@pytest.mark.parametrize(
    ("address", "rest"),
    [
        ("hf://o/r/m.gguf", ("m.gguf",)),
        ("hf://o/r@v1.0/Q4/m 1.gguf", ("Q4/m 1.gguf", "v1.0")),
        ("hf://o/r@refs/pr/3/m.gguf", ("m.gguf", "refs/pr/3")),
        ("hf://datasets/o/r/m.gguf", ("m.gguf", "main", "dataset")),
        ("https://huggingface.co/o/r/blob/main/m.gguf", ("m.gguf",)),
        (
            "https://huggingface.co/o/r/resolve/dev/a/m%201.gguf?download=true",
            ("a/m 1.gguf", "dev"),
        ),
        ("https://hf.co/o/r/blob/refs%2Fpr%2F3/m.gguf#top", ("m.gguf", "refs/pr/3")),
        ("huggingface.co/o/r/raw/main/m.gguf", ("m.gguf",)),
        ("https://huggingface.co/o/r?show_file_info=Q4%2Fm.gguf", ("Q4/m.gguf",)),
        ("https://huggingface.co/o/r/tree/dev/Q4?show_file_info=Q4/m.gguf", ("Q4/m.gguf", "dev")),
    ],
)
def test_addresses_as_people_paste_them(address, rest):
    assert parse_address(address) == HubFile("o/r", *rest)


@pytest.mark.parametrize(
    "address", ["hf://o/r", "hf://o/r/", "https://hf.co/o/r/tree/main", "hf://o/r/../m"]
)
def test_an_address_must_name_a_file(address):
    with pytest.raises(graft.InputError, match="does not name a file"):
        parse_address(address)


def test_a_host_that_only_starts_like_the_hub_is_not_it():
    assert parse_address("https://huggingface.co.example/o/r/blob/main/m.gguf") is None


def test_other_schemes_are_refused(command):
    assert command("inspect", "s3://bucket/m.gguf").refused("s3:// addresses are not supported")


def test_the_token_goes_to_the_hub_only_and_the_commit_is_pinned(site):
    site.token = "hf_test"
    assert graft.inspect(ADDRESS).files == [ADDRESS]
    first, *later = (path for path, _ in site.hub_requests)
    assert first == "/owner/repo/resolve/main/donor.gguf"
    assert set(later) == {f"/owner/repo/resolve/{COMMIT}/donor.gguf"}
    graft.inspect(site.url("donor.gguf"))
    assert {headers["Authorization"] for _, headers in site.file_requests} == {None}


def test_a_page_link_is_fetched_as_its_file(site):
    assert graft.inspect(f"{site.hub}/owner/repo/blob/main/trunk.gguf").name == "Sapling trunk"


def test_a_gated_repository_says_how_to_log_in(site, command):
    site.token = "hf_another"
    outcome = command("inspect", ADDRESS)
    assert outcome.refused("401")
    assert "hf auth login" in outcome.err
    assert "hf_test" not in outcome.err


def cache(tmp_path, source, name, commit=COMMIT):
    repo = tmp_path / "hub-cache" / "models--owner--repo"
    path = repo / "snapshots" / commit / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (repo / "refs").mkdir(exist_ok=True)
    (repo / "refs" / "main").write_text(commit)
    return shutil.copyfile(source, path)


def test_the_cache_is_used_if_it_has_the_current_commit(site, tmp_path, command):
    cached = cache(tmp_path, builders.DONOR, "donor.gguf")
    assert open_model(f"hf://owner/repo@{COMMIT}/donor.gguf").sources[0].path == cached
    assert not site.hub_requests
    assert open_model(ADDRESS).sources[0].path == cached
    assert len(site.hub_requests) == 1
    assert command("edit", ADDRESS, cached, "--force").refused("is one of the inputs")


@pytest.mark.filterwarnings("ignore:.*trying again")
def test_a_stale_cache_is_used_only_without_the_hub(site, tmp_path, monkeypatch):
    cache(tmp_path, builders.TRUNK, "donor.gguf", "0" * 40)
    assert graft.inspect(ADDRESS).name == "Sapling donor"
    site.faults += [503] * 8
    assert graft.inspect(ADDRESS).name == "Sapling trunk"
    site.hub_requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert graft.inspect(ADDRESS).name == "Sapling trunk"
    with pytest.raises(graft.InputError, match="not in the Hub's cache"):
        graft.inspect("hf://owner/repo/trunk.gguf")
    assert not site.hub_requests


def test_shards_come_from_one_commit_whether_cached_or_not(site, tmp_path):
    (site.folder / "Q4").mkdir()
    paths = builders.model().write_split(site.folder / "Q4" / "m", 2, 2)
    cache(tmp_path, paths[1], f"Q4/{paths[1].name}")
    model = open_model(f"hf://owner/repo/Q4/{paths[1].name}")
    assert [source.remote for source in model.sources] == [True, False, True]
    assert all(COMMIT in path for path, _ in site.hub_requests[1:])


def test_a_link_to_a_files_details_keeps_the_file():
    folder, name = Folder.split("https://huggingface.co/owner/repo?show_file_info=q/x.gguf")
    assert (folder.place, name) == ("hf://owner/repo/q", "x.gguf")
