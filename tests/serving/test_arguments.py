"""Every command reads the same settings, however they were spelled."""

import pytest

from gguf_graft import assets
from gguf_graft.errors import InputError
from gguf_graft.measure.bindings import library
from gguf_graft.serving.arguments import _SPELLINGS, Arguments
from gguf_graft.serving.settings import serve_settings
from tools.engine.lab import run_tool

DONOR = assets.SAPLING_DONOR


def test_the_spellings_are_the_servers_own(fork):
    lines = run_tool(fork, "llama-server", "--help").stdout.replace(",", " ").splitlines()
    for name, others in _SPELLINGS.items():
        assert any({name, *others.split()} <= set(line.split()) for line in lines), name


def test_an_option_has_one_name_and_the_last_value():
    own = Arguments.parse(["-c", "1", "--ctx_size", "2", "--seed", "-1", "-ngl", "all", "--mlock"])
    assert [each.name for each in own.options] == [
        *("--ctx-size", "--ctx-size", "--seed", "--gpu-layers", "--mlock")
    ]
    assert (own.count("--ctx-size"), own.value("--seed"), own.count("--gpu-layers")) == (
        2,
        "-1",
        None,
    )
    with pytest.raises(InputError, match="unexpected argument '-1'"):
        Arguments.parse(["-1"])


def test_the_plain_run_drops_a_drafting_option_with_its_value():
    words = ["--spec-draft-n-max", "-1", "--temp", "0", "-md", "x.gguf", "--spec_type", "none"]
    assert serve_settings(DONOR, server_args=words).plain().server_args == ("--temp", "0")


@pytest.mark.parametrize(
    ("in_recipe", "words", "expected"),
    [
        (2, [], 2),
        (0, [], 0),
        (2, ["-ngl", "3"], 3),
        (2, ["-dev", "none"], 0),
        (2, ["-ngl", "all"], -1),
    ],
)
def test_the_bindings_get_the_layers_that_the_server_would(
    fork, tmp_path, monkeypatch, in_recipe, words, expected
):
    recipe = tmp_path / "mine.toml"
    recipe.write_text(f'format_version = 1\nname = "mine"\n[serve]\ngpu_layers = {in_recipe}\n')
    monkeypatch.setattr(library, "run_in_child", lambda _, request, *more: [request])
    settings = serve_settings(DONOR, recipe=recipe, server_args=words)
    [request] = library.run_job(settings, fork, "any", {})
    assert request["engine"]["gpu_layers"] == expected


def test_a_servers_option_in_the_wrong_place_is_told_where_to_go(command):
    assert "after `--`" in command("serve", DONOR, "-ub", 64).err
    assert "after `--`" not in command("inspect", DONOR, "-ub", 64).err


@pytest.mark.parametrize("option", ["--print", "-c"])
def test_an_option_that_takes_the_separator_for_its_value_is_named(command, option):
    refusal = command("serve", DONOR, option, "--", "--cache-reuse", 256)
    assert refusal.refused(f"{option} needs a value") and "after `--`" not in refusal.err


def test_a_bundle_refuses_a_context_by_any_spelling(command, tmp_path):
    for word in ("--ctx_size", "--ctx-size", "-c"):
        done = command("pack", DONOR, tmp_path / "out", "--", word, 4096)
        assert done.refused(f"{word} cannot be built into serve.sh")
