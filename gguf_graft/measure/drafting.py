"""Whether a server drafts, and whether its drafts are any good."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf_graft.findings import Finding, failed
from gguf_graft.serving.client import Client

# A working head gets its first token right at half of the steps or more.
_DEAD_BELOW = 0.1
SLACK = 16  # the context that a draft needs beyond the reply


@dataclass(frozen=True)
class Drafts:
    """Of `generated` tokens, `accepted` came from the `drafted` ones."""

    generated: int = 0
    drafted: int = 0
    accepted: int = 0

    @classmethod
    def from_timings(cls, timings: Mapping[str, Any]) -> "Drafts":
        names = ("predicted_n", "draft_n", "draft_n_accepted")
        return cls(*(int(timings.get(name) or 0) for name in names))

    @classmethod
    def total(cls, parts: Iterable["Drafts"]) -> "Drafts":
        counts = [(part.generated, part.drafted, part.accepted) for part in parts]
        return cls(*map(sum, zip(*counts, strict=True)))

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    def tokens_a_round(self, replies: int, length: int) -> float:
        """What one pass of the model gives, with drafts of `length`.

        A reply's first token comes with its prompt. Drafts past its end count as accepted, but
        give nothing.
        """
        tokens = self.generated - replies
        rounds = max(tokens - self.accepted, self.drafted / length)
        return tokens / rounds if rounds > 0 else 1.0

    def failure(self) -> Finding | None:
        """For a server that should be drafting."""
        if not self.drafted:
            return failed(
                "not-drafting",
                "not drafting: the server reported no drafts",
                "Serve a model with a head, on a build with MTP: `graft serve` does both.",
            )
        # Counted by step, because most of a long draft is rejected even from a good head.
        steps = min(self.drafted, max(1, self.generated - self.accepted))
        if self.accepted < _DEAD_BELOW * steps:
            return failed(
                "dead-head",
                f"dead head: {self.accepted} of {self.drafted} drafts were accepted",
                "The head is damaged or is another model's; `graft merge --replace` swaps it.",
            )
        return None


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str
    drafts: Drafts


def continuation(client: Client, prompt: str | list[int], tokens: int, **how: object) -> Reply:
    """Greedy unless `how` says otherwise, and cold: reuse would change the prompt's batches."""
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, **how}
    request |= {"return_tokens": True, "cache_prompt": False}
    answer = client.post("/completion", request, "tokens", "content", "timings")
    return Reply(answer["tokens"], answer["content"], Drafts.from_timings(answer["timings"]))


def with_the_head(client: Client, length: int = 2) -> dict[str, Any]:
    """What makes a request draft with the head, where the server would otherwise choose.

    Such a server leaves a dead head idle, as it does one that is too slow, so its counts cannot
    judge the head. Any other is sent nothing, since it may refuse what it does not know.
    """
    return {"speculative.n_head": length} if client.properties().get("adaptive_head") else {}


def sample_drafts(client: Client) -> Drafts:
    """Generate a few dozen tokens, to see whether drafting really runs."""
    prompt = 'def mean(values):\n    """Return the arithmetic mean of the values."""\n'
    return continuation(client, prompt, 48, ignore_eos=True, **with_the_head(client)).drafts
