"""Asking the engine's own loader whether a model is sound."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from gguf_graft.auditing.report import UNLOADED, AuditReport
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import existing_build
from gguf_graft.errors import GraftError
from gguf_graft.findings import Finding
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.types import OLD_PQ2_0
from gguf_graft.progress import Observer
from gguf_graft.serving.client import ServerRefusal
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.storage import Model, open_model
from gguf_graft.surgery.health import not_checked
from gguf_graft.surgery.rendering import QUESTION

_LOAD_ONLY = ("--device", "none", "--no-warmup", "--no-repack")
_CAUSE = re.compile(r"(?:error loading model|chat template parsing error): (?:error [\w ]+: )?(.+)")
_NO_VERDICT = re.compile(r"(unknown|unsupported) model architecture|alloc|mmap|out of memory")
_HINT = "`graft edit` can correct a key. A model that is newer than this build needs a later one."


def _load(model: Model, build: Build, log: Path) -> list[Finding]:
    arguments = [*_LOAD_ONLY, "--log-file", str(log)]
    settings = serve_settings(model.label, ctx=256, cache_type="f16", server_args=arguments)
    with start_server(settings, build) as server:
        try:
            prompt = server.client.render(QUESTION)
        except ServerRefusal as refusal:
            prompt = refusal.message
    if QUESTION in prompt:
        return []
    message = f"llama.cpp makes no prompt of a user's message with the template: {prompt[:200]}"
    return [Finding("error", "chat-template", "tokenizer.chat_template", message)]


def _verdict(model: Model, build: Build) -> list[Finding]:
    """A failure that is not plainly the file's is no fault of it."""
    kinds = {tensor.type for tensor in model.tensors.values()}
    if model.order != "<" or any(kind is OLD_PQ2_0 or not kind.known for kind in kinds):
        return [
            not_checked("loading", "whether it loads: the build does not read its tensor types")
        ]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        try:
            return _load(model, build, log)
        except GraftError as error:
            stated = _CAUSE.search(log.read_text(errors="replace") if log.exists() else "")
            cause = stated[1] if stated else error.message
            is_asserted = "GGML_ASSERT" in cause and model.architecture in ARCHITECTURES
            if (stated or is_asserted) and not _NO_VERDICT.search(cause):
                message = f"llama.cpp cannot load it: {cause}"
                return [Finding("error", "does-not-load", model.sources[0].name, message, _HINT)]
            return [not_checked("loading", f"whether it loads: {error.message}")]


def with_loading(report: AuditReport, observer: Observer) -> AuditReport:
    """With the verdict of a build that is at hand, on a local model that has passed so far."""
    is_open = UNLOADED in report.unchecked
    if not (is_open and report.passed and report.scanned and Path(report.files[0]).is_file()):
        return report
    if (build := existing_build()) is None:
        return report
    observer.progress(f"Loading {Path(report.files[0]).name}")
    found = _verdict(open_model(report.files[0]), build)
    if any(finding.severity == "note" for finding in found):
        return replace(report, unchecked=[i for i in report.unchecked if i != UNLOADED]).plus(found)
    rest = [item for item in report.unchecked if item.subject not in ("loading", "template")]
    return replace(report, unchecked=rest, loaded=not found).plus(found)
