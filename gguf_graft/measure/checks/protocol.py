"""What the server owes a client, whatever its model knows. Each check returns its evidence."""

import json
import re

from gguf_graft.measure.checks.chat import (
    Chat,
    Failed,
    NotApplicable,
    if_offered,
    quoted,
    require_equal,
    require_same_scores,
)
from gguf_graft.measure.completions import Completion, assistant, user
from gguf_graft.measure.prompts import PROBE_PROMPTS

QUESTION = PROBE_PROMPTS["prose"]

_THINKING_TOKENS = 2048
_THINKING_TAG = re.compile(r"</?think(ing)?>|\[/?THINK\]|<\|channel\|>")
_STOP_LENGTH = 7  # long enough to span tokens
_CHOICES: dict[str, list[object]] = {
    "colour": ["red", "green", "blue"],
    "size": [1, 2, 3],
    "ripe": [True, False],
}
_CITIES = ["Lisbon", "Oslo"]


def streamed_equals_whole(chat: Chat) -> str:
    whole, streamed = chat.whole(QUESTION), chat.streamed(QUESTION)
    require_equal("the streamed reasoning", whole.reasoning, streamed.reasoning)
    require_equal("the streamed content", whole.text, streamed.text)
    if whole.finish_reason != streamed.finish_reason:
        raise Failed(
            f"finish reason {streamed.finish_reason} streamed, {whole.finish_reason} whole"
        )
    return f"both gave the same {len(whole.text)} characters"


def stop_strings(chat: Chat) -> str:
    free = chat.whole(QUESTION).text
    pieces = (free[at : at + _STOP_LENGTH] for at in range(len(free) // 2, 0, -1))
    stop = next((piece for piece in pieces if free[: free.index(piece)].strip()), None)
    if stop is None:
        raise NotApplicable(f"the reply {quoted(free)} has no place to stop at")
    expected = free[: free.index(stop)].rstrip()
    for how, answer in chat.both(QUESTION, stop=[stop]):
        require_equal(f"the {how} reply up to {stop!r}", expected, answer.content.rstrip())
        if answer.finish_reason != "stop":
            raise Failed(f"the {how} reply has finish reason {answer.finish_reason}, not stop")
    return f"ended before {stop!r}, whole and streamed"


def token_limit(chat: Chat) -> str:
    free = chat.whole(QUESTION)
    length = max(len(free.text.split()), free.drafts.generated)
    limits = [n for n in (1, 2, 5, 12) if n < length]
    if not limits:
        raise NotApplicable(f"the reply {quoted(free.content)} is too short to cut")
    for limit in limits:  # several, since a draft can run over at some and not at others
        for how, cut in chat.both(QUESTION, max_tokens=limit):
            count = cut.drafts.generated
            is_shorter = len(cut.reasoning + cut.content) < len(free.reasoning + free.content)
            if count > limit or not (is_shorter or count):
                raise Failed(f"asked for {limit} tokens, the {how} reply has {count or 'more'}")
            if cut.finish_reason != "length":
                raise Failed(f"the {how} reply has finish reason {cut.finish_reason}, not length")
    return f"kept to {', '.join(map(str, limits))} tokens, with finish reason length"


def thinking_apart(chat: Chat) -> str:
    limit = min(_THINKING_TOKENS, chat.ctx // 2 or _THINKING_TOKENS)
    options = {"max_tokens": limit, "chat_template_kwargs": {"enable_thinking": True}}
    for how, answer in chat.both("What is 17 plus 25? Give only the number.", **options):
        if tag := _THINKING_TAG.search(answer.content):
            raise Failed(f"the {how} content holds {tag[0]}: {quoted(answer.content)}")
        if not answer.reasoning.strip():
            if how == "streamed":
                raise Failed("the whole reply has reasoning, and the streamed one none")
            raise NotApplicable("the model gave no reasoning")
        text = answer.text
    return f"{len(answer.reasoning)} characters of reasoning, then {quoted(text.strip())}"


def json_schema(chat: Chat) -> str:
    schema = {
        "type": "object",
        "properties": {name: {"enum": values} for name, values in _CHOICES.items()},
        "required": list(_CHOICES),
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}
    with if_offered():  # the prompt does not name the fields, so only the schema can
        limit = max(chat.tokens, 256)
        text = chat.whole("Describe an apple in JSON.", response_format=form, max_tokens=limit).text
    found = _object(text, "the reply")
    allowed = all(repr(found.get(name)) in map(repr, values) for name, values in _CHOICES.items())
    if not allowed or len(found) != len(_CHOICES):
        raise Failed(f"{quoted(json.dumps(found))} breaks the schema")
    return json.dumps(found)


def tool_calls(chat: Chat) -> str:
    if chat.properties.get("chat_template_caps", {}).get("supports_tool_calls") is False:
        raise NotApplicable("the model's chat template has no tool calls")
    city = {"type": "object", "properties": {"city": {"enum": _CITIES}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    options = {"tools": [{"type": "function", "function": weather}]}
    limit = max(chat.tokens, 256)
    question = user("What is the weather in Oslo?")
    with if_offered():
        answers = list(chat.both([question], tool_choice="required", max_tokens=limit, **options))
    call, _ = (_call(how, answer) for how, answer in answers)
    function = {"name": call["name"], "arguments": call["arguments"]}
    made = [{"id": call["id"], "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Snow, -4 C."}
    talk = [question, {**assistant(""), "tool_calls": made}, result]
    reply = chat.whole(talk, tool_choice="none", **options).text
    return f"get_weather({call['arguments']}), and after its result {quoted(reply, 40)}"


def seeded_repeats(chat: Chat) -> str:
    def sampled(seed: int) -> str:
        return chat.whole(QUESTION, temperature=1.0, seed=seed).text

    with if_offered():
        first = sampled(7)
    other = sampled(8)
    require_equal("the second reply with seed 7", first, sampled(7))
    if other == first == sampled(9):
        raise NotApplicable("three seeds gave one reply, so sampling cannot be told from none")
    return "seed 7 gave the same reply twice, and another seed another"


def resumed_equals_cold(chat: Chat) -> str:
    opening = chat.whole(QUESTION, cache_prompt=True).text
    talk = [user(QUESTION), assistant(opening), user("Explain it again, with an example.")]
    resumed, resumed_scores = chat.scored(talk, cache_prompt=True)
    cold, cold_scores = chat.scored(talk)
    if not resumed.cached_tokens:
        raise NotApplicable("the server reports no reuse of the earlier turn")
    if cold.cached_tokens:
        raise NotApplicable("the server cannot be asked for a cold start")
    reused = f"{resumed.cached_tokens} reused tokens"
    require_equal(f"the reply after {reused}", cold.text, resumed.text)
    also = require_same_scores(f"the reply after {reused}", cold_scores, resumed_scores)
    return f"the same {len(cold.text)} characters{also} after {reused} as after none"


def _call(how: str, answer: Completion) -> dict[str, str]:
    if not answer.calls:
        raise Failed(
            f"the {how} reply has no call, though one was required: {quoted(answer.content)}"
        )
    call = next(iter(answer.calls.values()))
    arguments = _object(call.get("arguments", ""), f"the {how} call's arguments")
    if call.get("name") != "get_weather" or not call["id"] or arguments.get("city") not in _CITIES:
        raise Failed(f"the {how} call does not match the tool: {call}")
    if answer.finish_reason not in ("tool_calls", "stop"):
        raise Failed(f"the {how} call has finish reason {answer.finish_reason}")
    return call


def _object(text: str, what: str) -> dict[str, object]:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise Failed(f"{what}: {quoted(text)} is not a JSON object")
    return found
