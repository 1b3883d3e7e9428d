"""The built-in prompts. They keep to the forms that Sapling answers, and suit any chat model."""

import random
from pathlib import Path

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

PROBE_PROMPTS = {
    "code": "Write a Python function. Return the shortest path between two nodes of a weighted "
    "graph, and raise an error if there is none.",
    "prose": "Explain singular value decomposition and what it is used for.",
    "shell": "Explain a shell script that copies a directory to a dated archive, removes old "
    "archives and logs errors, and write it out.",
}

# N-gram lookup pays only where a reply repeats its prompt, as an edit does.
EDIT_PROMPT = '''\
Write a Python function. Rename `items` to `values` in this one, and change nothing else:

def summarise(items, limit=10):
    """Return the count, the total and the largest few of the items."""
    if not items:
        raise ValueError("there is nothing to summarise")
    total = sum(items)
    largest = sorted(items, reverse=True)[:limit]
    return {"count": len(items), "total": total, "mean": total / len(items), "largest": largest}
'''

# Just below a multiple of 256, the reply crosses the cache's padding boundary. Just above a
# multiple of the micro-batch (512), the prompt ends in a tiny batch; the server splits off the
# last four tokens of a prompt, so 517 does what 513 would.
LONG_LENGTHS = (
    253, 517, 1021, 2049, 4093, 513, 767, 1030, 3075, 510, 255, 1538,
    2045, 6150, 514, 1279, 2566, 3069, 1025, 5117, 520, 1790, 4100, 1534,
)  # fmt: skip


def questions() -> list[str]:
    """Code, prose and shell questions, mixed so that any first few are varied."""
    return Path(__file__).with_name("prompts.txt").read_text(encoding="utf-8").splitlines()


def filler(seed: int, lines: int) -> str:
    """Ordinary text to take up room: the same for the same seed, on every Python."""
    pool, draw = questions(), random.Random(seed).random
    return "".join(f"{line + 1}. {pool[int(draw() * len(pool))]}\n" for line in range(lines))
