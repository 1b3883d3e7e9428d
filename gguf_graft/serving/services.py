"""One server's command line, written for a shell, for systemd or for llama-swap."""

import json
import os
import re
import shlex
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from gguf_graft.engine.builds import Build, mode_variables
from gguf_graft.errors import InputError
from gguf_graft.format.plain import UNPRINTABLE
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.client import is_loopback, key_in_environment
from gguf_graft.serving.keys import misread_keys
from gguf_graft.serving.server import address, local_url
from gguf_graft.serving.settings import DEFAULT_PORT, LOOPBACK, ServeSettings
from gguf_graft.serving.states import state_variables

Manager = Literal["shell", "systemd", "llama-swap"]

_SWAP_PORT = "${PORT}"


def server_command(
    settings: ServeSettings, build: Build | None, host: str, port: int | str
) -> tuple[dict[str, str], list[str]]:
    """The variables and the words that start llama-server without graft. They hold no key."""
    if fault := misread_keys(settings):
        warnings.warn(f"{fault.message}. {fault.hint}", stacklevel=1)
    variables = mode_variables(invariant=settings.invariant) | state_variables(settings, build)
    if build and build.supplied_libraries:
        folders = [build.bin_dir, *build.supplied_libraries]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, folders))
    program = str(build.server) if build else "llama-server"
    return variables, [program, *settings.arguments(host, port)]


def shell_line(variables: Mapping[str, str], command: Sequence[str]) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(command)])


def service_text(
    manager: Manager,
    settings: ServeSettings,
    build: Build,
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    observer: Observer = SILENT,
) -> str:
    """The configuration under which `manager` runs this very server."""
    host, port = address(settings, host, port)
    if fault := misread_keys(settings):
        raise fault
    if (key_in_environment() or settings.api_key_file) and not settings.own.has("--api-key-file"):
        if not (settings.allow_no_key or all(map(is_loopback, host.split(",")))):
            raise InputError(
                f"the configuration would listen on {host} without a key: it holds no secrets",
                "Put the key in a file, and give --api-key-file.",
            )
        variable = "LLAMA_API_KEY" if key_in_environment() else "LLAMA_ARG_API_KEY_FILE"
        observer.note(f"{variable} is left out; give --api-key-file for a key")
    is_swapped = manager == "llama-swap"
    if is_swapped and settings.own.has("--port"):
        raise InputError("llama-swap chooses the port", "Leave out --port.")
    if not port and not is_swapped:
        raise InputError("a service needs a port that stays the same", "Give --port 1 or more.")
    variables, command = server_command(settings, build, host, _SWAP_PORT if is_swapped else port)
    for word in (*command, *variables.values(), os.path.realpath(".")):
        if UNPRINTABLE.search(word):
            hint = "Rename the file, or pass the text in a file."
            raise InputError(f"{word!r} holds a character that cannot be written there", hint)
    name = settings.own.value("--alias") or settings.model.stem
    if manager == "shell":
        return f"#!/bin/sh\nexec env {shell_line(variables, command)}\n"
    if is_swapped:
        return _llama_swap(name, variables, command, local_url(host, _SWAP_PORT))
    return _systemd(name, variables, command)


def _systemd(name: str, variables: Mapping[str, str], command: Sequence[str]) -> str:
    def quoted(word: str) -> str:
        word = word.replace("%", "%%")
        is_plain = re.fullmatch(r"[\w./:,=+%-]+", word, re.ASCII)
        return word if is_plain else json.dumps(word, ensure_ascii=False)

    program, *arguments = command
    if re.search(r"""["'\\]""", program):
        hint = "Move the build to a folder without quotes or backslashes, and give it to --server."
        raise InputError(f"systemd refuses to run a program at {program}", hint)
    # Variables are expanded in arguments only.
    words = [program, *(word.replace("$", "$$") for word in arguments)]
    title = re.sub(r"[^\w. -]", "_", name)
    lines = [
        "[Unit]",
        f"Description=llama-server for {title}",
        "After=network.target",
        "",
        "[Service]",
        *(f"Environment={quoted(f'{key}={value}')}" for key, value in variables.items()),
        f"WorkingDirectory={os.path.realpath('.').replace('%', '%%')}",
        f"ExecStart={' '.join(map(quoted, words))}",
        "Restart=on-failure",
        "RestartSec=5",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def _llama_swap(name: str, variables: Mapping[str, str], command: Sequence[str], url: str) -> str:
    def scalar(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    # It substitutes ${...} before it splits the line, and heeds no quotes while it does.
    words = [
        word if word == _SWAP_PORT else shlex.quote(word).replace("${", "$''{") for word in command
    ]
    lines = [
        "models:",
        f"  {scalar(name)}:",
        f"    cmd: {scalar(' '.join(words))}",
        f"    proxy: {scalar(url)}",
        f"    env: [{', '.join(scalar(f'{key}={value}') for key, value in variables.items())}]",
    ]
    return "\n".join(lines) + "\n"
