"""Reading the log of a running llama-server.

A thread of its own writes that log, so a reply can arrive before the lines that led to it.
"""

import time

from gguf_graft.serving.server import Server

LOADED = "model loaded"
REPLIED = "total time ="


def read_log(server: Server, until: str, seconds: float = 60) -> str:
    """The log, once `until` is in it, and so is everything that the server logged before."""
    deadline = time.monotonic() + seconds
    while until not in (log := server.log.read_text(errors="replace")):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{server.log} does not say {until!r}")
        time.sleep(0.01)
    return log
