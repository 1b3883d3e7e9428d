"""Fixed requests, and the token ids with which one server answered them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from gguf_graft.errors import InputError, ServerError
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.prompts import LONG_LENGTHS, NO_THINKING, filler, questions
from gguf_graft.progress import Observer
from gguf_graft.serving.client import Client

_LONG_EVERY = 5
_SLACK = 16  # the context that a draft needs beyond the reply
_MARK = "@@filler@@"
_SEEDED = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "min_p": 0.0}


@dataclass(frozen=True)
class Case:
    """One request. It holds token ids, so that every server gets the very same prompt."""

    number: int
    question: str
    prompt: list[int]
    max_tokens: int
    seed: int | None
    """None for greedy."""
    ignore_eos: bool
    """Set for long prompts, whose replies must run on past the boundary that they aim at."""
    opens_thinking: bool

    @property
    def label(self) -> str:
        sampling = "greedy" if self.seed is None else f"seed {self.seed}"
        return f"prompt {self.number} ({len(self.prompt)} tokens, {sampling})"


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str
    drafts: Drafts


def has_answer(case: Case, reply: Reply) -> bool:
    """False for no output, and for output that is all thinking."""
    _, closed, answer = reply.text.rpartition("</think>")
    thinking = not closed and (case.opens_thinking or answer.lstrip().startswith("<think>"))
    return bool(reply.tokens and answer.strip()) and not thinking


def check_size(prompts: int, tokens: int) -> None:
    if not 1 <= prompts <= len(questions()):
        hint = f"Give --prompts 1 to {len(questions())}."
        raise InputError(f"there are no {prompts} prompts to run", hint)
    if tokens < 4:
        raise InputError(f"{tokens} tokens leave nothing to draft", "Give --tokens 4 or more.")


def context_of(client: Client) -> int:
    """The tokens that one request may hold, or 0 if the server does not say."""
    properties = client.get("/props") or {}
    return int(properties.get("default_generation_settings", {}).get("n_ctx", 0))


def padded_prompt(client: Client, question: str, length: int, seed: int) -> tuple[list[int], bool]:
    """A chat prompt's ids, filled up to `length`, and whether it leaves the model thinking."""
    content = f"Earlier requests:\n{_MARK}\n\n{question}" if length else question
    request = {"messages": [{"role": "user", "content": content}], **NO_THINKING}
    text = client.post("/apply-template", request, "prompt")["prompt"]
    before, _, after = text.partition(_MARK)
    prompt = _tokenize(client, before, first=True)
    if length:
        end = _tokenize(client, after)
        room = max(0, length - len(prompt) - len(end))
        prompt += _tokenize(client, filler(seed, length // 4))[:room] + end
    return prompt, text.rstrip().endswith("<think>")


def make_cases(client: Client, prompts: int, tokens: int) -> list[Case]:
    """Each prompt greedy and seeded. Every fifth is padded to a length that the context holds."""
    ctx = context_of(client)
    lengths = cycle([length for length in LONG_LENGTHS if length + tokens + _SLACK <= ctx] or [0])
    cases = []
    for number, question in enumerate(questions()[:prompts], 1):
        length = next(lengths) if number % _LONG_EVERY == 0 else 0
        prompt, thinks = padded_prompt(client, question, length, number)
        if 0 < ctx < len(prompt) + tokens + _SLACK:  # a full context cuts the two runs unevenly
            raise InputError(
                f"a context of {ctx} tokens cannot hold prompt {number} and {tokens} more",
                "Give fewer --tokens, or a larger context.",
            )
        for seed in (None, number):
            cases.append(Case(number, question, prompt, tokens, seed, bool(length), thinks))
    return cases


def record(client: Client, cases: Sequence[Case], label: str, observer: Observer) -> list[Reply]:
    replies: list[Reply] = []
    for case in cases:
        observer.progress(label, len(replies), len(cases))
        request = {
            "prompt": case.prompt,
            "n_predict": case.max_tokens,
            "ignore_eos": case.ignore_eos,
            "return_tokens": True,
            "cache_prompt": False,  # reuse would change the shapes of the prompt's batches
            **({"temperature": 0} if case.seed is None else {**_SEEDED, "seed": case.seed}),
        }
        answer = client.post("/completion", request, "tokens", "content", "timings")
        if answer["content"] and not answer["tokens"]:
            raise ServerError(f"{client.url} returns no token ids", "Use a newer llama-server.")
        drafts = Drafts.from_timings(answer["timings"])
        replies.append(Reply(answer["tokens"], answer["content"], drafts))
    return replies


def _tokenize(client: Client, text: str, *, first: bool = False) -> list[int]:
    request = {"content": text, "add_special": first, "parse_special": True}
    return list(client.post("/tokenize", request, "tokens")["tokens"])
