"""Agents' heaviest requests to /v1/chat/completions, for timing on random weights.

The server needs a template with tools: `template_arguments` gives Qwen3.5's. A grammar forbids
`ignore_eos`, so each request is made so that a reply of random tokens runs to its limit.
"""

from pathlib import Path
from typing import Any

Json = dict[str, Any]

SAMPLING: Json = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
VERBS = ("read", "write", "list", "find", "move", "copy", "open", "close", "check", "watch")
NOUNS = ("file", "folder", "branch", "commit", "table", "page", "ticket", "job", "image", "note")


def template_arguments(source: Path) -> list[str]:
    """Server arguments for the template whose tool calls Bonsai shares, from llama.cpp's tree."""
    return ["--chat-template-file", str(source / "models" / "templates" / "Qwen3.5-4B.jinja")]


def plain_request(reply: int = 250) -> Json:
    """What the others are compared with."""
    return {
        **SAMPLING,
        "messages": [{"role": "user", "content": "Tidy up this project."}],
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": reply,
    }


def tools_request(reply: int = 250, choice: str = "auto") -> Json:
    """100 tools, in a prompt of about 13,000 of Sapling's tokens.

    Random weights never begin a call by themselves, so this times the grammar as it watches for
    one. With `choice="required"` it is the grammar that ends no reply before a call.
    """
    tools = [_tool(verb, noun) for verb in VERBS for noun in NOUNS]
    return {**plain_request(reply), "tools": tools, "tool_choice": choice}


def schema_request(reply: int = 250) -> Json:
    """A long array of small records, in which the grammar refuses most random tokens."""
    record = _object(
        name={"type": "string", "maxLength": 60},
        kind={"enum": list(NOUNS)},
        lines={"type": "integer", "minimum": 0, "maximum": 9999},
        done={"type": "boolean"},
    )
    schema = _object(records={"type": "array", "items": record, "minItems": 50})
    form = {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}
    return {**plain_request(reply), "response_format": form}


def _tool(verb: str, noun: str) -> Json:
    parameters = _object(path={"type": "string"}, limit={"type": "integer"})
    parameters["properties"]["mode"] = {"enum": ["quick", "full"]}
    function = {"name": f"{verb}_{noun}", "description": f"{verb.title()} a {noun}."}
    return {"type": "function", "function": {**function, "parameters": parameters}}


def _object(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
