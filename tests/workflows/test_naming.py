"""Names of models, against a Hub on loopback."""

import shutil
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub import constants

import gguf_graft as graft
from gguf_graft import assets
from gguf_graft.host import machine
from gguf_graft.recipe.catalog import encode_recipe, recipe_for
from gguf_graft.recipe.schema import Recipe, Serving
from gguf_graft.storage import http, open_model
from gguf_graft.workflows import starting
from gguf_graft.workflows.choices import Ambiguous, Wanted, choose
from gguf_graft.workflows.naming import fetch, url_of
from gguf_graft.workflows.options import Launch
from tests import builders, companions, hub_api, hub_server
from tests.builders import DONOR, TRUNK, sha256
from tests.hub_server import COMMIT

REPO = "hf://owner/tiny"
Q4, TERNARY = "Tiny-Q4_K_M.gguf", "Tiny-PTQ1_0.gguf"


@pytest.fixture
def hub(tmp_path, home, monkeypatch, driver):
    monkeypatch.chdir(tmp_path)
    with hub_api.serving(tmp_path) as running:
        running.repo = running.folder / "tiny"
        running.repo.mkdir()
        for name, path in {Q4: DONOR, TERNARY: TRUNK}.items():
            running.stated[name] = sha256(shutil.copyfile(path, running.repo / name))
        companions.projector(256).write(running.repo / "mmproj-Tiny-F16.gguf")
        yield running


@pytest.fixture
def unplug(hub):
    """Point the Hub's client at a port of ours where nothing listens."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield lambda: patch.setattr(constants, "ENDPOINT", url)


@pytest.fixture
def published(hub, tmp_path, monkeypatch) -> Path:
    """The bonsai-2.5 recipe as the only one, with Sapling's file and shape for the real ones."""
    text = (assets.RECIPES / "bonsai-2.5.toml").read_text()
    recipe = graft.load_recipe("bonsai-2.5")
    real = recipe.inputs["published"]
    for old, new in {
        real.location: f"{REPO}@{COMMIT}/{Q4}",
        recipe.projector: f"{REPO}@{COMMIT}/mmproj-Tiny-F16.gguf",
        real.sha256: sha256(DONOR),
        f"{real.size:_}": str(DONOR.stat().st_size),
        "5120": "256",
        "17408": "768",
        '"prism.hadamard.block_size" = 1024': "",
        "general.sampling.min_p": "general.name",
    }.items():
        text = text.replace(old, new)
    monkeypatch.setattr(assets, "RECIPES", tmp_path)
    (tmp_path / "bonsai-2.5.toml").write_text(text)
    return tmp_path / "bonsai-2.5.toml"


def listed(command) -> dict[str, str]:
    return {model["name"]: model["origin"] for model in command("list", "--json").json["models"]}


def test_what_a_quant_means():
    files = [
        *("B-2.5-PTQ1_0.gguf", "B-2.5-PTQ1_0-mtp.gguf", "B-2.5-mmproj-Q8_0.gguf", "b.q8_0.gguf"),
        *("B-UD-Q4_K_M.gguf", "B-Q4_K_S.gguf", "B-IQ4_XS.gguf", "mtp-B-Q8_0.gguf", "README.md"),
        *("BF16/B-BF16-00002-of-00002.gguf", "BF16/B-BF16-00001-of-00002.gguf"),
    ]

    def chosen(ending: str) -> list[str]:
        return choose(Wanted.parse(REPO + ending), dict.fromkeys(files, 1))

    assert chosen(":ptq1_0") == ["B-2.5-PTQ1_0.gguf"]
    assert chosen(":PTQ1_0-mtp") == chosen(":mtp") == ["B-2.5-PTQ1_0-mtp.gguf"]
    assert chosen(":Q8_0") == ["b.q8_0.gguf"]
    assert chosen(":Q4_K_M") == ["B-UD-Q4_K_M.gguf"]
    assert chosen(":BF16") == chosen("/BF16/") == chosen(f"/{files[-2]}") == sorted(files[-2:])
    with pytest.raises(Ambiguous, match="is 2 models"):
        chosen(":Q4")


def test_every_spelling_is_one_download_and_then_needs_no_hub(hub, command):
    path = command("pull", f"{REPO}:q4_k_m").out.strip()
    assert Path(path).is_relative_to(hub.cache) and sha256(Path(path)) == sha256(DONOR)
    hub.requests.clear()
    for name in (
        *(REPO, f"{REPO}:Q4_K_M", f"{REPO}/{Q4}", f"{REPO}@{COMMIT}:Q4_K_M", "tiny-q4_k_m"),
        *("hf.co/owner/tiny:Q4_K_M", f"https://huggingface.co/owner/tiny/blob/main/{Q4}"),
        f"https://huggingface.co/owner/tiny?show_file_info={Q4}",
    ):
        assert (fetch(name), url_of(name)) == (path, None)
    assert hub.requests == []
    assert listed(command) == {"Tiny-Q4_K_M": f"{REPO}/{Q4}"}

    sent = hub.sent
    assert command("pull", "Tiny-Q4_K_M").out.strip() == path
    assert hub.requests and hub.sent == sent


def test_a_choice_lists_sizes_and_what_fits(hub, command, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: (1 << 30) + 3_000_000)
    done = command("pull", "https://huggingface.co/owner/tiny", "--json")
    assert (done.code, done.json["error"]["kind"]) == (2, "Ambiguous")
    assert [line.split() for line in done.err.splitlines()[1:-1]] == [
        [f"{REPO}:PTQ1_0", "0.00", "GB", "fits"],
        [f"{REPO}:Q4_K_M", "0.01", "GB", "too", "large"],
    ]
    assert f"Did you mean {REPO}:Q4_K_M?" in command("pull", f"{REPO}:Q4_KM").err
    assert hub.sent == 0


def test_reading_by_ranges_downloads_nothing(hub, command, tmp_path):
    assert command("inspect", f"{REPO}:Q4_K_M", "--json").json["quant"] == "Q4_K_M"
    assert command("fit", f"{REPO}:Q4_K_M", "--vram", "12G").code == 0
    assert command("extract", f"{REPO}:Q4_K_M", tmp_path / "head.gguf").code == 0
    assert command("serve", f"{REPO}:Q4_K_M", "--dry-run").refused("not here yet")
    assert (hub.fetched, listed(command)) == ([], {})


def test_causes_come_before_the_download(hub, command, monkeypatch, unplug):
    name, whole = f"{REPO}:Q4_K_M", DONOR.stat().st_size
    with monkeypatch.context() as patch:
        patch.setattr(machine, "usable_memory", lambda: 1 << 20)
        assert command("serve", name).refused("more than the 1 MiB")
    assert hub.sent < whole
    assert command("serve", name, "--host", "0.0.0.0").refused("there is no API key")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert command("pull", name).refused("has no room")
    hub.gated.add("tiny")
    assert command("serve", name).refused("owner/tiny is gated")
    unplug()
    assert command("serve", name).refused("cannot fetch")
    assert (hub.fetched, listed(command)) == ([], {})


def test_offline_a_loose_quant_is_found_too(hub, unplug):
    path = fetch(f"{REPO}:Q4")
    unplug()
    assert fetch(f"{REPO}:Q4") == path


def test_bytes_that_are_not_the_hubs_are_not_kept(hub, command):
    hub.stated[Q4] = "0" * 64
    assert command("pull", f"{REPO}:Q4_K_M").refused("the Hub states")
    assert listed(command) == {}


def test_shards_come_and_go_together(hub, command):
    for index, shard in enumerate(builders.model().split(2), 1):
        shard.write(hub.repo / f"Big-F32-0000{index}-of-00002.gguf")
    first, kept = Path(fetch(f"{REPO}:F32")), Path(fetch(f"{REPO}:PTQ1_0"))
    first.with_name("Big-F32-00002-of-00002.gguf").unlink()
    assert "(in part)" in command("list").out
    size = open_model(fetch(f"{REPO}:F32")).size

    assert "2 pulled models" in command("rm", REPO).err
    assert "Did you mean Big-F32?" in command("rm", "big-f23").err
    assert command("rm", "big-f32", "--json").json["freed"] == size
    assert [path.name for path in hub.cache.glob("*/blobs/*")] == [sha256(kept)]
    assert command("rm", shutil.copy(TRUNK, "mine.gguf")).refused("no pulled model")
    assert Path("mine.gguf").exists()


def test_a_url_resumes_and_is_kept(hub, command, monkeypatch):
    monkeypatch.setattr(http, "ATTEMPTS", 1)
    with hub_server.serving(hub.repo) as site:
        url = site.url(Q4) + "?key=secret"
        open_model(url)
        site.faults.extend([None] * len(site.ranges) + ["drop"])
        assert command("pull", url).refused("dropped")
        site.sent = 0
        done = command("pull", url)
        assert site.sent < DONOR.stat().st_size and "secret" not in done.out + done.err
    assert sha256(Path(fetch(url))) == sha256(DONOR)
    assert listed(command) == {"Tiny-Q4_K_M": "URL"}
    assert command("rm", url).code == 0
    assert listed(command) == {}


def test_a_recipe_is_made_once_and_a_wrong_name_finds_it(hub, command):
    made = Path(command("inspect", "Sapling", "--json").json["files"][0])
    assert sha256(made) == graft.load_recipe("sapling").expected["merged"].sha256
    assert listed(command) == {"sapling": "recipe"}
    made.write_bytes(b"damaged")
    assert command("pull", "sapling").code == 0
    assert command("strip", "sapling", "--verify", "--against", TRUNK).code == 0
    assert command("rm", "sapling").code == 0
    assert not made.parent.exists()

    shutil.copy(TRUNK, "mine.gguf")
    for name, hint in {
        "bonsai2.5": "Did you mean bonsai-2.5",
        "mien.gguf": "Did you mean mine.gguf?",
        "owner/tiny:Q4": "write hf://owner/tiny:Q4",
    }.items():
        assert hint in command("tune", name).err


def test_a_recipe_file_brings_its_settings(hub, command):
    text = (assets.RECIPES / "sapling.toml").read_text().replace("top_k = 20", "top_k = 7")
    Path("own.toml").write_text(text.replace("../models", TRUNK.parent.as_posix()))
    assert "--top-k 7" in command("serve", "own.toml", "--dry-run").out


def test_a_published_recipe_lives_in_the_hubs_cache(hub, published, command):
    assert command("inspect", "bonsai-2.5").code == 0
    assert listed(command) == {}
    path = fetch("bonsai-2.5")
    assert fetch(f"{REPO}:Q4_K_M") == path and list(listed(command)) == ["bonsai-2.5"]
    options = ["--mmproj", "auto", "--no-think", "--dry-run", "--", "--top-p", "0.5"]
    line = command("serve", "bonsai-2.5", *options).out
    assert f"--mmproj {Path(path).with_name('mmproj-Tiny-F16.gguf')} " in line
    assert (
        "--reasoning off --temp 0.7 --top-k 20 --min-p 0.0 --presence-penalty 1.5 --top-p" in line
    )


def test_a_published_file_must_have_the_recipes_hash(hub, published, command):
    published.write_text(published.read_text().replace(sha256(DONOR), "0" * 64))
    done = command("pull", "bonsai-2.5")
    assert done.code == 1 and "but the recipe expects" in done.err
    assert listed(command) == {}


def test_the_two_bonsais_are_told_apart_by_their_keys(tmp_path):
    keys = graft.load_recipe("bonsai-2").match
    keys = {key: ("s" if isinstance(value, str) else "I", value) for key, value in keys.items()}
    for name, more in {"bonsai-2": {}, "bonsai-2.5": {"general.sampling.min_p": ("f", 0)}}.items():
        path = builders.File(keys | more).write(tmp_path / name)
        assert recipe_for(open_model(path).metadata).name == name


def test_a_recipe_is_written_in_the_oldest_format_that_holds_it(tmp_path):
    path, plain = tmp_path / "r.toml", Recipe(1, "r")
    assert b"format_version = 1" in encode_recipe(plain) and b"match" not in encode_recipe(plain)
    path.write_bytes(encode_recipe(replace(plain, serve=Serving(min_p=0.0))))
    assert graft.load_recipe(path).serve.min_p == 0
    path.write_text(path.read_text().replace("format_version = 3", "format_version = 1"))
    with pytest.raises(graft.InputError, match="keys that format 1 lacks"):
        graft.load_recipe(path)


def test_a_build_is_begun_during_the_download_and_finished_after(hub, monkeypatch, tmp_path):
    """A stand-in compiler, which would never end."""
    script = "import os, sys, time; open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(600)"
    mark, events = tmp_path / "compiler", []
    stand_in = [sys.executable, "-c", script, mark]
    monkeypatch.setattr(starting, "python_command", lambda *_: stand_in)

    def is_compiling() -> bool:
        while not (mark.exists() and mark.read_text()):
            time.sleep(0.05)
        return psutil.pid_exists(int(mark.read_text()))

    class Listener(graft.Observer):
        def progress(self, label, done=0, total=None):
            events.extend([("downloading", is_compiling())] if done else [])

    def finish(targets, **_):
        events.append((targets, is_compiling()))

    monkeypatch.setattr(starting, "build_fork", finish)
    starting.pulled_settings(f"{REPO}:Q4_K_M", Launch(), Listener())
    assert (events[0], events[-1]) == (("downloading", True), (("llama-server",), False))
