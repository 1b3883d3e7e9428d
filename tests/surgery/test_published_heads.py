"""Heads as others publish them: in Ollama's layout, without tables, and as Gemma 4's assistant."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.auditing.report import audit_model
from gguf_graft.measure.drafting import sample_drafts
from gguf_graft.serving.server import start_server
from tests.builders import codes, tensor_bytes
from tools.tiny_models import EMBD, FAMILIES, FFN, VOCAB, Spec, headless, own_keys

OUTSIDE = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def as_ollama(spec: Spec) -> Spec:
    trunk, values = headless(spec), {"v.blk.0.attn_q.weight": np.ones((8, 8), np.float32)}
    for name in spec.tensors:
        value, module = spec.value(name), name.removeprefix("blk.4.").removesuffix(".weight")
        if name in trunk.tensors:
            values[name.replace("ssm_dt.bias", "ssm_dt")] = value
        elif module.endswith("_exps"):
            part = module.split("_")[1]
            for number, expert in enumerate(value):
                values[f"mtp.layers.0.mlp.experts.{number}.{part}_proj.weight"] = expert
        else:
            path = OUTSIDE.get(module, f"layers.0.{module}")
            values[f"mtp.{path}.weight"] = value - np.float32(module.endswith("norm"))
    sections = "{arch}.rope.dimension_sections"
    keys = {sections: trunk.keys[sections][:3], "{arch}.attention.head_count_kv": [0, 0, 0, 1]}
    shapes = {name: value.shape for name, value in values.items()}
    return Spec(spec.architecture, {**trunk.keys, **keys}, shapes, values)


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_ollamas_layout(command, tmp_path, out, family):
    spec = FAMILIES[family]()
    path = as_ollama(spec).write(tmp_path / "sha256-blob")
    trunk = headless(spec).write(tmp_path / "trunk.gguf")
    assert "under Ollama's names" in command("inspect", path).out
    report = audit_model(path)
    assert (report.passed, codes(report)) == (False, ["ollama-layout"])
    assert all(why in report.findings[0].message for why in ("three", ".bias", "mtp.*", "v.*"))
    assert command("serve", path, "--dry-run").refused("Ollama's layout")
    assert command("merge", path, path, out).refused("cannot be a trunk")

    head = graft.extract(path, tmp_path / "head.gguf").output
    for donor in (path, head):
        assert codes(graft.merge(trunk, donor, out, force=True)) == []
        assert tensor_bytes(out) == {name: spec.value(name).tobytes() for name in spec.tensors}


def test_a_sidecar_without_tables_is_sent_to_merge(command, tmp_path, monkeypatch):
    spec = FAMILIES["qwen35"]()
    own = {name: dims for name, dims in spec.tensors.items() if name.startswith("blk.4.")}
    keys = {**spec.keys, "{arch}.nextn_shared_target_tensors": True}
    sidecar = replace(spec, keys=keys, tensors=own).write(tmp_path / "mtp shared.gguf")
    trunk = headless(spec).write(tmp_path / "trunk.gguf")
    assert audit_model(sidecar).passed
    for more in (["fit", "--vram", "8G"], ["serve", "--dry-run"]):
        outcome = command(*more, trunk, "--draft-model", sidecar)
        assert outcome.refused("leaves token_embd.weight and output_norm.weight to its model")
    monkeypatch.chdir(tmp_path)
    assert command(*shlex.split(outcome.err.split("`")[1])[1:]).code == 0
    assert tensor_bytes("OUT.gguf") == {name: spec.value(name).tobytes() for name in spec.tensors}


def gemma4(assistant: bool) -> Spec:
    width = 64 if assistant else EMBD
    keys = {
        "block_count": 2,
        "embedding_length": width,
        "embedding_length_per_layer_input": 0,
        "attention.sliding_window": 64,
        "attention.sliding_window_pattern": [True, False],
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 64,
    }
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    block = dict.fromkeys(norms, (width,)) | {"attn_q_norm": (64,), "layer_output_scale": (1,)}
    block |= {"attn_q": (128, width), "attn_output": (width, 128), "ffn_down": (width, FFN)}
    block |= dict.fromkeys(("ffn_gate", "ffn_up"), (FFN, width))
    tensors = {"token_embd": (VOCAB, width), "output_norm": (width,), "rope_freqs": (32,)}
    if assistant:
        keys |= {"nextn_predict_layers": 2, "embedding_length_out": EMBD}
        tensors["nextn.pre_projection"] = (width, 2 * EMBD)
        tensors["nextn.post_projection"] = (EMBD, width)
    else:
        block |= {"attn_k": (64, width), "attn_v": (64, width), "attn_k_norm": (64,)}
    tensors |= {f"blk.{i}.{name}": dims for i in range(2) for name, dims in block.items()}
    named = {f"{name}.weight": dims for name, dims in tensors.items()}
    return Spec("gemma4" + "-assistant" * assistant, own_keys(keys), named)


def test_gemma_4s_assistant_drafts(fork, command, tmp_path, out):
    target, head = (gemma4(is_head).write(tmp_path / f"{is_head}.gguf") for is_head in (0, 1))
    assert audit_model(head).findings == []
    with start_server(graft.serve_settings(target, ctx=256, draft_model=head), fork) as server:
        assert sample_drafts(server.client).drafted > 0
    assert command("fit", target, "--draft-model", head, "--vram", "8G").code == 0
    assert command("merge", target, head, out).refused("only as a file of its own")
    other = FAMILIES["qwen35"]().write(tmp_path / "other.gguf")
    assert command("serve", other, "--draft-model", head, "--dry-run").refused("architecture")
