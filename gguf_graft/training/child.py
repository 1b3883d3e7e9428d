"""The child that writes replies, or learns from them. Asked to stop, it saves its work first."""

from __future__ import annotations

import signal
import threading
from typing import Any

from gguf_graft.errors import InputError
from gguf_graft.host.jobs import Events

STOPPED = 130


def main(phase: str, **arguments: Any) -> Events:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    try:
        if phase == "writing":
            from gguf_graft.training.teacher import write_replies

            yield from write_replies(**arguments, stop=stop)
        else:
            from gguf_graft.training.loop import learn

            yield from learn(**arguments, stop=stop)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        raise out_of_memory(phase) from error
    if stop.is_set():
        raise SystemExit(STOPPED)


def out_of_memory(phase: str) -> InputError:
    return InputError(
        f"too little memory: it ran out while {phase}",
        "Close other programs, or give a smaller --vram, and run it again; it resumes.",
    )
