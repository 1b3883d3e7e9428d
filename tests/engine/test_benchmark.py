"""The command that runs the benchmark's sections, and what it makes of their outcomes."""

from dataclasses import replace

import gguf
import pytest

from gguf_graft.results.files import Figure, load_result
from tools import bench_engine
from tools.engine import blocks, operations, ordinary
from tools.engine.lab import run_tool
from tools.record import Report
from tools.sapling.shapes import SAPLING


def reaching(value):
    return lambda lab, report: report.add("a ratio", value, ">= 1.5")


def without_a_model(lab, report):
    report.add("a figure before the fault", 1)
    run_tool(lab.fork, "llama-bench", "-m", lab.folder / "absent.gguf")


@pytest.mark.parametrize(("value", "code"), [(1.5, 0), (1.49, 1)])
def test_a_miss_is_recorded_and_fails(lab, tmp_path, capsys, value, code):
    assert bench_engine.run(lab, {"speed": reaching(value)}, tmp_path, "the command") == code
    result = load_result(tmp_path / "cpu-speed.json")
    assert result.figures == [Figure("a ratio", value, target=">= 1.5", met=not code)]
    assert result.passed == (not code)
    assert result.subject.build.label == f"{lab.fork.label}; {lab.stock.label}"
    assert ("Missed: a ratio" in capsys.readouterr().err) == bool(code)


def test_a_broken_section_costs_neither_the_others_nor_its_old_result(lab, tmp_path, capsys):
    (tmp_path / "cpu-served.json").write_text("earlier")
    sections = {"served": without_a_model, "speed": reaching(2)}
    assert bench_engine.run(lab, sections, tmp_path, "the command") == 2
    assert (tmp_path / "cpu-served.json").read_text() == "earlier"
    assert (tmp_path / "cpu-speed.json").exists()
    errors = capsys.readouterr().err
    assert "absent.gguf" in errors
    assert errors.endswith("Did not finish, and wrote no result: served\n")


def test_a_missing_sanitizer_is_named(lab, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(operations.nvcc, "find_toolkits", list)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bench_engine.run(lab, {"sanitizer": operations.sanitize}, tmp_path, "") == 2
    assert "compute-sanitizer was not found\nhint: Install" in capsys.readouterr().err


def test_a_card_is_not_stood_in_for(fork, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench_engine.main(["memory", "--fork", str(fork.bin_dir)])
    assert "memory needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ordinary.KINDS)
def test_random_blocks_are_weights_of_a_usable_size(kind):
    weights = gguf.dequantize(blocks.random_blocks(kind), gguf.GGMLQuantizationType[kind])
    assert weights.std() == pytest.approx(blocks.DEVIATION, rel=0.05)
    assert abs(weights.mean()) < blocks.DEVIATION / 50


def test_ordinary_weights_are_compared_with_stock(lab):
    report = Report()
    ordinary.measure(lab, report, replace(ordinary.ON_CPU, shape=SAPLING, tokens=8))
    figures = {figure.name: figure for figure in report.figures}
    assert figures["stock: differing rows"].met
    for kind in ordinary.KINDS:
        assert figures[f"{kind}, fork: differing rows"].met
        ms = report.samples[f"{kind}, ms by width"]
        ratio = figures[f"{kind}, batch of 4: times stock's time"]
        assert ratio.value == pytest.approx(ms["fork"][4] / ms["stock"][4], rel=1e-3)
        assert ratio.target == "<= 1.1"
