"""Do other clients change a bit? The same requests one at a time, and then all at once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from gguf_graft.findings import Finding, failed
from gguf_graft.measure.identity.scored import (
    Answer,
    Divergence,
    ask,
    divergence,
    few_of,
    request_for,
)
from gguf_graft.measure.transcripts import Case
from gguf_graft.serving.client import Client

CLIENTS = 4


@dataclass(frozen=True)
class Company:
    """The replies of a server with several slots, against those that each client got alone."""

    slots: int
    identical: int
    differences: list[Divergence]

    def failures(self) -> list[Finding]:
        if not self.differences:
            return []
        counts = f"{len(self.differences)} of {len(self.differences) + self.identical}"
        message = f"{counts} replies differ when other clients are served beside them"
        hint = "Use graft's own build with the invariant mode on, or one slot (-np 1)."
        return [failed("concurrent-differs", message, hint)]


def slots_of(client: Client) -> int:
    return int(client.properties().get("total_slots") or 1)


def ask_alone(client: Client, cases: Sequence[Case]) -> list[Answer]:
    return [ask(client, case, case.prompt, cached=False) for case in few_of(cases)]


def compare_together(client: Client, cases: Sequence[Case], alone: Sequence[Answer]) -> Company:
    """Each client starts when an earlier one ends. Some first start a reply and hang up."""
    chosen, slots = few_of(cases), slots_of(client)

    def visit(number: int, case: Case) -> Answer:
        if number % 3 == 1:
            request = {**request_for(case, case.prompt, cached=False), "stream": True}
            with closing(client.stream("/completion", request)) as events:
                list(islice(events, 2))
        return ask(client, case, case.prompt, cached=False)

    with ThreadPoolExecutor(slots) as pool:
        together = pool.map(visit, range(len(chosen)), chosen)
        differences = [found for found in map(divergence, chosen, together, alone) if found]
    return Company(slots, len(chosen) - len(differences), differences)
