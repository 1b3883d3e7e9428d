"""What a model, as it is to be served, needs: the fork, another layout, the rest of its bytes."""

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError, ServerError
from gguf_graft.format import ollama
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import open_model
from gguf_graft.surgery.stock import Need, describe, fork_needs, ways_out
from gguf_graft.surgery.zeros import tail_findings


def needs_of(settings: ServeSettings) -> list[Need]:
    """What stock llama.cpp could not run, of the model as it is to be served."""
    model = open_model(settings.model)
    needs = fork_needs(model.metadata, model.tensors.values())
    uses_head = settings.serving.draft and not settings.drafter
    return [need for need in needs if need.to_load or uses_head]


def weight_warnings(settings: ServeSettings) -> list[str]:
    """Zeros at the end of any of the files, where a download stopped. Only a few pages are read."""
    files = [settings.model, settings.drafter and settings.drafter.location, settings.mmproj]
    found = (tail_findings(open_model(file)) for file in files if file)
    return [f"{fault.message}. {fault.hint}" for faults in found for fault in faults]


def check_build(settings: ServeSettings, build: Build | None) -> None:
    """Refuse the stock build for a model that needs the fork. Any other is left to try."""
    if build is None or build.manifest:  # a server from elsewhere may be Ollama's own
        model = open_model(settings.model)
        if obstacle := ollama.obstacle(model.metadata, model.tensors):
            raise InputError(f"{settings.model} cannot be served: {obstacle}", ollama.WAY_OUT)
    if (
        build
        and build.manifest
        and build.manifest.kind == "stock"
        and (needs := needs_of(settings))
    ):
        raise ServerError(
            f"the stock build cannot run the file {settings.model}: it has {describe(needs)}",
            f"Leave out --stock and --server, to use graft's fork. For stock, {ways_out(needs)}.",
        )
