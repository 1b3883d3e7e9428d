"""A model is called sound only if it loads and can chat, and a sound one is never called broken."""

from dataclasses import replace

import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.auditing.report import audit_model
from gguf_graft.bundle import loading
from gguf_graft.bundle.audit import audit
from gguf_graft.serving.needs import weight_warnings
from gguf_graft.storage import open_model
from gguf_graft.surgery.rendering import render
from tests.builders import DONOR, TRUNK, model
from tests.companions import small_llama

TEMPLATE, EOS = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id"


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    return graft.merge(TRUNK, DONOR, tmp_path_factory.mktemp("graft") / "merged.gguf").output


def zeroed(source, path, start, end=None):
    data = bytearray(source.read_bytes())
    data[start:end] = bytes(len(data[start:end]))
    path.write_bytes(data)
    return path


def renamed(source, path, old, new):
    path.write_bytes(source.read_bytes().replace(old.encode(), new.encode(), 1))
    return path


def test_a_download_that_stopped(command, tmp_path):
    half = TRUNK.stat().st_size // 2
    path = zeroed(TRUNK, tmp_path / "half.gguf", half)
    where = f"only zeros from byte {len(path.read_bytes().rstrip(bytes(1))):,}"
    outcome = command("audit", path)
    assert (outcome.code, where in outcome.out) == (1, True)
    made = graft.merge(path, DONOR, tmp_path / "merged.gguf")
    assert [where in f.message for f in made.findings if f.code == "dead-stretch"] == [True]
    assert where in command("serve", path, "--dry-run").err
    assert "only zeros" in weight_warnings(graft.serve_settings(made.output))[0]
    assert weight_warnings(graft.serve_settings(TRUNK)) == []


@pytest.mark.parametrize(
    ("tensor", "start", "size"),
    [
        ("token_embd.weight", 100_050, 16_384),
        ("blk.1.ffn_up.weight", 0, None),
        ("output_norm.weight", 0, None),
    ],
)
def test_a_hole_anywhere(tmp_path, tensor, start, size):
    found = open_model(DONOR).tensors[tensor]
    start += found.start
    [fault] = audit(
        zeroed(DONOR, tmp_path / "m.gguf", start, start + (size or found.size))
    ).findings
    assert (fault.severity, fault.code, fault.subject) == ("error", "dead-stretch", tensor)


def test_zero_biases_and_padding_rows_are_sound(tmp_path):
    spec = small_llama()
    table, up = spec.value("token_embd.weight"), spec.value("blk.1.ffn_up.weight")
    table[100:200] = table[-64:] = up[-32:] = 0
    values = {"token_embd.weight": table, "blk.1.ffn_up.weight": up}
    values["blk.1.attn_q.bias"] = np.zeros(128, np.float32)
    tensors = {name: dims for name, dims in spec.tensors.items() if name not in values}
    tensors |= {name: values[name].shape for name in reversed(values)}
    path = replace(spec, tensors=tensors, values=values).write(tmp_path / "m.gguf")
    assert audit_model(path).findings == []
    assert weight_warnings(graft.serve_settings(path)) == []


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("blk.4.nextn.enorm.weight", "blk.4.nextn.eNorm.weight", "tensor-name"),
        ("blk.4.nextn.hnorm.weight", "blk.4.nextn.xnorm.weight", "missing-tensor"),
        ("blk.1.ssm_norm.weight", "blk.1.ssm_nrom.weight", "missing-tensor"),
        ("output_norm.weight", "outpot_norm.weight", "missing-tensor"),
    ],
)
def test_a_wrong_name_is_named_from_the_header(merged, tmp_path, old, new, code):
    [fault] = audit(renamed(merged, tmp_path / "m.gguf", old, new), scan=False).findings
    assert (fault.severity, fault.code, new in fault.message) == ("error", code, True)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (TEMPLATE, "chat.jinja", "is only the text 'chat.jinja'"),
        (TEMPLATE, "{% for m in messages %}", "is not valid Jinja"),
        (TEMPLATE, "{{ message.content }}!", "leaves the user's message out"),
        (TEMPLATE, "{{ raise_exception('no') }}", "refuses a user's message: no"),
        (EOS, "99999", "the vocabulary has 4,096 tokens"),
        (f"{EOS}:INT32", "2", "loads only UINT32"),
        ("general.architecture", "llama", "the keys are those of qwen35"),
        ("qwen35.attention.head_count_kv", "2", "keys call for [256, 512]"),
        ("qwen35.rope.dimension_sections", "[11, 11, 10]", "has 3 entries"),
        ("qwen35.block_count", "3", "there is a blk.3"),
        ("qwen35.context_length", None, "is missing"),
    ],
)
def test_edit_warns_and_audit_fails(tmp_path, key, value, cause):
    change = {"values": {key: value}} if value else {"delete": [key]}
    edited = graft.edit(TRUNK, tmp_path / "m.gguf", **change)
    assert (edited.findings[0].severity, cause in edited.findings[0].message) == ("warning", True)
    report = audit(edited.output)
    assert (report.passed, report.findings[0].message) == (False, edited.findings[0].message)
    assert graft.edit(edited.output, tmp_path / "n.gguf", values={"my.key": 1}).findings == []


def test_pack_refuses(command, merged, tmp_path):
    path = graft.edit(merged, tmp_path / "m.gguf", values={TEMPLATE: "chat.jinja"}).output
    outcome = command("pack", path, tmp_path / "out", "--thin")
    assert (outcome.code, "chat.jinja" in outcome.err) == (1, True)


def test_a_template_cannot_leave_its_sandbox_or_take_the_memory():
    for template in ("{{ cycler.__init__.__globals__.os.getcwd() }}", "{{ 'a' * 10**11 }}"):
        assert render(template, "", "")[0] == "unknown"


def test_the_loader_has_the_last_word(command, fork, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "existing_build", lambda: fork)
    sound = audit(TRUNK)
    assert (sound.passed, sound.loaded, sound.unchecked) == (True, True, [])

    path = renamed(TRUNK, tmp_path / "m.gguf", "qwen35.ssm.state_size", "qwen35.ssm.state_sise")
    [fault] = audit(path).findings
    assert (fault.code, "qwen35.ssm.state_size" in fault.message) == ("does-not-load", True)

    newer = replace(small_llama(), architecture="llama99").write(tmp_path / "newer.gguf")
    outcome = command("audit", newer)
    assert (outcome.code, "Not checked: whether it loads" in outcome.out) == (0, True)

    monkeypatch.setattr(loading, "existing_build", lambda: None)
    outcome = command("audit", path)
    assert (outcome.code, "Not checked: whether llama.cpp loads it" in outcome.out) == (0, True)


def test_what_is_no_model_is_named_for_what_it_is(command, tmp_path):
    adapter = model(keys={"general.type": ("s", "adapter")}).write(tmp_path / "lora.gguf")
    assert "this is an adapter" in command("audit", adapter).out
    for start, cause in {
        b"tjgg": "from before GGUF",
        b"PK\3\4": "PyTorch checkpoint",
        b"GGUF\1\0\0\0": "version 1 is not supported",
    }.items():
        (tmp_path / "other").write_bytes(start + bytes(100))
        outcome = command("audit", tmp_path / "other")
        assert outcome.refused(cause) and "damaged" not in outcome.err
    for start, cause in ((0, "starts with only zeros"), (2000, "there are only zeros from byte")):
        path = zeroed(TRUNK, tmp_path / "m.gguf", start)
        assert cause in audit(path).findings[0].message
