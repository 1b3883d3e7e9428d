import codecs
import inspect
import json
import math
import shutil
import statistics
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft import assets
from gguf_graft.engine.fork import portable_cpu_libraries
from gguf_graft.engine.patches import read_series
from gguf_graft.measure.bindings.library import run_job
from gguf_graft.measure.fidelity import forcing
from gguf_graft.measure.fidelity import report as fidelity
from gguf_graft.measure.fidelity.divergence import Mean, Quantiles, kl_divergence, log_probabilities
from gguf_graft.results.files import load_result
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tests import builders, smollm2
from tests.builders import DONOR, TRUNK, sha256
from tests.perplexity import assert_agreement

TEXT = inspect.getsource(json.decoder)[:4000]
SHORT = ("--window", 64, "--windows", 2, "--json")


@pytest.fixture
def text(tmp_path) -> Path:
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def test_it_agrees_with_llama_perplexity(command, fork, text, tmp_path, monkeypatch):
    monkeypatch.setattr(fidelity, "SPOOL_LIMIT", 3 * 31 * 4096 * 4)  # so the models take two turns
    options = ["--window", 64, "--windows", 6, "--max-kl", 0.01, "--min-agreement", 99, "--json"]
    saved = tmp_path / "r.json"
    outcome = command(
        "fidelity",
        DONOR,
        TRUNK,
        "--text",
        text,
        "--server",
        fork.bin_dir,
        *options,
        "--result",
        saved,
    )
    report = outcome.json
    assert (outcome.code, outcome.failures) == (1, ["kl", "agreement"])
    assert_agreement(report, fork, DONOR, TRUNK, text, tmp_path)
    assert report["miss_count"] == round(6 * 31 * (1 - report["agreement"]["value"])) > 20
    worst = report["misses"]
    assert [miss["kl"] for miss in worst] == sorted((miss["kl"] for miss in worst), reverse=True)
    assert all(m["reference_token"] != m["candidate_token"] and m["context"] in TEXT for m in worst)
    result = load_result(saved)
    hashes = {file.role: file.sha256 for file in result.subject.models}
    assert (result.passed, hashes) == (False, {"model": sha256(TRUNK), "reference": sha256(DONOR)})


@smollm2.needed
def test_it_agrees_with_llama_perplexity_on_smollm2(command, fork, tmp_path):
    models, text = smollm2.convert(fork, tmp_path), fork.source_dir / "docs/build.md"
    options = ["--text", text, "--windows", 8, "--server", fork.bin_dir, "--json"]
    report = command("fidelity", *models, *options).json
    print(assert_agreement(report, fork, *models, text, tmp_path))


def test_a_model_does_not_differ_from_itself_until_its_cache_does(command, fork, text):
    options = ("--text", text, "--server", fork.bin_dir, "--max-kl", 0, *SHORT)
    same = command("fidelity", TRUNK, TRUNK, *options)
    assert (same.code, same.json["kl_max"], same.json["agreement"]["value"]) == (0, 0, 1)
    other = command("fidelity", TRUNK, "--candidate-cache-type", "q4_0", *options[:-1])
    assert (other.code, "q4_0 cache" in other.out) == (1, True)


def test_several_candidates_read_the_replies_of_one_reference(command, fork, tmp_path, monkeypatch):
    jobs = []

    def counted(settings, build, job, arguments):
        jobs.append((settings.model, job.rpartition(":")[2]))
        return run_job(settings, build, job, arguments)

    monkeypatch.setattr(fidelity, "run_job", counted)
    saved = tmp_path / "r.json"
    options = ["--server", fork.bin_dir, "--max-kl", 0, "--result", saved, *SHORT[:-1]]
    outcome = command("fidelity", DONOR, TRUNK, DONOR, *options)
    assert jobs[1:] == [(DONOR, "record"), (TRUNK, "compare"), (DONOR, "compare")]
    assert (outcome.code, f"error: {TRUNK.name}: the mean KL" in outcome.err) == (1, True)
    assert "62 tokens of the reference's own replies" in outcome.out
    result = load_result(saved)
    far, same = result.data["candidates"]
    assert (far["passed"], same["passed"], same["kl"]["value"]) == (False, True, 0)
    assert far["bits_per_weight"] == graft.audit(TRUNK, scan=False).total.bits_per_weight
    assert outcome.out.splitlines()[1].split()[:5] == [
        *(TRUNK.stem, "1.792", "MB", f"{far['bits_per_weight']:.2f}", f"{far['kl']['value']:.3g}")
    ]

    # As saved before there were several: the two join, since reference and text are the same.
    old = {key: far[key] for key in far if key not in ("size", "bits_per_weight")}
    subject = replace(result.subject, models=result.subject.models[::2])
    graft.save_result(replace(result, label="old", subject=subject, data=old), tmp_path / "s.json")
    made = graft.report([tmp_path], tmp_path)
    assert made.markdown.count("Top-1 agreement |") == 1
    assert "[old](s.json) | 1.792 MB | - |" in made.markdown
    [chart] = made.charts
    assert all(f">{name}<" in chart.read_text() for name in (TRUNK.stem, DONOR.stem, "old"))


def test_two_builds(command, fork, text, tmp_path):
    other = shutil.copytree(fork.bin_dir, tmp_path / "portable", symlinks=True)
    for library in portable_cpu_libraries(read_series(assets.PATCHES)).glob("libggml*"):
        shutil.copyfile(library, other / library.name)
    run = ["fidelity", TRUNK, "--server", fork.bin_dir, "--candidate-server", other, "--text", text]
    assert command(*run, *SHORT).json["kl"]["value"] < 0.01
    for library in other.glob("libggml-cpu*"):  # the candidate does load its own
        library.write_bytes(b"")
    assert command(*run, *SHORT).code == 2


def test_a_long_text_in_any_encoding_is_tokenised_as_a_whole_one(fork, tmp_path):
    long = TEXT * 20
    assert len(long) > forcing.PIECE
    path, tokens = tmp_path / "long.txt", tmp_path / "tokens"
    path.write_bytes(codecs.BOM_UTF16_LE + long.replace("\n", "\r\n").encode("utf-16-le"))
    job = {"text": str(path), "tokens": str(tokens), "most": None}
    list(run_job(serve_settings(TRUNK), fork, f"{forcing.__name__}:tokenize", job))
    with start_server(serve_settings(TRUNK, ctx=256), fork) as server:
        whole = server.client.post("/tokenize", {"content": long})["tokens"]
    assert np.fromfile(tokens, np.int32).tolist() == whole


def test_the_statistics_are_right_and_keep_no_tokens():
    windows = np.random.default_rng(0).lognormal(-4, 2, (200, 255))
    mean, quantiles = Mean(), Quantiles()
    tracemalloc.start()
    for window in windows:
        mean.add(window.tolist())
        quantiles.add(window.tolist())
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < windows.nbytes / 10
    found = mean.estimate()
    assert found.value == pytest.approx(windows.mean())
    assert found.error == pytest.approx(windows.std(ddof=1) / math.sqrt(windows.size))
    assert found.window_error == pytest.approx(statistics.stdev(windows.mean(1)) / math.sqrt(200))
    for share in (0.5, 0.99, 0.999):
        assert quantiles.estimate(share).value == pytest.approx(np.quantile(windows, share), 1e-3)
    even, skewed = (log_probabilities(np.log(np.float32(p))) for p in ([1, 1], [3, 1]))
    assert kl_divergence(even, skewed) == pytest.approx(0.5 * math.log(4 / 3))


def test_damaged_weights_fail_and_give_no_figure(command, fork, text, damaged_donor):
    damaged = damaged_donor("output.weight", lambda data: b"\xff" * len(data))
    outcome = command("fidelity", DONOR, damaged, "--text", text, "--server", fork.bin_dir, *SHORT)
    assert outcome.code == 1
    assert outcome.json["error"]["message"] == "the candidate gives logits that are not finite"


def test_bad_input(command, fork, text, tmp_path):
    def refused(cause: str, *models) -> bool:
        return command("fidelity", *models, "--text", text, "--server", fork.bin_dir).refused(cause)

    assert refused("nothing to compare", DONOR)
    assert refused("m.gguf has", DONOR, TRUNK, builders.model().write(tmp_path / "m.gguf"))
    text.write_text("Too short.")
    assert refused("a window is 512", DONOR, TRUNK)
    text.write_bytes("Сколько будет два?".encode("cp1251"))
    assert refused("neither Unicode nor Windows-1252", DONOR, TRUNK)
