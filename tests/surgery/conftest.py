import itertools

import pytest

import gguf_graft as graft


@pytest.fixture
def save(tmp_path):
    """Write a builders.File under a fresh name."""
    numbers = itertools.count()
    return lambda file: file.write(tmp_path / f"model{next(numbers)}.gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def round_trip(tmp_path):
    """Merge, check that a strip gives back the trunk's bytes, and return the merge's report."""

    def run(trunk, head, **options):
        report = graft.merge(trunk, head, tmp_path / "merged.gguf", force=True, **options)
        assert graft.strip(report.output, tmp_path / "back.gguf", verify=True, force=True).verified
        assert (tmp_path / "back.gguf").read_bytes() == trunk.read_bytes()
        return report

    return run
