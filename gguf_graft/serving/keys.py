"""Files of API keys. llama-server reads them raw, so a line end or a mark would join a key."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage.documents import read_text

_OPTION, _VARIABLE = "--api-key-file", "LLAMA_ARG_API_KEY_FILE"
_LARGEST = 1 << 20
_HINT = "Write one key a line, in ASCII without spaces."


def key_files(settings: ServeSettings) -> list[Path]:
    """The server takes the keys of all of them."""
    given = [word for o in settings.own.options if o.name == _OPTION for word in o.words[1:]]
    return [Path(name) for name in (*given, os.environ.get(_VARIABLE)) if name]


def read_keys(file: Path) -> list[str]:
    lines = map(str.strip, read_text(file, _HINT, _LARGEST).split("\n"))
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys or not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InputError(f"{file} does not hold API keys that a client could send", _HINT)
    return keys


def misread_keys(settings: ServeSettings) -> InputError | None:
    """Why llama-server, left to itself, would not find the keys that the user wrote."""
    for file in key_files(settings):
        keys = [key.encode() for key in read_keys(file)]
        if keys != [line for line in file.read_bytes().split(b"\n") if line[:1] not in b"#"]:
            return InputError(
                f"without graft, llama-server would misread the keys in {file}",
                "Save it as UTF-8 with no byte-order mark, Unix line ends and no spaces.",
            )
    return None


@contextmanager
def clean_keys(
    settings: ServeSettings, env: Mapping[str, str]
) -> Iterator[tuple[ServeSettings, Mapping[str, str]]]:
    """What to start the server with. If need be, it gets a copy that only this user can read."""
    if not misread_keys(settings):
        yield settings, env
        return
    with tempfile.TemporaryDirectory(prefix="graft-keys-") as folder:
        copy = Path(folder, "keys")
        copy.touch(0o600)
        copy.write_bytes("\n".join(k for f in key_files(settings) for k in read_keys(f)).encode())
        words = (*settings.own.without(lambda name: name == _OPTION), _OPTION, str(copy))
        yield replace(settings, server_args=words), {k: env[k] for k in env if k != _VARIABLE}
