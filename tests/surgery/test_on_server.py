"""What surgery writes, loaded and run by the real llama-server."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.serving.server import start_server
from tests.builders import DONOR, TRUNK, sapling_head, tensor_bytes
from tools.server_log import REPLIED, read_log
from tools.tiny_models import (
    EMBD,
    FAMILIES,
    SHARED,
    VOCAB,
    headless,
    rotated,
    shared,
    with_draft_vocabulary,
)

CANDIDATE = re.compile(r"draft candidate +0, pos +(\d+): +(\d+) \( *([\d.]+)\)")


@dataclass
class Run:
    tokens: list[int]
    drafts: list[tuple[str, ...]]  # the position, id and probability of every drafted token
    accepted: int


def run(build, model, *arguments, draft=3, prompt=(5, 80, 200, 9), length=12) -> Run:
    arguments = ["--verbose", "--no-warmup", "-fa", "auto", *map(str, arguments)]
    settings = graft.serve_settings(
        model, ctx=256, draft=draft, cache_type="f16", server_args=arguments
    )
    request = {"prompt": prompt, "n_predict": length, "temperature": 0, "ignore_eos": True}
    with start_server(settings, build) as server:
        reply = server.client.post("/completion", {**request, "return_tokens": True})
        log = read_log(server, REPLIED)
    assert len(reply["tokens"]) == length
    return Run(reply["tokens"], CANDIDATE.findall(log), reply["timings"].get("draft_n_accepted", 0))


@pytest.mark.parametrize("family", FAMILIES)
def test_stripped_and_merged_again_it_drafts_the_same(fork, tmp_path, family):
    original = FAMILIES[family]().write(tmp_path / "original.gguf")
    expected = run(fork, original)
    assert len({token for _, token, _ in expected.drafts}) > 3
    trunk = graft.strip(original, tmp_path / "trunk.gguf").files[0].output
    assert run(fork, trunk, draft=0).tokens == expected.tokens
    # With every table that this architecture is thought to accept: the loader is the judge.
    head = graft.extract(original, tmp_path / "head.gguf").output
    merged = graft.merge(trunk, head, tmp_path / "merged.gguf").output
    assert run(fork, merged) == expected
    assert graft.strip(merged, against=trunk).verified


def attuned(spec):
    """Every block adds so little to a token's embedding that the head is often right."""
    last = ("attn_output", "ffn_down", "post_attention_norm", "post_ffw_norm")
    values = {name: spec.value(name) / 100 for name in spec.tensors if any(x in name for x in last)}
    values["blk.2.nextn.eh_proj.weight"] = np.eye(EMBD, 2 * EMBD, dtype=np.float32)
    return replace(spec, values=values)


def drafted_tokens(found: Run) -> set[int]:
    return {int(token) for _, token, _ in found.drafts}


@pytest.mark.parametrize("family", SHARED)
def test_a_shared_head_drafts_within_its_vocabulary_and_changes_no_token(fork, tmp_path, family):
    spec, ids = attuned(shared(family, tied=False)), [t for t in range(VOCAB) if t % 4]
    trunk = headless(spec).write(tmp_path / "trunk.gguf")
    plain = run(fork, trunk, draft=0, length=40)
    for donor in (spec, with_draft_vocabulary(spec, ids, table=False)):
        head = donor.write(tmp_path / "donor.gguf")
        merged = graft.merge(trunk, head, tmp_path / "merged.gguf", force=True).output
        drafted = run(fork, merged, length=40)
        assert (drafted.tokens, drafted.accepted > 5) == (plain.tokens, True)
        assert (drafted_tokens(drafted) <= set(ids)) == (donor is not spec)
        assert graft.strip(merged, against=trunk).verified


@pytest.mark.parametrize("family", ["gemma3", "qwen35", "rotated llama"])
def test_a_list_of_every_token_in_any_order_drafts_as_no_list_does(fork, tmp_path, family):
    spec = FAMILIES[family.split()[-1]]()
    whole = (rotated(spec) if "rotated" in family else spec).write(tmp_path / "whole.gguf")
    donor = with_draft_vocabulary(spec, range(VOCAB)[::-1], table=False).write(tmp_path / "d.gguf")
    merged = graft.merge(whole, donor, tmp_path / "merged.gguf", replace=True).output
    assert run(fork, merged) == run(fork, whole)


def test_a_window_pattern_as_an_array(fork, tmp_path):
    original = FAMILIES["gemma3"]().write(tmp_path / "original.gguf")
    trunk = graft.strip(original, tmp_path / "trunk.gguf").files[0].output
    key = "gemma3.attention.sliding_window_pattern"
    bare = graft.edit(trunk, tmp_path / "bare.gguf", delete=[key]).output
    listed = graft.edit(bare, tmp_path / "listed.gguf", values={key: [True, False]}).output
    merged = graft.merge(listed, original, tmp_path / "merged.gguf").output
    assert run(fork, merged, length=24) == run(fork, original, length=24)


def test_a_sidecar_keeps_its_draft_vocabulary(fork, tmp_path):
    spec = with_draft_vocabulary(FAMILIES["qwen35"](), range(0, VOCAB, 2))
    original, trunk = (
        spec.write(tmp_path / "original.gguf"),
        headless(spec).write(tmp_path / "t.gguf"),
    )
    sidecar = graft.extract(original, tmp_path / "mtp.gguf", sidecar=True).output
    arguments = ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "-md", sidecar]
    assert run(fork, trunk, *arguments, draft=0) == run(fork, original)


def test_another_head_drafts_differently(fork, tmp_path):
    spec, name = FAMILIES["step35"](), "blk.4.ffn_up.weight"  # in the last of three head blocks
    original = spec.write(tmp_path / "original.gguf")
    donor = replace(spec, values={name: -spec.value(name)}).write(tmp_path / "donor.gguf")
    swapped = graft.merge(original, donor, tmp_path / "swapped.gguf", replace=True).output
    before, after = run(fork, original), run(fork, swapped)
    assert after.tokens == before.tokens
    assert after.drafts[:2] == before.drafts[:2]
    assert after.drafts != before.drafts


@pytest.mark.parametrize("family", ["qwen35moe", "step35", "deepseek4", "qwen4exp"])
def test_a_sidecar_drafts_as_the_head_did(fork, tmp_path, family):
    original = FAMILIES[family]().write(tmp_path / "original.gguf")
    trunk = graft.strip(original, tmp_path / "trunk.gguf").files[0].output
    sidecar = graft.extract(original, tmp_path / "mtp.gguf", sidecar=True).output
    arguments = ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "-md", sidecar]
    assert run(fork, trunk, *arguments, draft=0) == run(fork, original)


def test_recurrent_layers_as_an_array(fork, tmp_path):
    original = FAMILIES["qwen35"]().write(tmp_path / "original.gguf")
    trunk = graft.strip(original, tmp_path / "trunk.gguf").files[0].output
    values = {"qwen35.attention.recurrent_layers": [True, True, True, False]}
    listed = graft.edit(trunk, tmp_path / "listed.gguf", values=values).output
    merged = graft.merge(listed, original, tmp_path / "merged.gguf").output
    assert run(fork, merged) == run(fork, original)


def test_on_sapling_a_change_of_head_or_layout_never_changes_the_text(fork, tmp_path):
    prompt = "<|im_start|>user\nExplain sort.<|im_end|>\n<|im_start|>assistant\n"
    options = {"prompt": prompt, "length": 48}
    plain = run(fork, TRUNK, draft=0, **options)
    odd = tmp_path / "odd.gguf"  # aligned to 64, with bytes after its last tensor
    graft.edit(TRUNK, odd, values={"general.alignment": 64})
    odd.write_bytes(odd.read_bytes() + b"signature")
    small = graft.extract(DONOR, tmp_path / "small.gguf", quant="Q4_0", shared_head=True).output
    merged = graft.merge(odd, small, tmp_path / "merged.gguf").output
    assert (
        tensor_bytes(merged)["blk.4.ffn_down.weight"]
        != tensor_bytes(DONOR)["blk.4.ffn_down.weight"]
    )
    lean = graft.merge(TRUNK, DONOR, tmp_path / "lean.gguf").output
    rotated = graft.extract(lean, tmp_path / "mtp.gguf", sidecar=True).output
    sidecar = ["--spec-type", "draft-mtp", "-md", rotated]
    ids = sorted({*plain.tokens[4:], *range(0, 2000, 4)})
    short = graft.merge(TRUNK, sapling_head(tmp_path, ids), tmp_path / "listed.gguf").output
    listed = run(fork, short, **options)
    assert drafted_tokens(listed) <= set(ids)
    assert graft.strip(short, against=TRUNK).verified
    assert run(fork, short, draft=0, **options) == plain
    beside = run(fork, TRUNK, *sidecar, draft=0, **options)
    for drafted in (run(fork, merged, **options), beside, listed):
        assert drafted.tokens == plain.tokens
        assert drafted.accepted > 10
