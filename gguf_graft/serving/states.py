"""Asking the fork's server to keep conversations on disk, so that they outlive it."""

import os
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError
from gguf_graft.host import cache
from gguf_graft.host.machine import MIB
from gguf_graft.serving.arguments import config_files
from gguf_graft.serving.settings import ServeSettings

# These change no state. The sizes follow the free memory, and so differ between runs.
_SIZES = ("--cache-ram", "--ctx-checkpoints", "--ctx-size")
_HARMLESS = (*_SIZES, "--host", "--port", "--alias", "--api-key-file", "--api-prefix")


def state_variables(settings: ServeSettings, build: Build | None) -> dict[str, str]:
    """The server's environment for keeping them, if the settings ask for that.

    The server makes the folder. It adds the model's content and the devices to the key.
    """
    if not (limit := settings.keep_bytes):
        return {}
    folder = (settings.keep_folder or cache.home() / "conversations").expanduser().resolve()
    if limit < MIB:
        raise InputError(f"{limit} bytes hold no conversation", "Allow 1 MiB or more.")
    if not (build and build.has("tools/server/server-state-folder.cpp")):
        raise InputError("only a build of the fork keeps conversations", "Run `graft build-fork`.")
    if not settings.invariant:
        hint = "Leave out --no-invariant."
        raise InputError("conversations are kept only in the invariant mode", hint)
    if folder.exists() and (not folder.is_dir() or (os.name == "posix" and _is_shared(folder))):
        hint = "Name a new folder, or one with the mode 700."
        raise InputError(f"{folder} is not a folder that only you can read", hint)
    arguments = settings.own.without(lambda name: name in _HARMLESS)
    variables = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith(("GGML_", "LLAMA_ARG_", "LLAMA_NO_"))
    )
    configured = [file.read_bytes().hex() for file in config_files()]
    return {
        "LLAMA_STATE_DIR": str(folder),
        "LLAMA_STATE_MIB": str(limit // MIB),
        "LLAMA_STATE_KEY": cache.key(
            build.identity, arguments, settings.rpc, variables, *configured
        ),
    }


def _is_shared(folder: Path) -> bool:
    return bool(folder.stat().st_mode & 0o077)
