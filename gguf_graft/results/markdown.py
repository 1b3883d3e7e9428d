"""Markdown in which text from a file stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from gguf_graft.format.plain import spelled

# An underscore inside a word, as in Q4_K_M, is not emphasis. A bare address would be a link.
_MARKUP = re.compile(r"(?i)[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def printable(text: object) -> str:
    return re.sub(r"(?s)[^ -~]", lambda c: c[0] if c[0].isprintable() else spelled(c), str(text))


def escaped(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def code(text: object) -> str:
    """A code span that may stand in a table. What could end one early is shown as plain text."""
    shown = printable(text)
    return escaped(text) if re.search(r"[`|<]", shown) or not shown else f"`{shown}`"


def fenced(text: str, language: str = "text") -> str:
    """A code block, whose fence is longer than any in `text`."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, *map(printable, text.split("\n")), fence])


def link(text: object, path: str) -> str:
    return f"[{escaped(text)}]({quote(path, errors='surrogateescape')})"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = False) -> str:
    """The cells are Markdown already. `numbers` sets all columns but the first to the right."""
    rule = ["---", *["--:" if numbers else "---"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def number(value: float | None) -> str:
    """A count in full; anything else to four significant digits."""
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 999.95:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def size(count: int) -> str:
    """Bytes in decimal units, as the Hub shows them."""
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.4g} {unit}"
