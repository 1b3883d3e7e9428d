"""Whether this machine can build and serve, and which build can run a file."""

import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.engine.backends import BACKENDS, best_backend
from gguf_graft.engine.builds import Build, open_build
from gguf_graft.engine.cached import list_builds
from gguf_graft.engine.fork import find_build
from gguf_graft.errors import BuildError, GraftError, ServerError
from gguf_graft.findings import REPORT_VERSION, Finding, Health, Item, failed
from gguf_graft.host import cache, machine
from gguf_graft.host.machine import mib
from gguf_graft.host.programs import capture, find_program, telling_line
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.needs import needs_of
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.storage import Location
from gguf_graft.surgery.stock import describe, ways_out
from gguf_graft.workflows.launch import fit

_BUILD_SPACE = 3 * machine.GIB
_PROGRAM = "#include <filesystem>\nint main() { return std::filesystem::path().empty() ? 0 : 1; }\n"
# Loading maps the file and builds its graphs, which is where an unsuitable build stops.
_LOAD_ONLY = ("--device", "none", "--no-warmup", "--no-repack")


@dataclass(frozen=True)
class DoctorReport:
    """It passes if this machine has a build or can make one, and can run the model if given."""

    passed: bool
    failures: list[Finding]
    items: list[Item]
    format_version: int = REPORT_VERSION


def doctor(
    model: Location | None = None, *, server: str | Path | None = None, observer: Observer = SILENT
) -> DoctorReport:
    """`server` is a build from outside the cache, to be tried first."""
    settings = serve_settings(model, observer=observer) if model else None
    chosen = open_build(server) if server else find_build()
    best = best_backend()
    items = [
        Item("system", "ok", f"{platform.system()} {platform.machine()}"),
        *_tools(),
        _compiler(),
        _disk(),
        _memory(best.compiler_memory),
        *(item for backend in BACKENDS for item in backend.examine()),
    ]
    if chosen:  # what is an error among these matters again only for the next build
        items = [
            replace(item, health="warning") if item.health == "error" else item for item in items
        ]
    items.append(_builds(chosen, bool(best.cards())))
    if settings:
        items += _model(settings, chosen, observer)
    failures = [
        failed(item.subject, f"{item.subject}: {item.found}", item.advice)
        for item in items
        if item.health == "error"
    ]
    return DoctorReport(not failures, failures, items)


def _tools() -> Iterator[Item]:
    for name in ("git", "cmake", "ninja"):
        try:
            ok, output = capture([find_program(name), "--version"], timeout=60)
        except BuildError as error:
            yield Item(name, "error", error.message, error.hint)
            continue
        version = output.strip().partition("\n")[0].removeprefix(f"{name} version ")
        yield Item(name, "ok" if ok else "error", version, "" if ok else f"Reinstall {name}.")


def _compiler() -> Item:
    names = (name for name in ("c++", "g++", "clang++") if shutil.which(name))
    command = shlex.split(os.environ.get("CXX") or next(names, ""))
    advice = "Install g++ 9 or clang 10, or newer, or set CXX."
    if not command:
        return Item("compiler", "error", "no C++ compiler was found", advice)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cpp").write_text(_PROGRAM)
        ok, output = capture([*command, "-std=c++17", "trial.cpp"], cwd=Path(folder), timeout=120)
    if not ok:
        found = f"{command[0]} cannot build C++17: {telling_line(output, 'error')}"
        return Item("compiler", "error", found, advice)
    return Item("compiler", "ok", capture([*command, "--version"])[1].partition("\n")[0])


def _disk() -> Item:
    home = cache.home()
    existing = next(path for path in (home, *home.parents) if path.exists())
    advice = "Set GRAFT_HOME to another folder."
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Item("disk", "error", f"cannot write in {existing}", advice)
    free = shutil.disk_usage(existing).free
    found = f"{_gib(free)} free for {home}"
    if free < _BUILD_SPACE:
        return Item("disk", "error", found, f"A build takes up to {_gib(_BUILD_SPACE)}. {advice}")
    return Item("disk", "ok", found)


def _memory(per_job: float) -> Item:
    free, cores = machine.usable_memory(), machine.usable_cores()
    jobs = machine.compile_jobs(cores, free, per_job)
    found = f"{_gib(free)} free and {cores} cores: a build runs {jobs} compilers at once"
    if free < per_job:
        return Item("memory", "warning", found, "Even one may be killed: free some, or add swap.")
    return Item("memory", "ok", found)


def _builds(chosen: Build | None, has_card: bool) -> Item:
    others = sum(not chosen or build.folder != chosen.bin_dir for build in list_builds())
    more = f"; `graft builds` lists {others} more" if others else ""
    if chosen is None:
        advice = "`graft build-fork` makes one, as does the first `graft serve`."
        return Item("build", "warning", f"none for this version and machine{more}", advice)
    ok, output = capture([chosen.server, "--version"], env=chosen.environment(), timeout=120)
    if not ok:
        found = f"{chosen.label} does not start: {telling_line(output, 'error')}"
        return Item("build", "error", found, "Remove it, and run `graft build-fork`.")
    if has_card and not chosen.devices():
        advice = "`graft build-fork` makes one for the card."
        return Item("build", "warning", f"{chosen.label} does not use the card{more}", advice)
    return Item("build", "ok", chosen.label + more)


def _model(settings: ServeSettings, chosen: Build | None, observer: Observer) -> Iterator[Item]:
    """Load the file on the build that would serve it, and on every other that is not outdated."""
    if needs := needs_of(settings):
        found = f"the model needs graft's fork, since it has {describe(needs)}"
        yield Item("fork", "ok", found, f"For stock llama.cpp, {ways_out(needs)}.")
    listed = [build for build in list_builds() if build.has_server and build.state != "unfinished"]
    usable = [build for build in listed if build.state != "outdated"] or listed
    builds = [chosen] if chosen else []
    builds += [open_build(b.folder) for b in usable if not chosen or b.folder != chosen.bin_dir]
    trial = replace(settings.with_ctx(256), server_args=_LOAD_ONLY)
    errors: dict[Path, GraftError | None] = {}
    for build in builds:
        observer.progress(f"Loading {settings.model.name} on {build.label}")
        try:
            with start_server(trial, build):
                errors[build.server] = None
        except ServerError as error:
            errors[build.server] = error
    able = next((server for server, error in errors.items() if error is None), None)
    for build in builds:
        if fault := errors[build.server]:
            advice = f"Give --server {able.parent}" if able else fault.hint
            health: Health = "error" if build is chosen or not able else "warning"
            yield Item("model", health, f"{build.label}: {fault.message}", advice)
        else:
            head = ", with its head" * settings.has_head
            advice = "" if build is chosen else f"To use it, give --server {build.bin_dir}"
            yield Item("model", "ok", f"{build.label} loads it{head}", advice)
    if not builds:
        advice = "Run `graft build-fork`, and then this again."
        yield Item("model", "warning", "there is no build to try it on", advice)

    report = fit(settings, chosen)
    if report.fits:
        room = f"the {mib(report.budget.size)} {report.budget.source}"
        yield Item("fit", "ok", f"up to {report.largest_ctx:,} tokens fit in {room}")
    else:
        yield Item("fit", "error" if report.gpu_layers is None else "warning", *report.refusal)


def _gib(size: int) -> str:
    return f"{size / machine.GIB:.1f} GiB"
