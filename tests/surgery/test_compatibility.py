import re
import struct

import pytest

import gguf_graft as graft
from tests import builders
from tests.builders import codes, model, rotation_keys, values

OTHER_TOKENS = {"tokenizer.ggml.tokens": ("s", [f"u{i}" for i in range(builders.TOKENS)])}
ROTATED = "blk.2.attn_q.weight"


@pytest.mark.parametrize("extracted", [False, True], ids=["donor", "head file"])
@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"arch": "qwen3next"}, "architecture", "qwen35 in the trunk and qwen3next in the head"),
        ({"order": ">"}, "byte-order", "little-endian in the trunk and big-endian in the head"),
        ({"width": 64}, "width", "embedding_length is 32 in the trunk and 64 in the head"),
        ({"keys": {".expert_count": ("I", 8)}}, "width", "is 4 in the trunk and 8 in the head"),
        ({"keys": {".attention.head_count_kv": ("I", 4)}}, "width", "is 2 in the trunk and 4 in"),
        (
            {"keys": {".attention.head_count_kv": ("I", [0, 4, 4])}},
            "width",
            "is 2 in the trunk and 4",
        ),
        ({"width": 64, "keys": {".embedding_length": ("I", 32)}}, "shape", r"is \[64\], .* \[32\]"),
        ({"tokens": 50}, "vocabulary-size", "40 tokens in the trunk and 50 in the head"),
        ({"keys": OTHER_TOKENS}, "tokenizer", "40 of 40 runs .* in the trunk and .* in the head"),
        ({"keys": rotation_keys([ROTATED])}, "rotation", f"{ROTATED} is stored rotated"),
    ],
)
def test_a_head_that_cannot_work_is_refused(
    tmp_path, save, out, command, extracted, options, code, cause
):
    trunk, head = save(model(keys={".expert_count": ("I", 4)})), save(model(head=1, **options))
    if extracted:
        head = graft.extract(head, tmp_path / "head.gguf", embed_tokens=False).output
    refusal = command("merge", trunk, head, out)
    assert refusal.refused("does not suit")
    assert re.search(cause, refusal.err)
    dry = command("merge", trunk, head, out, "--dry-run", "--json")
    assert (dry.code, dry.json["compatible"], dry.json["plan"]) == (1, False, None)
    assert dry.json["findings"][0]["code"] == code
    assert not out.exists()


def test_a_published_head_is_checked_as_far_as_it_can_be(tmp_path, save):
    def dry_run(trunk, **options):
        head = graft.extract(
            save(model(head=1)), tmp_path / "h", reference_layout=True, force=True, **options
        )
        return codes(graft.merge(save(trunk), head.output, dry_run=True))

    assert dry_run(model(), embed_tokens=False) == ["tokenizer-unchecked"]
    assert dry_run(model(tokens=50)) == ["vocabulary-size", "shape"]
    assert "layer-array" in dry_run(model(keys={".swiglu_clamp_exp": ("f", [1, 2])}))


@pytest.mark.parametrize(
    ("shared", "donor", "code"),
    [
        (
            {},
            {"keys": {"tokenizer.ggml.tokens": ("s", [*(f"t{i}" for i in range(39)), "<tool>"])}},
            "tokens-differ",
        ),
        (
            {"keys": {".rope.freq_base": ("f", 1e4)}},
            {"keys": {".rope.freq_base": ("f", 1e6)}},
            "setting",
        ),
        ({"arch": "phi3"}, {}, "no-mtp-graph"),
        ({"arch": "deepseek4"}, {}, "shadowed-tensors"),
        ({}, {"head": 2}, "several-blocks"),
        ({}, {"blocks": 3}, "depth"),
    ],
)
def test_a_doubtful_head_is_merged_with_a_warning(save, round_trip, shared, donor, code):
    report = round_trip(save(model(**shared)), save(model(**{"head": 1, **shared, **donor})))
    assert [(finding.severity, finding.code) for finding in report.findings] == [("warning", code)]


def test_a_rotated_head_needs_the_same_rotation(tmp_path, save, round_trip, command):
    donor = save(model(head=1, keys=rotation_keys(["output.weight", ROTATED])))
    head = graft.extract(donor, tmp_path / "head.gguf").output
    trunk = graft.strip(donor, tmp_path / "trunk.gguf").files[0].output
    assert values(trunk)["prism.hadamard.weight_names"] == ["output.weight"]
    merged = round_trip(trunk, head).output
    assert values(merged)["prism.hadamard.weight_names"] == ["output.weight", ROTATED]
    other = save(model(keys=rotation_keys(["output.weight"], signs=-1)))
    assert codes(graft.merge(other, head, dry_run=True)) == ["rotation"]
    assert command("extract", donor, tmp_path / "h", "--reference-layout").refused("stored rotated")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("last", "found"), [(-0.1, ["negative-norm"]), (0.1, [])])
def test_all_negative_norms_name_their_cause(save, out, order, last, found):
    donor = model(head=1, order=order)
    donor.tensors["blk.2.nextn.enorm.weight"] = (
        (32,),
        0,
        struct.pack(f"{order}32f", *[-0.4] * 31, last),
    )
    path, trunk = save(donor), save(model(order=order))
    for report in (
        graft.inspect(path),
        graft.extract(path, out),
        graft.merge(trunk, path, dry_run=True),
    ):
        assert codes(report) == found
        assert all("+1 shift" in finding.message for finding in report.findings)


def test_ternary_types_without_rotation_keys_warn(out):
    assert codes(graft.inspect(builders.TRUNK)) == ["needs-fork"]
    keys = [key for key in values(builders.TRUNK) if key.startswith("prism.")]
    graft.edit(builders.TRUNK, out, delete=keys)
    for report in (graft.inspect(out), graft.merge(out, builders.DONOR, dry_run=True)):
        assert codes(report) == ["ternary-without-rotation", "needs-fork"]


def test_a_dry_run_shows_the_plan_and_writes_nothing(tmp_path, out, command):
    outcome = command("merge", builders.TRUNK, builders.DONOR, out, "--dry-run")
    assert outcome.code == 0
    for fact in ("rotated embedding table", "Would write", "15 tensors", "qwen35.block_count"):
        assert fact in outcome.out
    assert builders.listing(tmp_path) == []
