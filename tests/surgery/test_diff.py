import math

import gguf
import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.surgery import distance
from tests import builders
from tests.builders import DONOR, TRUNK, TRUNKS, File, codes, model


def single(weights, dtype="<f4", kind=builders.F32) -> File:
    return File(tensors={"w": ((len(weights),), kind, np.array(weights, dtype).tobytes())})


def test_order_padding_sharding_and_byte_order_do_not_count(tmp_path, save, command):
    keys = {"nan": ("f", math.nan)}
    other = model(keys=keys, order=">", fill=b"\1", trailer=b"more")
    other.keys, other.tensors = (dict(reversed(d.items())) for d in (other.keys, other.tensors))
    outcome = command("diff", save(model(keys=keys)), other.write_split(tmp_path / "m", 2)[0])
    assert (outcome.code, outcome.out) == (0, "Keys: 0 differ. Tensors: 0 differ, 6 equal.\n")


def test_what_was_added_removed_and_changed(save, command):
    a = model(keys={"gone": ("I", 1), "type": ("I", 1), "list": ("i", [1, 2, 3])})
    b = model(keys={"type": ("Q", 1), "list": ("i", [1, 5, 3, 4]), "new": ("s", "x")})
    a.tensors |= {"old": builders.floats("", (2,)), "shape": builders.floats("", (2, 3))}
    b.tensors |= {"shape": builders.floats("", (3, 2)), "new": builders.floats("", (2,))}
    a.tensors |= single([3, 4]).tensors
    b.tensors |= single([3, 4.5]).tensors
    outcome = command("diff", save(a), save(b))
    assert outcome.code == 1
    assert outcome.out.splitlines() == [
        "- key gone: UINT32 1",
        "~ key type: UINT32 1 -> UINT64 1",
        "~ key list: INT32[] [1, 2, 3] -> INT32[] [1, 5, 3, 4]; items changed: 2, the first at 1",
        '+ key new: STRING "x"',
        "- tensor old: F32 [2]",
        "~ tensor shape: F32 [2 x 3] -> F32 [3 x 2]",
        "~ tensor w: F32 [2], moved 10% (L2), at most 0.5; 1 of 2 weights differ",
        "+ tensor new: F32 [2]",
        "Over the changed tensors: moved 10% (L2), at most 0.5; 1 of 2 weights differ",
        "Keys: 4 differ. Tensors: 4 differ, 6 equal.",
    ]


def test_a_long_string_is_shown_where_it_differs(save, command):
    a, b = (save(File({"chat": ("s", "x" * 500 + word + "x" * 500)})) for word in ("old", "new"))
    line = command("diff", a, b).out.splitlines()[0]
    assert "xoldx" in line and "xnewx" in line and len(line) < 200


@pytest.mark.parametrize("held", [1, 64 << 20])
def test_one_late_change_is_measured_against_the_whole_tensor(save, monkeypatch, held):
    monkeypatch.setattr(distance, "_UNDECODED_BYTES", held)
    weights = np.ones(1_000_000)
    a = save(single(weights))
    weights[-1] = 3
    movement = graft.diff(a, save(single(weights))).movement
    assert (movement.relative_l2, movement.largest, movement.changed) == (0.002, 2, 1)


def test_distances_across_types_agree_with_the_gguf_package(tmp_path):
    plain, small = (graft.extract(DONOR, tmp_path / f"{q}", quant=q).output for q in (None, "Q4_0"))
    a, b = (
        {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        for path in (plain, small)
    )
    changes = graft.diff(plain, small).tensors
    assert len(changes) == 2
    for change in changes:
        expected = np.linalg.norm(a[change.name] - b[change.name]) / np.linalg.norm(a[change.name])
        assert change.movement.relative_l2 == pytest.approx(expected, rel=1e-3)


def test_the_three_trunks_differ_in_type_but_not_in_value():
    report = graft.diff(TRUNK, TRUNKS["Q2_0"])
    assert (report.different, len(report.tensors), report.movement.changed) == (True, 27, 0)


def test_values_that_are_not_finite_are_counted_apart(save, command):
    a, b = save(single([math.nan, 0, 0])), save(single([math.nan, math.inf, 1]))
    assert command("diff", a, b, "--json").json["movement"] == {
        "relative_l2": None,
        "largest": 1,
        "weights": 3,
        "changed": 2,
        "not_finite": 1,
    }
    assert not graft.diff(a, a).different


def test_no_distance_is_given_across_rotations_or_for_unknown_types(save):
    report = graft.diff(DONOR, TRUNK, only=["output*"])
    assert [change.movement is None for change in report.tensors] == [True, False]
    a, b = (save(single([1, last], "u1", builders.UNKNOWN)) for last in (2, 3))
    assert (codes(graft.diff(a, b)), graft.diff(a, a).different) == (["not-measured"], False)


def test_headers_only_says_what_it_did_not_read(save, command):
    a, b = save(single([1])), save(single([2]))
    assert command("diff", a, b, "--headers-only").out.endswith("0 differ, 1 not read.\n")
    assert command("diff", a, b, "--only", "blk.*").refused("no tensor of either model matches")
