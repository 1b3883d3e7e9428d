"""Libraries that only some commands need, and the line that installs them."""

import importlib.util
import shlex
import sys
from importlib import metadata

from gguf_graft.errors import InputError

_DISTRIBUTION = "gguf-graft"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse to go on with `purpose` unless each of `modules` is installed. None is imported."""
    missing = [name for name in modules if not _installed(name)]
    if missing:
        # By their own names: `gguf-graft[EXTRA]` would send pip to an index that lacks graft.
        line = [sys.executable, "-m", "pip", "install", *(_requirements(extra) or missing)]
        verb = "is" if len(missing) == 1 else "are"
        raise InputError(
            f"{purpose} needs {', '.join(missing)}, which {verb} not installed",
            f"Install graft's `{extra}` extra: {shlex.join(line)}",
        )


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the package above a dotted name
        return False


def _requirements(extra: str) -> list[str]:
    """Empty if graft runs from a checkout that was never installed."""
    try:
        lines = metadata.requires(_DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return []
    parts = (line.replace('"', "'").partition(";") for line in lines)
    return [name.strip() for name, _, marker in parts if marker.strip() == f"extra == '{extra}'"]
