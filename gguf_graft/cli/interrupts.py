"""One Ctrl-C, or one SIGTERM, ends the program wherever it lands.

A KeyboardInterrupt alone does not. Python drops one that is raised in a finaliser, an import may
turn it into another error, and the way out may wait for a thread that is blocked on a server.
So the signal is repeated until the program has ended, but never into the middle of its tidying.
"""

from __future__ import annotations

import _thread
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

EXIT_INTERRUPTED = 130

_REPEAT_SECONDS = 0.5
_REPEATS = 60  # then the tidying itself is given up, and left to the next run

pressed = False
_repeating = False


def _handle(number: int, frame: FrameType | None) -> None:
    global pressed, _repeating
    repeated, _repeating = _repeating, False
    if not pressed:
        pressed = True
        sys.unraisablehook = lambda _: None
        # Unlike a Thread, this takes no lock that the interrupted code may be holding.
        _thread.start_new_thread(_repeat, (number, threading.get_ident()))
    tidying = sys.exc_info()[1] is not None
    awaits_thread = frame is not None and frame.f_globals is vars(threading)
    if not repeated or awaits_thread or not tidying:
        raise KeyboardInterrupt


def _repeat(number: int, main_thread: int) -> None:
    global _repeating
    for _ in range(_REPEATS):
        time.sleep(_REPEAT_SECONDS)
        _repeating = True
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:
            signal.pthread_kill(main_thread, number)
    _leave()


def _leave(*_: object) -> NoReturn:
    os._exit(EXIT_INTERRUPTED)  # an ordinary exit would wait for every thread


def exit_with(program: Callable[[], int]) -> NoReturn:
    """Run `program`, and end the process with the code that it gives, or with 130."""
    # A shell starts a background job with SIGINT ignored, and that is to stay so.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    try:
        for number in numbers:
            signal.signal(number, _handle)
        code = program()
        if not pressed:
            for number in numbers:
                signal.signal(number, _leave)
    finally:
        if pressed:
            try:
                gc.collect()  # a generator that was left midway may hold a child or a folder
                sys.stdout.flush()
            finally:
                _leave()
    sys.exit(code)
