from pathlib import Path

import pytest

from gguf_graft import assets
from gguf_graft.errors import InputError
from gguf_graft.format.fields import Field, Metadata, ValueType
from gguf_graft.recipe.catalog import load_recipe, recipe_for
from gguf_graft.serving.settings import ServeSettings, serve_settings

DONOR, TRUNK = assets.SAPLING_DONOR, assets.SAPLING_TRUNK


def test_bonsai_is_recognised_by_its_shape_and_gets_the_published_settings():
    numbers = {"qwen35.embedding_length": 5120, "qwen35.feed_forward_length": 17408}
    dense = Metadata(
        [
            Field.of("general.architecture", ValueType.STRING, "qwen35"),
            *(Field.of(key, ValueType.UINT32, value) for key, value in numbers.items()),
        ]
    )
    assert recipe_for(dense) is None
    ternary = dense.updated(Field.of("prism.hadamard.block_size", ValueType.UINT32, 1024))
    settings = ServeSettings(Path("m.gguf"), recipe_for(ternary).serve)
    assert " ".join(settings.arguments()) == (
        "-m m.gguf --host 127.0.0.1 --port 8899 -ngl 99 -fa on -c 131072 -np 1 -ctk q4_0 -ctv q4_0 "
        "--temp 1.0 --top-p 0.95 --top-k 20 --reasoning-effort medium "
        "--spec-type draft-mtp --spec-draft-n-max 1 -ctkd q4_0 -ctvd q4_0 --jinja"
    )


def test_drafting_is_on_only_with_a_head():
    assert "draft-mtp" in serve_settings(DONOR).arguments()
    assert "draft-mtp" not in serve_settings(DONOR, draft=0).arguments()
    assert "draft-mtp" not in serve_settings(TRUNK).arguments()


def test_the_draft_cache_follows_the_main_one():
    assert "-ctkd f16 -ctvd f16" in " ".join(serve_settings(DONOR, cache_type="F16").arguments())
    own = serve_settings(DONOR, server_args=["--cache-type-k", "q8_0"])
    assert "-ctkd q8_0 -ctvd q4_0" in " ".join(own.arguments())


def test_the_plain_run_drops_the_users_drafting_arguments_too():
    own = ["--spec-type", "ngram-mod", "-t", "2", "--spec-synth-rates", "0.7", "--no-warmup"]
    assert serve_settings(DONOR, server_args=own).plain().server_args == ("-t", "2", "--no-warmup")


def test_a_recipe_file_is_read_as_people_save_it_and_capped_by_the_model(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(
        b'\xef\xbb\xbfformat_version = 1\r\nname = "mine"\r\n[serve]\r\nctx = 99999\r\n'
    )
    settings = serve_settings(DONOR, recipe=path)
    assert (settings.recipe, settings.serving.ctx) == ("mine", 32768)
    assert serve_settings(DONOR, recipe=path, ctx=20000).serving.ctx == 20000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name = "x"', "no format_version"),
        ('format_version = 99\nname = "x"', "newer format"),
        ("format_version = 1\nname = x", "line 2"),
        ('format_version = 1\nname = "x"\n[serve]\ncontext = 1', "serve.context: unknown key"),
        ('format_version = 1\nname = "x"\n[serve]\ncache_type = "q3"', "serve.cache_type"),
    ],
)
def test_a_bad_recipe_is_refused_with_the_place(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_recipe(tmp_path / "bad.toml")
