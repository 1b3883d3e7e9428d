"""Fixed requests, and the token ids with which one server answered them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from gguf_graft.errors import InputError, ServerError
from gguf_graft.measure.drafting import SLACK, Reply, continuation, with_the_head
from gguf_graft.measure.prompts import LONG_LENGTHS, NO_THINKING, filler, questions
from gguf_graft.progress import Observer
from gguf_graft.serving.client import Client

_LONG_EVERY = 5
_MARK = "@@filler@@"
_HEAD_DRAFTS = (3, 1, 7)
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
    def tests_head(self) -> bool:
        return self.number % 2 == 1

    @property
    def label(self) -> str:
        sampling = "greedy" if self.seed is None else f"seed {self.seed}"
        return f"prompt {self.number} ({len(self.prompt)} tokens, {sampling})"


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


def padded_prompt(client: Client, question: str, length: int, seed: int) -> tuple[list[int], bool]:
    """A chat prompt's ids, filled up to `length`, and whether it leaves the model thinking."""
    content = f"Earlier requests:\n{_MARK}\n\n{question}" if length else question
    text = client.render(content, **NO_THINKING)
    before, _, after = text.partition(_MARK)
    prompt = client.tokenize(before, add_special=True)
    if length:
        end = client.tokenize(after)
        room = max(0, length - len(prompt) - len(end))
        prompt += client.tokenize(filler(seed, length // 4))[:room] + end
    return prompt, text.rstrip().endswith("<think>")


def make_cases(client: Client, prompts: int, tokens: int) -> list[Case]:
    """Each prompt greedy and seeded. Every fifth is padded to a length that the context holds."""
    ctx = client.context()
    lengths = cycle([length for length in LONG_LENGTHS if length + tokens + SLACK <= ctx] or [0])
    cases = []
    for number, question in enumerate(questions()[:prompts], 1):
        length = next(lengths) if number % _LONG_EVERY == 0 else 0
        prompt, thinks = padded_prompt(client, question, length, number)
        if 0 < ctx < len(prompt) + tokens + SLACK:  # a full context cuts the two runs unevenly
            raise InputError(
                f"a context of {ctx} tokens cannot hold prompt {number} and {tokens} more",
                "Give fewer --tokens, or a larger context.",
            )
        for seed in (None, number):
            cases.append(Case(number, question, prompt, tokens, seed, bool(length), thinks))
    return cases


def record(client: Client, cases: Sequence[Case], label: str, observer: Observer) -> list[Reply]:
    """Where the server chooses its drafts, it may choose none, so some cases leave it no choice."""
    replies: list[Reply] = []
    lengths = [with_the_head(client, length) for length in _HEAD_DRAFTS]
    for case in cases:
        observer.progress(label, len(replies), len(cases))
        how = {} if case.seed is None else {**_SEEDED, "seed": case.seed}
        how |= lengths[case.number // 2 % len(lengths)] if case.tests_head else {}
        reply = continuation(
            client, case.prompt, case.max_tokens, ignore_eos=case.ignore_eos, **how
        )
        if reply.text and not reply.tokens:
            raise ServerError(f"{client.url} returns no token ids", "Use a newer llama-server.")
        replies.append(reply)
    return replies
