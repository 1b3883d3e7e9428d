"""The child process's side of a fidelity run: both models read the same tokens, in turn."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gguf_graft.host.jobs import Events
from gguf_graft.measure.fidelity.divergence import kl_divergence, log_probabilities
from gguf_graft.storage.documents import read_text

if TYPE_CHECKING:
    from gguf_graft.measure.bindings.decoder import Engine, Logits

PIECE = 1 << 16  # characters tokenised at once
LARGEST_TEXT = 1 << 30
TEXT_HINT = "Give a plain text file."

_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_CONTEXT_TOKENS = 12


def pieces(text: str) -> Iterator[str]:
    """The text, cut between two words wherever it can be, since no token spans such a place."""
    held = ""
    for start in range(0, len(text), PIECE):
        gap = _LAST_GAP.match(held)
        cut = gap.end() if gap else held.rfind("\n") + 1 or len(held)
        if cut:
            yield held[:cut]
        held = held[cut:] + text[start : start + PIECE]
    yield held


def tokenize(engine: "Engine", text: str, tokens: str, most: int | None) -> Events:
    """Write the text's tokens to the file `tokens`, stopping once there are `most`."""
    count, before = 0, ""
    with Path(tokens).open("wb") as file:
        for piece in pieces(read_text(Path(text), TEXT_HINT, LARGEST_TEXT)):
            # Read after the end of the last piece, or a tokeniser might add a leading space.
            known = len(engine.tokenize(before, special=False)) if before else 0
            ids = engine.tokenize(before + piece, special=False)[known:]
            ids = ids if count else engine.first_tokens + ids
            file.write(np.array(ids, np.int32).tobytes())
            count, before = count + len(ids), piece[-64:]
            if most and count >= most:
                break
    yield {"tokens": count}


def _windows(
    engine: "Engine", tokens: str, windows: list[int], window: int, batch: int
) -> Iterator[tuple[int, list[int], Iterator[tuple[int, "Logits"]]]]:
    """Each window's number, its tokens, and the logits at the positions that are scored."""
    with engine.sequence(window, outputs=batch) as decoder:

        def rows(ids: list[int]) -> Iterator[tuple[int, "Logits"]]:
            decoder.clear()
            for start in range(0, window, batch):
                end = min(start + batch, window)
                first = max(start, window // 2)
                decoder.decode(ids[start:end], outputs=max(0, end - first))
                for position in range(first, min(end, window - 1)):
                    yield position, decoder.logits(position - start)

        for number in range(*windows):
            ids = np.fromfile(tokens, np.int32, window, offset=4 * window * number).tolist()
            ids[: len(engine.first_tokens)] = engine.first_tokens
            yield number, ids, rows(ids)


def record(engine: "Engine", spool: str, **part: Any) -> Events:
    """Write the reference's logits, exactly, to the file `spool`."""
    with Path(spool).open("wb") as file:
        for number, _, rows in _windows(engine, **part):
            for _, logits in rows:
                file.write(logits.tobytes())
            yield {"window": number}


def compare(engine: "Engine", spool: str, **part: Any) -> Events:
    """Score the candidate against the spool: one event a window, with a value for each token."""
    with Path(spool).open("rb") as file:
        for number, ids, rows in _windows(engine, **part):
            event: dict[str, list[Any]] = {"kl": [], "reference": [], "candidate": [], "misses": []}
            for position, logits in rows:
                recorded = np.frombuffer(file.read(logits.nbytes), np.float32)
                with np.errstate(invalid="ignore"):
                    ours, theirs = log_probabilities(recorded), log_probabilities(logits)
                    event["kl"].append(kl := kl_divergence(ours, theirs))
                event["reference"].append(-ours[ids[position + 1]])
                event["candidate"].append(-theirs[ids[position + 1]])
                wanted, chosen = int(recorded.argmax()), int(logits.argmax())
                if wanted != chosen:
                    event["misses"].append(
                        {
                            "position": number * len(ids) + position + 1,
                            "context": engine.text(ids[: position + 1][-_CONTEXT_TOKENS:]),
                            "reference_token": engine.text([wanted]),
                            "candidate_token": engine.text([chosen]),
                            "reference_probability": np.exp(ours[wanted]),
                            "candidate_probability": np.exp(theirs[wanted]),
                            "kl": kl,
                        }
                    )
            yield {"window": number, **event}
