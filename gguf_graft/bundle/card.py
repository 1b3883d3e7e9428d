"""The model card. Its figures come from the result files, and its requirements from validation."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelCardData

from gguf_graft.bundle import validation as names
from gguf_graft.bundle.validation import Platform, Validation
from gguf_graft.engine.backends import backend_of
from gguf_graft.engine.backends.cpu import Target
from gguf_graft.results.markdown import code, escaped, link, number, table
from gguf_graft.serving.settings import DEFAULT_PORT, LOOPBACK
from gguf_graft.storage.checksums import SUMS
from gguf_graft.surgery.stock import NEEDS_FORK

_ROLES = {
    "model": "the model",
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


def model_card(
    found: Validation,
    credits: Credits,
    intro: str,
    results: Sequence[str],
    is_trunk_local: bool = False,
) -> bytes:
    data = ModelCardData(
        license=credits.license_id,
        base_model=list(credits.base_models) or None,
        pipeline_tag="text-generation",
        tags=["gguf", "llama.cpp"],
    )
    blocks = [
        f"---\n{data.to_yaml()}\n---",
        f"# {escaped(found.name)}",
        *([intro.strip()] if intro.strip() else []),
        *(_running(found.platform) if found.platform else _rebuilding(found, is_trunk_local)),
        *_fork(found),
        *_files(found),
        "## Results",
        f"Each figure comes from the file in {link(names.RESULTS, names.RESULTS)} that its column "
        "links to, which also holds the raw samples, the flags and the model's hash. Speeds are "
        "those of the build and hardware that it names, and that build may have been tuned to its "
        "processor.",
        *results,
        "## Licences",
        f"{link(names.NOTICE, names.NOTICE)} says which licence covers which file.",
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _running(platform: Platform) -> Iterator[str]:
    yield "## Run it"
    yield f"```sh\nsha256sum -c {SUMS}\nsh {names.LAUNCHER}\n```"
    yield (
        f"That serves OpenAI's API at `http://{LOOPBACK}:{DEFAULT_PORT}/v1`. `PORT` and `CONTEXT` "
        "change the port and the context, `DRAFTING=off` turns any drafting off, and further flags "
        "go to llama-server. To let other machines in, set `LLAMA_API_KEY` and add "
        "`--host 0.0.0.0`."
    )
    processor = f"{platform.machine}{' with AVX2' * (platform.machine == 'x86_64')}"
    flags, cards = tuple(platform.build.cmake_flags), tuple(platform.cuda_architectures)
    target = Target(flags, cards, platform.cuda_release)
    card = backend_of(target).requirement(target)
    yield (
        f"It needs Linux on {processor}, and glibc {platform.glibc} or newer. {card} "
        f"The server is llama.cpp; {link(names.SOURCE, names.SOURCE)} has its revision, flags and "
        "any patches."
    )


def _rebuilding(found: Validation, is_trunk_local: bool) -> Iterator[str]:
    [model], [trunk] = found.files("model"), found.files("trunk")
    yield "## Make the model"
    yield (
        f"This folder holds only the draft head. {link(names.RECIPE, names.RECIPE)} grafts it onto "
        f"{escaped(trunk.name)}, and checks every hash. To use your own copy of that file, add "
        "`--input trunk=PATH`. With graft installed:"
    )
    serve = ["graft", "serve", f"model/{model.name}", "--recipe", names.RECIPE]
    run = ["graft", "recipe", "run", names.RECIPE, "model"]
    run += ["--input", f"trunk={trunk.name}"] * is_trunk_local
    yield f"```sh\n{shlex.join(run)}\n{shlex.join(serve)}\n```"


def _fork(found: Validation) -> Iterator[str]:
    server = "the server in this folder" if found.platform else "`graft serve`, which builds one"
    for finding in found.findings:
        if finding.code == NEEDS_FORK:
            yield f"**It needs a patched llama.cpp:** {escaped(finding.message)}. Use {server}."


def _files(found: Validation) -> Iterator[str]:
    roles = _ROLES | ({"model": "what the recipe makes"} if found.kind == "thin" else {})
    yield "## Files"
    yield table(
        ["File", "What it is", "Bytes", "sha256"],
        ([escaped(f.name), roles[f.role], number(f.size), code(f.sha256)] for f in found.models),
    )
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
