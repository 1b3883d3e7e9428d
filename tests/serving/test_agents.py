"""What coding agents send, through the real clients, to a server whose template is strict."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai
import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings

STRICT = ["--chat-template-file", str(Path(__file__).with_name("strict.jinja"))]
SCHEMA = {
    "type": "object",
    "properties": {"quick": {"type": "boolean"}},
    "required": ["quick"],
    "additionalProperties": False,
}
TOOL = {"name": "run_tests", "description": "", "parameters": SCHEMA}
# Sapling never begins a call by itself. From here on the grammar leads it.
CALL_BEGUN = {"role": "assistant", "content": "<tool_call>"}


def says(role, text):
    return {"role": role, "content": text}


RULES, LATE = says("system", "Write Python."), says("system", "Use tabs.")
QUESTION, ANSWER = says("user", "def parse("), says("assistant", "text):")
LATE_AS_TEXT = "<system>\nUse tabs.\n</system>"


@dataclass
class Reply:
    text: str
    prompt_tokens: int
    call: tuple[str, dict] | None
    # Given the call's result, the messages that follow the question in the next request.
    follow_up: Callable[[str], list[dict]]


class Chat:
    """Each of these asks through one endpoint, streaming, as its package's users do."""

    def __init__(self, server):
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=server.base_url, api_key="none", http_client=direct, max_retries=0
        )

    def ask(self, messages, limit=2, effort=None, tool_choice=None, schema=None):
        options = {"reasoning_effort": effort} if effort else {}
        if tool_choice:
            tools = [{"type": "function", "function": TOOL}]
            options |= {"tools": tools, "tool_choice": tool_choice}
        if schema:
            form = {"name": "answer", "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": form}
        options |= {"max_tokens": limit, "stream_options": {"include_usage": True}}
        with self.client.chat.completions.stream(
            model="any", messages=messages, temperature=0, **options
        ) as stream:
            reply = stream.until_done().current_completion_snapshot
        message = reply.choices[0].message
        call = message.tool_calls and message.tool_calls[0]
        return Reply(
            message.content or "",
            reply.usage.prompt_tokens,
            call and (call.function.name, json.loads(call.function.arguments)),
            lambda result: [
                message.model_dump(exclude_none=True),
                {"role": "tool", "tool_call_id": call.id, "content": result},
            ],
        )


class Responses(Chat):
    def ask(self, messages, limit=2, effort=None, tool_choice=None, schema=None):
        options = {"reasoning": {"effort": effort}} if effort else {}
        if messages[0] == RULES:
            options["instructions"], messages = RULES["content"], messages[1:]
        if tool_choice:
            options |= {"tools": [{"type": "function", **TOOL}], "tool_choice": tool_choice}
        if schema:
            options["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        with self.client.responses.stream(
            model="any", input=messages, temperature=0, max_output_tokens=limit, **options
        ) as stream:
            *_, last = stream
        reply = last.response
        call = next((item for item in reply.output if item.type == "function_call"), None)
        return Reply(
            reply.output_text,
            reply.usage.input_tokens,
            call and (call.name, json.loads(call.arguments)),
            lambda result: [
                call.model_dump(exclude_none=True),
                {"type": "function_call_output", "call_id": call.call_id, "output": result},
            ],
        )


class Messages:
    def __init__(self, server):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        self.client = anthropic.Anthropic(
            base_url=server.client.url, api_key="none", http_client=direct, max_retries=0
        )

    def ask(self, messages, limit=2, effort=None, tool_choice=None, schema=None):
        options, output = {}, {"effort": effort} if effort else {}
        if messages[0] == RULES:
            options["system"], messages = RULES["content"], messages[1:]
        if tool_choice:
            options["tools"] = [{"name": TOOL["name"], "input_schema": SCHEMA}]
            options["tool_choice"] = {"type": "any" if tool_choice == "required" else tool_choice}
        if schema:
            output["format"] = {"type": "json_schema", "schema": schema}
        options["extra_body"] = {"temperature": 0, "output_config": output}
        with self.client.messages.stream(
            model="any", messages=messages, max_tokens=limit, **options
        ) as stream:
            reply = stream.get_final_message()
        call = next((block for block in reply.content if block.type == "tool_use"), None)
        return Reply(
            "".join(block.text for block in reply.content if block.type == "text"),
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            call and (call.name, call.input),
            lambda result: [
                says("assistant", reply.content),
                says("user", [{"type": "tool_result", "tool_use_id": call.id, "content": result}]),
            ],
        )


def serve(fork, *arguments):
    arguments = [*arguments, "--no-cache-prompt"]
    return start_server(serve_settings(assets.SAPLING_TRUNK, ctx=512, server_args=arguments), fork)


@pytest.fixture(scope="module")
def strict(fork):
    with serve(fork, *STRICT) as server:
        yield server


@pytest.fixture(scope="module")
def lenient(fork):
    """Sapling's own template takes any role anywhere, and has no tools."""
    with serve(fork) as server:
        yield server


@pytest.fixture(params=[Chat, Responses, Messages])
def endpoint(request):
    return request.param


def prompt(server, messages, **options):
    return server.client.post("/apply-template", {"messages": messages, **options})["prompt"]


def seen(reply):
    assert reply.text
    return reply.text, reply.prompt_tokens


def test_a_late_system_message_is_seen(strict, endpoint):
    ask = endpoint(strict).ask
    found = ask([RULES, says("developer", "Be brief."), QUESTION, ANSWER, LATE, QUESTION])
    rules = says("system", "Write Python.\n\nBe brief.")
    question = says("user", f"{LATE_AS_TEXT}\n\ndef parse(")
    assert seen(found) == seen(ask([rules, QUESTION, ANSWER, question]))


CALLED = [
    {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "ls", "arguments": "{}"}}],
    },
    says("tool", "setup.py"),
]
IN_PARTS = says("user", [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}])


@pytest.mark.parametrize(
    ("before", "between"),
    [
        ([RULES, QUESTION], "\n\n"),
        ([IN_PARTS], "\n\n"),
        ([RULES, QUESTION, *CALLED], "\n\n"),
        ([RULES, QUESTION, ANSWER], "<|im_end|>\n<|im_start|>user\n"),
    ],
)
def test_a_late_system_message_leaves_the_start_of_the_prompt_alone(strict, before, between):
    start = prompt(strict, [*before, QUESTION]).rpartition("<|im_end|>\n<|im_start|>user")[0]
    found = prompt(strict, [*before, LATE, LATE | {"role": "developer"}])
    late = f"{LATE_AS_TEXT}\n\n{LATE_AS_TEXT}"
    assert found == f"{start}{between}{late}<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(strict, [*before, LATE, LATE, ANSWER, QUESTION]).startswith(found)


def test_a_template_that_takes_a_late_system_message_gets_it_as_it_is(lenient):
    turns = [RULES, LATE, QUESTION, LATE]
    written = "".join(f"<|im_start|>{t['role']}\n{t['content']}<|im_end|>\n" for t in turns)
    assert prompt(lenient, turns) == f"{written}<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("asked", "given"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(strict, asked, given):
    effort = {"reasoning_effort": asked}
    assert f"Effort: {given}\n" in prompt(strict, [QUESTION], **effort)
    assert f"Effort: {given}\n" in prompt(strict, [QUESTION, LATE], chat_template_kwargs=effort)


def test_every_endpoint_takes_an_effort(strict, endpoint):
    ask = endpoint(strict).ask
    low = seen(ask([QUESTION], effort="low"))
    assert seen(ask([QUESTION], effort="minimal")) == low != seen(ask([QUESTION], effort="high"))


def test_a_word_that_is_no_effort_is_refused(strict):
    with pytest.raises(openai.BadRequestError, match="supported levels: low, medium, xhigh"):
        Chat(strict).ask([QUESTION], effort="hgih")


def test_a_tool_is_called_and_its_result_is_read(strict, endpoint):
    ask = endpoint(strict).ask
    reply = ask([QUESTION, CALL_BEGUN], limit=80, tool_choice="required")
    assert reply.call in [("run_tests", {"quick": value}) for value in (True, False)]
    short, long = (ask([QUESTION, *reply.follow_up(result)]) for result in ("ok", "ok\nok\nok"))
    assert short.text
    assert short.prompt_tokens < long.prompt_tokens


def test_a_schema_is_kept(strict, endpoint):
    reply = endpoint(strict).ask([QUESTION], limit=80, schema=SCHEMA)
    assert json.loads(reply.text) in [{"quick": True}, {"quick": False}]


def test_a_call_cannot_be_required_of_a_template_without_tools(lenient, endpoint):
    ask = endpoint(lenient).ask
    assert ask([QUESTION], tool_choice="auto").text
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="no tool calls"):
        ask([QUESTION], tool_choice="required")


def test_the_server_says_at_the_start_that_its_template_has_no_tools(lenient, strict):
    line = b"chat template has no tool calls, so"
    assert lenient.log.read_bytes().count(line) == 1
    assert line not in strict.log.read_bytes()
