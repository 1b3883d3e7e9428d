"""Imports go one way, and only the command line knows about terminals."""

import ast
from pathlib import Path

import pytest

import gguf_graft

PACKAGE = Path(gguf_graft.__file__).parent
BASE = {"__version__", "assets", "errors", "extras", "findings"}
BELOW = {
    "assets": set(),
    "errors": set(),
    "extras": {"errors"},
    "findings": set(),
    "format": BASE,
    "storage": BASE | {"format"},
    "surgery": BASE | {"format", "storage"},
    "runtime": BASE | {"format", "storage"},
    "measure": BASE | {"format", "storage", "runtime"},
    "training": BASE | {"format", "storage", "surgery", "runtime", "measure"},
    "workflows": BASE | {"format", "storage", "surgery", "runtime", "measure"},
    "cli": BASE | {"format", "storage", "surgery", "runtime", "measure", "training", "workflows"},
}


def violations(layer: str, source: str) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names}

    def forbidden(top: str, second: str = "", *_: str) -> bool:
        if top == "gguf_graft":
            return second not in BELOW[layer] | {layer, ""}
        return not top or (top in ("typer", "click", "rich") and layer != "cli")

    return {name for name in names if forbidden(*name.split("."))}


def test_imports_go_one_way():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not layer.startswith("__") and (bad := violations(layer, path.read_text("utf-8"))):
            found[path.name] = bad
    assert not found


@pytest.mark.parametrize(
    "line",
    [
        "from gguf_graft.surgery import merge",
        "from gguf_graft import merge",
        "import rich.table",
        "from ..cli import x",
    ],
)
def test_a_wrong_import_is_caught(line):
    assert violations("runtime", f"def later():\n    {line}")
