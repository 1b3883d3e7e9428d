"""The user's own prompts, from a file."""

import json
import os
from pathlib import Path
from typing import Any

from gguf_graft.storage.records import Record, note_unread, read_records

_NAMES = ("prompt", "prompts", "question", "problem", "instruction", "text", "content", "input")
_CONTEXT = ("context", "passage", "paragraph", "article", "story", "background", "premise", "body")
_BEFORE = ("instruction", *_CONTEXT, "table", "problem")
_AFTER = ("question", "input")
_QUOTATION = 30  # a shorter part may occur in the question by chance
_HINT = "Give one prompt a line, or JSON Lines or CSV with a `prompt` column."


def read_prompts(file: str | os.PathLike[str]) -> list[str]:
    """One prompt a line; or from JSON, JSON Lines or CSV, which can hold longer ones."""
    records = read_records(Path(file), _NAMES, _HINT, plain=True)
    prompts = [_prompt(record) for record in records]
    note_unread(records)
    return prompts


def in_context(record: Record, question: str) -> str:
    """`question` with the other columns that belong to it, unless it holds their text already."""

    def parts(names: tuple[str, ...]) -> list[str]:
        texts = [_text(record.get(name)) for name in names if name in record.unread]
        quoted = [t for t in texts if t == question or (len(t) > _QUOTATION and t in question)]
        return [text for text in texts if text and text not in quoted]

    question = question.strip()
    return "\n\n".join([*parts(_BEFORE), question, *parts(_AFTER)])


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _prompt(record: Record) -> str:
    name = record.find(*_NAMES, "turns", "messages") or ""
    value = record.get(name)
    if isinstance(value, list) and (name == "turns" or all(isinstance(t, dict) for t in value)):
        turns = [turn for turn in value if not isinstance(turn, dict) or turn.get("role") == "user"]
        if len(value) > 1:
            record.unread[name] = f"{name} (but for the user's first)"
        value = next((turn.get("content") if isinstance(turn, dict) else turn for turn in turns), 0)
    if not isinstance(value, str) or not value.strip():
        raise record.fault("there is no prompt, or it is not text", _HINT)
    return in_context(record, value)
