import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gguf_graft


def test_every_public_name_is_what_a_type_checker_is_told():
    tree = ast.parse(Path(gguf_graft.__file__).with_suffix(".pyi").read_text("utf-8"))
    declared = {
        alias.name: f"gguf_graft.{node.module}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    assert {name: getattr(gguf_graft, name).__module__ for name in gguf_graft.__all__} == declared
    with pytest.raises(AttributeError):
        _ = gguf_graft.mrege


def test_importing_the_package_imports_nothing_else():
    script = "import sys, gguf_graft; print(*(m for m in sys.modules if 'gguf' in m))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"gguf_graft"
