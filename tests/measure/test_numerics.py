import shutil

import numpy as np
import pytest

from gguf_graft import assets
from gguf_graft.measure.bindings.bits import BitDifference, compare_bits
from gguf_graft.measure.bindings.numerics import check_numerics
from gguf_graft.serving.settings import serve_settings

DONOR, TRUNK = assets.SAPLING_DONOR, assets.SAPLING_TRUNK


def test_bits_are_compared_not_values():
    expected = np.array([[1, 0], [2, 1], [1, 2]], np.float32)
    actual = np.array([[1, -0.0], [2, 1], [4, 2]], np.float32)
    assert compare_bits(expected, actual) == BitDifference(3, 2, 2, 1 + 7, 3.0, 1)


def test_a_moved_build_is_invariant_also_after_rollbacks(fork, command, tmp_path, monkeypatch):
    moved = shutil.copytree(fork.bin_dir, tmp_path / "moved", symlinks=True)
    monkeypatch.setenv("GRAFT_HOME", str(tmp_path / "empty"))
    (moved / "bindings/llama_cpp/__init__.py").write_text(
        f"from .llama_cpp import *\nopen({str(tmp_path / 'used')!r}, 'w')\n"
    )
    options = ["--depth", "0,250", "--tokens", 16, "--cache-type", "q8_0", "--json"]
    result = command("numerics", TRUNK, "--server", moved, *options)
    rows = result.json["results"]
    assert (result.code, result.json["setup"]["cache_type"]) == (0, "q8_0")
    assert (tmp_path / "used").exists()
    places = [(depth, width) for depth in (0, 250) for width in range(1, 9)]
    assert [(row["depth"], row["width"]) for row in rows] == places
    same = {"rows": 16, "differing_bits": 0}.items()
    assert all(same < row["batch"].items() for row in rows)
    assert all(same < row["rollback"].items() for row in rows if row["width"] > 1)
    assert rows[7]["cost"] == pytest.approx(rows[7]["ms"] / rows[0]["ms"])
    assert [row["drafting_cost"] is None for row in rows] == [row["width"] == 1 for row in rows]


def test_the_stock_build_fails_but_for_the_control(stock):
    report = check_numerics(serve_settings(DONOR), stock, depths=[20], tokens=16)
    assert [failure.code for failure in report.failures] == ["different"]
    single, widest = report.results[0], report.results[-1]
    assert single.identical
    assert widest.batch.differing_bits > 0
    assert widest.rollback.differing_bits > 0


def test_the_mode_can_be_turned_off(fork, command):
    result = command("numerics", DONOR, "--server", fork.bin_dir, "--depth", 0, "--no-invariant")
    assert result.code == 1
    assert "Invariant mode: off" in result.out
    assert "Identical" not in result.out


def test_constant_logits_prove_nothing(fork, command, damaged_donor):
    model = damaged_donor("output_norm.weight", lambda data: bytes(len(data)))
    result = command("numerics", model, "--server", fork.bin_dir, "--depth", 0, "--json")
    assert (result.code, result.failures) == (1, ["unusable-logits"])
