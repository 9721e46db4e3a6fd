"""One thread at a time prepares programs and compiles them. Running them takes no lock.

That work holds the GIL or LLVM nearly throughout, so little is lost. And `fork` can wait for it, so that a child
inherits nothing half made, and no lock whose owner is missing.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

building = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=building.acquire, after_in_parent=building.release, after_in_child=building.release)


class lazy(Generic[T]):  # noqa: N801  # a decorator
    """Like `functools.cached_property`, which before Python 3.12 has a lock of its own that `fork` can leave held."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._make.__name__, self._make(instance))
        return value
