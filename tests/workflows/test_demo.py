"""The whole demo runs in tests/test_wheel.py. These are its ways to fail."""

import shutil

from gguf_graft import assets


def test_an_output_that_the_recipe_does_not_expect_stops_it(command, tmp_path, monkeypatch):
    shutil.copytree(assets.SAPLING_TRUNK.parent, tmp_path / "models")
    recipe = shutil.copytree(assets.RECIPES, tmp_path / "recipes") / "sapling.toml"
    recipe.write_text(recipe.read_text().replace("d4108701", "00000000"))
    monkeypatch.setattr(assets, "RECIPES", recipe.parent)
    result = command("demo", tmp_path / "out")
    assert result.code == 1
    assert "1/7" in result.out
    assert "2/7" not in result.out
    assert "the recipe expects 00000000" in result.err


def test_it_overwrites_nothing_in_a_users_folder(command, tmp_path):
    (tmp_path / "sapling-merged.gguf").write_text("mine")
    assert command("demo", tmp_path).refused("already exists")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
