"""Files that a release has written must open for ever. Never edit these samples; add new ones."""

import json
import shutil
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from gguf_graft.cli.output import jsonable
from gguf_graft.engine.builds import MANIFEST, read_manifest
from gguf_graft.errors import InputError
from gguf_graft.measure.bindings.numerics import NumericsReport
from gguf_graft.measure.checks.suite import CheckReport
from gguf_graft.measure.identity.comparison import IdentityReport
from gguf_graft.measure.identity.saved_runs import load_run
from gguf_graft.measure.probe.speed import ProbeReport
from gguf_graft.recipe.catalog import load_recipe
from gguf_graft.serving.memory.fit import FitReport
from gguf_graft.workflows.doctor import DoctorReport
from gguf_graft.workflows.tune import TuneReport

SAMPLES = Path(__file__).parents[1] / "samples/serving"


def test_recipe():
    recipe = load_recipe(SAMPLES / "recipe-v1.toml")
    assert (recipe.serve.ctx, recipe.serve.top_k) == (8192, 20)
    assert (recipe.inputs["trunk"].size, recipe.expected["lean_head"].size) == (1792000, 776800)


def test_recipe_of_format_3():
    recipe = load_recipe(SAMPLES / "recipe-v3.toml")
    assert (recipe.serve.min_p, recipe.no_thinking.presence_penalty) == (0, 1.5)
    assert recipe.projector.endswith("mmproj-Q8_0.gguf") and recipe.match_keys


def test_build_manifest(tmp_path):
    shutil.copyfile(SAMPLES / "build-manifest-v1.json", tmp_path / MANIFEST)
    manifest = read_manifest(tmp_path)
    assert (manifest.source, manifest.cuda_release) == ("llama-cpp-python 0.3.38", None)


def test_saved_identity_run(tmp_path):
    run = load_run(SAMPLES / "identity-run-v1.json")
    assert [case.seed for case in run.cases] == [None, 1]
    assert [len(reply.tokens) for reply in run.replies] == [8, 8]

    fields = json.loads((SAMPLES / "identity-run-v1.json").read_text())
    for change, cause in [({"format_version": 2}, "newer"), ({"control": []}, "two replies")]:
        (tmp_path / "run.json").write_text(json.dumps({**fields, **change}))
        with pytest.raises(InputError, match=cause):
            load_run(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("name", "shape"),
    {
        "probe": ProbeReport,
        "identity": IdentityReport,
        "numerics": NumericsReport,
        "fit": FitReport,
        "tune": TuneReport,
        "check": CheckReport,
        "doctor": DoctorReport,
    }.items(),
)
def test_reports_keep_every_field(name, shape):
    def keeps(new, old) -> bool:
        if isinstance(old, dict):
            return all(key in new and keeps(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return all(keeps(*pair) for pair in zip(new, old, strict=True))
        return new == old

    old = json.loads((SAMPLES / f"{name}-report-v1.json").read_text())
    failures = [{"severity": "error", "subject": "", **each} for each in old.get("failures", [])]
    assert keeps(jsonable(TypeAdapter(shape).validate_python({**old, "failures": failures})), old)
