"""Engine wheels: finished builds that pip installs. `tools/engine_wheel.py` makes them."""

from contextlib import suppress
from importlib import metadata

from gguf_graft.engine.backends import BACKENDS
from gguf_graft.engine.backends.cpu import Backend
from gguf_graft.engine.builds import Build, open_build
from gguf_graft.errors import InputError


def package_of(backend: Backend) -> str:
    """The distribution's name, and that of its one folder, whose `bin` is the build."""
    return f"gguf_graft_engine_{backend.name}"


def installed_builds() -> list[Build]:
    found = []
    for name in map(package_of, BACKENDS):
        with suppress(metadata.PackageNotFoundError, InputError):
            found.append(open_build(str(metadata.distribution(name).locate_file(name))))
    return found
