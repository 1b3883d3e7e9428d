"""Identity for servers that are already running: record one, then compare another with it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from gguf_graft.engine.fork import existing_build
from gguf_graft.errors import InputError, OutputError, ServerError
from gguf_graft.findings import REPORT_VERSION, Finding
from gguf_graft.measure.bindings.library import Margin, replay_margin
from gguf_graft.measure.drafting import Drafts, Reply
from gguf_graft.measure.identity.comparison import (
    DEFAULT_PROMPTS,
    DEFAULT_TOKENS,
    Comparison,
    IdentityReport,
    compare,
    control_failures,
    judge,
)
from gguf_graft.measure.identity.resuming import compare_resumed
from gguf_graft.measure.identity.together import ask_alone, compare_together, slots_of
from gguf_graft.measure.transcripts import Case, check_size, make_cases, record
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.client import Client
from gguf_graft.serving.settings import serve_settings
from gguf_graft.storage.documents import parse_json, read_document
from gguf_graft.storage.staging import check_target
from gguf_graft.storage.writer import write_bytes

RUN_VERSION = 1


@dataclass(frozen=True)
class SavedRun:
    """One server's replies to `cases`, twice over."""

    format_version: int
    model: str
    cases: list[Case]
    replies: list[Reply]
    control: list[Reply]

    def __post_init__(self) -> None:
        if not len(self.cases) == len(self.replies) == len(self.control) > 0:
            raise ValueError("it needs cases, and two replies to each")


@dataclass(frozen=True)
class SaveReport:
    """Half of a check: nothing is known about drafting until the comparison."""

    saved: Path
    cases: int
    control: Comparison
    failures: list[Finding]
    format_version: int = REPORT_VERSION


def save_run(
    url: str,
    path: Path,
    *,
    prompts: int = DEFAULT_PROMPTS,
    tokens: int = DEFAULT_TOKENS,
    force: bool = False,
    observer: Observer = SILENT,
) -> SaveReport:
    check_size(prompts, tokens)
    check_target(path, [], force)
    if path.suffix.lower() == ".gguf":
        raise OutputError(f"{path} is a model's name", "A run is JSON: name it like plain.json.")
    client = Client(url)
    model = _model_path(client)
    cases = make_cases(client, prompts, tokens)
    replies = record(client, cases, "Identity, first run", observer)
    control = record(client, cases, "Identity, control", observer)
    run = SavedRun(RUN_VERSION, model, cases, replies, control)
    write_bytes(path, json.dumps(asdict(run)).encode() + b"\n", force=force)
    repeat = compare("control", None, cases, replies, control)
    return SaveReport(path, len(cases), repeat, control_failures(repeat))


def load_run(path: Path) -> SavedRun:
    hint = "Make one with `graft identity URL --save FILE`."
    return read_document(
        path, parse_json, SavedRun, kind="a saved identity run", version=RUN_VERSION, hint=hint
    )


def compare_run(
    url: str,
    path: Path,
    *,
    server: str | Path | None = None,
    cache_type: str | None = None,
    invariant: bool = True,
    observer: Observer = SILENT,
) -> IdentityReport:
    """Ask `url` the saved cases. Either side may be the drafted one.

    `server`, `cache_type` and `invariant` only say how to replay a difference.
    """
    saved, client = load_run(path), Client(url)
    build = existing_build(server)
    model = _model_path(client)
    if Path(model).name != Path(saved.model).name:
        observer.note(f"The run was saved from {saved.model}; this server has {model}")

    def replay(prompt: list[int], shared: list[int], a: int | None, b: int | None) -> Margin:
        if not client.is_local:
            raise InputError("the model is on another machine")
        if build is None:
            raise ServerError("there is no build to replay on; give --server")
        settings = serve_settings(model, cache_type=cache_type, invariant=invariant)
        return replay_margin(settings, build, prompt, shared, a, b)

    replies = record(client, saved.cases, "Identity", observer)
    name = "drafted" if _drafted(replies) else "plain"
    resumed = [compare_resumed(client, saved.cases, name, observer)]
    together = None
    if slots_of(client) > 1:
        together = compare_together(client, saved.cases, ask_alone(client, saved.cases))
    runs = saved.replies, saved.control, replies
    if _drafted(saved.replies) and not _drafted(replies):
        runs = replies, record(client, saved.cases, "Identity, control", observer), saved.replies
    return judge(saved.cases, runs[0], runs[1], {None: runs[2]}, replay, None, resumed, together)


def _model_path(client: Client) -> str:
    properties = client.get("/props")
    if not isinstance(properties, dict):
        hint = "Identity compares token ids, which only llama-server gives."
        raise ServerError(f"{client.url} is not a llama-server", hint)
    return str(properties.get("model_path", ""))


def _drafted(replies: list[Reply]) -> bool:
    return Drafts.total(reply.drafts for reply in replies).drafted > 0
