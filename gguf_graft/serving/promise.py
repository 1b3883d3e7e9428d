"""The arguments with which a reply may depend on more than its request."""

import os

from gguf_graft.serving.arguments import Arguments
from gguf_graft.serving.settings import MAX_INVARIANT_DRAFT, ServeSettings

_ON = ("on", "enabled", "true", "1")
_OFF = ("off", "disabled", "false", "0")
# For each of llama-server's lookup drafters, the option that limits its drafts, and its default.
_LOOKUPS = {
    "ngram-mod": ("--spec-ngram-mod-n-max", 64),
    "ngram-simple": ("--spec-ngram-simple-size-m", 48),
    "ngram-map-k": ("--spec-ngram-map-k-size-m", 48),
    "ngram-map-k4v": ("--spec-ngram-map-k4v-size-m", 48),
}
_CACHED = "what was cached"
_DRAFTS = "the drafts"


def voided_by(settings: ServeSettings) -> list[str]:
    """A line for each. `serve_settings` has already spoken of a long `--draft` or `--lookup`."""
    own = settings.own
    slots = own.value("--parallel") or "1"
    causes = [
        (not settings.invariant, "--no-invariant", f"{_DRAFTS} and on {_CACHED}"),
        (slots != "1", f"--parallel {slots}", "the requests that are served beside it"),
        (
            slots != "1" and _is_on(own, "--kv-unified", "LLAMA_ARG_KV_UNIFIED"),
            "--kv-unified",
            "what the other slots hold",
        ),
        (own.count("--cache-reuse", "LLAMA_ARG_CACHE_REUSE"), "--cache-reuse", _CACHED),
        (os.environ.get("LLAMA_NO_PROMPT_GRID") == "1", "LLAMA_NO_PROMPT_GRID=1", _CACHED),
        (
            _is_on(own, "--context-shift", "LLAMA_ARG_CONTEXT_SHIFT"),
            "--context-shift",
            "the context's size, once that is full",
        ),
        (settings.drafts and own.value("--flash-attn") in _OFF, "--flash-attn off", _DRAFTS),
        (
            own.value("--spec-draft-sampling") == "probabilistic",
            "--spec-draft-sampling probabilistic",
            _DRAFTS,
        ),
        (own.simulates, "simulated acceptance", _DRAFTS),
        *((True, f"{option} above {MAX_INVARIANT_DRAFT}", _DRAFTS) for option in _long(settings)),
    ]
    return [f"With {cause}, a reply may depend on {what}" for holds, cause, what in causes if holds]


def _is_on(own: Arguments, switch: str, variable: str) -> bool:
    opposites = (f"--no-{switch[2:]}", *["-no-kvu"] * (switch == "--kv-unified"))
    given = [each.name for each in own.options if each.name in (switch, *opposites)]
    return given[-1] == switch if given else os.environ.get(variable) in _ON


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
