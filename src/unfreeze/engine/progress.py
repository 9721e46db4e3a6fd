"""Tells someone at a terminal that a long wait is for the compiler."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 0.1


class _Line:
    def __init__(self) -> None:
        self._due, self._width = time.monotonic() + _QUIET_SECONDS, 0

    def show(self, activity: str, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due:
            text = f"compiling: {activity} {done + 1:,} of {total:,}"
            self._due, self._width = now + _SECONDS_BETWEEN_LINES, max(self._width, len(text))
            print(f"\r{text:{self._width}}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)


_line: ContextVar[_Line | None] = ContextVar("line", default=None)


@contextmanager
def shown() -> Iterator[None]:
    """Surrounds the making of one plan. The line is gone afterwards."""
    if _line.get() is not None or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        yield
        return
    token = _line.set(line := _Line())
    try:
        yield
    finally:
        _line.reset(token)
        line.erase()


def report(activity: str, done: int, total: int) -> None:
    if (line := _line.get()) is not None:
        line.show(activity, done, total)
