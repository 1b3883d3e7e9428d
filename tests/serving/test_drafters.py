from dataclasses import replace

import pytest

from gguf_graft import assets, extract
from gguf_graft.measure.completions import PATH, user
from gguf_graft.measure.drafting import sample_drafts
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tests.companions import dflash2, projector, small_llama
from tests.engine.drafters import dflash, dspark_mistral, eagle3
from tools.tiny_models import FAMILIES

DONOR, TRUNK = assets.SAPLING_DONOR, assets.SAPLING_TRUNK
KINDS = {
    "eagle3": eagle3(),
    "dflash": dflash(),
    "dflash2": dflash2(),
    "dspark": dspark_mistral(),
    "model": small_llama(),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return FAMILIES["qwen35"]().write(tmp_path_factory.mktemp("target") / "target.gguf")


@pytest.fixture
def sidecar(tmp_path):
    extract(DONOR, tmp_path / "mtp.gguf", sidecar=True)
    return tmp_path / "mtp.gguf"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_detected_counted_and_drafts(fork, command, target, tmp_path, kind):
    path = KINDS[kind].write(tmp_path / "drafter.gguf")
    settings = serve_settings(target, ctx=256, draft_model=path)
    assert settings.drafter.kind == kind
    with start_server(settings, fork) as server:
        assert sample_drafts(server.client).drafted > 0

    report = command("fit", target, "--draft-model", path, "--vram", "8G", "--json").json
    sizes = {part["name"]: part["card"] for part in report["parts"]}
    assert sizes["drafter weights"] == pytest.approx(path.stat().st_size, rel=0.1)
    assert sizes["draft cache"] > 0
    assert ("state snapshots" in sizes) == (kind != "model")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_goes_on_with_a_copy_of_a_long_prompt(fork, target, tmp_path, kind):
    path = KINDS[kind].write(tmp_path / "drafter.gguf")
    own = ["-np", "2", "-ub", "64", "--chat-template", "chatml"]
    own += ["--override-kv", "qwen35.context_length=int:1024"]
    request = {"messages": [user("ab " * 130)], "max_tokens": 12, "temperature": 0}
    settings = serve_settings(target, ctx=1024, draft_model=path, server_args=own)
    with start_server(settings, fork) as server:
        two, one = (server.client.post(PATH, {**request, "n": n}) for n in (2, 1))
    assert one["usage"]["prompt_tokens"] > 256  # all of a sliding window's ring
    assert [choice["message"] for choice in two["choices"]] == 2 * [one["choices"][0]["message"]]


@pytest.mark.parametrize("kind", ["sidecar", "model"])
def test_a_headless_trunk_drafts_well_and_identically(fork, command, sidecar, kind):
    drafter = sidecar if kind == "sidecar" else DONOR
    options = ["--draft-model", drafter, "--server", fork.bin_dir, "--ctx", 512, "--json"]
    result = command("identity", TRUNK, "--prompts", 2, "--tokens", 16, *options)
    assert (result.code, result.json["setup"]["drafter"]["kind"]) == (0, kind)
    assert result.json["drafted"][0]["acceptance"] > 0.2


def test_the_plain_run_loads_no_drafter(sidecar):
    settings = serve_settings(TRUNK, draft_model=sidecar, lookup=5)
    assert f"--spec-type ngram-simple,draft-mtp -md {sidecar}" in " ".join(settings.arguments())
    assert not {"-md", "--spec-type"} & set(settings.plain().arguments())


def test_unsuitable_files_are_refused_by_name(command, target, tmp_path):
    def refused(cause, model, spec, option="--draft-model", *more):
        path = spec.write(tmp_path / "other.gguf") if hasattr(spec, "write") else spec
        return command("serve", model, option, path, "--dry-run", *more).refused(cause)

    extract(DONOR, tmp_path / "head.gguf")
    deep = replace(eagle3(), keys={**eagle3().keys, "{arch}.target_layers": [1, 2, 30]})
    assert refused("bare head", TRUNK, tmp_path / "head.gguf")
    assert refused("vocabulary size is 512, not 4096", TRUNK, small_llama())
    assert refused("width is 128, not 256", TRUNK, eagle3())
    assert refused("reads block 30", target, deep)
    assert refused("cannot draft 4 tokens", target, dflash2(), "--draft-model", "--draft", 4)
    assert refused("is a projector", TRUNK, projector(256))
    assert refused("not a projector", TRUNK, DONOR, "--mmproj")


def test_a_projector_is_passed_on_and_counted(fork, command, tmp_path):
    path = projector(256).write(tmp_path / "mmproj.gguf")
    options = ["--mmproj", path, "--server", fork.bin_dir, "--ctx", 512, "--json"]
    [image] = command("check", DONOR, "--only", "image", *options).json["checks"]
    assert image["evidence"].startswith("shown a red square, it said")  # its weights are random

    bare, seeing = (command("fit", DONOR, *more).json for more in (options[2:], options))
    assert seeing["buffers"] - bare["buffers"] > 0.9 * path.stat().st_size
    projector(64).write(path)
    assert command("serve", DONOR, "--port", 0, *options).refused("projector does not suit")
