"""Open whatever a head can be taken from."""

from __future__ import annotations

from gguf_graft.storage import Location, Model, open_model


def open_donor(location: Location) -> Model:
    return open_model(location)
