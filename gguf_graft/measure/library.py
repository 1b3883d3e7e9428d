"""Running llama-cpp-python on a build's libraries, in a child that may crash without us."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import gguf_graft
from gguf_graft.errors import ServerError
from gguf_graft.runtime import machine
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.diagnosis import diagnose
from gguf_graft.runtime.programs import child
from gguf_graft.runtime.settings import ServeSettings

# The current folder must not shadow the build's bindings, which PYTHONPATH names.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from gguf_graft.measure.worker import main; main(sys.argv[2])"
)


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


def run_job(
    settings: ServeSettings, build: Build, job: str, arguments: Mapping[str, object]
) -> Iterator[dict[str, Any]]:
    """The events of one of the jobs in `worker`, as they happen."""
    if not any(build.bin_dir.glob("*llama.*")):
        raise ServerError(
            f"{build.bin_dir} has no shared libllama for the bindings to load",
            "Use a build from `graft build-fork`.",
        )
    given = settings.given("-t", "--threads") or os.environ.get("LLAMA_ARG_THREADS", "")
    cores = min(machine.usable_cores(), psutil.cpu_count(logical=False) or 1)
    layers = settings.given("-ngl", "--gpu-layers", "--n-gpu-layers") or ""
    engine = {
        "model": str(settings.model),
        "key_type": settings.given("-ctk", "--cache-type-k") or settings.serving.cache_type,
        "value_type": settings.given("-ctv", "--cache-type-v") or settings.serving.cache_type,
        "threads": int(given) if given.isdecimal() and int(given) else cores,
        "gpu_layers": int(layers) if layers.isdecimal() else -1,
    }
    env = build.environment(invariant=settings.invariant)
    with tempfile.TemporaryDirectory() as scratch:
        request, log = Path(scratch, "job.json"), Path(scratch, "log")
        request.write_text(json.dumps({"job": job, "engine": engine, "arguments": arguments}))
        root = Path(gguf_graft.__file__).parent.parent
        command = [sys.executable, "-c", _START, str(root), str(request)]
        with (
            log.open("wb") as errors,
            child(command, env=env, stdout=subprocess.PIPE, stderr=errors) as process,
        ):
            yield from map(json.loads, process.stdout or ())
            code = process.wait()
        if code != 0:
            text = log.read_text(errors="replace")
            if "No module named 'llama_cpp'" in text or "undefined symbol" in text:
                raise ServerError(
                    f"{build.bin_dir} has no llama-cpp-python that matches its libraries",
                    "Use a build of the pinned source, from `graft build-fork`.",
                )
            raise diagnose("llama-cpp-python", text, code)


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
    [margin] = run_job(settings, build, "margin", arguments)
    return Margin(**margin)
