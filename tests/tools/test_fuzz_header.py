from gguf_graft.format import header
from tools.fuzz_header import SAMPLES, fuzz

SEEDS = sorted(SAMPLES.glob("*.gguf"))


def test_mutants_work_or_give_a_clear_error():
    outcomes = fuzz(SEEDS, cases=150, seed=0)
    assert set(outcomes) == {"worked", "refused"}


def test_the_fuzzer_notices_a_parser_without_its_checks(monkeypatch, tmp_path):
    monkeypatch.setattr(header._Reader, "reach", lambda self, end: None)
    assert (
        fuzz(SEEDS, cases=80, seed=0, keep=tmp_path)["FAILED"] == len(list(tmp_path.iterdir())) > 0
    )
