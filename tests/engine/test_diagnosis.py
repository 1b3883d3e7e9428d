import pytest

from gguf_graft import assets
from gguf_graft.engine.builds import Build, Manifest
from gguf_graft.engine.diagnosis import diagnose
from gguf_graft.errors import ServerError
from gguf_graft.measure.bindings.numerics import check_numerics
from gguf_graft.serving.settings import serve_settings
from gguf_graft.workflows.launch import plan_serving
from tools.tiny_models import FAMILIES, SHARED, rotated, with_draft_vocabulary


def test_the_stock_build_cannot_run_a_ternary_file_and_the_hint_says_what_can(stock):
    with pytest.raises(ServerError, match=r"cannot run the file.*type 143") as caught:
        check_numerics(serve_settings(assets.SAPLING_TRUNK), stock)
    assert "graft build-fork" in caught.value.hint


@pytest.mark.parametrize("family", [*SHARED, "qwen35"])
def test_nor_can_it_load_a_shared_head_or_a_draft_vocabulary(stock, tmp_path, family):
    spec = FAMILIES[family]()
    spec = spec if family in SHARED else with_draft_vocabulary(spec, [1, 2, 3])
    with pytest.raises(ServerError, match="cannot run the file") as caught:
        check_numerics(serve_settings(spec.write(tmp_path / "model.gguf"), ctx=256), stock)
    assert "graft strip" in caught.value.hint


def test_serve_does_not_start_a_stock_build_on_what_needs_the_fork(tmp_path):
    made = Manifest("llama-cpp-python 0", "0" * 12, [], [], [], [], None, None)

    def plan(spec, draft):
        settings = serve_settings(spec.write(tmp_path / "model.gguf"), draft=draft)
        return plan_serving(settings, Build(tmp_path / "llama-server", made), sized=False)

    with pytest.raises(ServerError, match="it has a head for qwen3") as caught:
        plan(FAMILIES["qwen3"](), draft=0)
    assert "`graft strip`" in caught.value.hint
    with pytest.raises(ServerError, match="reads a rotated embedding table"):
        plan(rotated(FAMILIES["qwen3next"]()), draft=1)
    assert plan(rotated(FAMILIES["qwen3next"]()), draft=0).settings.has_head
    assert plan(rotated(FAMILIES["qwen35"]()), draft=1).settings.drafts


@pytest.mark.parametrize(
    ("log", "code", "cause", "hint"),
    [
        ("E missing tensor 'blk.64.ssm_conv1d.weight'", 1, "predates MTP", "build-fork"),
        ("error: invalid argument: --spec-type", 1, "predates MTP", "build-fork"),
        (
            "Hadamard-latent table 'token_embd.weight' is read without the inverse transform",
            1,
            "cannot run the file: it reads the rotated table token_embd.weight",
            "build-fork",
        ),
        ("wrong number of tensors; expected 36, got 21", 1, "only 21 of its 36", "graft strip"),
        (
            "weight 'blk.4.nextn.shared_head_head.weight' is not on a verified Hadamard-aware",
            1,
            "draft vocabulary",
            "graft strip",
        ),
        ("tensor 'a' has invalid ggml type 156. should be in", 1, "type 156", "--source"),
        ("cudaMalloc failed: out of memory", 1, "do not fit", "less context"),
        (
            "error while loading shared libraries: libcublas.so.13: cannot open shared object file",
            127,
            "needs libcublas.so.13,",
            "LD_LIBRARY_PATH",
        ),
        ("", -4, "another processor", "build-fork"),
        ("0.01 E srv first fault\n0.02 E srv exiting", 1, "exit code 1: srv first fault", "log"),
    ],
)
def test_logs_of_builds_and_machines_that_we_do_not_have(log, code, cause, hint):
    error = diagnose("llama-server", log, code, "See the log.")
    assert cause in error.message
    assert hint in error.hint
