"""Counts what NumPy's kernels do in one run, and ends a run that turns out to be too much for them.

The seconds are reckoned from calls and bytes and never read from a clock, so a script takes the same path each time.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

_SECONDS_PER_CALL = 40e-6
_BYTES_PER_SECOND = 4e9


class OverdrawnError(BaseException):
    """Not an Exception, so that nothing between a kernel and the engine takes it for the kernel's own failure."""


@dataclass
class Allowance:
    seconds: float
    largest_bytes: int
    """Of one result."""
    spent: float = 0

    def charge(self, result_bytes: int, operand_bytes: int) -> None:
        """Is called before the kernel runs."""
        self.spent += _SECONDS_PER_CALL + (result_bytes + operand_bytes) / _BYTES_PER_SECOND
        if self.spent > self.seconds or result_bytes > self.largest_bytes:
            raise OverdrawnError


current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)
