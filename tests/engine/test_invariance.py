"""The invariant mode on the CPU. Each check also fails somewhere on the stock libraries.

The 27B's widths take too long for a test: `python -m tools.bench_engine --cpu` checks those.
"""

import pytest

from gguf_graft.errors import InputError
from gguf_graft.measure.bindings.numerics import WIDEST
from tests.engine import kernels
from tools.engine.invariance import (
    CACHES,
    CPU_CONTROL,
    IDENTITY_CACHE,
    KINDS,
    differing_prompts,
    differing_rows,
)
from tools.tiny_models.families import shared

# From these, batches of every width straddle a multiple of 256; past 512, stock splits attention.
DEPTHS = (0, 506)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", KINDS)
def test_width_changes_no_bit(lab, kind, cache):
    assert differing_rows(lab.fork, lab.sapling(kind), cache, DEPTHS) == 0


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q2_K", "Q3_K_S", "Q5_K_S", "Q6_K", "IQ4_XS"])
def test_width_changes_no_bit_of_other_weights(lab, kind):
    assert differing_rows(lab.fork, lab.sapling(kind), "f16", [60]) == 0


@pytest.mark.parametrize(("kind", "cache"), [("PTQ1_0", "q4_0"), ("Q4_K_M", "f16")])
def test_wide_batches_change_no_bit(lab, kind, cache):
    assert differing_rows(lab.fork, lab.sapling(kind), cache, [0], [11, WIDEST]) == 0


@pytest.mark.parametrize("architecture", ["qwen3moe", "gemma3"])
def test_width_changes_no_bit_of_other_architectures(fork, tmp_path, architecture):
    model = shared(architecture).write(tmp_path / "model.gguf")
    assert differing_rows(fork, model, "f16", [243], [WIDEST]) == 0


def test_no_wider_batch_is_promised(lab):
    with pytest.raises(InputError, match="width"):
        differing_rows(lab.fork, lab.sapling("PTQ1_0"), "f16", [0], [WIDEST + 1])


@pytest.mark.parametrize("case", kernels.CASES)
@pytest.mark.parametrize("variant", kernels.VARIANTS)
def test_width_and_threads_change_no_bit_of_a_kernel(fork, variant, case):
    assert kernels.outcome(fork, variant, case)["differing"] == 0


@pytest.mark.parametrize("case", ["Q6_K", *kernels.ATTENTION])
def test_they_change_bits_without_the_mode(fork, case):
    assert kernels.outcome(fork, kernels.MODE_OFF, case)["differing"] > 0


@pytest.mark.parametrize(("kind", "cache"), [("F16", "f16"), (CPU_CONTROL, IDENTITY_CACHE)])
def test_width_changes_bits_on_stock(lab, monkeypatch, kind, cache):
    monkeypatch.setenv("LLAMA_ARG_THREADS", "2")  # one thread has nothing to split
    assert differing_rows(lab.stock, lab.sapling(kind), cache, DEPTHS) > 0
    assert differing_rows(lab.fork, lab.sapling(kind), cache, DEPTHS) == 0


def test_the_head_does_not_change_a_prompt(lab):
    model = lab.sapling_graft("F16")
    assert differing_prompts(lab.stock, model, "f16") > 0
    assert differing_prompts(lab.fork, model, "f16", longest=WIDEST - 1) == 0
