"""Format 2: the head's hash, and telling an edit from damage."""

import pytest

import gguf_graft as graft
from gguf_graft.auditing.report import audit_model
from gguf_graft.storage import open_model
from tests.builders import DONOR, SAMPLES, TRUNK, codes, sha256

TEMPLATE = {"tokenizer.chat_template": "{{ messages[0].content }}"}


@pytest.fixture
def merged(tmp_path):
    return graft.merge(TRUNK, DONOR, tmp_path / "merged.gguf").output


def flip(path, tensor):
    data = bytearray(path.read_bytes())
    data[open_model(path).tensors[tensor].start + 20] ^= 1
    path.write_bytes(data)


def cause(path, **options):
    with pytest.raises(graft.CheckFailed) as failure:
        graft.strip(path, verify=True, **options)
    return failure.value.message


def test_one_bit_of_the_head(merged, out, tmp_path):
    assert graft.strip(merged, verify=True).head_verified
    flip(merged, "blk.4.ffn_up.weight")
    assert "the head has changed" in cause(merged)
    assert codes(audit_model(merged)) == ["head-changed"]
    assert graft.strip(merged, out).verified  # the trunk can still be had
    mended = graft.merge(merged, DONOR, tmp_path / "mended.gguf", replace=True).output
    assert sha256(mended) == sha256(graft.merge(TRUNK, DONOR, out, force=True).output)


def test_one_bit_of_the_trunk(merged):
    flip(merged, "blk.1.ffn_up.weight")
    assert "its keys are the same, so its tensors have changed" in cause(merged)
    assert codes(audit_model(merged)) == ["trunk-changed"]


def test_an_edit_is_named_and_the_tensors_are_proved(merged, out):
    graft.edit(merged, out, values=TEMPLATE | {"my.key": 1}, delete=["general.name"])
    keys = "these keys changed: general.name, tokenizer.chat_template, my.key"
    assert f"{keys}; every tensor is the original's" in cause(out)
    report = audit_model(out)
    assert (report.passed, codes(report)) == (True, ["trunk-edited"])
    flip(out, "blk.1.ffn_up.weight")
    assert f"{keys}; and its tensors have changed too" in cause(out)


def test_what_was_not_recorded_is_proved_against_the_original(merged, out, tmp_path):
    tokens = open_model(merged).metadata.strings("tokenizer.ggml.tokens")
    graft.edit(merged, out, values={"tokenizer.ggml.tokens": [*tokens[:-1], "new"]})
    assert "tokenizer.ggml.tokens; the tensors can be compared only with" in cause(out)
    assert "tokenizer.ggml.tokens; every tensor" in cause(out, against=TRUNK)
    old = graft.merge(TRUNK, DONOR, tmp_path / "old.gguf", graft_format=1).output
    graft.edit(old, out, values=TEMPLATE, force=True)
    assert "tokenizer.chat_template; every tensor" in cause(out, against=TRUNK)


def test_a_converted_graft_is_not_called_damaged(merged, out):
    graft.repack(merged, out, to="Q2_0")
    assert "converted to other types" in cause(out)
    report = audit_model(out)
    assert (report.findings, report.unchecked[-1].subject) == ([], "trunk")


def test_format_2_is_still_written_as_it_was_frozen(out):
    frozen = SAMPLES / "merged-v2.gguf"
    assert graft.strip(frozen, verify=True).head_verified
    graft.merge(SAMPLES / "trunk.gguf", SAMPLES / "sidecar-v1.gguf", out)
    assert sha256(out) == sha256(frozen)
