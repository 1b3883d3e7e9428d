import itertools
import json
import math
import shutil
from pathlib import Path

import pytest

from gguf_graft import assets, extract
from gguf_graft.engine.builds import Build
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.samples import Sample, Spread
from gguf_graft.serving.settings import serve_settings
from gguf_graft.serving.tunings import Drafting, load_tuning, recall, remember
from gguf_graft.workflows import tune
from gguf_graft.workflows.tune import Trial, candidates, judge

DONOR, TRUNK = assets.SAPLING_DONOR, assets.SAPLING_TRUNK
UNTUNED = (False, 7, 31)


@pytest.fixture
def served(fork, command, tmp_path, monkeypatch):
    """The drafting that `serve` would use, with a cache that remembers nothing yet."""
    monkeypatch.setenv("GRAFT_HOME", str(tmp_path / "home"))

    def call(model=DONOR, *options):
        plan = command("serve", model, "--server", fork.bin_dir, "--dry-run", "--json", *options)
        return plan.json["tuned"], plan.json["settings"]["draft"], plan.json["lookup"]

    return call


def trial(rate, draft=0, accepted=40, text="same"):
    drafts = Drafts(100, 60, accepted) if draft else Drafts(100)
    runs, way = [[Sample(text, "stop", rate, 1.0, drafts)]], Drafting(draft)
    return Trial(way.name, way, Spread.of([rate]), drafts.acceptance, runs=runs)


def test_runs_too_far_apart_give_no_verdict(fork, command, served, tmp_path, monkeypatch):
    rates = itertools.chain([100, 100], itertools.repeat(133))  # the warm-up, then plain
    monkeypatch.setattr(tune, "ask", lambda *_: Sample("a", "stop", next(rates), 1.0, Drafts(100)))
    (tmp_path / "mine.txt").write_text("Explain sum.")
    options = ["--prompts", tmp_path / "mine.txt", "--draft", 1, "--runs", 1, "--ctx", 512]
    options += ["--server", fork.bin_dir, "--result", tmp_path / "tune.json", "--json"]
    done = command("tune", DONOR, *options)
    assert (done.code, done.failures, done.json["remembered"]) == (1, ["too-noisy"], None)
    assert not served()[0]
    assert json.loads((tmp_path / "tune.json").read_text())["passed"] is False


def test_it_tries_them_together_and_apart_and_serve_follows(
    fork, command, served, tmp_path, monkeypatch
):
    monkeypatch.setattr(tune, "_MOST_NOISE", math.inf)  # other tests share the machine
    prompts = tmp_path / "mine.txt"
    prompts.write_bytes("Explain sum sum sum sum.\r\n\r\n".encode("utf-16"))
    options = ["--prompts", prompts, "--draft", 2, "--runs", 1, "--tokens", 32, "--ctx", 512]
    options += ["--server", fork.bin_dir, "--result", tmp_path / "tune.json", "--json"]
    report = command("tune", DONOR, *options, "--", "--temp", "0.3").json
    assert [found["name"] for found in report["trials"]] == [
        *("plain", "head 2", "lookup 3", "lookup 7"),
        *("head 2 + lookup 2", "head 2 + lookup 7", "adaptive, up to head 7 + lookup 31"),
        "plain again",
    ]
    assert all(found["identical"] for found in report["trials"])
    assert report["trials"][1]["acceptance"] > 0
    assert (report["sampling"]["temperature"], report["sampling"]["top_k"]) == (0.3, 20)
    assert served() == (True, report["best"]["draft"], report["best"]["lookup"])
    assert json.loads((tmp_path / "tune.json").read_text())["figures"][0]["name"] == "plain"


@pytest.mark.parametrize(
    ("others", "again", "winners"),
    [
        ([trial(110, 1), trial(125, 2), trial(90, 3)], 100, ["head 2", "head 1"]),
        ([trial(102, 1)], 100, []),
        ([trial(120, 1)], 125, []),
        ([trial(150, 1, accepted=2)], 100, []),
    ],
)
def test_a_winner_must_beat_the_noise(others, again, winners):
    assert [found.name for found in judge(trial(100), others, trial(again))[2]] == winners


def test_changed_text_is_shown_and_cannot_win_where_identity_is_promised():
    timed = trial(100), [trial(120, 1, text="other")], trial(100)
    trials, _, winners = judge(*timed)
    assert [found.identical for found in trials] == [True, False, True]
    assert (len(winners), judge(*timed, exact=True)[2]) == (1, [])


def test_the_answer_is_for_one_model_card_and_build(
    fork, served, damaged_donor, tmp_path, monkeypatch
):
    settings = serve_settings(DONOR)
    assert served() == UNTUNED
    path = remember(settings, fork, [Drafting(3, 7), Drafting(2)])
    assert served() == served(shutil.copy(DONOR, tmp_path / "moved.gguf")) == (True, 3, 7)
    assert served(DONOR, "--draft", 1) == (False, 1, 0)
    other_head = damaged_donor("blk.4.nextn.eh_proj.weight", lambda data: data[::-1])
    assert served(other_head) == UNTUNED
    assert recall(settings, Build(fork.server)) == []
    with monkeypatch.context() as patch:
        patch.setattr(Build, "devices", lambda _: ["CUDA0: another card"])
        assert recall(settings, fork) == []

    remember(settings, fork, [])
    assert served() == (True, 0, 0)
    path.write_text("{")
    assert served() == UNTUNED


def test_the_next_best_is_taken_when_the_best_does_not_fit(fork, command, served, monkeypatch):
    remember(serve_settings(DONOR), fork, [Drafting(7), Drafting(2)])
    options = ["--server", fork.bin_dir, "--ctx", 8192, "--draft", 3, "--json", "--", "-np", 1]
    room = command("fit", DONOR, *options).json["needed"]
    monkeypatch.setattr("gguf_graft.host.machine.usable_memory", lambda: room)
    assert served(DONOR, "--ctx", 8192) == (True, 2, 0)


def test_a_drafter_is_tried_beside_the_head_and_kept_while_it_is_unchanged(fork, served, tmp_path):
    extract(DONOR, tmp_path / "mtp.gguf", sidecar=True)
    settings = serve_settings(DONOR, draft_model=tmp_path / "mtp.gguf")
    assert [way.name for way in candidates(settings, [4])][:2] == ["head 4", "sidecar 4"]
    remember(settings, fork, [Drafting(4, 0, settings.drafter), Drafting(2)])
    assert served() == (True, 4, 0)
    (tmp_path / "mtp.gguf").unlink()
    assert served() == (True, 2, 0)


def test_drafts_stay_within_the_invariant_width(command):
    assert max(way.draft + way.lookup for way in candidates(serve_settings(DONOR))) == 7
    assert command("tune", DONOR, "--draft", "32").refused("keeps drafts to 31")
    assert command("tune", DONOR, "--prompts", "absent.txt").refused("cannot read")


def test_a_stored_answer_of_version_1_still_opens():
    tuning = load_tuning(Path(__file__).parents[1] / "samples/serving/tuning-v1.json")
    assert [way.name for way in tuning.ranking] == ["sidecar 2 + lookup 7", "head 1"]
