import pytest

from gguf_graft import assets
from gguf_graft.errors import ServerError
from gguf_graft.measure.numerics import check_numerics
from gguf_graft.runtime.diagnosis import diagnose
from gguf_graft.runtime.settings import serve_settings


def test_the_stock_build_cannot_run_a_ternary_file_and_the_hint_says_what_can(stock):
    with pytest.raises(ServerError, match=r"cannot run the file.*type 143") as caught:
        check_numerics(serve_settings(assets.SAPLING_TRUNK), stock)
    assert "graft build-fork" in caught.value.hint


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
