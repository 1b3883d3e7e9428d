"""The model card. Its figures come from the results, and its facts from the files themselves."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelCardData

from gguf_graft.bundle import about
from gguf_graft.bundle import validation as names
from gguf_graft.bundle.listing import Listed, files_section, runners_section
from gguf_graft.bundle.quants import Quant
from gguf_graft.bundle.validation import Platform, Validation
from gguf_graft.engine.backends import backend_of
from gguf_graft.engine.backends.cpu import Target
from gguf_graft.results.markdown import code, escaped, fenced, link, number, table
from gguf_graft.results.speedups import times
from gguf_graft.serving.settings import DEFAULT_PORT, LOOPBACK, ServeSettings
from gguf_graft.storage.checksums import SUMS
from gguf_graft.surgery.stock import describe

_ROLES = {
    "draft": "the drafter",
    "mmproj": "the image projector",
    "head": "the draft head",
    "trunk": "the trunk, which is not in this folder",
}


@dataclass(frozen=True)
class Credits:
    """What only the publisher knows."""

    license_id: str | None = None
    """As the Hub spells it. By default, the model's `general.license`."""
    licenses: Sequence[Path] = ()
    base_models: Sequence[str] = ()
    intro: Path | None = None
    """Markdown to open the card with."""
    head_license_id: str | None = None
    """Of the model that the head was taken from."""


@dataclass(frozen=True)
class Release:
    """What the card is about, beyond validation.json."""

    settings: ServeSettings
    quants: Sequence[Quant]
    listed: Sequence[Listed]
    """The quants, then any copies for stock llama.cpp."""
    credits: Credits
    intro: str
    is_trunk_local: bool


def model_card(found: Validation, release: Release, results: Sequence[str]) -> bytes:
    credits, listed = release.credits, release.listed
    model = listed[0].model
    data = ModelCardData(
        license=credits.license_id,
        base_model=list(credits.base_models) or None,
        language=about.languages(model) or None,
        pipeline_tag="text-generation",
        tags=["gguf", "llama.cpp", *["speculative-decoding"] * release.settings.has_head],
    )
    blocks = [
        f"---\n{data.to_yaml()}\n---",
        f"# {escaped(about.name_of(model))}",
        *([release.intro.strip()] if release.intro.strip() else []),
        *_opening(found, release),
        *files_section(listed, are_here=bool(found.platform)),
        *_companions(found),
        *runners_section(listed),
        *(_running(found.platform, release) if found.platform else _rebuilding(found, release)),
        *_drafting(release, is_thin=not found.platform),
        *about.model_section([e.model for e in listed[: len(release.quants)]], credits.base_models),
        "## Results",
        "Each row links to the file that has its raw samples, its flags and the model's hash. "
        "Speeds are those of the build and hardware that it names, and yours will differ."
        if results
        else "Neither speed nor quality was measured for this release.",
        *results,
        *_licences(release),
        *_checks(found),
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _opening(found: Validation, release: Release) -> Iterator[str]:
    model, count = release.listed[0].model, len(release.quants)
    quants, copies = release.listed[:count], release.listed[count:]
    yield (
        f"This is {escaped(about.name_of(model))}, a language model of {about.parameters(model)} "
        f"parameters, as {f'{count} GGUF quants' if count > 1 else 'a GGUF file'}"
        + ", with a draft head for speculative decoding" * release.settings.has_head
        + ("." if found.platform else ". Only the head is here, with a recipe that makes the file.")
        + f" {escaped(model.metadata.string('general.description') or '')}"
    ).strip()
    blocked = [each for each in quants if each.obstacles]
    if blocked:
        which = ", ".join(escaped(each.name) for each in blocked)
        if len(blocked) == count > 1:
            which = "the files without `-stock` in their names" if copies else "these files"
        reasons = describe(list(dict.fromkeys(n for each in blocked for n in each.obstacles)))
        server = "the server in this folder" if found.platform else "`graft serve`"
        yield (
            f"**Ollama, LM Studio and stock llama.cpp cannot load {which}.** It takes a patched "
            f"llama.cpp to read {escaped(reasons)}. Use {server}."
        )
    if copies:
        lost = release.settings.has_head and not all(each.settings.has_head for each in copies)
        yield (
            "For other programs, take a file with `-stock` in its name. It has the same weights"
            + (", without the head." if lost else ".")
        )


def _companions(found: Validation) -> Iterator[str]:
    if files := found.files(*_ROLES):
        yield table(
            ["File", "What it is", "Bytes", "sha256"],
            ([escaped(f.name), _ROLES[f.role], number(f.size), code(f.sha256)] for f in files),
        )


def _running(platform: Platform, release: Release) -> Iterator[str]:
    first, *others = release.quants
    choice = f"QUANT={shlex.quote(first.name)} " * bool(others)
    yield "## Run it"
    yield "Download this folder, with the GGUF file that you want, and in it:"
    if platform.is_windows:
        yield fenced(f".\\{platform.launcher}", "bat")
    else:
        yield fenced(f"sha256sum -c --ignore-missing {SUMS}\n{choice}sh {names.LAUNCHER}", "sh")
    if others:
        choices = ", ".join(code(quant.name) for quant in release.quants)
        yield f"`QUANT` is one of {choices}. Without it, the first that you have is served."
    yield (
        f"That serves OpenAI's API at `http://{LOOPBACK}:{DEFAULT_PORT}/v1`, with a context of "
        f"{release.settings.serving.ctx:,} tokens. `PORT` and `CONTEXT` change those, and further "
        "flags go to llama-server. To let other machines in, set `LLAMA_API_KEY` and add "
        "`--host 0.0.0.0`."
    )
    processor = f"{platform.machine}{' with AVX2' * (platform.machine == 'x86_64')}"
    flags, cards = tuple(platform.build.cmake_flags), tuple(platform.cuda_architectures)
    target = Target(flags, cards, platform.cuda_release)
    card = backend_of(target).requirement(target)
    system = f"Linux on {processor}, and glibc {platform.glibc} or newer"
    yield (
        f"It needs {'Windows 10 or later on x86-64' if platform.is_windows else system}. {card} "
        f"The server is llama.cpp; {link(names.SOURCE, names.SOURCE)} has its revision, flags and "
        "any patches."
    )


def _rebuilding(found: Validation, release: Release) -> Iterator[str]:
    [model], [trunk] = found.files("model"), found.files("trunk")
    yield "## Make the model"
    yield (
        f"This folder holds only the draft head. {link(names.RECIPE, names.RECIPE)} grafts it onto "
        f"{escaped(trunk.name)}, and checks every hash. To use your own copy of that file, add "
        "`--input trunk=PATH`. With graft installed:"
    )
    serve = ["graft", "serve", f"model/{model.name}", "--recipe", names.RECIPE]
    run = ["graft", "recipe", "run", names.RECIPE, "model"]
    run += ["--input", f"trunk={trunk.name}"] * release.is_trunk_local
    yield fenced(f"{shlex.join(run)}\n{shlex.join(serve)}", "sh")


def _drafting(release: Release, is_thin: bool) -> Iterator[str]:
    if not release.settings.drafts:
        return
    lines = []
    for quant in release.quants:
        which = f" for {code(quant.name)}" * (len(release.quants) > 1)
        why = f"it measured {times(quant.speedup)} the plain speed" if quant.speedup else None
        state = "**off**" if quant.is_slower else "on"
        lines.append(f"- Drafting is {state}{which}: {why or 'its speed was not measured'}.")
    yield "\n".join(lines)
    switch = "`--draft N`" if is_thin else "`DRAFTING=on` or `DRAFTING=off`"
    yield f"What drafting gains depends on the machine and the text. To choose, give {switch}."


def _licences(release: Release) -> Iterator[str]:
    credits, model = release.credits, release.listed[0].model

    def terms(identifier: str | None) -> str:
        return code(identifier) if identifier else "not stated"

    parents = ", ".join(map(about.hub_link, credits.base_models))
    rows = [["The model" + f", from {parents}" * bool(parents), terms(credits.license_id)]]
    if about.has_donor(model):
        rows.append(["The model that the head was taken from", terms(credits.head_license_id)])
    elif release.settings.has_head:
        rows.append(["The draft head", terms(credits.head_license_id or credits.license_id)])
    yield from ("## Licences", table(["Part", "Licence"], rows))
    yield f"{link(names.NOTICE, names.NOTICE)} says which licence covers which file."


def _checks(found: Validation) -> Iterator[str]:
    yield "## Checks"
    yield (
        f"`graft audit .` verifies the whole folder. {link(names.VALIDATION, names.VALIDATION)} "
        "records what was checked when it was made:"
    )
    yield table(
        ["Check", "Outcome", "Detail"],
        (
            [c.name, "passed" if c.passed else "**not run**", escaped(c.detail)]
            for c in found.checks
        ),
    )
    if warnings := [finding for finding in found.findings if finding.severity == "warning"]:
        yield "\n".join(f"- **Warning:** {escaped(finding.message)}" for finding in warnings)
