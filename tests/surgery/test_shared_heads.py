"""Heads in the shared layout and draft vocabularies, as files. test_on_server.py runs them."""

import json
import struct

import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from gguf_graft.surgery.thin import take_apart
from tests import builders
from tests.builders import (
    DONOR,
    I32,
    SAMPLES,
    TOKENS,
    TRUNKS,
    WIDTH,
    codes,
    floats,
    model,
    rotation_keys,
    sha256,
    shared_head,
    tensor_bytes,
    values,
)
from tests.hub_server import serving
from tools.tiny_models import FAMILIES, SHARED, headless, rotated

IDS = [0, 1, 2, 7, 20, 21, 39]
D2T, TABLE = "blk.2.nextn.d2t", "blk.2.nextn.shared_head_head.weight"
HEADS = {".attention.head_count": ("I", 4)}
TRAINING = {"version": 1, "model": "Outline", "tokens": 12000, "command": ["graft", "train"]}
TRAINED = {"graft.training": ("s", json.dumps(TRAINING))}


def trunk(arch="llama", keys=None, **options):
    return model(arch=arch, keys=HEADS | (keys or {}), **options)


def rows(data: bytes, ids, count=TOKENS) -> bytes:
    size = len(data) // count
    return b"".join(data[token * size : (token + 1) * size] for token in ids)


def errors(report) -> list[tuple[str, str]]:
    return [(f.code, f.message) for f in report.findings if f.severity == "error"]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("matrix", ["output", "token_embd"])
@pytest.mark.parametrize("ids", [IDS, [39, 3, 4, 0]], ids=["ascending", "in any order"])
def test_a_merge_cuts_the_table_from_the_trunk(save, round_trip, order, matrix, ids):
    base = trunk(order=order, trailer=b"signed")
    if matrix == "token_embd":
        del base.tensors["output.weight"]
    base.tensors[f"{matrix}.scale"] = floats("scale", (1,), order)
    head = save(shared_head(base, ids))
    planned = graft.merge(save(base), head, dry_run=True).plan
    report = round_trip(save(base), head)
    found = tensor_bytes(report.output)
    assert found[TABLE] == rows(base.tensors[f"{matrix}.weight"][2], ids)
    assert found["blk.2.nextn.shared_head_head.scale"] == base.tensors[f"{matrix}.scale"][2]
    assert open_model(report.output).tensors[TABLE].shape == (WIDTH, len(ids))
    summary = graft.inspect(report.output).head
    assert (planned, planned.size) == (report.plan, report.output.stat().st_size)
    assert (planned.head_tensor_count, planned.head_size) == (summary.tensor_count, summary.size)
    assert values(report.output)["graft.head_tensor_count"] == summary.tensor_count == 18
    assert summary.draft_vocabulary == len(ids)


def test_a_heads_own_table_is_kept_and_shipped(tmp_path, save, round_trip):
    head = shared_head(trunk(), IDS)
    head.tensors[TABLE] = floats("own", (WIDTH, len(IDS)))
    merged = round_trip(save(trunk()), save(head)).output
    assert tensor_bytes(merged)[TABLE] == head.tensors[TABLE][2]
    assert TABLE in tensor_bytes(take_apart(open_model(merged), tmp_path).head)


@pytest.mark.parametrize("tied", [False, True])
def test_rows_of_a_rotated_matrix_are_listed_as_rotated(save, round_trip, tied):
    listed = ["blk.0.attn_q.weight", *["output.weight"] * (not tied)]
    base = trunk(keys=rotation_keys(listed, ["token_embd.weight"]))
    if tied:
        del base.tensors["output.weight"]
    merged = round_trip(save(base), save(shared_head(base, IDS))).output
    assert values(merged)["prism.hadamard.weight_names"] == [*listed, TABLE]
    plain = trunk(keys=rotation_keys(listed[:1], ["token_embd.weight"]))
    merged = round_trip(save(plain), save(shared_head(plain, IDS))).output
    assert values(merged)["prism.hadamard.weight_names"] == listed[:1]


@pytest.mark.parametrize("kind", TRUNKS)
def test_on_a_ternary_trunk_every_way_back_gives_the_same_file(tmp_path, round_trip, kind):
    ids, table = range(5, 2000, 3), "blk.4.nextn.shared_head_head.weight"
    head = builders.sapling_head(tmp_path, ids)
    merged = round_trip(TRUNKS[kind], head).output
    opened = open_model(merged)
    matrix = opened.tensors["output.weight"]
    assert opened.tensors[table].type == matrix.type
    assert opened.tensors[table].read() == rows(matrix.read(), ids, matrix.shape[1])

    extracted = graft.extract(merged, tmp_path / "again.gguf", embed_tokens=False).output
    thin = take_apart(opened, tmp_path).head
    assert (table in tensor_bytes(extracted), table in tensor_bytes(thin)) == (True, False)
    other = graft.merge(TRUNKS[kind], DONOR, tmp_path / "other.gguf").output
    for base, donor in ((TRUNKS[kind], thin), (other, head), (merged, head)):
        again = graft.merge(base, donor, tmp_path / "out.gguf", replace=True, force=True)
        assert sha256(again.output) == sha256(merged)
    again = graft.merge(TRUNKS[kind], extracted, tmp_path / "out.gguf", force=True)
    assert not graft.diff(merged, again.output).tensors
    assert {k for k, v in values(again.output).items() if v != values(merged)[k]} == {
        "graft.donor.name"
    }
    smaller = graft.extract(merged, tmp_path / "q4.gguf", quant="Q4_0")
    assert smaller.requantized
    assert tensor_bytes(smaller.output)["blk.4.nextn.d2t"] == struct.pack(f"<{len(ids)}i", *ids)


@pytest.mark.parametrize("replacing", [False, True])
def test_the_rows_of_a_remote_trunk_are_fetched_once(tmp_path, save, monkeypatch, replacing):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    base = trunk(tokens=4000)
    path, head = save(base), save(shared_head(base, range(0, 4000, 2)))
    expected = graft.merge(path, head, tmp_path / "local.gguf").output
    given = expected if replacing else path
    with serving(tmp_path) as site:
        report = graft.merge(site.url(given.name), head, tmp_path / "remote.gguf", replace=True)
    assert sha256(report.output) == sha256(expected)
    assert report.plan.download_size < path.stat().st_size
    assert site.sent <= given.stat().st_size
    assert len(site.file_requests) < 10


@pytest.mark.parametrize(
    ("d2t", "cause"),
    [
        ([3, TOKENS], "lists token 40, and the vocabulary runs from 0 to 39"),
        ([-1, 3], "lists token -1"),
        ([3, 4, 3], "lists token 3 more than once"),
        ([0] * 41, "lists 41 tokens, and the vocabulary has only 40"),
        (floats("", (4,)), "is F32 [4], and must be one row of I32 ids"),
        (((2, 2), I32, struct.pack("<4i", 0, 1, 2, 3)), "is I32 [2, 2]"),
        (((0,), I32, b""), "is I32 [0]"),
    ],
)
def test_a_bad_draft_vocabulary_is_refused(save, out, command, d2t, cause):
    head = shared_head(trunk(), d2t if isinstance(d2t, list) else None)
    head.tensors.setdefault(D2T, d2t)
    assert command("merge", save(trunk()), save(head), out).refused(f"{D2T} {cause}")
    [(code, message)] = errors(graft.inspect(save(head)))
    assert (code, cause in message, out.exists()) == ("draft-vocabulary", True, False)


def test_a_draft_vocabulary_needs_a_table_and_an_engine_that_reads_it(save, command):
    def merged(base, head) -> str:
        return errors(graft.merge(save(base), save(head), dry_run=True))[-1][1]

    head = shared_head(trunk(), IDS)
    whole = trunk(keys={".block_count": ("I", 3), ".nextn_predict_layers": ("I", 1)})
    whole.tensors |= head.tensors
    assert "has no nextn.shared_head_head.weight" in errors(graft.inspect(save(whole)))[0][1]
    assert command("audit", save(whole)).code == 1

    unknown = trunk()
    unknown.tensors["output.weight"] = ((WIDTH, TOKENS), builders.UNKNOWN, bytes(640))
    assert "cannot cut from TYPE_156" in merged(unknown, head)
    head.tensors[TABLE] = floats("", (WIDTH, TOKENS))
    assert f"lists 7 tokens, and {TABLE} is [32, 40]" in merged(trunk(), head)
    other = model(arch="qwen3next", head=1)
    other.tensors[D2T] = head.tensors[D2T]
    assert "is not read in a qwen3next head" in merged(model(arch="qwen3next"), other)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("blk.2.attn_k_norm.weight", None, "the head lacks attn_k_norm.weight"),
        ("blk.2.attn_k.weight", (WIDTH, WIDTH), "is [32, 32], and a llama head of these widths"),
        ("blk.2.ffn_down.weight", (8, WIDTH), "needs [6, 32]"),
        ("blk.2.attn_q.bias", (WIDTH,), "is no part of a llama head"),
        ("blk.3.attn_norm.weight", (WIDTH,), "has one block, not 2"),
    ],
)
def test_a_block_that_the_loader_would_refuse_is_not_merged(save, out, command, name, shape, cause):
    head = shared_head(trunk())
    head.tensors[name] = floats(name, shape or ())
    if shape is None:
        del head.tensors[name]
    assert command("merge", save(trunk()), save(head), out).refused(cause)
    assert errors(graft.inspect(save(head)))[0][0] == "head-layout"


def test_the_head_has_no_window_and_a_feed_forward_of_its_own(save, round_trip):
    window = "gemma3.attention.sliding_window_pattern"
    keys = {window: ("?", [True, True]), ".feed_forward_length": ("I", 64)}
    head = shared_head(trunk("gemma3", {".feed_forward_length": ("I", 128)}))
    report = round_trip(save(trunk("gemma3", keys)), save(head))
    assert values(report.output)[window] == [True, True, False]
    assert values(report.output)["gemma3.feed_forward_length"] == 64
    assert codes(report) == ["setting", "needs-fork"]


def test_merge_and_inspect_say_what_needs_the_fork(tmp_path, save, command, out):
    def needs(path) -> list[str]:
        report = command("inspect", path, "--json").json
        assert bool(report["needs_fork"]) == ("needs-fork" in str(report["findings"]))
        return report["needs_fork"]

    merged = command("merge", save(trunk()), save(shared_head(trunk(), IDS)), out)
    for text in (merged.err, command("inspect", out).out):
        assert "a head for llama and a draft vocabulary: it needs graft's fork" in text
        assert "`graft strip`" in text
    assert needs(out) == ["shared-layout", "draft-vocabulary"]
    assert needs(graft.strip(out, tmp_path / "back.gguf").files[0].output) == []
    assert [needs(path) for path in TRUNKS.values()] == [["tensor-type"], ["tensor-type"], []]
    assert needs(graft.merge(TRUNKS["Q2_0"], DONOR, out, force=True).output) == []
    head = builders.sapling_head(tmp_path, [1, 2])
    assert needs(graft.merge(TRUNKS["Q2_0"], head, out, force=True).output) == ["draft-vocabulary"]
    assert needs(rotated(FAMILIES["qwen3next"]()).write(out)) == ["rotated-table"]


@pytest.mark.parametrize("family", SHARED)
def test_a_strip_gives_the_model_that_never_had_a_head(tmp_path, family):
    spec = FAMILIES[family]()
    whole = spec.write(tmp_path / "whole.gguf")
    assert graft.strip(whole, against=headless(spec).write(tmp_path / "trunk.gguf")).verified
    assert codes(graft.inspect(whole)) == ["needs-fork"]


def test_the_record_of_training_goes_where_the_head_does(tmp_path, save, round_trip, command):
    merged = round_trip(save(trunk()), save(shared_head(trunk(), IDS, TRAINED))).output
    assert graft.inspect(merged).training == TRAINING
    assert "model Outline; tokens 12,000; command graft train\n" in command("inspect", merged).out
    assert graft.inspect(graft.extract(merged, tmp_path / "h.gguf").output).training == TRAINING
    assert graft.inspect(take_apart(open_model(merged), tmp_path).head).training == TRAINING
    assert command("extract", merged, tmp_path / "s.gguf", "--sidecar").refused("as a sidecar")
    sidecar = graft.extract(save(model(head=1, keys=TRAINED)), tmp_path / "s.gguf", sidecar=True)
    assert graft.inspect(sidecar.output).training == TRAINING
    untrained = save(shared_head(trunk()))
    swapped = graft.merge(merged, untrained, tmp_path / "swapped.gguf", replace=True).output
    assert "graft.training" not in values(swapped)


@pytest.mark.parametrize(
    "value",
    [("s", "{"), ("s", "[1]"), ("I", 1), ("s", ["{}"]), ("s", '{"a":' * 500 + "1" + "}" * 500)],
)
def test_a_damaged_record_of_training_is_only_a_warning(save, round_trip, command, value):
    head = save(shared_head(trunk(), keys={"graft.training": value}))
    merged = round_trip(save(trunk()), head).output
    assert "warning: graft.training is damaged" in command("inspect", merged).out
    assert command("inspect", merged, "--json").json["training"] is None


def test_the_frozen_samples(tmp_path, out):
    base, head, merged = (
        SAMPLES / f"shared-{name}.gguf" for name in ("trunk", "head-v1", "merged-v1")
    )
    assert sha256(graft.merge(base, head, out, graft_format=1).output) == sha256(merged)
    assert graft.strip(merged, against=base).verified
    report = graft.inspect(merged)
    assert (report.head.draft_vocabulary, report.training["version"]) == (len(IDS), 1)
