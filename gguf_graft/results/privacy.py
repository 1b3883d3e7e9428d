"""Taking keys and this machine's paths out of what is meant to be published."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from gguf_graft.host import cache
from gguf_graft.serving.arguments import SECRETS, option_name

HIDDEN = "***"

_SECRET_VARIABLES = (*SECRETS.values(), "OPENAI_API_KEY")
_SHORTEST_SECRET = 6  # a shorter one would match ordinary text
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
_FOLDERS = re.compile(r"(?:^|(?<=[=;, ])|(?<=-I))(?:~?/|[A-Za-z]:\\)[^;,=]*[/\\](?=[^/\\])")


def public_words(words: Sequence[str]) -> list[str]:
    """A command line without its keys, and with every absolute path cut down to its last name."""

    def public(before: str, word: str) -> str:
        option = word.partition("=")[0]
        if option_name(before) in SECRETS:
            return HIDDEN
        if option_name(option) in SECRETS and option != word:
            return f"{option}={HIDDEN}"
        if "://" in word:
            return _LOGIN.sub("", word).partition("?")[0]
        return " ".join(_FOLDERS.sub("", part) for part in re.split(r" (?=-)", word))

    return [public(before, word) for before, word in pairwise(["", *words])]


def secrets_in(words: Sequence[str]) -> set[str]:
    """The keys that a command line or the environment holds."""
    split = [part for word in words for part in word.split("=", 1)]
    values = [value for option, value in pairwise(split) if option_name(option) in SECRETS]
    values += [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    return {key for value in values for key in value.split(",") if len(key) >= _SHORTEST_SECRET}


def public_values(value: Any, secrets: set[str]) -> Any:
    """JSON values without `secrets`, logins, or the folders of this machine's files."""
    places = {cache.home(): "$GRAFT_HOME", Path.cwd(): ".", Path.home(): "~"}
    folders = sorted((path for path in places if path.name), key=lambda path: -len(path.parts))

    def public(item: Any) -> Any:
        if isinstance(item, dict):
            return {public(key): public(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [public(inner) for inner in item]
        if not isinstance(item, str):
            return item
        path = Path(item)
        if path.is_absolute() and path.parent.name and os.path.lexists(path.parent):
            return path.name
        for secret in secrets:
            item = item.replace(secret, HIDDEN)
        for folder in folders:
            item = item.replace(f"{folder}{os.sep}", f"{places[folder]}{os.sep}")
        return _LOGIN.sub("", item)

    return public(value)
