import hashlib
import struct

import gguf
import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import DONOR, TRUNK, TRUNKS, codes, model, sha256, tensor_bytes, values


def test_the_gguf_package_reads_what_merge_writes(save, out):
    trunk = save(model())
    graft.merge(trunk, save(model(head=1)), out)
    before, after = gguf.GGUFReader(trunk), gguf.GGUFReader(out)
    for old, new in zip(before.tensors, after.tensors, strict=False):
        assert (old.name, old.data.tobytes()) == (new.name, new.data.tobytes())
        assert old.data_offset - before.data_offset == new.data_offset - after.data_offset
    own = {k: f.contents() for k, f in after.fields.items() if k.startswith("graft.")}
    head = sorted((t.name, t.data.tobytes()) for t in after.tensors if t.name.startswith("blk.2."))
    assert own.pop("graft.trunk.keys") and own.pop("graft.types_checksum")
    assert own == {
        "graft.head.sha256": hashlib.sha256(b"".join(data for _, data in head)).hexdigest(),
        "graft.donor.name": "model1.gguf",
        "graft.head_blocks": [2],
        "graft.head_tensor_count": 4,
        "graft.tool": "gguf-graft merge 2",
        "graft.format_version": 2,
        "graft.trunk.layout": '{"files":[{"tensors":6}]}',
        "graft.trunk.sha256": sha256(trunk),
    }


@pytest.mark.parametrize("fat", [False, True])
@pytest.mark.parametrize("trunk", TRUNKS.values(), ids=TRUNKS)
def test_a_whole_donor_gives_the_bytes_of_its_extracted_head(tmp_path, out, round_trip, trunk, fat):
    head = graft.extract(DONOR, tmp_path / "head.gguf", embed_tokens=fat).output
    report = graft.merge(trunk, DONOR, out, embed_tokens=fat)
    assert report.plan.embed_tokens == fat
    assert (report.plan.size, report.trunk_sha256) == (out.stat().st_size, [sha256(trunk)])
    assert sha256(round_trip(trunk, head).output) == sha256(out)


def test_a_head_of_several_blocks_is_renumbered(save, round_trip):
    donor = model(blocks=9, head=3, arch="step35")
    report = round_trip(save(model(arch="step35")), save(donor), embed_tokens=True)
    merged = tensor_bytes(report.output)
    assert (codes(report), report.plan.head_blocks) == (["depth"], [2, 3, 4])
    for block in range(3):
        assert (
            merged[f"blk.{2 + block}.attn_q.weight"]
            == donor.tensors[f"blk.{9 + block}.attn_q.weight"][2]
        )
        assert f"blk.{2 + block}.nextn.embed_tokens.weight" in merged
    assert values(report.output)["step35.nextn_predict_layers"] == 3


@pytest.mark.parametrize(
    "name", ["blk.0.attn_q.weight", "blk.1.attn_norm.weight"], ids=["middle", "last"]
)
def test_an_unknown_type_is_copied_by_its_offsets(save, out, round_trip, name):
    trunk, donor = model(), model(head=1)
    trunk.tensors[name] = ((9, 9), builders.UNKNOWN, b"x" * 77)
    donor.tensors["blk.2.attn_norm.weight"] = ((9,), builders.UNKNOWN, b"y" * 33)
    report = round_trip(save(trunk), graft.extract(save(donor), out).output)
    merged = tensor_bytes(report.output)
    assert merged[name] == b"x" * 77 + bytes(19)
    assert merged["blk.2.attn_norm.weight"] == b"y" * 33 + bytes(31)


@pytest.mark.parametrize(("ours", "theirs"), [(64, 32), (32, 256)])
def test_the_trunks_alignment_holds_without_gaps(save, round_trip, ours, theirs):
    trunk = model(keys={"general.alignment": ("I", ours)}, trailer=b"signed" * 50)
    donor = model(head=1, keys={"general.alignment": ("I", theirs)})
    merged = open_model(round_trip(save(trunk), save(donor), embed_tokens=True).output)
    position = merged.shards[0].data_start
    for tensor in merged.tensors.values():  # as llama.cpp's loader demands
        assert tensor.start == position
        position += tensor.size + -tensor.size % ours


def test_a_trunk_with_gaps_and_a_shuffled_table_is_restored(tmp_path, save, round_trip):
    trunk = model()
    trunk.tensors = {name: builders.floats(name, (8,)) for name in ("first", "second")}
    data = bytearray(trunk.encode() + bytes(range(96)))
    for name, offset in ((b"first", 96), (b"second", 32)):
        struct.pack_into("<Q", data, data.index(name) + len(name) + 16, offset)
    (tmp_path / "gaps.gguf").write_bytes(data)
    merged = round_trip(tmp_path / "gaps.gguf", save(model(head=1))).output
    assert tensor_bytes(merged)["first"] == bytes(range(32, 64))


def test_a_table_that_the_loader_would_refuse_is_left_out(save, round_trip):
    donor, name = model(head=1, arch="mellum"), "blk.2.nextn.embed_tokens.weight"
    donor.tensors[name] = donor.tensors["token_embd.weight"]
    report = round_trip(save(model(arch="mellum")), save(donor))
    assert codes(report) == ["tables-dropped"]
    assert name not in tensor_bytes(report.output)


def test_a_declared_but_missing_head_is_filled(save, round_trip):
    keys = {".block_count": ("I", 3), ".nextn_predict_layers": ("I", 1)}
    trunk = save(model(keys=keys | {".attention.head_count_kv": ("I", [0, 2, 0])}))
    assert (graft.inspect(trunk).head.state, codes(graft.inspect(trunk))) == (
        "missing",
        ["missing-head"],
    )
    merged = round_trip(trunk, save(model(head=1))).output
    assert open_model(merged).head.blocks == (2,)
    assert values(merged)["qwen35.block_count"] == 3
    assert values(merged)["qwen35.attention.head_count_kv"] == [0, 2, 2]


@pytest.mark.parametrize("count", [2, 3])
def test_a_head_without_its_key_is_reported_and_still_usable(save, out, round_trip, count):
    donor = model(head=1, keys={".block_count": ("I", count)})
    del donor.keys["qwen35.nextn_predict_layers"]
    path, trunk = save(donor), save(model())
    for report in (graft.inspect(path), round_trip(trunk, path), graft.strip(path, against=trunk)):
        assert codes(report) == ["head-keys-disagree"]
    graft.extract(path, out)
    assert open_model(out).head.state == "present"


@pytest.mark.parametrize(
    ("key", "ours", "theirs", "merged"),
    [
        ("attention.head_count_kv", ("I", [0, 2]), ("I", [0, 2, 2]), [0, 2, 2]),
        ("attention.head_count_kv", ("i", [0, 2]), ("I", 2), [0, 2, 2]),
        ("attention.head_count_kv", ("I", 2), ("I", [2, 2, 2]), 2),
        ("feed_forward_length", ("I", 8), ("I", [8, 8, 16]), [8, 8, 16]),
        ("attention.recurrent_layers", ("?", [True, True]), None, [True, True, False]),
        (
            "attention.sliding_window_pattern",
            ("?", [False, False]),
            ("?", [False, False, True]),
            [False, False, True],
        ),
        (
            "attention.sliding_window_pattern",
            ("?", [True, True]),
            ("?", [True, True]),
            [True, True, False],
        ),
        ("attention.sliding_window_pattern", ("I", 4), ("I", 4), 4),
        ("attention.compress_ratios", ("i", [4, 128, 0]), ("i", [4, 128, 0]), [4, 128, 0]),
        ("swiglu_clamp_exp", ("f", [0, 7]), ("f", [0, 7, 0.5]), [0, 7, 0.5]),
        ("attention.indexer.types", ("?", [True, False]), ("?", [True, False]), [True, False]),
        ("rope.dimension_sections", ("i", [3, 5]), ("i", [3, 5]), [3, 5]),
    ],
)
def test_per_layer_arrays_grow_by_name(save, out, round_trip, key, ours, theirs, merged):
    donor = save(model(head=1, keys={f".{key}": theirs} if theirs else {}))
    report = round_trip(save(model(keys={f".{key}": ours})), graft.extract(donor, out).output)
    assert values(report.output)[f"qwen35.{key}"] == merged
    assert not report.findings


def test_a_split_trunk_strips_back_to_its_shards(tmp_path, save, out):
    shards = model().write_split(tmp_path / "trunk", 0, 4)
    report = graft.merge(shards[1], save(model(head=1)), out)
    assert report.trunk_sha256 == values(out)["graft.trunk.sha256"] == [sha256(s) for s in shards]
    assert not any(key.startswith("split.") for key in values(out))
    files = graft.strip(out, tmp_path / "back-00002-of-00003.gguf", against=shards[2]).files
    assert [file.output.name for file in files] == [s.name.replace("trunk", "back") for s in shards]
    assert [sha256(file.output) for file in files] == report.trunk_sha256
    assert graft.strip(out, against=",".join(report.trunk_sha256)).verified
    with pytest.raises(graft.CheckFailed, match="3 file"):
        graft.strip(out, against=report.trunk_sha256[0])


def test_replace_gives_the_bytes_of_a_fresh_merge(tmp_path, out, command, damaged_donor):
    dead = damaged_donor("blk.4.nextn.eh_proj.weight", lambda data: bytes(len(data)))
    first = graft.merge(TRUNK, dead, tmp_path / "first.gguf", embed_tokens=True)
    assert "dead-head" in codes(first)
    assert command("merge", first.output, DONOR, out).refused("already has a head")
    assert command("merge", first.output, DONOR, out, "--replace").code == 0
    assert sha256(out) == sha256(graft.merge(TRUNK, DONOR, tmp_path / "fresh.gguf").output)


def test_replace_does_not_vouch_for_a_damaged_trunk(tmp_path, out):
    first = graft.merge(TRUNK, DONOR, tmp_path / "first.gguf").output
    data = bytearray(first.read_bytes())
    data[500_000] ^= 1
    first.write_bytes(data)
    graft.merge(first, DONOR, out, replace=True)
    with pytest.raises(graft.CheckFailed):
        graft.strip(out, verify=True)


def test_replacing_a_models_own_head_warns(tmp_path, out):
    assert codes(graft.merge(DONOR, DONOR, out, replace=True)) == ["own-head-replaced"]
    bare = graft.strip(DONOR, tmp_path / "bare.gguf").files[0]
    assert graft.strip(out, verify=True).files[0].sha256 == bare.sha256
    assert not graft.diff(DONOR, out).tensors


def test_the_reference_layout_says_when_it_loses_something(save, out):
    report = graft.merge(
        save(model(trailer=b"!" * 9)), save(model(head=1)), out, reference_layout=True
    )
    assert (codes(report), report.trunk_sha256) == (["not-reversible"], [])


def test_unusable_trunks_are_refused(tmp_path, save, out, command):
    donor = save(model(head=1))
    head = graft.extract(donor, tmp_path / "head.gguf").output
    assert command("merge", head, save(model()), out).refused("is only a head")
    assert command("merge", save(model()), save(model()), out).refused("has no MTP head")
    assert command("merge", save(model()), donor).refused("no output file")
    for count, cause in (
        (("s", "2"), "no usable"),
        (("I", 2**31), "no usable"),
        (("I", 1), "where the head must go"),
    ):
        assert command("merge", save(model(keys={".block_count": count})), donor, out).refused(
            cause
        )
    shards = model(keys={"general.alignment": ("I", 64)}).split(2)
    del shards[1].keys["general.alignment"]
    paths = [
        shard.write(tmp_path / f"t-0000{n}-of-00002.gguf") for n, shard in enumerate(shards, 1)
    ]
    assert command("merge", paths[0], donor, out).refused("differ in alignment")
    assert not out.exists()
