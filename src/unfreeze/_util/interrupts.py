"""Keeps Ctrl-C from landing between things that must change together."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` looks each handler up in an enum, which outlasts a small step
import threading
from types import FrameType
from typing import Any


class _Hold:
    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._received.append(frame)

    def __enter__(self) -> None:
        self._received: list[FrameType | None] = []
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        is_outermost = callable(self._handler) and not isinstance(self._handler, _Hold)
        if is_outermost and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, self)
        else:
            self._handler = None

    def __exit__(self, *failure: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._received:
                self._handler(_signal.SIGINT, self._received[0])


def uninterrupted() -> _Hold:
    """A Ctrl-C takes effect at the end of the block, or of the outermost one."""
    return _Hold()
