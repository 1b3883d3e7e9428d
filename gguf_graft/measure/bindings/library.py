"""Running llama-cpp-python on a build's libraries, in a child that may crash without us."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from gguf_graft.engine.builds import Build
from gguf_graft.engine.diagnosis import diagnose
from gguf_graft.errors import ServerError
from gguf_graft.host import machine
from gguf_graft.host.jobs import Events, run_in_child
from gguf_graft.serving.settings import ServeSettings

CHILD = "gguf_graft.measure.bindings.child"


@dataclass(frozen=True)
class Margin:
    """Two candidates for the next token, as plain decoding scores them."""

    context: str
    plain_text: str
    other_text: str
    logits: float
    """The plain token's logit less the other's."""
    plain_probability: float
    other_probability: float


def require_library(build: Build) -> None:
    if not any(build.bin_dir.glob("*llama.*")):
        raise ServerError(
            f"{build.bin_dir} has no shared libllama for the bindings to load",
            "Use a build from `graft build-fork`.",
        )


def library_failure(build: Build, log: str, code: int) -> ServerError:
    """Why a child that used the build's bindings died."""
    if "No module named 'llama_cpp'" in log or "undefined symbol" in log:
        return ServerError(
            f"{build.bin_dir} has no llama-cpp-python that matches its libraries",
            "Use a build of the pinned source, from `graft build-fork`.",
        )
    return diagnose("llama-cpp-python", log, code)


def run_job(
    settings: ServeSettings, build: Build, job: str, arguments: Mapping[str, object]
) -> Events:
    """The events of `job`, a `module:function` that takes the loaded engine and `arguments`."""
    require_library(build)
    engine = {
        "model": str(settings.model),
        "key_type": settings.cache_types[0],
        "value_type": settings.cache_types[1],
        "threads": settings.threads or machine.physical_cores(),
        "gpu_layers": -1 if settings.gpu_layers is None else settings.gpu_layers,
    }
    yield from run_in_child(
        CHILD,
        {"job": job, "engine": engine, "arguments": arguments},
        build.environment(invariant=settings.invariant),
        partial(library_failure, build),
    )


def replay_margin(
    settings: ServeSettings,
    build: Build,
    prompt: list[int],
    shared: list[int],
    plain_token: int | None,
    other_token: int | None,
) -> Margin:
    """Decode `prompt`, then the `shared` tokens one by one, and score both next tokens."""
    if plain_token is None or other_token is None:
        raise ServerError("one reply simply ends there")
    arguments = {"prompt": prompt, "shared": shared, "plain": plain_token, "other": other_token}
    [margin] = run_job(settings, build, f"{CHILD}:margin", arguments)
    return Margin(**margin)
