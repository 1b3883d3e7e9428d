"""Make a bundle: audit the weights, gather the parts, try them, and only then name the folder."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gguf_graft import __version__
from gguf_graft.auditing.report import AuditReport, audit_model
from gguf_graft.bundle import contents as parts
from gguf_graft.bundle import validation as names
from gguf_graft.bundle.audit import audit_result
from gguf_graft.bundle.card import Credits, model_card
from gguf_graft.bundle.launcher import check_movable
from gguf_graft.bundle.licensing import Licensing
from gguf_graft.bundle.loading import with_loading
from gguf_graft.bundle.validation import BUNDLE_VERSION, Check, Validation
from gguf_graft.bundle.verify import edited, is_bundle, unlisted
from gguf_graft.engine.builds import Build
from gguf_graft.engine.fork import choose_build
from gguf_graft.engine.portable import portable_runtime, require_linux
from gguf_graft.errors import CheckFailed, InputError, OutputError
from gguf_graft.findings import Finding
from gguf_graft.format.plain import jsonable
from gguf_graft.progress import SILENT, Observer, in_megabytes
from gguf_graft.results.files import Result
from gguf_graft.results.privacy import public_values
from gguf_graft.results.report import read_results, render
from gguf_graft.results.subject import ModelFile, model_files
from gguf_graft.serving.needs import check_build, needs_of
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.serving.tunings import untuned
from gguf_graft.storage import Location, open_model
from gguf_graft.storage.assembly import Assembly, assembling
from gguf_graft.storage.documents import encode_json, read_text
from gguf_graft.storage.source import is_address
from gguf_graft.storage.writer import check_space
from gguf_graft.surgery import stock

_LICENSE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")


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
    `results` are files, or folders of them, for the card. A `thin` bundle has only the head, and a
    recipe that takes the trunk from `trunk`. Without a `trial`, serve.sh is not run.
    """
    target, weights = Path(folder).resolve(), parts.weights_of(settings)
    _check_kind(settings, thin, trunk)
    credits = _completed(credits or Credits(), settings)
    intro = read_text(credits.intro, "--intro takes a Markdown file.") if credits.intro else ""
    evidence = read_results(results)
    inputs = [Path(source.label) for _, source in weights]
    inputs += [*evidence, *credits.licenses, *filter(None, [credits.intro])]
    check_folder = partial(_check_folder, folder, inputs, force)
    check_folder()
    _check_evidence(evidence, settings, observer)
    audits = _audited(weights, thin or not trial, observer)

    licensing = Licensing()
    licensing.add_model(credits.license_id, credits.licenses)
    with assembling(target, check_folder) as assembly:
        if thin:
            contents = parts.add_head(assembly, settings, trunk, observer)
        else:
            check_space(target.parent, size := sum(source.size for _, source in weights))
            made = build() if callable(build) else build or choose_build(observer=observer)
            check_build(settings := untuned(settings, made), made)
            runtime = portable_runtime(made, observer)
            check_space(target.parent, size + sum(f.stat().st_size for f in runtime.files.values()))
            licensing.add_runtime(runtime)
            contents = parts.add_server(assembly, settings, weights, runtime, observer)
            if trial:
                parts.add_trial(assembly, settings, runtime, contents, observer)
            else:
                contents.checks.append(Check("serves", None, "the trial was turned off"))
        if needs := needs_of(settings):
            message = f"stock llama.cpp cannot run this model, which has {stock.describe(needs)}"
            contents.findings.append(
                Finding("note", stock.NEEDS_FORK, settings.model.name, message)
            )
        found = _finish(assembly, contents, audits, evidence, licensing, credits, intro)
    files = sorted(assembly.hashes)
    size = sum((target / name).stat().st_size for name in files)
    use = _trial_command(Path(folder), settings, contents, trunk)
    return PackReport(Path(folder), size, files, found, use)


def _trial_command(
    folder: Path, settings: ServeSettings, contents: parts.Contents, trunk: Location | None
) -> str:
    if contents.platform:
        return shlex.join(["sh", str(folder / names.LAUNCHER)])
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
    credits: Credits,
    intro: str,
) -> Validation:
    """Add the results, the licences, validation.json and the card."""
    own = [file for file in contents.models if file.role == "model"]
    counted = audit_result(audits["model"], own, command=["graft", "audit", own[0].name])
    everything = [("audit", counted), *contents.results.items()]
    everything += [(path.stem, result) for path, result in evidence.items()]
    results: dict[str, Result] = {}
    for stem, result in everything:
        name = names.RESULTS + re.sub(r"[^\w.-]|^\.", "_", stem)
        while f"{name}.json".casefold() in map(str.casefold, results):
            name += "_"
        results[f"{name}.json"] = result
    findings = [finding for report in audits.values() for finding in report.findings]
    findings += [*contents.findings, *licensing.findings]
    findings += [
        Finding("warning", "failed-result", name, f"the check in {name} failed")
        for name, result in results.items()
        if result.passed is False
    ]
    sound = Check("audit", True, "the headers are sound, and every scale and float is finite")
    found = Validation(
        format="graft-bundle",
        format_version=BUNDLE_VERSION,
        kind="full" if contents.platform else "thin",
        name=re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", own[0].name),
        created=counted.created,
        graft_version=__version__,
        models=contents.models,
        platform=contents.platform,
        checks=[sound, *contents.checks],
        findings=[Finding(**fields) for fields in public_values(jsonable(findings), set())],
        results=list(results),
    )
    blocks, charts = render(results, level=3, images=names.RESULTS)
    for name, content in {
        **{name: encode_json(result) for name, result in results.items()},
        **charts,
        **licensing.files,
        names.NOTICE: licensing.notice,
        names.VALIDATION: encode_json(found),
        names.CARD: model_card(found, credits, intro, blocks, bool(contents.local_trunk)),
    }.items():
        assembly.add(name, content)
    return found


def _check_kind(settings: ServeSettings, thin: bool, trunk: Location | None) -> None:
    if not thin:
        if trunk is not None:
            raise InputError("--trunk applies only to a thin bundle", "Add --thin.")
        require_linux()
        check_movable(settings)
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
        if not _REPOSITORY.fullmatch(name):
            raise InputError(f"{name!r} is not a Hub repository", "Write --base-model OWNER/REPO.")
    stated = open_model(settings.model).metadata.string("general.license")
    identifier = (credits.license_id or stated or "").strip().lower()
    if credits.license_id and not _LICENSE_ID.fullmatch(identifier):
        hint = "Write it as the Hub does: apache-2.0, mit, other."
        raise InputError(f"{credits.license_id!r} is not a licence's identifier", hint)
    return replace(credits, license_id=identifier if _LICENSE_ID.fullmatch(identifier) else None)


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


def _check_evidence(
    evidence: Mapping[Path, Result], settings: ServeSettings, observer: Observer
) -> None:
    files: list[ModelFile] = model_files(settings.model, "model", observer) if evidence else []
    for path, result in evidence.items():
        if not result.is_of(files):
            raise InputError(
                f"{path} was not measured on {settings.model.name}: the model's hash is not in it",
                "A card shows only results of its own model. Measure again, or leave it out.",
            )


def _audited(weights: parts.Weights, load: bool, observer: Observer) -> dict[str, AuditReport]:
    """By role. A fault stops the release. `load` stands in for a trial."""
    reports: dict[str, AuditReport] = {}
    for role, source in weights:
        if role not in reports:
            progress = in_megabytes(observer, f"Auditing {source.name}")
            reports[role] = audit_model(source.label, progress=progress)
            if load and role == "model":
                reports[role] = with_loading(reports[role], observer)
            if errors := [f.message for f in reports[role].findings if f.severity == "error"]:
                hint = "`graft audit` lists every fault. No bundle was made."
                raise CheckFailed(f"{source.name} fails its audit: {errors[0]}", hint)
    return reports
