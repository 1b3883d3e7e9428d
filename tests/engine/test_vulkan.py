"""Choosing Vulkan, with stand-in cards; and the real build, on the first device that there is."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from gguf_graft import assets
from gguf_graft.engine.backends import best_backend, best_target
from gguf_graft.engine.backends.cpu import CPU
from gguf_graft.engine.backends.vulkan import FLAG, VULKAN
from gguf_graft.engine.fork import TARGETS, build_fork
from gguf_graft.host import vulkan
from gguf_graft.host.machine import GIB
from gguf_graft.measure.bindings.numerics import WIDEST, check_numerics
from gguf_graft.serving.settings import serve_settings
from tests.builders import on_platforms
from tests.engine.test_replay import outcome
from tools.bench_fit import compare
from tools.engine.invariance import differing_rows
from tools.engine.lab import SLICE, Lab, run_tool
from tools.engine.logits import logits, relative_error
from tools.engine.operations import TARGET, TERNARY, backend_ops
from tools.sapling.export import write_random
from tools.sapling.shapes import BONSAIS
from tools.tiny_models.families import qwen, shared

RADEON = vulkan.Device("a Radeon", "discrete", 12 * GIB)
BUILT_IN = vulkan.Device("an Iris", "integrated", 4 * GIB)
SOFTWARE = vulkan.Device("llvmpipe", "other", 2 * GIB)
really = on_platforms("glslc")


@pytest.fixture
def devices(driver, monkeypatch):
    for name in ("VULKAN_SDK", "GGML_VK_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return lambda *found: monkeypatch.setattr(vulkan, "devices", lambda: list(found))


def test_it_is_chosen_for_a_card_that_cuda_does_not_serve(devices, driver, programs, monkeypatch):
    programs("bin/glslc", "")
    devices(SOFTWARE, BUILT_IN)
    assert (best_backend(), best_target().flags) == (CPU, ())
    assert VULKAN.runs_here(VULKAN.target())
    devices(SOFTWARE, BUILT_IN, RADEON)
    assert (best_backend(), best_target().flags) == (VULKAN, (FLAG,))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "1,7")
    assert [card.name for card in VULKAN.cards()] == [BUILT_IN.name]
    driver((8, 6))
    assert best_backend().name == "cuda"


def test_without_its_compiler_it_says_what_to_install(devices, programs, command, home):
    devices(RADEON)
    assert command("build-fork", "--vulkan").refused("glslc was not found")
    assert command("build-fork", "--vulkan", "--cpu").refused("exclude each other")
    said = command("build-fork", "--source", "nowhere").err
    assert "a Radeon cannot be used" in said and "apt install glslc" in said
    found = {item["subject"]: item for item in command("doctor", "--json").json["items"]}
    assert (found["Vulkan card"]["health"], found["glslc"]["health"]) == ("ok", "warning")


def test_fit_sizes_a_record_and_leaves_room_for_a_desktop(devices, command, home):
    devices(RADEON)
    report = command("fit", assets.SAPLING_DONOR, "--json").json
    assert report["budget"]["source"] == "free on a Radeon"
    assert report["margin"] >= 512 << 20
    names = {part["name"] for part in report["parts"]}
    assert "state record" in names and "state snapshots" not in names


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # or a software driver would not be used
        build = build_fork(vulkan=True, targets=[*TARGETS, TARGET])
        assert vulkan.devices()[0].name in build.devices()[0]
        yield Lab(build, build, tmp_path_factory.mktemp("models"))


@really
@pytest.mark.parametrize("invariant", [True, False])
def test_ternary_products(lab, invariant):
    small = rf"({TERNARY}).*,m=\d{{1,4}},"
    passed, failures = backend_ops(lab.fork, "MUL_MAT", small, invariant=invariant)
    assert (failures, passed > 40) == ([], True)


@really
def test_a_permuted_input_of_one_column_a_head(lab):
    cases = r"type_a=f16,type_b=f32,m=1(2[89]|05[67]),n=1,.*per=\[0,2,1,3"
    assert backend_ops(lab.fork, "MUL_MAT", cases, invariant=True) == (66, [])


@really
@pytest.mark.parametrize("invariant", [True, False])
def test_the_steps_between_products(lab, invariant):
    passed, failures = backend_ops(lab.fork, "TERNARY_LAYER", TERNARY, invariant=invariant)
    assert (failures, passed >= 80) == ([], True)


@really
def test_the_delta_net_step(lab):
    passed, failures = backend_ops(lab.fork, "DELTA_NET_STEP", "k_heads=[12],", invariant=True)
    assert (failures, passed > 40) == ([], True)


@really
@pytest.mark.parametrize("layers", [-1, 3])
def test_a_replay_gives_the_plain_state(lab, layers):
    found = outcome(lab.fork.bin_dir, lab.sapling("PTQ1_0"), layers)
    widths, orders = found["widths"], found["orders"]
    assert (widths["states"], widths["logits"], orders["states"]) == (0, 0, 0)
    assert widths["before the rollback"] == widths["rollbacks"] > 10 and orders["compared"] > 200
    assert found["states after a prompt"] == 1 and max(found["errors"]) < 0.02


@really
@pytest.mark.parametrize("release", BONSAIS)
def test_each_fusion_fires(lab, tmp_path, monkeypatch, release):
    def firings(width):
        once = ("-p", width, "-n", 0, "-r", 1, "--no-warmup", "-fa", 1)
        log, found = run_tool(lab.fork, "llama-bench", "-m", model, *once).stderr, Counter()
        for name, count in re.findall(r"^(?:TERNARY_|(?=CUSTOM))([A-Z_]+).*?: (\d+) x", log, re.M):
            found[name] += int(count)
        return found

    model, shape = tmp_path / "model.gguf", BONSAIS[release]
    write_random(model, "PTQ1_0", replace(shape, blocks=SLICE.blocks, vocab=SLICE.vocab))
    monkeypatch.setenv("GGML_VK_PERF_LOGGER", "1")
    expected = {"NORM": 8, "SWIGLU": 4, "GATED_NORM": 3, "SIGMOID": 1, "INPUT": 1, "CUSTOM": 3}
    assert firings(1) == firings(9) == expected
    monkeypatch.setenv("GGML_VK_DISABLE_FUSION", "1")
    assert firings(1) == {"CUSTOM": 3}


@really
def test_fused_steps_give_the_logits_of_upstreams_operations(lab, monkeypatch):
    fused = logits(lab.fork, lab.sapling("PTQ1_0"), tokens=24, width=4)
    monkeypatch.setenv("GGML_VK_DISABLE_FUSION", "1")
    monkeypatch.setenv("LLAMA_NO_DELTA_STEP", "1")
    apart = logits(lab.fork, lab.sapling("PTQ1_0"), tokens=24, width=4)
    assert 0 < relative_error(apart, fused) < 0.02


@really
def test_attention_in_the_invariant_mode(lab):
    cases = (
        r"hsk=64,hsv=64,nh=4,.*kv=(113|512|1024),nb=(3|32),mask=1,sinks=0,max_bias=0\.0+,"
        r"logit_softcap=0\.0+,prec=f32,type_K=q4_0,type_V=q4_0,permute=\[0,1,2,3\]"
        r"|hsk=256,.*nh=4,nr23=\[6,1\],kv=768,"
    )
    passed, failures = backend_ops(lab.fork, "FLASH_ATTN_EXT", cases, invariant=True)
    assert (failures, passed > 10) == ([], True)


@really
@pytest.mark.parametrize(("kind", "cache"), [("PTQ1_0", "q4_0"), ("Q4_K_M", "q8_0")])
def test_width_changes_no_bit(lab, kind, cache):
    assert differing_rows(lab.fork, lab.sapling(kind), cache, [0], (4, 11)) == 0


@really
@pytest.mark.parametrize("model", [qwen("qwen35"), shared("llama")], ids=["qwen35", "llama"])
def test_across_a_split_of_the_cache_it_does_only_without_the_mode(lab, tmp_path, model):
    path, sizes = model.write(tmp_path / "model.gguf"), {"tokens": WIDEST, "widths": [3, WIDEST]}
    for invariant in (True, False):
        settings = serve_settings(path, invariant=invariant)
        found = check_numerics(settings, lab.fork, depths=[500], **sizes)
        assert all(result.identical for result in found.results) == invariant


@really
@pytest.mark.parametrize("layers", [99, 4])
def test_drafts_and_cached_prompts_change_no_token(lab, command, layers):
    words = ["identity", lab.sapling_graft("PTQ1_0"), "--server", lab.fork.bin_dir, "--json"]
    words += ["--ctx", 512, "--prompts", 1, "--tokens", 24, "--draft", 3, "--", "-ngl", layers]
    report = command(*words).json
    assert report["passed"] and report["resumed"] and report["drafted"][0]["acceptance"] > 0.2


@really
@pytest.mark.parametrize("cache", ["q4_0", "q8_0", "f16"])
def test_fit_is_within_2_percent_of_the_servers_buffers(lab, cache):
    settings = serve_settings(lab.sapling_graft("PTQ1_0"), ctx=32768, cache_type=cache)
    assert abs(compare(settings, lab.fork)["error"]) < 0.02


@really
@pytest.mark.parametrize("cache", ["q4_0", "q8_0"])
def test_fit_counts_the_scratch_that_attention_takes(lab, command, monkeypatch, cache):
    if "llvmpipe" not in lab.fork.devices()[0]:
        pytest.skip("a card may take less")
    model = lab.sapling("PTQ1_0")
    words = ["fit", model, "--server", lab.fork.bin_dir, "-c", 1024, "--cache-type", cache]
    parts = {part["name"]: part["card"] for part in command(*words, "--json").json["parts"]}

    monkeypatch.setenv("GGML_VK_MEMORY_LOGGER", "1")
    filling = ("-d", 1016, "-p", 8, "-n", 0, "-r", 1, "-fa", 1, "-ctk", cache, "-ctv", cache)
    log = run_tool(lab.fork, "llama-bench", "-m", model, *filling).stderr
    last = dict(re.findall(r"preallocate_buffers\((x|split_k)_size: (\d+)", log))
    assert sum(map(int, last.values())) == pytest.approx(parts["scratch"], abs=2048)


@really
def test_a_bundle(lab, command, tmp_path):
    folder = tmp_path / "bundle"
    assert command("pack", lab.sapling_graft("PTQ1_0"), folder, "--vulkan").code == 0
    needs = json.loads((folder / "validation.json").read_text())["platform"]
    assert needs["driver_libraries"] == ["libvulkan.so.1"]
    assert "--spec-auto" not in (folder / "serve.sh").read_text()
    assert "Vulkan 1.2" in (folder / "README.md").read_text()
    assert command("audit", folder).code == 0
