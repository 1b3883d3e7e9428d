"""What the two kinds of bundle hold: weights and a server, or a head and a recipe."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gguf_graft import assets
from gguf_graft.bundle import validation as names
from gguf_graft.bundle.batch import batch_launcher
from gguf_graft.bundle.launcher import launcher
from gguf_graft.bundle.quants import Quant
from gguf_graft.bundle.trial import judge, launch_command, try_bundle
from gguf_graft.bundle.validation import Check, Platform, by_model
from gguf_graft.engine.backends.cpu import CPU
from gguf_graft.engine.builds import MANIFEST_VERSION, SERVER, Build
from gguf_graft.engine.portable import Runtime
from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.host import cache
from gguf_graft.progress import Observer, in_megabytes
from gguf_graft.recipe import catalog, schema
from gguf_graft.results.files import Result, result_of
from gguf_graft.results.privacy import public_words
from gguf_graft.results.subject import BuildRecord, ModelFile, Subject
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import Location, open_model
from gguf_graft.storage.assembly import Assembly
from gguf_graft.storage.documents import encode_json
from gguf_graft.storage.locations import open_source
from gguf_graft.storage.source import Source, is_address
from gguf_graft.surgery.thin import Parts, take_apart

Weights = list[tuple[str, Source]]
"""Each file with its role."""


@dataclass
class Contents:
    models: list[ModelFile]
    checks: list[Check]
    platform: Platform | None = None
    findings: list[Finding] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    local_trunk: str | None = None
    """The file that a thin bundle's users must bring, if its recipe has no address for it."""


def add_server(
    assembly: Assembly,
    settings: ServeSettings,
    quants: Sequence[Quant],
    weights: Weights,
    runtime: Runtime,
    observer: Observer,
) -> Contents:
    models = []
    for role, source in weights:
        progress = in_megabytes(observer, f"Copying {source.name}")
        digest = assembly.add(source.name, Path(source.label), progress=progress)
        models.append(ModelFile(role, source.name, source.size, digest))
    for name, path in runtime.files.items():
        assembly.add(names.PROGRAMS + name, path, executable=name == SERVER)

    made = replace(runtime.manifest, flags=public_words(runtime.manifest.flags))
    manifest = {"format_version": MANIFEST_VERSION, **vars(made)}
    assembly.add(f"{names.SOURCE}build.json", encode_json(manifest))
    assembly.add(f"{names.SOURCE}upstream.toml", assets.PATCHES / "upstream.toml")
    for patch in runtime.series:
        assembly.add(f"{names.SOURCE}patches/{patch.name}", patch.content)
    needs = Platform(
        _record(runtime),
        platform.machine(),
        ".".join(map(str, runtime.glibc)),
        made.cuda_release,
        made.cuda_architectures,
        runtime.driver,
        runtime.system,
    )
    write = batch_launcher if needs.is_windows else launcher
    assembly.add(needs.launcher, write(settings, quants), executable=True)
    if needs.is_windows:
        return Contents(models, [Check("libraries", None, "they are the engine wheel's")], needs)
    driver = " and the GPU driver" if made.backend is not CPU else ""
    detail = f"{names.PROGRAMS} lacks only the C library{driver}"
    return Contents(models, [Check("libraries", True, detail)], needs)


def _record(runtime: Runtime) -> BuildRecord:
    made = runtime.manifest
    flags = public_words(made.flags)
    return BuildRecord(f"{made.label}, portable", made.source, made.patches, flags)


def add_trial(
    assembly: Assembly,
    settings: ServeSettings,
    quants: Sequence[Quant],
    runtime: Runtime,
    contents: Contents,
    observer: Observer,
) -> None:
    """A check is listed only if it held for every quant."""
    own, passed = Build(assembly.folder / names.PROGRAMS / SERVER, runtime.manifest), []
    for quant, files in zip(quants, by_model(contents.models, "model"), strict=True):
        tried = quant.within(settings)
        report = try_bundle(assembly.folder, tried, quant.name, observer)
        checks, findings = judge(report, tried, patched=bool(runtime.series))
        files += [file for file in contents.models if file.role in ("draft", "mmproj")]
        subject = Subject.of(tried.with_ctx(report.context), own, observer, models=files)
        subject = replace(subject, build=_record(runtime))
        has_card = subject.hardware and subject.hardware.devices
        if runtime.manifest.backend is not CPU and not has_card:
            checks.append(Check("serves on a GPU", None, "the trial ran on the CPU"))
        passed.append(checks)
        contents.findings += findings
        name = "trial" + f"-{quant.name}" * (len(quants) > 1)
        contents.results[name] = result_of("trial", report, subject, command=launch_command(Path()))
    contents.checks += [check for check in passed[0] if all(check in each for each in passed)]


def add_head(
    assembly: Assembly, settings: ServeSettings, trunk: Location | None, observer: Observer
) -> Contents:
    model = open_model(settings.model)
    parts = take_apart(model, assembly.scratch, in_megabytes(observer, "Taking the model apart"))
    name = settings.model.name
    stem = name.removesuffix(".gguf")
    head, size = f"{stem}.head.gguf", parts.head.stat().st_size
    digest = assembly.add(head, parts.head)
    location, origin = _locate_trunk(trunk, parts, stem)
    steps, expected = _steps(parts, name, model.size)
    recipe = schema.Recipe(
        schema.RECIPE_VERSION,
        stem,
        inputs={
            "trunk": schema.RecipeInput(parts.trunk_size, parts.trunk_sha256, location),
            "head": schema.RecipeInput(size, digest, head),
        },
        steps=steps,
        expected=expected,
        serve=settings.serving,
    )
    assembly.add(names.RECIPE, catalog.encode_recipe(recipe))
    models = [
        ModelFile("head", head, size, digest),
        ModelFile("trunk", location.rpartition("/")[2], parts.trunk_size, parts.trunk_sha256),
        ModelFile("model", name, model.size, parts.model_sha256),
    ]
    how = "merging the head into the trunk" + ", and editing its keys," * ("edited" in steps)
    rebuilds = Check("rebuilds", True, f"{how} gives the model's hash")
    local_trunk = None if is_address(location) else location
    contents = Contents(models, [rebuilds, origin], local_trunk=local_trunk)
    if not is_address(location):
        message = "the recipe has no address for the trunk, so users must bring their own copy"
        contents.findings.append(Finding("warning", "no-trunk-address", location, message))
    return contents


def _steps(
    parts: Parts, name: str, size: int
) -> tuple[dict[str, schema.Step], dict[str, schema.Fingerprint]]:
    is_edited = bool(parts.values or parts.delete)
    output = f"unedited-{name}" if is_edited else name
    merge = schema.Merge("merge", "trunk", "head", output, reference_layout=parts.reference_layout)
    if parts.graft_format > 1:
        merge = schema.FormatMerge(**vars(merge), graft_format=2)
    steps: dict[str, schema.Step] = {
        "merged": merge,
        "verify": schema.Verify("verify", "merged", "trunk"),
    }
    expected = {"merged": schema.Fingerprint(parts.merged_size, parts.merged_sha256)}
    if is_edited:
        steps["edited"] = schema.Edit("edit", "merged", name, parts.values, parts.delete)
        expected["edited"] = schema.Fingerprint(size, parts.model_sha256)
    return steps, expected


def _locate_trunk(given: Location | None, parts: Parts, stem: str) -> tuple[str, Check]:
    """The recipe's location for the trunk, and how far it is known to hold the right file."""
    if given is None:
        for recipe in map(catalog.load_recipe, catalog.shipped_recipes()):
            for known in recipe.inputs.values():
                if known.sha256 == parts.trunk_sha256:
                    place = known.location
                    place = place if is_address(place) else Path(place).name
                    return place, Check("trunk", None, f"its name is from the recipe {recipe.name}")
        return f"{stem}.trunk.gguf", Check("trunk", None, "no trunk was named")
    source = open_source(given)
    remote = is_address(given)
    found = cache.sha256_of(source.path) if source.path else source.stated_sha256
    if source.size != parts.trunk_size or found not in (None, parts.trunk_sha256):
        raise InputError(
            f"{source.label} is not the trunk of this model",
            f"That has {parts.trunk_size:,} bytes and sha256 {parts.trunk_sha256}.",
        )
    place = source.permalink or public_words([str(given)])[0] if remote else source.name
    if not found:
        return place, Check("trunk", None, "its size is right, but its server states no hash")
    how = "has" if source.path else "is stated by its server to have"
    return place, Check("trunk", True, f"the named trunk {how} the right hash")


def weights_of(settings: ServeSettings, models: Sequence[Path]) -> Weights:
    """They keep their names, so those must be fit for SHA256SUMS, a recipe and one folder."""
    drafter = settings.drafter.location if settings.drafter else None
    given = [
        *(("model", model) for model in models),
        ("draft", drafter),
        ("mmproj", settings.mmproj),
    ]
    weights = [
        (role, source) for role, place in given if place for source in open_model(place).sources
    ]
    taken = [source.name.casefold() for _, source in weights]
    for _, source in weights:
        if not re.fullmatch(r"\w[\w .+-]{0,130}\.gguf", source.name):
            hint = "Name it with letters, digits, spaces and ._+- only, ending in .gguf."
            raise InputError(f"{source.name} is not a name for a published file", hint)
        if taken.count(source.name.casefold()) > 1:
            raise InputError(f"two of the files are called {source.name}", "Rename one of them.")
    return weights
