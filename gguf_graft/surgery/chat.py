"""Whether a model can chat: its tokenizer's keys, its special tokens and its template."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from gguf import Keys, TokenType

from gguf_graft.findings import Finding, Severity
from gguf_graft.format.fields import Metadata, ValueType
from gguf_graft.surgery.health import not_checked
from gguf_graft.surgery.rendering import QUESTION, render

_KEYS = Keys.Tokenizer
_TEMPLATE = _KEYS.CHAT_TEMPLATE
_ESSENTIAL = (_KEYS.BOS_ID, _KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID)
_IDS = [key for name, key in vars(_KEYS).items() if name.endswith("_ID")]
_NO_TOKEN = 2**32 - 1
_SET_FILE = f"Store a template with `graft edit --set-file {_TEMPLATE}=FILE`."


def _special_tokens(keys: Metadata, tokens: Sequence[str]) -> Iterator[Finding]:
    kinds = keys.integers(_KEYS.TOKEN_TYPE)
    for key in (key for key in _IDS if key in keys):
        number, hint = keys.integer(key), f"Correct it with `graft edit --set {key}:UINT32=ID`."
        if number is None or keys[key].type is not ValueType.UINT32:
            message = f"{key} is {keys[key].type_name}, and llama.cpp loads only UINT32"
            yield Finding("error", "key-type", key, message, hint)
        elif len(tokens) <= number < _NO_TOKEN:
            message = f"{key} is {number}, but the vocabulary has {len(tokens):,} tokens"
            severity: Severity = "error" if key in _ESSENTIAL else "warning"
            yield Finding(severity, "special-token", key, message, hint)
        elif key == _KEYS.EOS_ID and kinds[number : number + 1] == [TokenType.NORMAL]:
            text = "".join(tokens[number : number + 1])
            if not re.fullmatch(r"[<\[].+[>\]]", text):
                message = f"{key} is {number}, the ordinary token {text!r}: replies end at it"
                yield Finding("warning", "special-token", key, message, hint)


def _template(keys: Metadata, tokens: Sequence[str]) -> Iterator[Finding]:
    def fault(problem: str) -> Finding:
        return Finding("error", "chat-template", _TEMPLATE, f"{_TEMPLATE} {problem}", _SET_FILE)

    def token(key: str) -> str:
        number = keys.integer(key)
        return tokens[number] if number is not None and 0 <= number < len(tokens) else ""

    template = keys.string(_TEMPLATE) or keys.string(f"{_TEMPLATE}.tool_use")
    if _TEMPLATE in keys and keys.string(_TEMPLATE) is None:
        yield fault(f"is {keys[_TEMPLATE].type_name}, not text")
    elif not template:
        yield not_checked("chat", "chat, since there is no template; llama.cpp would use ChatML")
    if not template or template == "chatml":  # the one name that llama-server looks up
        return
    outcome, text = render(template, token(_KEYS.BOS_ID), token(_KEYS.EOS_ID))
    if outcome == "unknown":
        yield not_checked("template", f"the chat template, which Jinja cannot render ({text})")
    elif "\0" in template and QUESTION not in text:
        yield fault("is not UTF-8 text: it holds NUL bytes, as UTF-16 does")
    elif outcome == "unparsable":
        yield fault(f"is not valid Jinja: {text}")
    elif outcome == "refused":
        yield fault(f"refuses a user's message: {text}")
    elif QUESTION not in text and re.fullmatch(r"[^{}\n]{1,200}", template):
        yield fault(f"is only the text {template!r}, not a template; --set-file reads a file")
    elif QUESTION not in text:
        yield fault(f"leaves the user's message out of the prompt, which is {text[:80]!r}")
    elif template.startswith("\ufeff"):
        yield fault("starts with a byte-order mark, which goes into every prompt")
    elif foreign := sorted(set(re.findall(r"<\|\w+\|>", text)) - set(tokens)):
        message = f"the chat template writes {', '.join(foreign[:4])}, which the vocabulary lacks"
        yield Finding("warning", "template-tokens", _TEMPLATE, message, _SET_FILE)


def findings(keys: Metadata) -> Iterator[Finding]:
    tokens = keys.strings(_KEYS.LIST)
    if not tokens:
        yield not_checked("chat", "chat, since the file has no vocabulary")
        return
    for key in (_KEYS.TOKEN_TYPE, _KEYS.SCORES):
        if key in keys and (count := keys[key].count or 0) < len(tokens):
            message = f"{key} has {count:,} entries for {len(tokens):,} tokens"
            yield Finding("error", "vocabulary-size", key, message)
    yield from _special_tokens(keys, tokens)
    yield from _template(keys, tokens)
