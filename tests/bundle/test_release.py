"""A bundle of several quants, its copy for stock llama.cpp, and its card."""

import json
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import gguf_graft as graft
from gguf_graft.bundle import about
from gguf_graft.bundle.stock_copy import add_stock_copies
from gguf_graft.cli.main import run
from gguf_graft.host.jobs import run_in_child
from gguf_graft.measure.bindings.library import library_failure
from gguf_graft.progress import SILENT
from gguf_graft.recipe.catalog import load_recipe
from gguf_graft.results.files import make_result
from gguf_graft.results.subject import model_files
from gguf_graft.storage import open_model
from gguf_graft.storage.assembly import Assembly
from gguf_graft.surgery.provenance import TRAINING
from tests import builders
from tests.builders import DONOR, TRUNK, TRUNKS, codes, listing, sha256
from tests.bundle.test_bundle import SAMPLES, resum, short_graft
from tools.tiny_models import FAMILIES, headless

ROOT = Path(__file__).parents[2]
FAST, SLOW, COPY = "m-PTQ1_0-MTP.gguf", "m-PQ2_0-MTP.gguf", "m-Q2_0-MTP-stock.gguf"


def probed(model: Path, path: Path, speedup: float, simulated: bool = False) -> Path:
    """The frozen report of a probe, as if it had found this speed-up on `model`."""
    data = json.loads((SAMPLES.parent / "serving/probe-report-v1.json").read_text())
    data["prompts"] = [prompt | {"speedup": speedup} for prompt in data["prompts"]]
    subject = graft.Subject(model_files(model, "model"))
    data["simulated"] = simulated
    graft.save_result(make_result("probe", subject, data=data, passed=True), path)
    return path


def row(card: str, section: str, name: str) -> list[str]:
    lines = card.partition(f"## {section}\n")[2].splitlines()
    return next(line for line in lines if name in line).strip("| ").split(" | ")[1:]


@pytest.fixture(scope="module")
def release(fork, tmp_path_factory) -> Path:
    home = tmp_path_factory.mktemp("release")
    fast = graft.merge(TRUNKS["PTQ1_0"], DONOR, home / FAST).output
    slow = graft.merge(TRUNKS["PQ2_0"], DONOR, home / SLOW).output
    probed(fast, home / "fast.json", 1.5)
    probed(fast, home / "simulated.json", 0.5, simulated=True)
    probed(slow, home / "slow.json", 0.8)
    options = ["--results", home, "--stock-copy", "--cpu", "--head-license-id", "MIT"]
    words = ["pack", fast, slow, home / "out", *options, "--", "--alias", "mine"]
    assert run(list(map(str, words))) == 0
    return home / "out"


def test_the_launcher_picks_a_quant_and_drafts_unless_that_was_slower(release, tmp_path):
    for name in ("serve.sh", FAST, SLOW):
        shutil.copyfile(release / name, tmp_path / name)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama-server").write_text('#!/bin/sh\necho "$@"')

    def launch(**variables) -> tuple[str, bool] | str:
        env = {"PATH": os.environ["PATH"], **variables}
        done = subprocess.run(
            ["sh", tmp_path / "serve.sh"], env=env, capture_output=True, text=True
        )
        if done.returncode:
            return done.stderr
        assert "--alias mine" in done.stdout
        return Path(done.stdout.split()[1]).name, "draft-mtp" in done.stdout

    assert launch() == (FAST, True)
    assert launch(QUANT="PQ2_0") == (SLOW, False)
    assert launch(QUANT="PQ2_0", DRAFTING="on") == (SLOW, True)
    assert "QUANT must be one of PTQ1_0, PQ2_0" in launch(QUANT="*")
    (tmp_path / FAST).unlink()
    assert launch() == (SLOW, False)
    assert f"{FAST} is not in this folder" in launch(QUANT="PTQ1_0")


def test_each_quant_is_tried_and_audited(release, tmp_path):
    for name, file in (("PTQ1_0", FAST), ("PQ2_0", SLOW)):
        tried = graft.load_result(release / f"results/trial-{name}.json")
        assert [model.name for model in tried.subject.models] == [file]
        assert tried.data["replies"][0]["drafts"]["accepted"]
    assert json.loads((release / "validation.json").read_text())["format_version"] == 2
    assert graft.audit(release).findings == []

    copy = shutil.copytree(release, tmp_path / "copy")
    norm = graft.inspect(copy / SLOW, tensors=True).tensors
    with (copy / SLOW).open("r+b") as file:
        file.seek(next(tensor.offset for tensor in norm if tensor.type == "F32"))
        file.write(b"\xff" * 4)
    resum(copy)
    assert set(codes(graft.audit(copy))) > {"other-model"}


def test_the_card(release):
    card = ModelCard.load(release / "README.md")
    text = card.text
    assert "speculative-decoding" in card.data.tags
    assert text.strip().startswith("# Sapling trunk\n")
    assert "**Ollama, LM Studio and stock llama.cpp cannot load" in text
    assert row(text, "What runs them", SLOW) == ["yes, and can draft", *["**no**"] * 3]
    assert row(text, "What runs them", COPY)[1] == "yes, and can draft"
    assert "on for `PTQ1_0`: it measured 1.50" in text
    assert "**off** for `PQ2_0`: it measured 0.80" in text
    assert row(text, "Speed", "slow.json")[-1] == "**slower with drafting**"
    assert "{prompt}<|im_end|>\n<|im_start|>assistant" in text
    assert "It was taken from sapling-donor-Q4_K_M.gguf" in text
    assert row(text, "Licences", "the head was taken from") == ["`mit`"]
    assert all((release / path).exists() for path in re.findall(r"\]\((.*?)\)", text))


def test_the_contexts_are_those_of_fit(tmp_path):
    model = graft.merge(TRUNK, DONOR, tmp_path / "m.gguf").output
    long = graft.edit(model, tmp_path / "l.gguf", values={"qwen35.context_length": "90000000"})
    settings = graft.serve_settings(long.output, draft=1)
    card = (graft.pack(settings, tmp_path / "out", thin=True).folder / "README.md").read_text()
    contexts = [graft.fit(settings, vram=size << 30).largest_ctx for size in (8, 12, 16, 24)]
    assert len(set(contexts)) == 4
    assert row(card, "Files", "l.gguf")[2:] == [f"{context:,}" for context in contexts]


def test_stock_runs_the_copy_and_drafts_with_its_head(release, fork, stock):
    assert [name for name in listing(release) if "stock" in name] == [COPY]
    reading = graft.Reading(ROOT / "LICENSE", window=64, windows=1)
    sides = (graft.serve_settings(release / name, cache_type="f16") for name in (FAST, COPY))
    assert graft.check_fidelity(*sides, reading, fork, candidate_build=stock).kl.value < 0.01

    def drafts(name: str, build) -> np.ndarray:
        states = np.random.default_rng(0).standard_normal((4, 256), np.float32)
        job = {"model": release / name, "tokens": [5, 6, 7, 8], "states": states}
        job |= {"origin": 2, "steps": 2}
        env = build.environment()
        env["PYTHONPATH"] += os.pathsep + str(ROOT / "tests/training")
        rows = run_in_child("draft_graph", job, env, partial(library_failure, build))
        return np.array([each["logits"] for each in rows])

    ours, theirs = drafts(FAST, fork), drafts(COPY, stock)
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(ours)
    with pytest.raises(graft.ServerError):
        drafts(FAST, stock)


def test_a_head_that_stock_cannot_use_comes_off(tmp_path):
    trunk, model = short_graft(tmp_path, "llama")
    model = model.rename(tmp_path / "m-F16-MTP.gguf")
    (tmp_path / "out").mkdir()
    [copy], [note] = add_stock_copies(Assembly(tmp_path / "out", tmp_path), [model, trunk], SILENT)
    assert (copy.name, note.subject) == ("m-F16-stock.gguf", trunk.name)
    assert sha256(tmp_path / "out" / copy.name) == copy.sha256 == sha256(trunk)


def test_metadata_stays_text_and_a_thin_bundle_heeds_a_loss(tmp_path):
    markup = "<img src=x> [a](b) *c* `d` | www.e.org http://f.org\n# g"
    keys = ("name", "description", "license", "base_model.0.name", "base_model.0.repo_url")
    values = {f"general.{key}": markup for key in keys} | {"general.base_model.count": "1"}
    values["tokenizer.chat_template"] = "```\n<b>{{ messages[0].content }}"
    trunk = graft.edit(TRUNK, tmp_path / "t.gguf", values=values).output
    head = graft.extract(DONOR, tmp_path / "h.gguf").output
    donor = graft.edit(head, tmp_path / "d.gguf", values={"graft.donor.name": markup}).output
    model = graft.merge(trunk, donor, tmp_path / "m.gguf").output
    results = [probed(model, tmp_path / "r.json", 0.9)]
    made = graft.pack(graft.serve_settings(model), tmp_path / "out", thin=True, results=results)
    card = ModelCard.load(made.folder / "README.md")
    page = MarkdownIt().enable("table").render(card.text)
    assert not re.search(r'<img|<b>|<em>|href="b"|<code>d<|<h1>g', page)
    assert not re.search(r"www\.e|http://f", card.text)  # which the Hub would make links of
    assert page.count("&lt;img src=x&gt; [a](b) *c* `d` | www.e.org http://f.org") == 5
    assert (card.data.license, made.validation.format_version) == (None, 1)
    assert load_recipe(made.folder).serve.draft == 0
    assert {"drafting-off", "no-head-licence"} <= set(codes(made.validation))


def test_a_trained_head_says_how_it_was_trained(tmp_path):
    def told(record: str) -> str:
        model = graft.edit(DONOR, tmp_path / "m.gguf", values={TRAINING: record}, force=True)
        return list(about.model_section([open_model(model.output)], []))[-1]

    record = open_model(ROOT / "models/smollm2-135m-head.gguf").metadata.string(TRAINING)
    assert "13,587,693 tokens of the replies of SmolLM2" in told(record)
    assert told('{"from": null, "tokens": "many"}') == "It was trained with `graft train`."


def test_files_of_different_models_are_refused_by_name(command, release, tmp_path):
    def refused(cause: str, *words) -> bool:
        return command("pack", *words, tmp_path / "out").refused(cause)

    outline = builders.model().write(tmp_path / "outline.gguf")
    assert refused(f"and {outline} has", TRUNK, TRUNKS["Q2_0"], outline)
    assert refused("has a head", release / FAST, TRUNK)
    assert refused("two of the files are called", TRUNK, TRUNK)
    assert refused("makes only one file", "--thin", release / FAST, release / SLOW)
    families = [headless(FAMILIES[f]()).write(tmp_path / f"{f}.gguf") for f in ("qwen2", "qwen3")]
    assert refused("their architectures differ", *families)
    assert not (tmp_path / "out").exists()


def test_the_frozen_record_of_several_quants(tmp_path):
    shutil.copyfile(SAMPLES / "validation-v2.json", tmp_path / "validation.json")
    report = graft.audit(tmp_path)
    assert (report.bundle, set(codes(report))) == ("full", {"missing-file"})
