"""A back end is one class: nothing else needs to know of it."""

import subprocess

import pytest

from gguf_graft import assets
from gguf_graft.engine.backends import BACKENDS
from gguf_graft.engine.backends.cpu import Backend, Target
from gguf_graft.findings import Item
from gguf_graft.host.machine import GIB, Card


class Abacus(Backend):
    name = "abacus"

    def cards(self):
        return [Card("an abacus", 2 * GIB, GIB)]

    def detect(self, observer):
        return Target(("-DGGML_ABACUS=ON",), portable=True)

    def made(self, target):
        return "-DGGML_ABACUS=ON" in target.flags

    def label(self, target):
        return "beads"

    def overhead(self, *, started):
        return 12345

    def examine(self):
        yield Item("beads", "ok", "all there")


@pytest.fixture
def abacus(driver):
    BACKENDS.insert(1, Abacus())
    yield
    del BACKENDS[1]


def test_a_third_back_end_is_built_sized_and_examined(abacus, command, project):
    built = command("build-fork", "--stock", "--source", project, "--json").json
    assert "stock-abacus-" in built["bin_dir"]
    assert built["build"]["flags"][-2:] == ["-DGGML_ABACUS=ON", "-DGGML_NATIVE=OFF"]
    assert command("builds", "--json").json["builds"][0]["label"].endswith(", beads")
    budget = command("fit", assets.SAPLING_TRUNK, "--json").json["budget"]
    assert (budget["source"], budget["overhead"]) == ("free on an abacus", 12345)
    assert "all there" in command("doctor").out


def test_only_back_ends_with_kernels_are_given_ternary_weights(fork, linked):
    program = linked("declining")
    for name, agreed in {"MTL": b"100", "SYCL": b"100", "Vulkan": b"111"}.items():
        assert subprocess.check_output([program, name], env=fork.environment()) == agreed
