import json

from gguf_graft.results.files import Figure
from tests.builders import SAMPLES
from tools.bench_surgery import Samples, figures


def test_a_frozen_result_follows_from_its_samples():
    record = json.loads((SAMPLES / "benchmark-v1.json").read_text())
    samples = {name: Samples(**found) for name, found in record["samples"].items()}
    recorded = [Figure(**found) for found in record["figures"]]
    assert figures(samples, record["bytes"]["trunk"]) == recorded


def test_ratios_are_to_the_slower_baseline_and_can_miss():
    seconds = {
        "synced cat": 4,
        "openssl sha256": 8,
        "merge": 10,
        "strip --verify": 10,
        "inspect": 1,
    }
    seconds |= {"repack to Q2_0": 5, "repack to PTQ1_0": 6}
    samples = {name: Samples("", [value], peak_mb=100) for name, value in seconds.items()}
    assert {f.name: f.value for f in figures(samples, 10**9) if not f.met} == {
        "strip --verify / slower baseline": 1.25,
        "inspect, seconds": 1,
        "repack to PTQ1_0, MB/s": 166.667,
    }
