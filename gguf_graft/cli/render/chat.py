"""A reply as it arrives: its thinking apart, its Markdown rendered, and none of it an escape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.padding import Padding
from rich.segment import Segment, SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from gguf_graft.cli import output

if TYPE_CHECKING:
    from gguf_graft.measure.completions import Completion

Lines = list[list[Segment]]

# rich's own parser would drop `<T>` as HTML, and `[1]: a source` as a definition.
_PARSER = MarkdownIt("js-default").disable("reference")


class ReplyView:
    """What is settled is printed once. Only the last paragraph or block is drawn again."""

    def __init__(self, console: Console) -> None:
        self._console, self._printed = console, {"thinking": 0, "content": 0}
        self._live = Live(console=console, transient=True, auto_refresh=False)
        self._spinner = Spinner("dots", style="dim")

    def __enter__(self) -> ReplyView:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.update("")
        self._live.stop()

    def show(self, reply: Completion, *, is_whole: bool = False) -> None:
        content = reply.content  # read first: the thinking is then whole if there is any
        thinking = self._advance("thinking", reply.reasoning, is_whole or bool(content))
        lines = thinking + self._advance("content", content, is_whole)
        # What has scrolled off the screen could not be taken back.
        last = SegmentLines(lines[-max(1, self._console.height - 2) :], new_lines=True)
        self._live.update(last if lines else self._spinner, refresh=True)

    def _advance(self, part: str, text: str, is_whole: bool) -> Lines:
        """Print what has become settled of `text`, and give the lines of the rest."""
        rest = text[self._printed[part] :]
        end = len(rest) if is_whole else _settled(rest)
        if rest[:end].strip():
            settled = self._lines(part, rest[:end])
            self._live.update("")
            self._console.print(SegmentLines([*settled, []], new_lines=True))
            self._printed[part] += end
            rest = rest[end:]
        return self._lines(part, rest) if rest.strip() else []

    def _lines(self, part: str, text: str) -> Lines:
        shown: RenderableType = _markdown(output.inert(text))
        if part == "thinking":
            heading = "Thinking: " * (not self._printed[part])
            shown = Padding(Text(heading + output.inert(text).strip(), "dim italic"), (0, 0, 0, 2))
        # Markdown has escapes of its own, such as `&#13;`, so its result is made safe again.
        lines = [
            [Segment(output.safe(each.text), each.style) for each in line]
            for line in self._console.render_lines(shown, pad=False)
        ]
        filled = [i for i, line in enumerate(lines) if any(each.text.strip() for each in line)]
        return lines[filled[0] : filled[-1] + 1] if filled else []


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for token in (child for block in markdown.parsed for child in block.children or ()):
        if token.type == "softbreak":  # a model means its line breaks, as in a poem
            token.type = "hardbreak"
    return markdown


def _settled(text: str) -> int:
    """Where the last block of Markdown begins, judging by the lines that are whole."""
    *lines, _ = text.split("\n")
    blocks = _PARSER.parse(output.inert("\n".join(lines)))
    last = max((block.map[0] for block in blocks if block.map and not block.level), default=0)
    return sum(len(line) + 1 for line in lines[:last])


def summary(reply: Completion) -> Iterator[str]:
    """The server's own figures, or else our clock's."""
    drafts, times = reply.drafts, reply.arrivals
    count, rate = drafts.generated or len(times), reply.timings.get("predicted_per_second")
    yield f"{count:,} token{'s' * (count != 1)}"
    if len(times) > 1 and times[-1] > times[0]:
        yield f"{rate or (count - 1) / (times[-1] - times[0]):.1f} tok/s"
    if drafts.drafted:
        yield f"{drafts.acceptance:.0%} of {drafts.drafted:,} drafts accepted"
    if reply.finish_reason == "length":
        yield "cut off by the limit on tokens"
