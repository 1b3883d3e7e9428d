"""A tokenizer's fingerprint: small enough for a head file, yet showing how much of it differs."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from gguf_graft.findings import Finding
from gguf_graft.format.fields import to_bytes
from gguf_graft.storage import Model
from gguf_graft.surgery import provenance

TOKENS = "tokenizer.ggml.tokens"
RUNS = 256
# Finetunes rename a few reserved tokens; another tokenizer differs nearly everywhere.
_TOLERATED_SHARE = 0.1


@dataclass(frozen=True)
class Vocabulary:
    size: int
    checksums: Sequence[int] = ()  # the CRC-32 of each run of tokens
    tokens: Sequence[str] = ()


def _run_length(size: int) -> int:
    return max(1, -(-size // RUNS))


def vocabulary_of(model: Model) -> Vocabulary | None:
    """From the model's tokens, else the fingerprint of its donor's, else the rows of a table."""
    if tokens := model.metadata.strings(TOKENS):
        step = _run_length(len(tokens))
        runs = ("\0".join(tokens[start : start + step]) for start in range(0, len(tokens), step))
        return Vocabulary(len(tokens), [zlib.crc32(to_bytes(run)) for run in runs], tokens)
    if size := model.metadata.integer(provenance.VOCABULARY_SIZE):
        return Vocabulary(size, model.metadata.integers(provenance.TOKEN_CHECKSUMS))
    for name, tensor in model.tensors.items():
        if name.endswith(("token_embd.weight", "embed_tokens.weight")) and len(tensor.shape) == 2:
            return Vocabulary(tensor.shape[1])
    return None


def compare(trunk: Vocabulary | None, head: Vocabulary | None) -> list[Finding]:
    if trunk and head and trunk.size != head.size:
        message = f"the vocabulary has {trunk.size} tokens in the trunk and {head.size} in the head"
        return [Finding("error", "vocabulary-size", TOKENS, message)]
    if not (trunk and head and trunk.checksums and len(trunk.checksums) == len(head.checksums)):
        message = "the tokenizers were not compared: one of the files does not record its tokens"
        return [Finding("note", "tokenizer-unchecked", TOKENS, message)]
    pairs = list(zip(trunk.checksums, head.checksums, strict=True))
    differing = [run for run, (ours, theirs) in enumerate(pairs) if ours != theirs]
    if not differing:
        return []
    step = _run_length(trunk.size)
    first = differing[0] * step
    if trunk.tokens and head.tokens:
        first = next(i for i in range(first, trunk.size) if trunk.tokens[i] != head.tokens[i])
        where = f"token {first} is {trunk.tokens[first]!r} in the trunk and {head.tokens[first]!r}"
    else:
        ours, theirs = pairs[differing[0]]
        where = f"the run from token {first} has checksum {ours:08x} in the trunk and {theirs:08x}"
    extent = f"{len(differing)} of {len(pairs)} runs of tokens differ; {where} in the head"
    if len(differing) > max(1, _TOLERATED_SHARE * len(pairs)):
        return [Finding("error", "tokenizer", TOKENS, f"the head has another tokenizer: {extent}")]
    return [Finding("warning", "tokens-differ", TOKENS, f"a few tokens were changed: {extent}")]
