import shutil
import struct

import gguf
import pytest

import gguf_graft as graft
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import DONOR, File, listing


def test_agrees_with_the_gguf_package():
    reader, model = gguf.GGUFReader(DONOR), open_model(DONOR)
    assert [(t.name, t.shape, t.type.id, t.start, t.size) for t in model.tensors.values()] == [
        (t.name, tuple(t.shape), t.tensor_type, t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    theirs = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    assert builders.values(DONOR) == theirs


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5946648928\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DONOR.read_bytes()[:-1], "cut short: 1 byte is missing"),
        (DONOR.read_bytes()[:-3_000_000], "cut short: 3,000,000 bytes are missing"),
        (DONOR.read_bytes()[:5000], "cut short inside its header"),
        (b"\n<!DOCTYPE html><title>404</title>", "an HTML or XML page"),
        (LFS, "Git LFS pointer, not the model: 5,946,648,928 bytes are missing"),
        (b"", "is empty"),
        (struct.pack("<Q", 9) + b'{"a": {}}', "a safetensors file"),
        (b"PK\3\4", "not a GGUF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_whole_model_is_refused_before_anything_is_written(
    tmp_path, command, content, cause
):
    bad, out = tmp_path / "bad.gguf", tmp_path / "out.gguf"
    bad.write_bytes(content)
    for arguments in (
        ("extract", bad, out),
        ("merge", bad, DONOR, out),
        ("merge", builders.TRUNK, bad, out),
        ("strip", bad, out),
        ("inspect", bad),
    ):
        assert command(*arguments).refused(cause)
    assert listing(tmp_path) == ["bad.gguf"]


def test_a_folder_or_a_missing_file_is_refused(tmp_path, command):
    assert command("inspect", tmp_path).refused("is a folder")
    assert command("inspect", tmp_path / "absent.gguf").refused("No such file")


@pytest.mark.parametrize(("offset", "cause"), [(32, "a overlaps"), (65, "b is not aligned")])
def test_tensors_must_not_overlap_or_be_misaligned(tmp_path, offset, cause):
    file = File(tensors={name: builders.floats(name, (16,)) for name in "ab"})
    data, end = bytearray(file.encode() + bytes(32)), len(file.header())
    data[end - 8 : end] = struct.pack("<Q", offset)
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(graft.InputError, match=cause):
        open_model(tmp_path / "m.gguf")


def test_a_cut_q2_0_file_is_not_taken_for_the_older_prism_layout(tmp_path):
    tensors = {name: ((128, 16), builders.Q2_0, bytes(36 * 16)) for name in "ab"}
    (tmp_path / "m.gguf").write_bytes(File(tensors=tensors).encode()[: -2 * 16])
    with pytest.raises(graft.InputError, match="32 bytes are missing"):
        open_model(tmp_path / "m.gguf")


def test_any_shard_gives_the_whole_model(tmp_path):
    file = builders.model(head=1)
    whole = file.write(tmp_path / "whole.gguf")
    for path in file.write_split(tmp_path / "m", 0, 4):
        assert builders.tensor_bytes(path) == builders.tensor_bytes(whole)
        assert builders.values(path) == builders.values(whole)


def test_a_faulty_set_of_shards_is_refused(tmp_path, command):
    first, second, third = builders.model().write_split(tmp_path / "m", 2, 2)
    renamed = shutil.copyfile(first, tmp_path / "renamed.gguf")
    assert command("inspect", renamed).refused("one of 3 shards")
    shutil.copyfile(third, second)
    assert command("inspect", first).refused("is not shard 2 of 3")
    builders.model().split(2, 3)[1].write(second)
    assert command("inspect", first).refused("in an earlier shard too")
    builders.model().split(2, 1)[1].write(second)
    assert command("inspect", first).refused("hold 5 tensors, not 6")
    second.unlink()
    assert command("inspect", third).refused("m-00002-of-00003.gguf")
