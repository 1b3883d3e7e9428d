"""Try a chat template in Jinja's sandbox, in a child: a template can loop or allocate for ever."""

from __future__ import annotations

import json
import subprocess
import sys
from functools import lru_cache
from typing import Any, Literal

QUESTION = "What is the capital of Peru?"

Outcome = Literal["rendered", "unparsable", "refused", "unknown"]

_SECONDS, _MEMORY, _LONGEST = 10, 2 << 30, 1 << 20
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class _Refusal(Exception):
    """The template's own `raise_exception`."""


def _refuse(message: object = "") -> None:
    raise _Refusal(message)


def _render(template: str, tokens: dict[str, str]) -> tuple[Outcome, str]:
    import re
    import time

    import jinja2
    from jinja2.sandbox import SandboxedEnvironment

    # llama.cpp has `break`, and skips the `generation` tags of Transformers.
    template = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)
    jinja = SandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
        undefined=jinja2.ChainableUndefined,
    )
    jinja.filters["tojson"] = lambda value, *_, **__: json.dumps(value)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime, **tokens}
    try:
        jinja.parse(template)
    except jinja2.TemplateSyntaxError as error:
        return "unparsable", f"line {error.lineno}: {error.message}"
    results: list[tuple[Outcome, str]] = []
    # It gives a message's content as text or as parts, whichever the template takes.
    contents: list[Any] = [QUESTION, [{"type": "text", "text": QUESTION}]]
    for content in contents:
        try:
            messages = [{"role": "user", "content": content}]
            text = jinja.from_string(template).render(messages=messages, add_generation_prompt=True)
            if QUESTION in text:
                return "rendered", text[-_LONGEST:]
            results.append(("rendered", text[:200]))
        except _Refusal as refusal:
            results.append(("refused", str(refusal)[:200]))
        except Exception as error:  # llama.cpp's dialect is more lenient than Jinja
            return "unknown", f"{type(error).__name__}: {str(error)[:200]}"
    return results[0]


def main() -> None:
    if sys.platform == "linux":
        import resource

        for limit, most in ((resource.RLIMIT_AS, _MEMORY), (resource.RLIMIT_CPU, _SECONDS)):
            if resource.getrlimit(limit)[1] == resource.RLIM_INFINITY:
                resource.setrlimit(limit, (most, most))
    json.dump(_render(*json.load(sys.stdin)), sys.stdout)


@lru_cache(8)
def render(template: str, bos_token: str, eos_token: str) -> tuple[Outcome, str]:
    """How it went with one user's message, QUESTION; and the prompt, or else the cause."""
    job = json.dumps([template, {"bos_token": bos_token, "eos_token": eos_token}]).encode()
    command = [sys.executable, "-I", "-S", "-c", _CHILD, *sys.path]
    try:
        done = subprocess.run(command, input=job, capture_output=True, timeout=3 * _SECONDS)
        outcome, text = json.loads(done.stdout)
    except (subprocess.TimeoutExpired, OSError, ValueError):
        return "unknown", "Jinja did not finish with it"
    return outcome, text
