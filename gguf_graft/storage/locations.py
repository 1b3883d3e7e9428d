"""The one function that opens a location."""

from __future__ import annotations

from pathlib import Path

from gguf_graft.storage.source import LocalSource, Location, Source, is_address


def open_source(location: Location) -> Source:
    """A path, an hf:// address, a Hub link or a plain URL."""
    if is_address(location):
        from gguf_graft.storage.hub import open_address

        return open_address(str(location))
    return LocalSource(Path(location))
