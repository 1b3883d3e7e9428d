"""Open whatever a head can be taken from."""

from __future__ import annotations

from gguf_graft.errors import InputError
from gguf_graft.format import ollama
from gguf_graft.storage import Location, Model, open_model
from gguf_graft.storage.checkpoint import CONFIG, SUFFIXES
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.locations import open_source
from gguf_graft.storage.source import TransferError, is_address


def _open_gguf(location: Location) -> Model:
    model = open_model(location)
    if model.head.blocks or not ollama.has_head(model.metadata, model.tensors):
        return model

    from gguf_graft.surgery.ollama_head import open_ollama_head

    return open_ollama_head(model)


def open_donor(location: Location) -> Model:
    """A GGUF as it is; a checkpoint or Ollama's GGUF as a head file with the model's tables."""
    folder, name = Folder.split(location)
    refusal = InputError(
        f"{folder.label} is a folder without {CONFIG}, so it is not a checkpoint",
        f"Name a .gguf file, or keep the model's {CONFIG} beside its safetensors.",
    )
    if name is not None:
        if not name.lower().endswith(SUFFIXES):
            return _open_gguf(location)
        open_source(location)
    elif is_address(location) and not str(location).endswith("/"):
        # A GGUF's address need not end in .gguf. Only on the Hub may this be a folder instead.
        try:
            return _open_gguf(location)
        except InputError as error:
            if isinstance(error, TransferError) or not folder.label.startswith("hf://"):
                raise
            refusal = error
    if (config := folder.find(CONFIG)) is None:
        raise refusal

    from gguf_graft.surgery.checkpoint_head import open_checkpoint_head

    return open_checkpoint_head(folder, name, config)
