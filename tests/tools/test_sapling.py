import dataclasses
from collections import Counter

import gguf
import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.format.values import decoder
from gguf_graft.storage import open_model
from tests.builders import TRUNKS, sha256
from tools.sapling import export
from tools.sapling.shapes import BONSAI_2, BONSAI_2_5, SAPLING


def test_export_writes_the_shipped_trunks_from_their_weights(tmp_path):
    weights = {
        name.removesuffix(".bias"): decoder(t.type, "<")(t.read()).reshape(t.shape[::-1])
        for name, t in open_model(TRUNKS["Q2_0"]).tensors.items()
    }
    head = {name: np.ones(dims, "f2") for name, dims in SAPLING.tensors(head=True).items()}
    np.savez(tmp_path / "trunk.npz", **weights)
    np.savez(tmp_path / "donor.npz", **{**head, **weights})
    export.write_sapling(tmp_path, tmp_path)
    for path in TRUNKS.values():
        assert sha256(tmp_path / path.name) == sha256(path)
    assert graft.inspect(tmp_path / "sapling-donor-F16.gguf").head.state == "present"
    assert 143 not in gguf.GGML_QUANT_SIZES


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "POOL_GROUPS", 1009)

    def make(kind, seed=0):
        path = tmp_path / f"{kind}-{seed}.gguf"
        export.write_random(
            path, kind, dataclasses.replace(SAPLING, vocab=300), head=True, seed=seed
        )
        return path

    return make


def test_one_seed_gives_one_set_of_weights(write):
    first = write("PTQ1_0")
    for kind in ("PQ2_0", "Q2_0"):
        report = graft.diff(first, write(kind))
        assert (len(report.tensors), report.movement.changed) == (27, 0)
    assert graft.diff(first, write("PTQ1_0", seed=1)).movement.relative_l2 > 0.1


@pytest.mark.parametrize("kind", export.PLAIN)
def test_ordinary_forms_are_not_rotated(write, kind):
    report = graft.inspect(write(kind))
    assert (report.rotation, {t.type for t in report.types}) == (None, {kind, "F32"})


def test_the_27b_shape_has_bonsai_2s_tensors():
    table = BONSAI_2.tensors(head=False).items()
    types = Counter(export.stored_type(*row, BONSAI_2, "PTQ1_0").name for row in table)
    assert types == {"PTQ1_0": 402, "F32": 353, "BF16": 96}


def test_bonsai_2_5_has_f32_gates_and_a_q4_0_head(tmp_path, monkeypatch):
    table = BONSAI_2_5.tensors(head=True).items()
    types = Counter(export.stored_type(*row, BONSAI_2_5, "PTQ1_0").name for row in table)
    assert types == {"PTQ1_0": 402, "F32": 353 + 96 + 7, "Q4_0": 8}

    small = dataclasses.replace(BONSAI_2_5, embd=256, ffn=256, heads=4, hadamard_block=256)
    monkeypatch.setitem(export.BONSAIS, "2.5", small)
    monkeypatch.setattr(export, "POOL_GROUPS", 1009)
    path = tmp_path / "2.5.gguf"
    options = ["--bonsai", "2.5", "--head", "--blocks", "4", "--vocab", "300"]
    monkeypatch.setattr("sys.argv", ["export", "27b", "PTQ1_0", str(path), *options])
    export.main()
    assert {t.type for t in graft.inspect(path).types} == set(types)
