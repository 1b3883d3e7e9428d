import gguf
import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import DONOR, TRUNK, codes, model, sha256, tensor_bytes, values

EMBED, SHARED = "blk.2.nextn.embed_tokens.weight", "blk.2.nextn.shared_head_head.weight"


@pytest.mark.parametrize(
    ("options", "head_hash", "merged_hash"),
    [
        (
            [],
            "6458805addb7dfc330ce991fd36b68b0170988ae9d6bb45349cdc99d734c3393",
            "76a97fab7fe7c52aada327d48c8081945f72610a146fa0894a666dfaf830fc32",
        ),
        (
            ["--no-embed-tokens"],
            "0483da52bcba7c32c01e8493d58d9054cc147b3cdd41efb5b64c6557b667745a",
            "d4108701d20c997860ee89e4503031e2cfe54e0a6eb6dfdf31d52b7e72f2bb47",
        ),
    ],
    ids=["fat", "lean"],
)
def test_the_reference_layout_gives_the_published_scripts_bytes(
    tmp_path, out, command, options, head_hash, merged_hash
):
    head = tmp_path / "head.gguf"
    assert command("extract", DONOR, head, "--reference-layout", *options).code == 0
    assert command("merge", TRUNK, head, out, "--reference-layout").code == 0
    assert (sha256(head), sha256(out)) == (head_hash, merged_hash)
    graft.merge(TRUNK, DONOR, out, reference_layout=True, embed_tokens=not options, force=True)
    assert sha256(out) == merged_hash


@pytest.mark.parametrize("tied", [False, True])
def test_tables_are_copies_of_the_donors(save, out, tied):
    donor = model(head=1)
    if tied:
        del donor.tensors["output.weight"]
    graft.extract(save(donor), out, shared_head=True)
    head = tensor_bytes(out)
    assert list(head) == [*(name for name in donor.tensors if "blk.2" in name), EMBED, SHARED]
    assert head[EMBED] == donor.tensors["token_embd.weight"][2]
    assert head[SHARED] == donor.tensors["token_embd.weight" if tied else "output.weight"][2]


def test_a_heads_own_table_is_kept_and_scales_follow_their_matrix(save, out):
    donor = model(head=1)
    donor.tensors[EMBED] = builders.floats("own", (32, 40))
    donor.tensors["output.scale"] = builders.floats("scale", (1,))
    graft.extract(save(donor), out, shared_head=True)
    head = tensor_bytes(out)
    assert head[EMBED] == donor.tensors[EMBED][2]
    assert head["blk.2.nextn.shared_head_head.scale"] == donor.tensors["output.scale"][2]


@pytest.mark.parametrize(
    ("donor", "cause"),
    [
        (model(head=1, arch="mellum"), "llama.cpp does not read"),
        (
            model(head=1, keys=builders.rotation_keys(["output.weight"], ["token_embd.weight"])),
            "stored rotated",
        ),
    ],
)
def test_a_table_is_added_only_where_it_would_work(save, out, command, donor, cause):
    path = save(donor)
    assert command("extract", path, out, "--shared-head").refused(cause)
    trunk = save(model(arch=donor.keys["general.architecture"][1]))
    assert command("merge", trunk, path, out, "--embed-tokens").refused(cause)
    assert codes(graft.extract(path, out)) == ["no-embedding-table"]
    assert EMBED not in tensor_bytes(out)


@pytest.mark.parametrize("reference_layout", [False, True])
def test_a_head_that_straddles_shards_is_the_same_head(tmp_path, out, reference_layout):
    donor = model(head=1)
    graft.extract(donor.write(tmp_path / "d.gguf"), out, reference_layout=reference_layout)
    for shard in donor.write_split(tmp_path / "d", 3, 5):
        report = graft.extract(
            shard, tmp_path / "h.gguf", reference_layout=reference_layout, force=True
        )
        assert sha256(report.output) == sha256(out)
    graft.extract(shard, out, sidecar=True, force=True)
    assert not any(key.startswith("split.") for key in values(out))


def test_a_model_without_a_head_is_refused(out, command, save):
    assert command("extract", TRUNK, out).refused("has no MTP head")
    missing = save(model(keys={".block_count": ("I", 3), ".nextn_predict_layers": ("I", 1)}))
    assert command("extract", missing, out).refused("though its keys declare one")


def test_a_sidecar_holds_the_tables_and_serves_as_a_donor(tmp_path, out):
    graft.extract(DONOR, out, sidecar=True)
    outside = {t.name for t in gguf.GGUFReader(out).tensors if not t.name.startswith("blk.4.")}
    assert outside == {"token_embd.weight", "output.weight", "output_norm.weight"}
    assert values(DONOR).items() <= values(out).items()
    assert graft.inspect(out).kind == "sidecar"
    merged = [
        graft.merge(TRUNK, d, tmp_path / f"{d.name}.m", embed_tokens=True) for d in (DONOR, out)
    ]
    assert sha256(merged[0].output) == sha256(merged[1].output)


@pytest.mark.parametrize(
    "options",
    [
        ["--sidecar", "--reference-layout"],
        ["--quant", "Q8_0", "--reference-layout"],
        ["--sidecar", "--no-embed-tokens"],
        ["--sidecar", "--shared-head"],
    ],
)
def test_options_that_contradict_each_other(out, command, options):
    assert command("extract", DONOR, out, *options).refused("cannot be combined")


@pytest.mark.parametrize(("quant", "tolerance"), [("Q8_0", 0.005), ("q4_0", 0.13)])
def test_quant_shrinks_the_matrices_and_nothing_else(save, out, quant, tolerance):
    donor = model(head=1, width=64)
    donor.tensors["blk.2.ffn_gate_inp.weight"] = builders.floats("router", (64, 4))
    donor.tensors["blk.2.ffn_up_exps.weight"] = builders.floats("experts", (64, 3, 4))
    donor.tensors["blk.2.ffn_down.weight"] = builders.floats("odd rows", (40, 2))
    assert graft.extract(save(donor), out, quant=quant, embed_tokens=False).requantized == 3
    for tensor in gguf.GGUFReader(out).tensors:
        matrix = any(part in tensor.name for part in ("attn_q", "eh_proj", "exps"))
        assert tensor.tensor_type.name == (quant.upper() if matrix else "F32")
        error = gguf.dequantize(tensor.data, tensor.tensor_type).ravel() - np.frombuffer(
            donor.tensors[tensor.name][2], "<f4"
        )
        assert np.abs(error).max() <= (tolerance if matrix else 0)


def test_quant_never_makes_a_tensor_larger(out):
    report = graft.extract(DONOR, out, quant="Q8_0")
    assert (report.requantized, codes(report)) == (0, ["already-small"])
    assert graft.extract(DONOR, out, quant="Q4_0", force=True).size < report.size
    assert {t.type.name for t in open_model(out).tensors.values()} == {"F32", "Q4_K", "Q4_0"}


def test_quant_refusals(save, out, command):
    assert command("extract", DONOR, out, "--quant", "Q2_K").refused(
        "cannot quantise a head to Q2_K"
    )
    big = save(model(head=1, order=">"))
    assert command("extract", big, out, "--quant", "Q8_0").refused("big-endian")
    donor = model(head=1)
    donor.tensors["blk.2.attn_q.weight"] = ((32, 1), builders.F32, b"\xff" * 128)
    assert command("extract", save(donor), out, "--quant", "Q8_0").refused("attn_q.weight holds")
    assert not out.exists()
