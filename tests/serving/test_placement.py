"""Cards that are too small for a model, or have no kernels for it. The cards are stand-ins."""

import json
import shlex
from dataclasses import asdict

import pytest

from gguf_graft import assets
from gguf_graft.engine.builds import MANIFEST, Manifest
from gguf_graft.host import machine
from gguf_graft.host.machine import GIB
from tests.companions import hollow_27b
from tools.sapling.shapes import BONSAI_2_5

TRUNK = assets.SAPLING_TRUNK
REPLAYS = ["files/src/llama-delta-steps.cpp", "files/common/speculative-auto.cpp"]


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return hollow_27b(tmp_path_factory.mktemp("hollow") / "27b.gguf", **vars(BONSAI_2_5))


@pytest.fixture
def on(programs, driver, home, command, monkeypatch):
    """Run a command with a patched build that finds one device, with this many MiB free."""
    monkeypatch.setattr(machine, "usable_memory", lambda: 16 * GIB)

    def run(device: str, free: int, name: str, *words):
        line = f"  {device}: a card (12044 MiB, {free} MiB free)"
        server = programs("build/llama-server", f"echo 'Available devices:'; echo '{line}'")
        made = Manifest("llama-cpp-python 0", "0" * 12, REPLAYS, [], [], [], None, None)
        server.with_name(MANIFEST).write_text(json.dumps({"format_version": 1, **asdict(made)}))
        more = ["--dry-run"] * (name == "serve")
        return command(name, words[0], "--server", server, "--json", *more, *words[1:])

    return run


def value(result, option: str) -> str:
    words = result.json["command"]
    return words[words.index(option) + 1]


def test_8_gb_beside_a_desktop_hold_the_model_and_its_drafts(command, big):
    report = command(
        "fit", big, "--vram", "8G", "--margin", "512M", "--cache-type", "q4_0", "--json"
    ).json
    assert (report["fits"], report["gpu_layers"], report["draft"]) == (True, None, 7)
    assert report["ctx"] >= 49_152


def test_so_they_do_through_vulkan(on, big):
    report = on("Vulkan0", 8192, "serve", big).json["fit"]
    assert (report["margin"], report["gpu_layers"]) == (512 << 20, None)
    assert report["ctx"] >= 49_152 and report["draft"]


@pytest.mark.parametrize(
    ("cache", "copies"), [("q4_0", [0, 0]), ("q8_0", [256, 256]), ("f16", [256, 0])]
)
def test_vulkan_copies_some_caches_outside_the_compute_buffer(on, big, cache, copies):
    def mib(device):
        parts = on(device, 24000, "fit", big, "-c", "64k", "--cache-type", cache).json["parts"]
        return {part["name"]: part["card"] >> 20 for part in parts}

    found, partial_sums = mib("Vulkan0"), 24
    assert [found["scratch"] - partial_sums, found["draft scratch"] - partial_sums] == copies
    assert found["compute"] < 256 and "scratch" not in mib("CUDA0")


def test_a_small_card_keeps_as_few_blocks_as_it_must_on_the_cpu(on, big):
    served = on("CUDA0", 5000, "serve", big)
    layers = int(value(served, "-ngl"))
    assert (value(served, "-c"), served.json["fit"]["fits"]) == ("8192", True)
    assert f"{66 - layers} of its 64 blocks stay on the CPU" in served.err
    assert 30 < layers < 60
    fixed = "serve", big, "--draft", 3, "-c", "8k"
    most = int(value(on("CUDA0", 5000, *fixed), "-ngl"))
    assert on("CUDA0", 5000, *fixed, "-ngl", most + 1).refused("more than")
    assert int(value(on("CUDA0", 5000, "serve", big, "-c", "32k"), "-ngl")) < layers

    sized = on("CUDA0", 5000, "fit", big)
    assert (sized.code, sized.json["gpu_layers"]) == (1, layers)


def test_a_card_that_holds_no_block_is_left_out(on, big):
    assert value(on("CUDA0", 300, "serve", big), "--device") == "none"


def test_what_the_host_cannot_hold_either_is_refused(on, big, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: GIB)
    assert on("CUDA0", 3000, "serve", big).refused("more than the 3,000 MiB")


def test_a_context_that_is_too_long_moves_no_block(on, big):
    assert on("CUDA0", 8000, "serve", big, "-c", "256k").refused("more than the 8,000 MiB")


@pytest.mark.parametrize("device", ["MTL0", "SYCL0", "ROCm0", "CUDA0"])
def test_a_card_without_kernels_is_offered_the_repack(on, command, driver, tmp_path, device):
    driver((6, 1))
    served = on(device, 8000, "serve", TRUNK)
    assert value(served, "--device") == "none"
    assert "no PTQ1_0 kernels for a card" in served.err and "take 1 MiB more" in served.err

    _, *words, _, to, kind = shlex.split(served.err.split("`")[1])
    assert command(*words, tmp_path / "out.gguf", to, kind).code == 0
    again = on(device, 8000, "serve", tmp_path / "out.gguf")
    assert "kernels" not in again.err and "--device" not in again.json["command"]


@pytest.mark.parametrize("device", ["CUDA0", "Vulkan0"])
def test_a_card_with_kernels_is_not(on, driver, device):
    driver((7, 5))
    served = on(device, 8000, "serve", TRUNK)
    assert "kernels" not in served.err and "--device" not in served.json["command"]
    assert ("unproven on others" in served.err) == (device == "Vulkan0")
