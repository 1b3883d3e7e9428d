import codecs
import math
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import pytest

import gguf_graft as graft
from gguf_graft.host import cache
from gguf_graft.recipe.catalog import encode_recipe, load_recipe
from gguf_graft.recipe.schema import Fetch, Fingerprint, RecipeInput
from gguf_graft.storage import http, open_model
from gguf_graft.workflows.recipe import RecipeRun
from gguf_graft.workflows.steps import JOURNAL, Journal
from tests.builders import DONOR, TRUNK, TRUNKS, listing, opt_in, sha256, values
from tools.sapling import export
from tools.sapling.shapes import BONSAI_2

SAMPLES = Path(__file__).parents[1] / "samples/publishing"
PUBLISHED = load_recipe(SAMPLES.parent / "serving/recipe-v1.toml").expected
HEAD, MERGED = "sapling-head.gguf", "sapling-merged.gguf"


def fingerprint(path: Path) -> Fingerprint:
    return Fingerprint(path.stat().st_size, cache.sha256_of(path))


def on_hub(site, name: str, inputs: dict[str, Path], expected) -> Path:
    """A shipped recipe's own steps, on other files, which `site` serves."""
    located = {}
    for key, path in inputs.items():
        (site.folder / path.name).symlink_to(path)
        address = f"hf://owner/repo@v1/{path.name}"
        located[key] = RecipeInput(**vars(fingerprint(path)), location=address)
    file = site.folder.parent / "recipe.toml"
    file.write_bytes(encode_recipe(replace(load_recipe(name), inputs=located, expected=expected)))
    return file


@pytest.fixture
def lean(site) -> Path:
    pins = {"merged": PUBLISHED["lean_merged"]}
    return on_hub(site, "bonsai-2", {"trunk": TRUNK, "donor": DONOR}, pins)


@pytest.fixture
def text(command) -> str:
    """Sapling's recipe, as a user would start their own."""
    shown = command("recipe", "show", "sapling", "--toml").out
    return shown.replace("../models", TRUNK.parent.as_posix())


def skipped(outcome) -> dict[str, bool]:
    assert outcome.code == 0, outcome.err
    return {step["name"]: step["skipped"] for step in outcome.json["steps"]}


def test_list_and_show(command):
    names = [row["name"] for row in command("recipe", "list", "--json").json["recipes"]]
    assert names == ["bonsai-2", "bonsai-2-fat", "bonsai-2.5", "sapling", "smollm2"]
    shown = command("recipe", "show", "Bonsai-2").out
    assert "@65f27a86966957c534ea6ad12149286e01ca7cc0/" in shown
    assert "1e33c571a5ce7a9a3e42474d66192923d5a6d77da7fb3a22986dc809522b5685" in shown
    assert command("recipe", "show", "bonsai").refused("cannot read bonsai")


def test_a_second_run_does_only_what_is_missing(command, tmp_path):
    def run(*more):
        return command("recipe", "run", "sapling", tmp_path / "out", "--json", *more)

    assert run("--dry-run").json["space"] == 776_800 + 2_568_320
    assert listing(tmp_path) == []
    assert skipped(run()) == {"head": False, "merged": False, "verify": False}
    merged = tmp_path / "out" / MERGED
    assert fingerprint(merged) == PUBLISHED["lean_merged"]
    assert skipped(run()) == {"head": True, "merged": True, "verify": True}
    (tmp_path / "out" / HEAD).unlink()
    assert skipped(run()) == {"merged": True, "verify": True}

    damaged = merged.read_bytes()[:-4] + b"mine"
    merged.write_bytes(damaged)
    assert run().refused("is not what the recipe makes")
    assert merged.read_bytes() == damaged
    assert skipped(run("--force")) == {"head": False, "merged": False, "verify": False}


@pytest.mark.parametrize(("name", "kind"), [("bonsai-2", "lean"), ("bonsai-2-fat", "fat")])
def test_the_bonsai_steps_write_what_the_published_scripts_do(command, site, tmp_path, name, kind):
    pins = {step: PUBLISHED[f"{kind}_{step}"] for step in load_recipe(name).expected}
    recipe = on_hub(site, name, {"trunk": TRUNK, "donor": DONOR}, pins)
    outcome = command("recipe", "run", recipe, tmp_path / "out", "--json")
    assert fingerprint(Path(outcome.json["model"])) == pins["merged"]
    assert site.sent < TRUNK.stat().st_size + DONOR.stat().st_size // 2
    assert all(re.search("/resolve/(v1|c0ffee)", path) for path, _ in site.hub_requests)
    site.hub_requests.clear()
    assert all(skipped(command("recipe", "run", recipe, tmp_path / "out", "--json")).values())
    assert site.hub_requests == []


def sparse_27b(path: Path, kind: str, head: bool) -> Path:
    """Bonsai 2's tensors at full size. Each starts with its own name, and the rest is a hole."""
    with mock.patch.object(gguf.GGUFWriter, "write_tensor_data"):
        export.write(path, "Sparse", BONSAI_2, kind, head, lambda *_: None)
    end = path.stat().st_size
    with path.open("r+b") as file:
        for name, dims in BONSAI_2.tensors(head).items():
            end += -end % 32
            file.seek(end)
            file.write(f"{kind} {name}".encode())
            end += export.stored_type(name, dims, BONSAI_2, kind).size_of(math.prod(dims))
        file.truncate(end + -end % 32)
    return path


@opt_in("GRAFT_TEST_LARGE", "writes up to 10 GB")
@pytest.mark.parametrize(("name", "tensors"), [("bonsai-2", 866), ("bonsai-2-fat", 867)])
def test_the_bonsai_steps_at_full_size(command, site, tmp_path, name, tensors):
    trunk = sparse_27b(tmp_path / "27b-trunk.gguf", "PTQ1_0", head=False)
    donor = sparse_27b(tmp_path / "27b-donor.gguf", "Q8_0", head=True)
    made = {"head": tmp_path / "head.gguf", "merged": tmp_path / "merged.gguf"}
    graft.extract(donor, made["head"], embed_tokens=tensors == 867, reference_layout=True)
    graft.merge(trunk, made["head"], made["merged"], reference_layout=True)
    pins = {step: fingerprint(made[step]) for step in load_recipe(name).expected}
    needed = trunk.stat().st_size + made["head"].stat().st_size
    for path in made.values():
        path.unlink()
    recipe = on_hub(site, name, {"trunk": trunk, "donor": donor}, pins)
    try:
        outcome = command("recipe", "run", recipe, tmp_path / "out", "--json")
        assert outcome.json["steps"][-1]["name"] == "verify"
        model = open_model(outcome.json["model"])
        assert len(model.tensors) == tensors
        assert needed <= site.sent < needed * 1.01
        print(f"{name}: fetched {site.sent:,} bytes; the donor has {donor.stat().st_size:,}")
    finally:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)


def test_a_broken_download_resumes(command, site, tmp_path):
    large = tmp_path / "large.gguf"
    large.write_bytes(os.urandom(8 << 20))
    path = on_hub(site, "bonsai-2", {"trunk": large, "donor": DONOR}, {})
    steps = {"copy": Fetch("fetch", "trunk", "copy.gguf")}
    path.write_bytes(encode_recipe(replace(load_recipe(path), steps=steps)))
    site.faults += [None, None, "drop", *[503] * http.ATTEMPTS]
    assert command("recipe", "run", path, tmp_path / "out").refused("503")
    site.faults.clear()
    site.sent = 0
    assert command("recipe", "run", path, tmp_path / "out").code == 0
    assert sha256(tmp_path / "out/copy.gguf") == sha256(large)
    assert site.sent < 6 << 20


@pytest.mark.parametrize("pinned", [True, False], ids=["a step", "a whole input"])
def test_what_was_stopped_while_it_was_hashed_is_not_fetched_again(
    site, lean, tmp_path, monkeypatch, pinned
):
    def measure(path, real=cache.sha256_of):
        if path.name.startswith(name) and path.suffix == ".unverified" and not stopped:
            stopped.append(path.stat().st_size)
            raise KeyboardInterrupt
        return real(path)

    if not pinned:
        lean.write_bytes(encode_recipe(replace(load_recipe(lean), expected={})))
    name, stopped = RecipeRun(lean).model.name if pinned else TRUNK.name, []
    monkeypatch.setattr(cache, "sha256_of", measure)
    with pytest.raises(KeyboardInterrupt):
        graft.run_recipe(lean, tmp_path / "out")
    left = RecipeRun(lean, tmp_path / "out").space
    assert left <= RecipeRun(lean, tmp_path / "other").space - stopped[0]
    site.ranges.clear()
    assert fingerprint(graft.run_recipe(lean, tmp_path / "out").model) == PUBLISHED["lean_merged"]
    assert sum(end - start for file, start, end in site.ranges if file == TRUNK.name) < 100_000


def test_disk_space_is_checked_before_any_request(command, site, lean, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_568_319))
    assert command("recipe", "run", lean, tmp_path / "out").refused("needs 2,568,320")
    assert (site.hub_requests, (tmp_path / "out").exists()) == ([], False)


def test_a_changed_input_is_caught(command, site, lean, tmp_path, damaged_donor):
    def cause() -> str:
        outcome = command("recipe", "run", lean, tmp_path / "out")
        assert outcome.code == 1
        assert not list(tmp_path.glob("out/*.gguf"))
        return outcome.err

    other = damaged_donor("blk.4.ffn_up.weight", lambda data: data[::-1])
    served = site.folder / DONOR.name
    served.unlink()
    served.symlink_to(other)
    site.stated[DONOR.name] = sha256(other)
    assert f"has sha256 {sha256(other)}" in cause()
    assert not (tmp_path / "out").exists()
    site.stated.clear()  # then only the output's hash can tell
    assert f"expects {PUBLISHED['lean_merged'].sha256}" in cause()
    other.write_bytes(other.read_bytes() + b"\0")
    assert "has 5,408,481 bytes" in cause()


def test_an_own_copy_is_checked_and_spares_its_download(command, site, lean, tmp_path):
    run = ("recipe", "run", lean, tmp_path / "out", "--input")
    assert command(*run, f"trunk={TRUNKS['Q2_0']}").code == 1
    assert command(*run, f"branch={TRUNK}").refused("no input called 'branch'")
    assert command(*run, f"donor={site.folder / 'donor.gguf'}").refused("must be called")
    assert command(*run, f"trunk={TRUNK}").code == 0
    assert not any("trunk" in path for path, _ in site.hub_requests)


def test_without_an_expected_hash_inputs_are_fetched_whole(command, site, tmp_path):
    recipe = on_hub(site, "bonsai-2", {"trunk": TRUNK, "donor": DONOR}, {})
    outcome = command("recipe", "run", recipe, tmp_path / "out")
    assert "expects no hash" in outcome.out
    [donor] = tmp_path.glob(f"out/*/{DONOR.name}")
    assert sha256(donor) == sha256(DONOR)
    [pin] = re.findall(r'(?m)^  "merged" = .*', outcome.out)
    recipe.write_text(f"{recipe.read_text()}\n[expected]\n{pin}\n")
    assert load_recipe(recipe).expected == {"merged": PUBLISHED["lean_merged"]}


def test_the_frozen_recipe_with_every_action_and_its_journal(command, tmp_path):
    inputs = ["--input", f"trunk={TRUNK}", "--input", f"donor={DONOR}"]
    run = ["recipe", "run", SAMPLES / "recipe-steps-v1.toml", tmp_path, *inputs, "--json"]
    assert list(skipped(command(*run))) == ["copy", "head", "merged", "verify", "wide", "named"]
    found = values(tmp_path / "named.gguf")
    assert (found["general.name"], found["general.file_type"]) == ("Named", 141)
    shutil.copyfile(SAMPLES / "steps-v1.json", tmp_path / JOURNAL)
    assert len(Journal.read(tmp_path).done) == 6
    assert set(skipped(command(*run)).values()) == {True}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: re.sub(r"(?m)^(\[.*\]|\w+ =)", lambda m: m[0].upper(), text).encode(),
    ],
)
def test_a_recipe_as_people_save_it(tmp_path, text, save):
    (tmp_path / "a.toml").write_text(text)
    (tmp_path / "b.toml").write_bytes(save(text))
    assert load_recipe(tmp_path / "b.toml") == load_recipe(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (f'"{HEAD}"', '"../head.gguf"', "only in its own folder (at line 27)"),
        (f'"{HEAD}"', '"/head.gguf"', "only in its own folder"),
        (f'"{HEAD}"', "'..\\head.gguf'", "only in its own folder"),
        (f'"{HEAD}"', '"start.sh"', "does not end in .gguf"),
        ('name = "sapling"', 'name = "../up"', "only in its own folder (at line 3)"),
        ('action = "extract"', 'action = "run"', "'run'"),
        ("top_k = 20", 'args = ["--log-file", "x"]', "serve.args: unknown key (at line 52)"),
        ('head = "head"', 'head = "hed"', "'hed' is no input and no earlier file"),
        ("merged = {", "merge = {", "no step of that name"),
        (f'"{HEAD}"', f'"{MERGED}"', "an earlier step writes"),
        ("size = 1_792_000", "size = 1,792,000", "line 14"),
        ("format_version = 1", "format_version = 99", "newer format"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(command, tmp_path, text, old, new, cause):
    assert old in text
    (tmp_path / "r.toml").write_text(text.replace(old, new))
    outcome = command("recipe", "run", tmp_path / "r.toml", tmp_path / "out")
    assert outcome.refused(cause), outcome.err
    assert listing(tmp_path) == ["r.toml"]


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_it_does_not_write_through_a_link(command, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "mine").write_text("mine")
    for name in (HEAD, f"{MERGED}.unverified", JOURNAL):
        (tmp_path / "out" / name).symlink_to(tmp_path / "mine")
    assert command("recipe", "run", "sapling", tmp_path / "out", "--force").code == 0
    assert (tmp_path / "mine").read_text() == "mine"
