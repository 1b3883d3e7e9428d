import shutil
import types

import pytest
from huggingface_hub import constants

from gguf_graft.storage import http
from tests.builders import DONOR, TRUNK
from tests.hub_server import URL_TEMPLATE, serving


@pytest.fixture
def pauses(monkeypatch) -> list[float]:
    """The waits between attempts, recorded and not taken."""
    taken = []
    monkeypatch.setattr(http, "time", types.SimpleNamespace(sleep=taken.append))
    return taken


@pytest.fixture
def site(tmp_path, monkeypatch, pauses):
    """A server with donor.gguf and trunk.gguf, which is also this process's Hub."""
    folder = tmp_path / "served"
    folder.mkdir()
    shutil.copyfile(DONOR, folder / "donor.gguf")
    shutil.copyfile(TRUNK, folder / "trunk.gguf")
    with serving(folder) as running:
        template = running.hub + URL_TEMPLATE
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.hub)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("HF_ENDPOINT", running.hub)
        monkeypatch.setenv("GRAFT_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield running
