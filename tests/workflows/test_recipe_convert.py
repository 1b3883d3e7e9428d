"""Recipes that convert. Those about hashes convert a GGUF, which takes no time."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import gguf_graft as graft
from gguf_graft.engine import converters
from gguf_graft.recipe.catalog import encode_recipe
from gguf_graft.recipe.schema import Convert, Fingerprint, Merge, Recipe, RecipeInput, Verify
from gguf_graft.workflows.steps import JOURNAL
from tests import hub_api, tiny_checkpoint
from tests.builders import DONOR, TRUNK, listing, sha256

SAMPLE = Path(__file__).parents[1] / "samples/publishing/recipe-convert-v2.toml"


def states(report) -> dict[str, str]:
    return {
        step.name: ("expected" if step.expected else "equivalent" if step.equivalent else "free")
        + ", skipped" * step.skipped
        for step in report.steps
    }


def test_the_frozen_recipe_converts_the_files_it_lists(command, tmp_path):
    with hub_api.serving(tmp_path) as hub:
        served = tiny_checkpoint.write(hub.folder / "Tiny-Chat")
        listed = listing(served)
        (served / "generation_config.json").write_text('{"top_k": 7}')
        [step] = graft.run_recipe(SAMPLE, tmp_path / "out").steps
        assert sorted(hub.fetched) == listed
        assert step.expected or step.equivalent  # as the converter's libraries have it
        report = graft.inspect(step.path)
        assert report.name == "Tiny Chat"
        assert not any("top_k" in key for key in report.metadata)
        hub.requests.clear()
        assert graft.run_recipe(SAMPLE, tmp_path / "out").steps[0].skipped
        assert hub.requests == []
    assert listing(tmp_path / "out") == [JOURNAL, "tiny.gguf"]
    assert "README.md, 21 B, sha256" in command("recipe", "show", SAMPLE).out


def test_an_own_copy_of_a_checkpoint_is_checked(command, tmp_path, monkeypatch):
    copy = tiny_checkpoint.write(tmp_path / "my copy")
    run = ("recipe", "run", SAMPLE, tmp_path / "out", "--input", f"weights={copy}")

    def converter(tree, folder, *_, **__):
        raise graft.InputError(f"it would be called {folder.name}", "-")

    monkeypatch.setattr(converters, "run_converter", converter)
    assert command(*run).refused("it would be called Tiny-Chat")
    shard = copy / tiny_checkpoint.SHARDS[0]
    shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
    outcome = command(*run)
    assert (outcome.code, f"{shard} has sha256 {sha256(shard)}" in outcome.err) == (1, True)
    shard.unlink()
    assert command(*run).refused(f"there is no {shard}")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format_version = 2", "format_version = 1", "converting needs format_version = 2"),
        ('"README.md"', '"../README.md"', "is not a plain name"),
        ('"Q8_0"', '"Q9"', "there is no type 'Q9'"),
        ("steps.trunk", "steps.weights", "has that name too"),
        (
            "[expected]",
            '[steps.e]\naction = "edit"\nmodel = "weights"\noutput = "e.gguf"\n[expected]',
            "only a convert step can read 'weights'",
        ),
    ],
)
def test_a_bad_one_is_refused(command, tmp_path, old, new, cause):
    (tmp_path / "r.toml").write_text(SAMPLE.read_text().replace(old, new))
    outcome = command("recipe", "run", tmp_path / "r.toml", tmp_path / "out", "--dry-run")
    assert outcome.refused(cause), outcome.err


def test_upper_case_keys_leave_the_names_of_files_alone(tmp_path):
    shouted = re.sub(r"(?m)^\[.*\]|\b\w+ =", lambda found: found[0].upper(), SAMPLE.read_text())
    (tmp_path / "r.toml").write_text(shouted)
    assert graft.load_recipe(tmp_path / "r.toml") == graft.load_recipe(SAMPLE)
    assert "README.md" in graft.load_recipe(SAMPLE).checkpoints["weights"].files


@pytest.fixture
def pinned(fork, tmp_path) -> Recipe:
    """Convert, merge and verify, with every hash that a first run gives."""
    inputs = {
        name: RecipeInput(path.stat().st_size, sha256(path), str(path))
        for name, path in {"narrow": TRUNK, "donor": DONOR}.items()
    }
    steps = {
        "trunk": Convert("convert", "narrow", "trunk.gguf", "pq2_0"),
        "merged": Merge("merge", "trunk", "donor", "merged.gguf"),
        "verify": Verify("verify", "merged", "trunk"),
    }
    recipe = Recipe(2, "converting", inputs=inputs, steps=steps)
    trunk, merged, verify = run(recipe, tmp_path / "first").steps
    assert verify.sha256 == trunk.sha256 == sha256(trunk.path)
    return replace(
        recipe,
        steps=steps | {"trunk": replace(steps["trunk"], weights_sha256=trunk.weights_sha256)},
        expected={step.name: Fingerprint(step.size, step.sha256) for step in (trunk, merged)},
    )


def run(recipe: Recipe, folder: Path):
    folder.with_suffix(".toml").write_bytes(encode_recipe(recipe))
    return graft.run_recipe(folder.with_suffix(".toml"), folder)


def quantiser_also(monkeypatch, change) -> None:
    """As if a library of another version had written the file."""
    real = converters.run_quantizer

    def other(build, model, output, *more, **options):
        findings = real(build, model, output, *more, **options)
        output.write_bytes(change(output.read_bytes()))
        return findings

    monkeypatch.setattr(converters, "run_quantizer", other)


def renamed(data: bytes) -> bytes:
    return data.replace(b"Sapling", b"SAPLING", 1)


def test_it_resumes_and_holds_every_step_to_its_hash(pinned, tmp_path):
    out = tmp_path / "out"
    assert set(states(run(pinned, out)).values()) == {"expected"}
    for name in ("trunk.gguf", JOURNAL):
        (out / name).unlink()
    assert states(run(pinned, out)) == {"merged": "expected, skipped", "verify": "expected"}
    wrong = pinned.expected | {"merged": Fingerprint(1, "0" * 64)}
    with pytest.raises(graft.CheckFailed, match=r"merged\.gguf has sha256"):
        run(replace(pinned, expected=wrong), tmp_path / "wrong")


def test_other_metadata_is_told_and_is_not_fatal(pinned, tmp_path, monkeypatch):
    out = tmp_path / "out"
    quantiser_also(monkeypatch, renamed)
    report = run(pinned, out)
    assert states(report) == {"trunk": "equivalent", "merged": "equivalent", "verify": "expected"}
    assert "other-metadata" in [finding.code for finding in report.steps[0].findings]
    assert all(step.skipped for step in run(pinned, out).steps)
    (out / "merged.gguf").unlink()
    assert [step.skipped for step in run(pinned, out).steps] == [True, False, False]

    strict = pinned.steps | {"trunk": replace(pinned.steps["trunk"], weights_sha256=None)}
    with pytest.raises(graft.CheckFailed, match=r"trunk\.gguf has sha256"):
        run(replace(pinned, steps=strict), tmp_path / "strict")


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-1000] + bytes([data[-1000] ^ 1]) + data[-999:],
        lambda data: data.replace(b"<|im_end|>", b"<|im_END|>", 1),
    ],
)
def test_another_weight_or_token_is_fatal(pinned, tmp_path, monkeypatch, change):
    quantiser_also(monkeypatch, change)
    with pytest.raises(graft.CheckFailed, match=r"the weights of trunk\.gguf"):
        run(pinned, tmp_path / "out")
    assert listing(tmp_path / "out") == ["trunk.gguf.unverified"]
