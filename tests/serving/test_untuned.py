"""`serve` lets the server choose its drafts, but only where no choice can change a token."""

import dataclasses

import pytest

from gguf_graft import assets
from gguf_graft.serving.settings import serve_settings
from gguf_graft.serving.tunings import untuned
from tools.tiny_models import FAMILIES

DONOR = assets.SAPLING_DONOR


def drafting(settings):
    return settings.adaptive, settings.serving.draft, settings.lookup


def test_the_default_is_the_head_and_the_lookup_up_to_their_limits(fork, command):
    assert drafting(untuned(serve_settings(DONOR), fork)) == (True, 7, 31)
    assert drafting(untuned(serve_settings(assets.SAPLING_TRUNK), fork)) == (True, 0, 31)
    line = command("serve", DONOR, "--dry-run").out
    assert "--spec-auto" in line and "--spec-lookup-n-max 31" in line


@pytest.mark.parametrize(
    "choices",
    [
        {"draft": 0},
        {"draft": 3},
        {"lookup": 5},
        {"invariant": False},
        {"rpc": ["127.0.0.1:1"]},
        {"draft_model": DONOR},
        {"server_args": ["-np", "2", "-no-kvu"]},
        {"server_args": ["-kvu"]},
        {"server_args": ["--spec-type", "ngram-simple"]},
    ],
)
def test_a_choice_of_the_users_or_a_voided_promise_keeps_the_length_fixed(fork, choices):
    settings = serve_settings(DONOR, **choices)
    assert untuned(settings, fork) == settings


def test_so_does_an_older_build_or_an_architecture_that_is_not_covered(fork, tmp_path):
    older = dataclasses.replace(fork.manifest, patches=fork.manifest.patches[:8])
    assert not untuned(serve_settings(DONOR), dataclasses.replace(fork, manifest=older)).adaptive
    other = FAMILIES["deepseek2"]().write(tmp_path / "model.gguf")
    assert not untuned(serve_settings(other), fork).adaptive


def test_the_baseline_of_the_default_drafts_nothing(fork):
    plain = untuned(serve_settings(DONOR), fork).plain()
    assert not [word for word in plain.arguments() if word.startswith("--spec")]
