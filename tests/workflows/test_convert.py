"""`graft convert`, on llama.cpp's real converter. It is slow to start, so few tests run it."""

import codecs
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

import gguf_graft as graft
from gguf_graft.engine import converters
from gguf_graft.engine.sources import fetch_source
from gguf_graft.host.programs import capture
from gguf_graft.storage import open_model
from gguf_graft.storage.scratch import Scratch
from gguf_graft.storage.writer import Target
from gguf_graft.workflows import convert as workflow
from gguf_graft.workflows.converter_input import ConverterInput
from tests import hub_api, smollm2, tiny_checkpoint
from tests.builders import DONOR, TRUNK, listing, sha256, values
from tests.hub_server import COMMIT
from tests.tiny_checkpoint import INDEX, SHARDS, WIDTH, change

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


class Heard(graft.Observer):
    def __init__(self) -> None:
        self.reached = {}

    def progress(self, label, done=0, total=None) -> None:
        self.reached[label] = (done, total)


@pytest.fixture
def hub(tmp_path_factory):
    fetch_source()  # while the real network is still in reach
    with hub_api.serving(tmp_path_factory.mktemp("hub")) as running:
        tiny_checkpoint.write(running.folder / "Tiny-Chat")
        yield running


@pytest.fixture
def folder(tmp_path_factory) -> Path:
    return tiny_checkpoint.write(tmp_path_factory.mktemp("source") / "Tiny-Chat")


def codes(report) -> list[str]:
    return [finding.code for finding in report.findings]


def test_from_the_hub_and_from_its_cache(hub, tmp_path, monkeypatch, capfd):
    served = hub.folder / "Tiny-Chat"
    needed = listing(served)
    (served / "onnx").mkdir()
    for name in [
        "onnx/a.onnx",
        "onnx/config.json",
        "trainer_state.json",
        "a.py",
        "consolidated.safetensors",
    ]:
        (served / name).write_text("{}")
    monkeypatch.setattr(workflow, "choose_build", lambda **_: pytest.fail("it asked for a build"))
    heard = Heard()
    report = graft.convert("hf://owner/Tiny-Chat@v1", tmp_path / "a", type="q8_0", observer=heard)
    assert sorted(hub.fetched) == needed
    assert (report.source, report.name) == (f"hf://owner/Tiny-Chat@{COMMIT}", "Tiny Chat")
    assert (report.tensor_types, report.findings) == ({"Q8_0": 8, "F32": 3}, [])
    assert heard.reached["Converting (%)"] == (100, 100)
    assert heard.reached["Fetching Tiny-Chat (MB)"] == (1, 1)
    assert tuple(capfd.readouterr()) == ("", "")
    assert values(report.output)["general.license"] == "mit"
    source = tiny_checkpoint.weights("model.layers.0.mlp.up_proj.weight", (WIDTH, WIDTH))
    wanted = gguf.quantize(source.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    assert open_model(report.output).tensors["blk.0.ffn_up.weight"].read() == wanted.tobytes()

    # The same bytes from the cache's own folder, even with the text saved on Windows.
    [snapshot] = hub.cache.glob(f"*/snapshots/{COMMIT}")
    for path in (path for path in snapshot.iterdir() if path.suffix != ".safetensors"):
        text = path.read_text().replace("\n", "\r\n")
        path.write_bytes(
            text.encode("utf-16") if path.name == INDEX else codecs.BOM_UTF8 + text.encode()
        )
    assert sha256(graft.convert(snapshot, tmp_path / "b", type="Q8_0").output) == sha256(
        report.output
    )
    assert listing(tmp_path) == ["a", "b"]


def test_offline_the_cache_serves_what_it_has(hub, monkeypatch):
    first = ConverterInput.open("hf://owner/Tiny-Chat", graft.Observer())
    paths = first.fetch(names := [*first.companions(), *first.weights()])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    again = ConverterInput.open("hf://owner/Tiny-Chat", graft.Observer())
    assert (again.label, again.sizes, again.fetch(names)) == (first.label, first.sizes, paths)
    with pytest.raises(graft.InputError, match="not in the Hub's cache"):
        ConverterInput.open("hf://owner/other", graft.Observer())
    assert hub.requests == []


def test_a_type_that_needs_the_quantiser(command, fork, folder, tmp_path):
    out = tmp_path / "моя {модель}.gguf"
    out.write_text("mine")
    run = ("convert", folder / "config.json", out, "--type", "Q4_K", "--server", fork.bin_dir)
    assert command(*run).refused("already exists")
    report = command(*run, "--force", "--json").json
    assert (report["type"], report["size"]) == ("Q4_K_M", out.stat().st_size)
    assert set(report["tensor_types"]) == {"Q4_K", "Q6_K", "F32"}
    assert listing(tmp_path) == [out.name]


def test_a_checkpoints_own_code_is_not_run(command, folder, tmp_path):
    """For this architecture, the converter asks transformers to trust the checkpoint."""
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...\n")
    change(folder / "config.json", architectures=["DreamModel"], model_type="Dream")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    change(folder / "tokenizer_config.json", **own)
    (folder / "tokenizer.json").rename(folder / "own_vocab.json")
    (tmp_path / "out").write_text("mine")
    outcome = command("convert", folder, tmp_path / "out", "--force")
    assert outcome.refused("the converter failed"), outcome.err
    assert "graft never runs" in outcome.err
    assert (listing(tmp_path), (tmp_path / "out").read_text()) == (["out"], "mine")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / SHARDS[1]).unlink(), f"1 of 2 shards are missing, first {SHARDS[1]}"),
        (lambda f: [(f / n).unlink() for n in (INDEX, SHARDS[0])], f"missing, first {SHARDS[0]}"),
        (lambda f: [(f / n).unlink() for n in (INDEX, *SHARDS)], "has no model.safetensors"),
        (lambda f: change(f / INDEX, weight_map={"a": "../a.safetensors"}), "shards are missing"),
        (lambda f: (f / SHARDS[0]).write_text(POINTER), f"{SHARDS[0]} is a Git LFS pointer"),
        (lambda f: (f / "tokenizer.json").write_text(POINTER), "tokenizer.json is a Git LFS"),
        (lambda f: (f / SHARDS[0]).write_bytes((f / SHARDS[0]).read_bytes()[:-1]), "cut short"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not JSON"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda f: change(f / "config.json", architectures=["Odd"]), "the architecture Odd"),
        (shutil.rmtree, "there is no"),
    ],
)
def test_a_bad_folder_is_told_by_its_cause(command, folder, tmp_path, damage, cause):
    damage(folder)
    outcome = command("convert", folder, tmp_path / "out")
    assert outcome.refused(cause), outcome.err
    assert listing(tmp_path) == []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("hf://owner/absent", "the Hub has no repository owner/absent"),
        ("hf://owner/Tiny-Chat@v2", "has no revision v2"),
        ("hf://owner/Tiny-Chat/absent", "the Hub has no hf://owner/Tiny-Chat/absent"),
        ("hf://owner/gated", "owner/gated is gated"),
        ("hf://owner/odd", "the architecture Odd"),
        ("hf://owner/ggufs", f"as in hf://owner/ggufs@{COMMIT}/a.gguf"),
        ("hf://owner", "is not a repository"),
        ("owner/Tiny-Chat", "write hf://owner/Tiny-Chat"),
    ],
)
def test_a_bad_address_is_told_before_any_weights_are_fetched(
    command, hub, tmp_path, source, words
):
    tiny_checkpoint.write(hub.folder / "gated")
    hub.gated.add("gated")
    change(tiny_checkpoint.write(hub.folder / "odd") / "config.json", architectures=["Odd"])
    (hub.folder / "ggufs").mkdir()
    (hub.folder / "ggufs/a.gguf").touch()
    outcome = command("convert", source, tmp_path / "out")
    assert (outcome.code, words in outcome.err) == (2, True), outcome.err
    assert not {*SHARDS} & {*hub.fetched}


def test_what_is_refused_before_any_work(command, folder, tmp_path, monkeypatch):
    out, before = tmp_path / "out", sha256(folder / SHARDS[0])
    unknown = command("convert", folder, out, "--type", "Q7")
    assert unknown.refused("there is no type 'Q7'")
    assert "PTQ1_0" in unknown.err
    assert command("convert", folder, out, "--type", "IQ2_XS").refused("importance matrix")
    assert command("convert", DONOR, out).refused("is a GGUF already")
    assert command("convert", folder, folder / SHARDS[0], "--force").refused("one of the inputs")
    assert sha256(folder / SHARDS[0]) == before
    own = shutil.copyfile(DONOR, folder / "own.gguf")
    stray = shutil.copyfile(folder / SHARDS[0], folder / "adapter_model.safetensors")
    assert command("convert", stray, out).refused("is not among the weights")
    assert command("convert", own, own, "--type", "F16", "--force").refused("one of the inputs")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_200_000))
    # F16 would fit, but not with what is then made of it.
    assert command("convert", folder, out, "--type", "Q4_0").refused("bytes free")
    assert command("convert", DONOR, out, "--type", "Q4_0").refused("bytes free")
    monkeypatch.setitem(sys.modules, "torch", None)
    outcome = command("convert", folder, out)
    assert outcome.refused("needs torch, which is not installed")
    assert "-m pip install" in outcome.err
    assert listing(tmp_path) == []


def test_a_gguf_needs_no_pytorch_and_requantising_says_so(fork, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    heard = Heard()
    wide = graft.convert(DONOR, tmp_path / "wide", type="F16", build=fork, observer=heard)
    assert codes(wide) == ["requantized"]
    assert heard.reached["Quantising (tensors)"] == (len(open_model(DONOR).tensors),) * 2
    assert codes(graft.convert(wide.output, tmp_path / "a", type="Q8_0", build=fork)) == []
    ternary = graft.convert(wide.output, tmp_path / "b", type="PTQ1_0", build=fork)
    assert ("PTQ1_0" in ternary.tensor_types, codes(ternary)[0]) == (True, "ternary-type")
    assert "repack-is-exact" in codes(
        graft.convert(TRUNK, tmp_path / "c", type="PQ2_0", build=fork)
    )


def test_any_shard_of_a_gguf_anywhere_gives_the_same_file(fork, site, tmp_path):
    split = [fork.bin_dir / "llama-gguf-split", "--split-max-tensors", "40", DONOR]
    subprocess.run([*split, site.folder / "m"], check=True, capture_output=True)
    *_, last = shards = sorted(site.folder.glob("m-*"))
    assert len(shards) > 1

    def made(source) -> str:
        return sha256(
            graft.convert(source, tmp_path / "out", type="Q8_0", build=fork, force=True).output
        )

    assert made(site.url(last.name)) == made(last) == made(DONOR)
    with hub_api.serving(tmp_path) as other:
        (other.folder / "ggufs").symlink_to(site.folder)
        assert made(f"hf://owner/ggufs/{last.name}") == made(DONOR)
        assert sorted(other.fetched) == [shard.name for shard in shards]


def test_a_failed_or_interrupted_quantiser_leaves_nothing(command, fork, damaged_donor, tmp_path):
    class Impatient(graft.Observer):
        def progress(self, label, done=0, total=None):
            raise KeyboardInterrupt

    damaged = damaged_donor("blk.2.ffn_up.weight", lambda data: b"\xff" * len(data))
    outcome = command(
        "convert", damaged, tmp_path / "out", "--type", "Q8_0", "--server", fork.bin_dir
    )
    assert outcome.refused("blk.2.ffn_up.weight"), outcome.err
    with pytest.raises(KeyboardInterrupt):
        graft.convert(DONOR, tmp_path / "out", type="Q8_0", build=fork, observer=Impatient())
    assert listing(tmp_path) == [damaged.name]


def test_what_a_killed_run_left_is_cleared(tmp_path):
    target = Target.of(tmp_path / "out", [], force=False)
    places = Scratch(target)
    places.folder.mkdir(parents=True)
    for path in (places.draft, places.folder / "wide.gguf"):
        path.write_text("left")
    with Scratch(target) as scratch:
        assert (scratch.draft.exists(), listing(scratch.folder)) == (False, [])
    assert listing(tmp_path) == []


def test_the_types_are_the_programs_own(fork):
    usage = capture([fork.bin_dir / "llama-quantize", "--help"])[1]
    known = {*converters.TYPES, *converters.ALIASES, *converters.NEED_IMATRIX}
    assert set(re.findall(r"(?m)^ *\d+  or  (\w+)", usage)) == known
    assert all(converters.size_as(kind, 1 << 20) > 1 << 17 for kind in converters.TYPES)
    script = (fetch_source().tree / "convert_hf_to_gguf.py").read_text("utf-8")
    written = re.findall(r'"(\w+)": gguf.LlamaFileType.(?!GUESSED)', script)
    assert tuple(map(str.upper, written)) == converters.CONVERTER_TYPES


@smollm2.needed
def test_smollm2_as_the_manual_converts_it(command, tmp_path):
    out = tmp_path / "smol.gguf"
    report = command("convert", f"hf://{smollm2.REPOSITORY}", out, "--type", "Q8_0", "--json").json
    assert (report["name"], report["tensor_types"]) == (
        "SmolLM2 135M Instruct",
        {"Q8_0": 211, "F32": 61},
    )
    assert graft.inspect(out).parameters == smollm2.PARAMETERS
