"""The served checks on a model file, served just as `graft serve` would serve it."""

from dataclasses import replace

from gguf_graft.engine.builds import Build
from gguf_graft.findings import failed
from gguf_graft.measure.checks.suite import Checklist, CheckReport, check_url
from gguf_graft.progress import SILENT, Observer
from gguf_graft.results.subject import Setup
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.workflows.launch import serve


def check_model(
    settings: ServeSettings,
    build: Build,
    checklist: Checklist | None = None,
    observer: Observer = SILENT,
) -> CheckReport:
    with serve(settings, build, port=0, observer=observer) as (server, _):
        report = check_url(server.client, checklist or Checklist(), observer)
        failures = report.failures
        if not server.client.is_healthy() and (death := server.death()):
            failures = [failed("died", death.message, death.hint), *failures]
    setup = Setup.of(settings, build)
    return replace(report, passed=not failures, failures=failures, setup=setup)
