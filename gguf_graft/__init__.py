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
    from gguf_graft.measure.checks.suite import Checklist, CheckReport, check_url
    from gguf_graft.measure.fidelity import FidelityReport, Reading, check_fidelity
    from gguf_graft.measure.identity import IdentityReport, check_identity
    from gguf_graft.measure.numerics import NumericsReport, check_numerics
    from gguf_graft.measure.probe import ProbeReport, Workload, probe, probe_url
    from gguf_graft.measure.results import Result, load_result, result_of, save_result
    from gguf_graft.measure.saved_runs import compare_run, save_run
    from gguf_graft.measure.subject import Subject
    from gguf_graft.measure.tasks.answers import Sampling
    from gguf_graft.measure.tasks.asking import Exam, evaluate, evaluate_url
    from gguf_graft.measure.tasks.scores import EvalReport, score_answers
    from gguf_graft.runtime.builds import Build
    from gguf_graft.runtime.fork import build_fork
    from gguf_graft.runtime.inventory import CachedBuild, list_builds, remove_builds
    from gguf_graft.runtime.memory.fit import FitReport
    from gguf_graft.runtime.observer import Observer
    from gguf_graft.runtime.recipes import Recipe, load_recipe
    from gguf_graft.runtime.services import service_text
    from gguf_graft.runtime.settings import ServeSettings, serve_settings
    from gguf_graft.runtime.workers import start_worker
    from gguf_graft.surgery.audit import AuditReport
    from gguf_graft.surgery.diff import DiffReport, diff
    from gguf_graft.surgery.edit import EditReport, edit
    from gguf_graft.surgery.extract import ExtractReport, extract
    from gguf_graft.surgery.inspect import InspectReport, inspect
    from gguf_graft.surgery.merge import MergeReport, merge
    from gguf_graft.surgery.repack import RepackReport, repack
    from gguf_graft.surgery.strip import StripReport, strip
    from gguf_graft.training.lesson import TrainOptions
    from gguf_graft.training.run import TrainReport, train
    from gguf_graft.workflows.audit import audit
    from gguf_graft.workflows.bundle.card import Credits
    from gguf_graft.workflows.bundle.pack import PackReport, pack
    from gguf_graft.workflows.checking import check_model
    from gguf_graft.workflows.convert import ConvertReport, convert
    from gguf_graft.workflows.doctor import DoctorReport, doctor
    from gguf_graft.workflows.recipe import RecipeReport, run_recipe
    from gguf_graft.workflows.reporting.report import ReportFiles, report
    from gguf_graft.workflows.serving import ServePlan, fit, plan_serving, serve
    from gguf_graft.workflows.tune import TuneReport, tune

__all__ = [
    "AuditReport",
    "Build",
    "BuildError",
    "CachedBuild",
    "CheckFailed",
    "CheckReport",
    "Checklist",
    "ConvertReport",
    "Credits",
    "DiffReport",
    "DoctorReport",
    "EditReport",
    "EvalReport",
    "Exam",
    "ExtractReport",
    "FidelityReport",
    "Finding",
    "FitReport",
    "GraftError",
    "IdentityReport",
    "InputError",
    "InspectReport",
    "MergeReport",
    "NumericsReport",
    "Observer",
    "OutputError",
    "PackReport",
    "ProbeReport",
    "Reading",
    "Recipe",
    "RecipeReport",
    "RepackReport",
    "ReportFiles",
    "Result",
    "Sampling",
    "ServePlan",
    "ServeSettings",
    "ServerError",
    "StripReport",
    "Subject",
    "TrainOptions",
    "TrainReport",
    "TuneReport",
    "Workload",
    "audit",
    "build_fork",
    "check_fidelity",
    "check_identity",
    "check_model",
    "check_numerics",
    "check_url",
    "compare_run",
    "convert",
    "diff",
    "doctor",
    "edit",
    "evaluate",
    "evaluate_url",
    "extract",
    "fit",
    "inspect",
    "list_builds",
    "load_recipe",
    "load_result",
    "merge",
    "pack",
    "plan_serving",
    "probe",
    "probe_url",
    "remove_builds",
    "repack",
    "report",
    "result_of",
    "run_recipe",
    "save_result",
    "save_run",
    "score_answers",
    "serve",
    "serve_settings",
    "service_text",
    "start_worker",
    "strip",
    "train",
    "tune",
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
    "measure.checks.suite": ["CheckReport", "Checklist", "check_url"],
    "measure.fidelity": ["FidelityReport", "Reading", "check_fidelity"],
    "measure.identity": ["IdentityReport", "check_identity"],
    "measure.numerics": ["NumericsReport", "check_numerics"],
    "measure.probe": ["ProbeReport", "Workload", "probe", "probe_url"],
    "measure.results": ["Result", "load_result", "result_of", "save_result"],
    "measure.saved_runs": ["compare_run", "save_run"],
    "measure.subject": ["Subject"],
    "measure.tasks.answers": ["Sampling"],
    "measure.tasks.asking": ["Exam", "evaluate", "evaluate_url"],
    "measure.tasks.scores": ["EvalReport", "score_answers"],
    "runtime.builds": ["Build"],
    "runtime.fork": ["build_fork"],
    "runtime.inventory": ["CachedBuild", "list_builds", "remove_builds"],
    "runtime.memory.fit": ["FitReport"],
    "runtime.observer": ["Observer"],
    "runtime.recipes": ["Recipe", "load_recipe"],
    "runtime.services": ["service_text"],
    "runtime.settings": ["ServeSettings", "serve_settings"],
    "runtime.workers": ["start_worker"],
    "surgery.audit": ["AuditReport"],
    "surgery.diff": ["DiffReport", "diff"],
    "surgery.edit": ["EditReport", "edit"],
    "surgery.extract": ["ExtractReport", "extract"],
    "surgery.inspect": ["InspectReport", "inspect"],
    "surgery.merge": ["MergeReport", "merge"],
    "surgery.repack": ["RepackReport", "repack"],
    "surgery.strip": ["StripReport", "strip"],
    "training.lesson": ["TrainOptions"],
    "training.run": ["TrainReport", "train"],
    "workflows.audit": ["audit"],
    "workflows.bundle.card": ["Credits"],
    "workflows.bundle.pack": ["PackReport", "pack"],
    "workflows.checking": ["check_model"],
    "workflows.convert": ["ConvertReport", "convert"],
    "workflows.doctor": ["DoctorReport", "doctor"],
    "workflows.recipe": ["RecipeReport", "run_recipe"],
    "workflows.reporting.report": ["ReportFiles", "report"],
    "workflows.serving": ["ServePlan", "fit", "plan_serving", "serve"],
    "workflows.tune": ["TuneReport", "tune"],
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
