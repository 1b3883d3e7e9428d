import itertools
import struct
from dataclasses import replace

import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import DONOR, TRUNK, TRUNKS, File, codes, sha256


@pytest.mark.parametrize(("old", "new"), list(itertools.product(TRUNKS, repeat=2)))
def test_the_sapling_trunks_convert_into_each_other(out, command, old, new):
    assert command("repack", TRUNKS[old], out, "--to", new).code == 0
    assert sha256(out) == sha256(TRUNKS[new])


@pytest.fixture
def older_prism_file(tmp_path):
    """The PQ2_0 trunk with its type ids changed to 42."""
    shard = open_model(TRUNKS["PQ2_0"]).shards[0]
    rows = [replace(row, type_id=42) if row.type_id == 142 else row for row in shard.header.tensors]
    header = replace(shard.header, tensors=rows).encode()
    path = tmp_path / "old.gguf"
    path.write_bytes(header + TRUNKS["PQ2_0"].read_bytes()[len(header) :])
    return path


@pytest.mark.parametrize("new", TRUNKS)
def test_the_older_prism_layout_is_named_copied_and_converted(
    older_prism_file, out, round_trip, new
):
    report = graft.inspect(older_prism_file)
    assert (report.types[0].type, codes(report)) == ("PQ2_0_OLD", ["old-prism-layout"])
    round_trip(older_prism_file, DONOR)
    graft.repack(older_prism_file, out, to=new)
    assert sha256(out) == sha256(TRUNKS[new])


def test_a_graft_verifies_again_once_it_is_repacked_back(tmp_path, out):
    merged = graft.merge(TRUNK, DONOR, tmp_path / "merged.gguf").output
    assert codes(graft.repack(merged, out, to="Q2_0")) == ["trunk-changed"]
    assert graft.strip(out, against=TRUNKS["Q2_0"]).verified
    assert sha256(graft.repack(out, tmp_path / "back.gguf", to="PTQ1_0").output) == sha256(merged)


def test_a_tensor_of_many_chunks_keeps_its_order(tmp_path, save, out):
    data = b"".join(struct.pack("<H", i % 30_000) + b"\x19" * 32 for i in range(200_000))
    path = save(File(tensors={"large": ((256, 100_000), builders.PQ2_0, data)}))
    graft.repack(path, out, to="PTQ1_0")
    assert sha256(graft.repack(out, tmp_path / "back.gguf", to="PQ2_0").output) == sha256(path)


def block(scale, byte=0x22, size=16):
    return struct.pack("<e", scale) + bytes([byte]) * size


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (((128,), builders.Q2_0, block(1) + block(1.5)), "hold -1.5, -1, 1, 1.5"),
        (((128,), builders.PQ2_0, block(1, 0xE4, 32)), "hold -1, 0, 1, 2"),
        (((64, 2), builders.Q2_0, block(1) * 2), "rows of 64 are not a multiple of 128"),
    ],
    ids=["two scales", "code 3", "short rows"],
)
def test_a_loss_is_refused_by_name(tmp_path, save, out, command, tensor, cause):
    path = save(File(tensors={"fine": ((128,), builders.Q2_0, block(1) * 2), "odd": tensor}))
    outcome = command("repack", path, out, "--to", "PTQ1_0")
    assert outcome.refused("odd cannot become PTQ1_0 without loss")
    assert cause in outcome.err
    assert builders.listing(tmp_path) == [path.name]


def test_other_refusals(out, command):
    assert command("repack", DONOR, out, "--to", "Q2_0").refused(
        "has no PTQ1_0, PQ2_0, Q2_0 tensors"
    )
    assert command("repack", TRUNK, out, "--to", "Q4_0").refused("cannot repack to Q4_0")
