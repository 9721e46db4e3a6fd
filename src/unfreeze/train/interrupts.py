"""Keeps Ctrl-C from landing between things that must change together."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_holding = False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect at the end of the block, or of the outermost one."""
    global _holding
    handler = None if _holding else signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: received.append(frame))
    _holding = True
    try:
        yield
    finally:
        _holding = False
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, received[0])
