"""GGUF surgery and serving: the operations of the `graft` command, as typed functions.

They never print or exit. Bad input raises a GraftError, which has a `message` and a `hint`.
Each name is imported on first use, so importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gguf_graft.errors import (
        BuildError,
        CheckFailed,
        GraftError,
        InputError,
        OutputError,
        ServerError,
    )
    from gguf_graft.findings import Finding
    from gguf_graft.measure.identity import IdentityReport, check_identity
    from gguf_graft.measure.numerics import NumericsReport, check_numerics
    from gguf_graft.measure.probe import ProbeReport, Workload, probe, probe_url
    from gguf_graft.measure.saved_runs import compare_run, save_run
    from gguf_graft.runtime.builds import Build
    from gguf_graft.runtime.fork import build_fork
    from gguf_graft.runtime.observer import Observer
    from gguf_graft.runtime.settings import ServeSettings, serve_settings
    from gguf_graft.surgery.diff import DiffReport, diff
    from gguf_graft.surgery.edit import EditReport, edit
    from gguf_graft.surgery.extract import ExtractReport, extract
    from gguf_graft.surgery.inspect import InspectReport, inspect
    from gguf_graft.surgery.merge import MergeReport, merge
    from gguf_graft.surgery.repack import RepackReport, repack
    from gguf_graft.surgery.strip import StripReport, strip
    from gguf_graft.workflows.serving import serve

__all__ = [
    "Build",
    "BuildError",
    "CheckFailed",
    "DiffReport",
    "EditReport",
    "ExtractReport",
    "Finding",
    "GraftError",
    "IdentityReport",
    "InputError",
    "InspectReport",
    "MergeReport",
    "NumericsReport",
    "Observer",
    "OutputError",
    "ProbeReport",
    "RepackReport",
    "ServeSettings",
    "ServerError",
    "StripReport",
    "Workload",
    "build_fork",
    "check_identity",
    "check_numerics",
    "compare_run",
    "diff",
    "edit",
    "extract",
    "inspect",
    "merge",
    "probe",
    "probe_url",
    "repack",
    "save_run",
    "serve",
    "serve_settings",
    "strip",
]

_MODULES = {
    "errors": [
        "BuildError",
        "CheckFailed",
        "GraftError",
        "InputError",
        "OutputError",
        "ServerError",
    ],
    "findings": ["Finding"],
    "measure.identity": ["IdentityReport", "check_identity"],
    "measure.numerics": ["NumericsReport", "check_numerics"],
    "measure.probe": ["ProbeReport", "Workload", "probe", "probe_url"],
    "measure.saved_runs": ["compare_run", "save_run"],
    "runtime.builds": ["Build"],
    "runtime.fork": ["build_fork"],
    "runtime.observer": ["Observer"],
    "runtime.settings": ["ServeSettings", "serve_settings"],
    "surgery.diff": ["DiffReport", "diff"],
    "surgery.edit": ["EditReport", "edit"],
    "surgery.extract": ["ExtractReport", "extract"],
    "surgery.inspect": ["InspectReport", "inspect"],
    "surgery.merge": ["MergeReport", "merge"],
    "surgery.repack": ["RepackReport", "repack"],
    "surgery.strip": ["StripReport", "strip"],
    "workflows.serving": ["serve"],
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
