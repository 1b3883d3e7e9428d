"""Laws that hold for every file, whatever its value types, alignment, byte order and padding."""

import struct
import tempfile
from dataclasses import replace
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gguf_graft as graft
from gguf_graft.format.header import parse
from gguf_graft.storage import open_model
from tests import builders
from tests.builders import File

seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def items(code):
    if code == "s":
        return st.binary(max_size=12)
    if code == "?":
        return st.booleans()
    size = struct.calcsize(f"<{code}")
    return st.binary(min_size=size, max_size=size).map(lambda b: struct.unpack(f"<{code}", b)[0])


values = st.one_of(
    st.tuples(st.just(code), items(code) | st.lists(items(code), max_size=4))
    for code in builders.TYPE_IDS
)
names = st.text("abé. ", min_size=1, max_size=6) | st.sampled_from(
    ["graft.tool", "graft.trunk.sha256", "graft.trunk.layout", "split.no"]
)
tensors = st.one_of(
    st.binary(max_size=70).map(lambda data: ((len(data),), builders.I8, data)),
    st.binary(min_size=1, max_size=70).map(lambda data: ((7, 3), builders.UNKNOWN, data)),
    st.binary(min_size=34, max_size=34).map(lambda data: ((32, 1, 1, 1), builders.Q8_0, data)),
)


@st.composite
def trunks(draw) -> File:
    keys = {
        "general.architecture": ("s", "qwen35"),
        "qwen35.block_count": (draw(st.sampled_from("IQih")), 2),
    }
    optional = {
        "general.alignment": st.sampled_from([("I", 2**n) for n in (0, 1, 3, 5, 6, 9)]),
        "qwen35.nextn_predict_layers": st.sampled_from([("I", 0), ("i", 0)]),
        "qwen35.attention.head_count_kv": st.sampled_from(
            [("I", 2), ("i", [0, 2]), ("H", [2, 2, 9])]
        ),
        "qwen35.attention.recurrent_layers": st.just(("?", [True, False])),
    }
    keys |= draw(st.fixed_dictionaries({}, optional=optional))
    keys |= draw(st.dictionaries(names, values, max_size=6))
    return File(
        dict(draw(st.permutations(list(keys.items())))),
        {f"t{i}": tensor for i, tensor in enumerate(draw(st.lists(tensors, max_size=4)))},
        order=draw(st.sampled_from("<>")),
        version=draw(st.sampled_from([2, 3])),
        fill=draw(st.sampled_from([b"\0", b"\xa5"])),
        final_padding=draw(st.sampled_from([None, 0, 3])),
        trailer=draw(st.just(b"") | st.binary(max_size=80)),
    )


@settings(seeded, max_examples=200)
@given(trunks())
def test_a_header_encodes_to_its_own_bytes(file):
    header = parse(file.encode())
    assert header.encode() == file.header()
    for key, (_, value) in file.keys.items():
        field = header.metadata[key]
        assert field.count == (len(value) if isinstance(value, list) else None)
        assert field.with_value(field.value) == field


@settings(seeded, max_examples=150)
@given(trunks(), st.lists(st.integers(0, 2), max_size=2), st.integers(1, 2), st.booleans())
def test_strip_after_merge_gives_back_the_trunk(trunk, cuts, head_blocks, swap):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = trunk.write_split(folder / "t", *cuts) if cuts else [trunk.write(folder / "t.gguf")]
        donor = builders.model(head=head_blocks, order=trunk.order).write(folder / "donor.gguf")
        merged = graft.merge(paths[-1], donor, folder / "merged.gguf").output
        if swap:
            other = builders.model(head=3 - head_blocks, order=trunk.order).write(donor)
            merged = graft.merge(merged, other, folder / "swapped.gguf", replace=True).output
        report = graft.strip(merged, folder / "back.gguf", verify=True)
        assert [file.output.read_bytes() for file in report.files] == [
            p.read_bytes() for p in paths
        ]
        if not cuts:
            before, after = (
                open_model(path).shards[0].header.tensors for path in (paths[0], merged)
            )
            assert after[: len(before)] == before


@settings(seeded, max_examples=60)
@given(trunks())
def test_an_edit_changes_only_its_key(file):
    with tempfile.TemporaryDirectory() as name:
        path, out = file.write(Path(name) / "in.gguf"), Path(name) / "out.gguf"
        graft.edit(path, out)
        assert out.read_bytes() == file.encode()
        graft.edit(path, out, values={"new": "text"}, force=True)
        assert out.read_bytes().startswith(
            replace(file, keys=file.keys | {"new": ("s", "text")}).header()
        )
        assert builders.tensor_bytes(out) == builders.tensor_bytes(path)
        report = graft.diff(path, out)
        assert ([change.key for change in report.keys], report.tensors) == (["new"], [])
