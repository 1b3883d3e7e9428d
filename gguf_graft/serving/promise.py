"""The arguments with which a reply may depend on more than its request."""

import os

from gguf_graft.engine.backends import backend_named
from gguf_graft.engine.backends.vulkan import VULKAN
from gguf_graft.engine.builds import Build
from gguf_graft.format.architectures import known_of
from gguf_graft.serving.arguments import config_files
from gguf_graft.serving.settings import MAX_INVARIANT_DRAFT, ServeSettings

# For each of llama-server's lookup drafters, the option that limits its drafts, and its default.
_LOOKUPS = {
    "ngram-mod": ("--spec-ngram-mod-n-max", 64),
    "ngram-simple": ("--spec-ngram-simple-size-m", 48),
    "ngram-map-k": ("--spec-ngram-map-k-size-m", 48),
    "ngram-map-k4v": ("--spec-ngram-map-k4v-size-m", 48),
}
_CACHED = "what was cached"
_DRAFTS = "the drafts"
_BESIDE = "the requests that are served beside it"
_CONFIGURED = (
    "llama-server also takes options from {}. graft does not check whether they keep replies "
    "exact, or count the memory that they need"
)
_ON_VULKAN = (
    "On Vulkan, drafts and cached prompts changed no reply on one NVIDIA card, but that is "
    "unproven on others. `graft identity` checks yours"
)


def keeps_apart(build: Build | None) -> bool:
    """Whether slots that share a context cannot change each other's bits. None is today's fork."""
    return build is None or (build.has("src/llama-kv-pool.cpp") and build.is_invariant)


def voided_by(settings: ServeSettings, build: Build | None = None) -> list[str]:
    """A line for each. `serve_settings` has already spoken of a long `--draft` or `--lookup`."""
    own = settings.own
    slots = own.value("--parallel") or "1"
    are_apart = slots == "1" or (settings.shares and keeps_apart(build))
    is_other = build and build.manifest and not build.is_invariant
    is_vulkan = is_other and build and build.is_fork and backend_named(build.devices()[0]) is VULKAN
    is_other = is_other and not is_vulkan
    causes = [
        (not settings.invariant, "--no-invariant", f"{_DRAFTS} and on {_CACHED}"),
        (settings.invariant and is_other, "this build", f"{_DRAFTS} and on {_CACHED}"),
        (not are_apart, f"--parallel {slots}", _BESIDE),
        (known_of(settings.architecture).resumes_wrongly, settings.architecture, _CACHED),
        (own.reuses_chunks, "--cache-reuse", _CACHED),
        (os.environ.get("LLAMA_NO_PROMPT_GRID") == "1", "LLAMA_NO_PROMPT_GRID=1", _CACHED),
        (own.switch("--context-shift"), "--context-shift", "the context's size, once that is full"),
        (settings.drafts and own.flash_attention is False, "--flash-attn off", _DRAFTS),
        (
            own.value("--spec-draft-sampling") == "probabilistic",
            "--spec-draft-sampling probabilistic",
            _DRAFTS,
        ),
        (own.switch("--backend-sampling"), "--backend-sampling", f"{_DRAFTS} and on {_BESIDE}"),
        (own.simulates, "simulated acceptance", _DRAFTS),
        *((True, f"{option} above {MAX_INVARIANT_DRAFT}", _DRAFTS) for option in _long(settings)),
    ]
    lines = [f"With {how}, a reply may depend on {what}" for holds, how, what in causes if holds]
    lines += [_CONFIGURED.format(file) for file in config_files()]
    return lines + [_ON_VULKAN] * bool(settings.invariant and is_vulkan)


def _long(settings: ServeSettings) -> list[str]:
    """The options that allow a draft wider than the invariant mode's batches."""
    own = settings.own
    if settings.adaptive or own.has("--spec-auto"):  # the server then keeps within them
        return []
    named = ",".join(
        w for each in own.options if each.name == "--spec-type" for w in each.words[1:]
    )
    kinds = {*named.split(","), *["ngram-mod"] * own.has("--spec-default")}
    limits = {"--spec-draft-n-max": 0} | {
        option: default * (kind in kinds) for kind, (option, default) in _LOOKUPS.items()
    }
    return [name for name, n in limits.items() if (own.count(name) or n) > MAX_INVARIANT_DRAFT]
