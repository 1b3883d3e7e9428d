"""Write docs/commands.md from the commands' own help. A test holds the two in agreement.

python -m tools.reference
"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf_graft.cli.main import commands

PAGE = Path(__file__).resolve().parents[1] / "docs/commands.md"


def _row(parameter: Any) -> str:
    words = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        value = "" if parameter.is_flag else f" {words}"
        words = " / ".join([*parameter.opts, *parameter.secondary_opts]) + value
    facts = [parameter.help or ""]
    if parameter.default is not None and not getattr(parameter, "is_flag", False):
        facts.append(f"Default: `{parameter.default}`.")
    if parameter.envvar:
        facts.append(f"Also read from `{parameter.envvar}`.")
    return "| `{}` | {} |".format(*(cell.replace("|", "\\|") for cell in (words, " ".join(facts))))


def _blocks() -> Iterator[str]:
    yield "# Commands"
    yield "`python -m tools.reference` writes this page from the text of `--help`."
    for path, command in commands():
        about, _, example = inspect.cleandoc(command.help or "").partition("\n\nExample: ")
        yield from (f"## {path}", about)
        if example:
            yield f"```sh\n{example}\n```"
        if command.params:
            yield "\n".join(["| | |", "|---|---|", *map(_row, command.params)])


def page() -> str:
    return "\n\n".join(_blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
