"""Make a bundle: audit the weights, gather the parts, try them, and only then name the folder."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gguf_graft import __version__
from gguf_graft.auditing.report import AuditReport, audit_model
from gguf_graft.bundle import about
from gguf_graft.bundle import contents as parts
from gguf_graft.bundle import validation as names
from gguf_graft.bundle.audit import audit_result
from gguf_graft.bundle.card import Credits, Release, model_card
from gguf_graft.bundle.launcher import check_movable
from gguf_graft.bundle.licensing import Licensing
from gguf_graft.bundle.listing import Listed
from gguf_graft.bundle.loading import with_loading
from gguf_graft.bundle.quants import models_of, quants_of
from gguf_graft.bundle.stock_copy import add_stock_copies
from gguf_graft.bundle.validation import BUNDLE_VERSION, Check, Validation, by_model
from gguf_graft.bundle.verify import edited, is_bundle, unlisted
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import choose_build
from gguf_graft.engine.portable import check_system, portable_runtime
from gguf_graft.errors import CheckFailed, InputError, OutputError
from gguf_graft.findings import Finding
from gguf_graft.format.plain import jsonable
from gguf_graft.progress import SILENT, Observer, in_megabytes
from gguf_graft.results.files import Result
from gguf_graft.results.privacy import public_values
from gguf_graft.results.report import free_name, read_results, render
from gguf_graft.results.series import stem_of
from gguf_graft.serving.needs import check_build, needs_of
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.serving.tunings import untuned
from gguf_graft.storage import Location, open_model
from gguf_graft.storage.assembly import Assembly, assembling
from gguf_graft.storage.documents import encode_json, read_text
from gguf_graft.storage.source import is_address
from gguf_graft.storage.writer import check_space
from gguf_graft.surgery import stock

_LICENSE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")


@dataclass(frozen=True)
class PackReport:
    folder: Path
    size: int
    files: list[str]
    validation: Validation
    trial_command: str = ""
    """The shell line with which to try the bundle."""


def pack(
    settings: ServeSettings,
    folder: Location,
    build: Build | Callable[[], Build] | None = None,
    *,
    quants: Sequence[Location] = (),
    stock_copy: bool = False,
    thin: bool = False,
    trunk: Location | None = None,
    results: Iterable[Location] = (),
    credits: Credits | None = None,
    trial: bool = True,
    force: bool = False,
    observer: Observer = SILENT,
) -> PackReport:
    """Write a bundle that serves as `settings` say, from `build` or the one that `serve` would use.

    A function for `build` is called only once the inputs have passed.
    `quants` are more files of the same model, which share the server and the settings.
    `stock_copy` adds a copy for stock llama.cpp of each file that needs the fork.
    `results` are files, or folders of them, for the card; where they show drafting to be slower,
    it is off by default. A `thin` bundle has only the head, and a recipe that takes the trunk from
    `trunk`. Without a `trial`, serve.sh is not run.
    """
    _check_kind(settings, thin, trunk, bool(quants or stock_copy))
    models = models_of(settings, quants)
    target, weights = Path(folder).resolve(), parts.weights_of(settings, models)
    credits = _completed(credits or Credits(), settings)
    intro = read_text(credits.intro, "--intro takes a Markdown file.") if credits.intro else ""
    evidence = read_results(results)
    inputs = [Path(source.label) for _, source in weights]
    inputs += [*evidence, *credits.licenses, *filter(None, [credits.intro])]
    check_folder = partial(_check_folder, folder, inputs, force)
    check_folder()
    chosen = quants_of(models, evidence, observer)
    audits = _audited(weights, thin or not trial, observer)

    licensing = Licensing()
    licensing.add_model(credits.license_id, credits.licenses)
    if credits.head_license_id or about.has_donor(open_model(settings.model)):
        licensing.add_head(credits.head_license_id)
    with assembling(target, check_folder) as assembly:
        made = None
        if thin:
            contents = parts.add_head(assembly, chosen[0].as_shipped(settings), trunk, observer)
        else:
            check_space(target.parent, size := sum(source.size for _, source in weights))
            made = build() if callable(build) else build or choose_build(observer=observer)
            settings = untuned(settings, made)
            for quant in chosen:
                check_build(quant.within(settings), made)
            runtime = portable_runtime(made, observer)
            check_space(target.parent, size + sum(f.stat().st_size for f in runtime.files.values()))
            licensing.add_runtime(runtime)
            contents = parts.add_server(assembly, settings, chosen, weights, runtime, observer)
            if trial:
                parts.add_trial(assembly, settings, chosen, runtime, contents, observer)
            else:
                contents.checks.append(Check("serves", None, "the trial was turned off"))
        for quant in chosen:
            contents.findings += _fork_findings(quant.within(settings))
            contents.findings += quant.findings() if settings.drafts else []
        listed = [Listed.of(quant.as_shipped(settings), made) for quant in chosen]
        if stock_copy:
            copies, notes = add_stock_copies(assembly, models, observer)
            contents.models += copies
            contents.findings += notes
            for first, *_ in by_model(copies, "stock"):
                path, kind = assembly.folder / first.name, settings.serving.cache_type
                listed.append(Listed.of(serve_settings(path, cache_type=kind), None, stock=True))
        release = Release(settings, chosen, listed, credits, intro, bool(contents.local_trunk))
        found = _finish(assembly, contents, audits, evidence, licensing, release)
    files = sorted(assembly.hashes)
    size = sum((target / name).stat().st_size for name in files)
    use = _trial_command(Path(folder), settings, contents, trunk)
    return PackReport(Path(folder), size, files, found, use)


def _fork_findings(settings: ServeSettings) -> list[Finding]:
    needs, name = needs_of(settings), settings.model.name
    message = f"stock llama.cpp cannot run {name}, which has {stock.describe(needs)}"
    return [Finding("note", stock.NEEDS_FORK, name, message)] if needs else []


def _trial_command(
    folder: Path, settings: ServeSettings, contents: parts.Contents, trunk: Location | None
) -> str:
    if contents.platform:
        script = str(folder / contents.platform.launcher)
        return f'"{script}"' if contents.platform.is_windows else shlex.join(["sh", script])
    run = ["graft", "recipe", "run", str(folder / names.RECIPE)]
    if not contents.local_trunk:
        return shlex.join(run)
    run += ["--input", f"trunk={trunk or contents.local_trunk}"]
    make_trunk = ["graft", "strip", str(settings.model), contents.local_trunk]
    return " && ".join(map(shlex.join, [run] if trunk else [make_trunk, run]))


def _finish(
    assembly: Assembly,
    contents: parts.Contents,
    audits: Mapping[str, AuditReport],
    evidence: Mapping[Path, Result],
    licensing: Licensing,
    release: Release,
) -> Validation:
    """Add the results, the licences, validation.json and the card."""
    results: dict[str, Result] = {}

    def keep(stem: str, result: Result) -> str:
        results[name := free_name(names.RESULTS, stem, results)] = result
        return name

    is_alone = len(release.quants) == 1
    for quant, own in zip(release.quants, by_model(contents.models, "model"), strict=True):
        command = ["graft", "audit", own[0].name]
        counted = audit_result(audits[stem_of(own[0].name)], own, command=command)
        keep("audit" if is_alone else f"audit-{quant.name}", counted)
    for stem, result in contents.results.items():
        keep(stem, result)
    shown = {keep(path.stem, result): result for path, result in evidence.items()}
    findings = [finding for report in audits.values() for finding in report.findings]
    findings += [*contents.findings, *licensing.findings]
    findings += [
        Finding("warning", "failed-result", name, f"the check in {name} failed")
        for name, result in results.items()
        if result.passed is False
    ]
    findings = list(dict.fromkeys(findings))
    sound = Check("audit", True, "the headers are sound, and every scale and float is finite")
    version = 2 if len(release.listed) > 1 else 1
    is_windows = contents.platform and contents.platform.is_windows
    found = Validation(
        format="graft-bundle",
        format_version=BUNDLE_VERSION if is_windows else version,
        kind="full" if contents.platform else "thin",
        name=release.quants[0].name if is_alone else about.name_of(release.listed[0].model),
        created=counted.created,
        graft_version=__version__,
        models=contents.models,
        platform=contents.platform,
        checks=[sound, *contents.checks],
        findings=[Finding(**fields) for fields in public_values(jsonable(findings), set())],
        results=list(results),
    )
    blocks, charts = render(shown, level=3, images=names.RESULTS) if shown else ([], {})
    for name, content in {
        **{name: encode_json(result) for name, result in results.items()},
        **charts,
        **licensing.files,
        names.NOTICE: licensing.notice,
        names.VALIDATION: encode_json(found),
        names.CARD: model_card(found, release, blocks),
    }.items():
        assembly.add(name, content)
    return found


def _check_kind(
    settings: ServeSettings, thin: bool, trunk: Location | None, has_more: bool
) -> None:
    if not thin:
        if trunk is not None:
            raise InputError("--trunk applies only to a thin bundle", "Add --thin.")
        check_system()
        check_movable(settings)
    elif has_more:
        hint = "Give one model, and no --stock-copy; or leave out --thin."
        raise InputError("a thin bundle makes only one file", hint)
    elif settings.drafter or settings.mmproj or settings.lookup or settings.server_args:
        raise InputError(
            "a thin bundle holds only a head and a recipe",
            "Leave out --draft-model, --mmproj, --lookup and further arguments; or --thin.",
        )


def _completed(credits: Credits, settings: ServeSettings) -> Credits:
    for text in credits.licenses:
        if not read_text(text, "--license takes the licence's text.").strip():
            raise InputError(f"{text} is empty", "--license takes the licence's text.")
    for name in credits.base_models:
        if not about.REPOSITORY.fullmatch(name):
            raise InputError(f"{name!r} is not a Hub repository", "Write --base-model OWNER/REPO.")
    stated = open_model(settings.model).metadata.string("general.license")
    identifier = (credits.license_id or stated or "").strip().lower()
    for given in filter(None, [credits.license_id, credits.head_license_id]):
        if not _LICENSE_ID.fullmatch(given.strip().lower()):
            hint = "Write it as the Hub does: apache-2.0, mit, other."
            raise InputError(f"{given!r} is not a licence's identifier", hint)
    return replace(
        credits,
        license_id=identifier if _LICENSE_ID.fullmatch(identifier) else None,
        head_license_id=(credits.head_license_id or "").strip().lower() or None,
    )


def _check_folder(folder: Location, inputs: Sequence[Path], force: bool) -> None:
    """Even `force` replaces only a bundle that holds nothing of the user's own."""
    target, elsewhere = Path(folder).resolve(), "Name a new folder last."
    if is_address(folder) or not target.parent.is_dir():
        raise OutputError(f"there is no folder in which to make {folder}", elsewhere)
    if not target.exists():
        return
    if not target.is_dir():
        raise OutputError(f"{folder} is not a folder", elsewhere)
    if Path.cwd().is_relative_to(target):
        raise OutputError(f"{folder} is or holds the current folder", elsewhere)
    for path in inputs:
        if any(place.is_relative_to(target) for place in (path.resolve(), path.parent.resolve())):
            raise OutputError(f"{folder} holds the input {path.name}", elsewhere)
    if not any(target.iterdir()):
        return
    if not is_bundle(target):
        raise OutputError(f"{folder} is not empty, and is not a bundle", elsewhere)
    if not force:
        raise OutputError(f"{folder} already exists", "Add --force to replace it.")
    if others := unlisted(target):
        hint = "Move that away, or name a new folder."
        raise OutputError(f"{folder} holds {others[0]}, which is no part of the bundle", hint)
    if changed := edited(target):
        hint = "Move that away, or name a new folder. --intro FILE puts your own text in the card."
        raise OutputError(f"{changed[0]} in {folder} was edited, and would be lost", hint)


def _audited(weights: parts.Weights, load: bool, observer: Observer) -> dict[str, AuditReport]:
    """By the stem of each model's name. A fault stops the release. `load` stands in for a trial."""
    reports: dict[str, AuditReport] = {}
    for role, source in weights:
        if (stem := stem_of(source.name)) not in reports:
            progress = in_megabytes(observer, f"Auditing {source.name}")
            reports[stem] = audit_model(source.label, progress=progress)
            if load and role == "model":
                reports[stem] = with_loading(reports[stem], observer)
            if errors := [f.message for f in reports[stem].findings if f.severity == "error"]:
                hint = "`graft audit` lists every fault. No bundle was made."
                raise CheckFailed(f"{source.name} fails its audit: {errors[0]}", hint)
    return reports
