"""The user's own prompts, from a file."""

import os
from pathlib import Path

from gguf_graft.errors import InputError
from gguf_graft.storage.documents import read_text
from gguf_graft.storage.records import JSON_SUFFIXES, TABLE_SUFFIXES, Record, read_records

_NAMES = ("prompt", "prompts", "question", "problem", "instruction", "text", "content", "input")
_HINT = "Give one prompt a line, or JSON Lines or CSV with a `prompt` column."


def read_prompts(file: str | os.PathLike[str]) -> list[str]:
    """One prompt a line; or from JSON, JSON Lines or CSV, which can hold longer ones."""
    path = Path(file)
    text = read_text(path, _HINT)
    if path.suffix.lower() in JSON_SUFFIXES + TABLE_SUFFIXES or text.lstrip().startswith('{"'):
        return [_prompt(record) for record in read_records(path, _NAMES, _HINT)]
    if "\0" in text or not text.strip():
        raise InputError(f"{path} holds no prompts", _HINT)
    return [line.strip() for line in text.split("\n") if line.strip()]


def _prompt(record: Record) -> str:
    value = record.get(*_NAMES, "turns", "messages")
    if isinstance(value, list) and not record.get(*_NAMES):  # a chat: the user's first turn
        turns = [turn for turn in value if not isinstance(turn, dict) or turn.get("role") == "user"]
        value = next((turn.get("content") if isinstance(turn, dict) else turn for turn in turns), 0)
    if not isinstance(value, str) or not value.strip():
        raise record.fault("there is no prompt, or it is not text", _HINT)
    return value.strip()
