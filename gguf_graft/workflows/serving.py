"""A server that has been seen to do what it was asked."""

from collections.abc import Iterator
from contextlib import contextmanager

from gguf_graft.measure.drafting import Drafts, sample_drafts
from gguf_graft.measure.verdict import raise_first
from gguf_graft.runtime.builds import Build
from gguf_graft.runtime.client import is_loopback
from gguf_graft.runtime.observer import SILENT, Observer
from gguf_graft.runtime.server import Server, address, api_key, start_server
from gguf_graft.runtime.settings import DEFAULT_PORT, LOOPBACK, ServeSettings


@contextmanager
def serve(
    settings: ServeSettings,
    build: Build,
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    observer: Observer = SILENT,
) -> Iterator[tuple[Server, Drafts | None]]:
    """Serve until the block ends. Also gives the drafts of a trial request, if drafting is on.

    A server that does not draft fails. One trial cannot condemn a head, so that only warns.
    """
    hosts = address(settings, host, port)[0]
    if not all(map(is_loopback, hosts.split(","))) and not api_key(settings):
        observer.note(f"Anyone who can reach {hosts} can use this server: set LLAMA_API_KEY")
    observer.progress(f"Loading {settings.model.name}")
    with start_server(settings, build, host=host, port=port) as server:
        drafts = sample_drafts(server.client) if settings.serving.draft else None
        if drafts and (failure := drafts.failure()):
            if not drafts.drafted:
                raise_first([failure])
            observer.note(f"Possibly a {failure.message}. `graft probe` will tell.")
        yield server, drafts
