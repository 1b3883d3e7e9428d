"""The CPU's kernels against stock's. For the ternary types, those run the same weights as Q2_0."""

import pytest

from gguf_graft.storage import open_model
from tests.engine import kernels
from tools.engine import accuracy
from tools.engine.lab import run_tool
from tools.engine.logits import logits, mean_kl, relative_error
from tools.record import Report


def holds(section, *arguments, **options):
    report = Report()
    section(*arguments, report, **options)
    assert any(figure.met for figure in report.figures)
    assert report.missed == []


def test_sapling_gives_the_logits_of_stock(lab):
    holds(accuracy.sapling, lab, tokens=256)


@pytest.mark.parametrize("case", kernels.CASES)
@pytest.mark.parametrize("variant", kernels.VARIANTS)
def test_an_invariant_kernel_is_as_exact_as_upstreams(fork, variant, case):
    upstream = kernels.outcome(fork, kernels.MODE_OFF, case)["error"]
    assert upstream < 0.02  # or the exact result is not that of this operation
    assert kernels.outcome(fork, variant, case)["error"] <= 1.02 * upstream


def test_grafts_accept_half_of_their_drafts(lab):
    holds(accuracy.acceptance, lab)


def test_the_measures_tell_other_weights_apart(lab):
    exact, same, other = (
        logits(lab.fork, lab.sapling(kind), tokens=64, width=8) for kind in ("F32", "Q2_0", "Q2_K")
    )
    assert relative_error(same, other) > 0.02
    assert mean_kl(exact, other) > 1.5 * mean_kl(exact, same)


@pytest.mark.parametrize("kind", ["PTQ1_0", "PQ2_0"])
def test_quantising_gives_the_reference_bytes(lab, tmp_path, kind):
    made = tmp_path / "made.gguf"
    tables = ("--token-embedding-type", kind, "--output-tensor-type", kind)
    run_tool(lab.fork, "llama-quantize", "--pure", *tables, lab.sapling("F32"), made, kind)
    tensors = open_model(made).tensors
    wanted = [t for t in open_model(lab.sapling(kind)).tensors.values() if t.type.name == kind]
    assert len(wanted) == 27
    for tensor in wanted:
        assert tensors[tensor.name].read() == tensor.read(), tensor.name


def test_stock_cannot_load_the_new_types(lab):
    with pytest.raises(RuntimeError, match="invalid ggml type 143"):
        logits(lab.stock, lab.sapling("PTQ1_0"), tokens=8, width=8)
