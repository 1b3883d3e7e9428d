import json
import shutil
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from gguf_graft import assets, extract
from gguf_graft.engine.builds import MANIFEST, Manifest
from gguf_graft.host.machine import MIB
from gguf_graft.serving.memory.allocator import Graph, Node
from gguf_graft.serving.memory.buffers import Footprint, Rules, reported_buffers
from gguf_graft.serving.rpc import start_worker
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tests import builders
from tests.companions import hollow_27b, small_llama
from tests.hub_server import serving
from tools.bench_fit import compare, fill
from tools.server_log import REPLIED, read_log
from tools.tiny_models import FAMILIES, with_draft_vocabulary

DONOR = assets.SAPLING_DONOR
F16_DRAFT_CACHE = ("--", "-ctkd", "f16", "-ctvd", "f16")
ALWAYS_ON_CARD = ("compute", "draft compute", "hidden states")  # a prompt is read there
FAT_TABLE = 7_012_820_512 - 6_297_658_848  # the published files' sizes


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return hollow_27b(tmp_path_factory.mktemp("hollow") / "27b.gguf")


@pytest.fixture
def card(programs, driver, home):
    """A patched build that finds an RTX 3060 with this many MiB free."""

    def make(free: int, capability="8.6") -> Path:
        driver(tuple(map(int, capability.split("."))))
        line = f"  CUDA0: RTX 3060 (12044 MiB, {free} MiB free)"
        server = programs("build/llama-server", f"echo 'Available devices:'; echo '{line}'")
        made = Manifest("llama-cpp-python 0", "0" * 12, ["a.patch"], [], [], ["86"], "13.0", None)
        server.with_name(MANIFEST).write_text(json.dumps({"format_version": 1, **asdict(made)}))
        return server

    return make


def parts(report) -> dict[str, int]:
    return {part["name"]: part["card"] for part in report["parts"]}


def test_the_allocator_leaves_holes_and_reuses_what_fits():
    small, kept = Node(128), Node(128)
    last = Node(128, [kept], "in place")
    graph = Graph()
    graph.expand(small, kept, Node(0, [small]), Node(256), last)
    assert graph.buffers(on_card=False) == (0, 512)  # 384 are alive, but 256 miss the hole


@pytest.mark.parametrize(
    ("model", "choices"),
    [
        (DONOR, {"ctx": 8192}),
        (DONOR, {"ctx": 32768, "draft": 7, "cache_type": "f16"}),
        (DONOR, {"ctx": 1000, "draft": 0, "cache_type": "q8_0", "server_args": ["-ub", "128"]}),
        (assets.SAPLING_TRUNK, {"ctx": 8192}),
        (small_llama(), {"ctx": 2048}),
        (small_llama(), {"ctx": 2048, "server_args": ["-np", "4"]}),
        (DONOR, {"ctx": 8000, "draft": 3, "server_args": ["--parallel", "3"]}),
        (DONOR, {"ctx": 8192, "server_args": ["-np", "2", "-kvu"]}),
        (FAMILIES["llama"](), {"ctx": 2048, "draft": 3}),
        (FAMILIES["qwen2"](), {"ctx": 512, "cache_type": "q8_0"}),
        (with_draft_vocabulary(FAMILIES["qwen3"](), range(0, 512, 2)), {"ctx": 2048}),
    ],
)
def test_it_is_within_2_percent_of_the_servers_buffers(fork, tmp_path, model, choices):
    path = model if isinstance(model, Path) else model.write(tmp_path / "llama.gguf")
    assert abs(compare(serve_settings(path, **choices), fork)["error"]) < 0.02


@pytest.mark.parametrize("family", ["gemma3", "qwen3moe", "deepseek2", "nemotron_h_moe"])
def test_so_it_is_where_the_engine_has_to_be_asked(fork, tmp_path, family):
    path = FAMILIES[family]().write(tmp_path / "model.gguf")
    settings = serve_settings(path, ctx=8192, server_args=["--rope-scale", "1"])
    row = compare(settings, fork)
    assert abs(row["error"]) < 0.02
    guess = sum(part.host for part in Footprint(settings).parts(settings, row["rules"]))
    assert guess / MIB != pytest.approx(row["reported_mib"], rel=0.02)


def test_a_sliding_window_is_sized_for_another_card_too(fork, command, tmp_path):
    path = FAMILIES["gemma3"]().write(tmp_path / "model.gguf")
    request = ("fit", path, "--vram", "8G", "--ctx", "64k", "--json")
    asked, guessed = (
        command(*request, *more, "--", "--rope-scale", 1).json for more in ([], ["--stock"])
    )
    assert parts(asked)["cache"] < 0.51 * parts(guessed)["cache"]
    assert "sliding-window" in guessed["doubts"][1] and not asked["doubts"]


def test_so_it_is_at_the_27bs_widths_and_longest_context(fork, tmp_path):
    path = hollow_27b(tmp_path / "wide.gguf", blocks=4, vocab=4096)
    assert abs(compare(serve_settings(path, ctx=262144), fork)["error"]) < 0.02


def test_a_models_own_head_is_counted_beside_a_sidecar(fork, tmp_path):
    sidecar = extract(DONOR, tmp_path / "mtp.gguf", sidecar=True).output
    assert abs(compare(serve_settings(DONOR, ctx=256, draft_model=sidecar), fork)["error"]) < 0.01


def test_the_benchmarks_prompt_fills_the_context(fork):
    row = fill(DONOR, fork, ["--ctx", "512"], time.monotonic() + 600)
    assert (row["passed"], row["timings"]["prompt_n"] + row["timings"]["predicted_n"]) == (
        True,
        448,
    )


def test_so_is_the_part_that_goes_on_a_device(fork):
    with start_worker(fork, port=0, threads=1) as worker:
        settings = serve_settings(
            DONOR, cache_type="f16", rpc=[worker.address], server_args=["-lv", "4"]
        )
        with start_server(settings, fork) as server:
            server.client.post("/completion", {"prompt": "def", "n_predict": 4})
            reported = reported_buffers(read_log(server, REPLIED), r"RPC0\S*")
    found = Footprint(settings).parts(settings, Rules())
    expected = sum(part.card for part in found)
    assert expected / MIB == pytest.approx(sum(size for _, size in reported), rel=0.02)


@pytest.mark.parametrize(
    ("ctx", "more", "table", "measured"),
    [
        (131072, F16_DRAFT_CACHE, FAT_TABLE, 10638),
        (163840, (), FAT_TABLE, 11726),
        (131072, F16_DRAFT_CACHE, 0, 9956),
        (196608, (), 0, 11990),
    ],
)
def test_upstreams_rules_give_the_recipes_figures(command, big, ctx, more, table, measured):
    report = command("fit", big, "--stock", "--vram", "24G", "--ctx", ctx, "--json", *more).json
    assert (report["needed"] + table) / MIB == pytest.approx(measured, rel=0.03)


def test_what_fits_plain_may_not_with_drafts_and_every_way_out_does_fit(command, big):
    request = ["fit", big, "--vram", "11500M", "--ctx", "256k", "--json"]
    assert command(*request, "--draft", 0).code == 0
    result = command(*request, "--draft", 5)
    report, sizes = result.json, parts(result.json)
    assert (result.code, report["fits"]) == (1, False)
    assert report["shortfall"] == report["needed"] - 11500 * MIB > 0
    assert round(sizes["state record"] / MIB) == 17
    assert min(sizes["draft cache"], sizes["compute"]) > 250 * MIB
    assert round(sizes["draft compute"] / MIB) == 81

    ways = result.err.splitlines()[-1].removeprefix("hint: These fit: ").rstrip(".").split("; ")
    assert len(ways) > 1
    for way in ways:
        assert command(*request, "--draft", 5, *way.split()).code == 0
    assert command(*request, "--draft", 5, "--ctx", report["largest_ctx"] + 256).code == 1


def test_a_context_beyond_the_trained_length_is_not_promised(command):
    for request in (["--ctx", "64k"], ["--", "-c", 65536]):
        assert "cut to the trained length, 32,768" in command("fit", DONOR, *request).err
        words = command("serve", DONOR, "--dry-run", *request).out
        assert " -c 32768 " in words and "65536" not in words
    for more in (["--rope-scale", 2], ["-np", 2]):
        assert command("fit", DONOR, "--ctx", "64k", "--", *more).out.startswith("65,536 tokens")
    assert command("fit", DONOR, "--", "--ctx_size", 512).out.startswith("512 tokens")


def test_a_card_too_small_for_the_weights(command, big):
    result = command("fit", big, "--vram", "4GB")
    assert (result.code, "Largest context: 0" in result.out) == (1, True)
    assert "No context fits" in result.err


def test_the_cache_is_summed_block_by_block(command, tmp_path):
    keys = {".attention.head_count_kv": ("I", [0, 0, 8, 0]), ".attention.head_count": ("I", 8)}
    keys |= {".attention.key_length": ("I", 64), ".attention.value_length": ("I", 32)}
    outline = builders.model(blocks=4, arch="jamba", keys=keys)
    for name in (f"blk.{block}.attn_output.weight" for block in range(4)):
        outline.tensors[name] = builders.floats(name, (8, 8))
    path = outline.write(tmp_path / "hybrid.gguf")
    report = command("fit", path, "--vram", "8G", "--ctx", 1024, "--json").json
    assert parts(report)["cache"] == 1024 * 8 * (64 + 32) * 2
    assert "jamba" in report["doubts"][0]


def test_a_remote_file_costs_only_its_header(command, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copyfile(DONOR, tmp_path / "donor.gguf")
    with serving(tmp_path) as site:
        remote = command("fit", site.url("donor.gguf"), "--vram", "1G", "--json").json
    assert remote["parts"] == command("fit", DONOR, "--vram", "1G", "--json").json["parts"]
    assert site.sent < DONOR.stat().st_size / 10


def test_serve_takes_the_longest_context_that_the_card_has_room_for(command, big, card):
    def chosen(server, *more):
        return command("serve", big, "--server", server, "--dry-run", "--json", *more).json

    plan = chosen(card(10000))
    ctx = plan["settings"]["ctx"]
    assert 131072 < ctx == plan["fit"]["largest_ctx"] < 262144
    assert 0 <= 10000 * MIB - plan["fit"]["needed"] < 8 * MIB
    assert f"-c {ctx} " in " ".join(plan["command"])
    assert chosen(card(10000, capability="7.5"))["settings"]["ctx"] < 0.85 * ctx
    assert 0.9 * ctx < chosen(card(10000, capability="9.0"))["settings"]["ctx"] < ctx
    assert chosen(card(10000), "--no-fit")["settings"]["ctx"] == 131072
    assert chosen(card(10), "--", "-ot", "ffn=CPU")["fit"] is None
    partly = chosen(card(4000), "--", "-ngl", "20")
    assert partly["fit"]["fits"]
    assert partly["command"][-2:] == ["-ngl", "20"]


def test_a_partial_offload_is_planned_however_it_is_asked_for(command, big, tmp_path):
    def plan(*more):
        return command(
            "fit", big, "--vram", "12G", "--ctx", "8k", "--draft", 1, "--json", *more
        ).json

    def by_recipe(layers):
        recipe = tmp_path / "mine.toml"
        serve = f'[serve]\ncache_type = "q4_0"\ngpu_layers = {layers}\n'
        recipe.write_text(f'format_version = 1\nname = "mine"\n{serve}')
        return plan("--recipe", recipe)

    whole, half = plan(), plan("--", "-ngl", 34)  # the output, the head, and 32 of 64 blocks
    assert by_recipe(34)["parts"] == half["parts"] == plan("--", "--n_gpu_layers", 34)["parts"]
    for name in ("cache", "recurrent state", "state record"):
        assert 2 * parts(half)[name] == parts(whole)[name]
    assert 0.5 < parts(half)["weights"] / parts(whole)["weights"] < 0.55
    assert parts(half)["head weights"] == parts(whole)["head weights"]
    assert half["doubts"] and not whole["doubts"]
    assert {name for name, size in parts(by_recipe(0)).items() if size} <= set(ALWAYS_ON_CARD)

    small = ("fit", big, "--vram", "2G")
    assert "No context fits wholly on the card" in command(*small).err
    assert command(*small, "--", "-ngl", 6).code == 0


def test_a_card_that_drives_a_desktop_keeps_a_margin_that_can_be_changed(
    command, big, card, driver
):
    server = card(10000)

    def plan(*more):
        report = command("fit", big, "--server", server, "--json", *more, "--", "-np", 1).json
        return report["margin"] // MIB, report["largest_ctx"]

    driver((8, 6), display=True)
    usual, none, wide = plan(), plan("--margin", 0), plan("--margin", "2G")
    assert [margin for margin, _ in (none, usual, wide)] == [0, 512, 2048]
    assert none[1] > usual[1] > wide[1]
    served = command("serve", big, "--server", server, "--dry-run", "--margin", "2G", "-np", 1).out
    assert f" -c {wide[1]} " in served


def test_serve_refuses_what_cannot_fit(command, big, card, monkeypatch):
    monkeypatch.setenv("CONTEXT", "256k")
    result = command("serve", big, "--server", card(10000))
    assert result.refused("more than the 10,000 MiB free on CUDA0: RTX 3060")
    assert "These fit: --ctx" in result.err
    monkeypatch.delenv("CONTEXT")
    assert command("serve", big, "--server", card(5000), "-ngl", 99).refused("2,048 tokens needs")


def test_saved_prompts_are_kept_within_a_small_hosts_memory(command, big, card, monkeypatch):
    def limits(free, *more):
        monkeypatch.setattr("gguf_graft.host.machine.usable_memory", lambda: free << 30)
        words = command("serve", big, "--server", card(11000), "--dry-run", *more).out.split()
        names = ("--cache-ram", "--ctx-checkpoints")
        return [int(words[words.index(name) + 1]) for name in names if name in words]

    prompts, checkpoints = limits(8)
    assert (1500 < prompts < 2048, checkpoints) == (True, 12)
    assert limits(64) == []
    assert limits(8, "--", "--cache-ram", "9") == [9, 12]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--vram", "lots"], "not a size"),
        (["--ctx", "-1"], "not a number of tokens"),
        (["--", "-ot", "exps=CPU"], "cannot tell where -ot"),
        (["--", "-ctk", "q9"], "not a cache type"),
    ],
)
def test_bad_input(command, options, cause):
    assert command("fit", DONOR, *options).refused(cause)
