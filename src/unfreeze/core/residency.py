"""Which parameters have copies on a device, and where each is newest.

Training on a device leaves the host's arrays behind. Every way to such an array passes through `to_host`, so no code on
the host can see an old value, and nothing that it writes is lost.
"""

from __future__ import annotations

import enum
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from unfreeze.core.dtypes import Array, DType

mirrors: dict[int, list[Mirror]] = {}
"""By the id of the host's array. It stays empty in a process that uses no device."""


class Lent:
    """A caller's array that lies on a device, where a program can read it in place. `np.asarray` copies it."""

    dtype: DType


def on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Lent) else value


class _State(enum.Enum):
    BEHIND = enum.auto()
    EQUAL = enum.auto()
    AHEAD = enum.auto()


class Mirror(ABC):
    """A copy of an array, which lives as long as the array does. While one is ahead, all others are behind."""

    def __init__(self, array: Array) -> None:
        self._array, self._state = weakref.ref(array), _State.BEHIND
        if id(array) not in mirrors:
            weakref.finalize(array, mirrors.pop, id(array), None)
        mirrors.setdefault(id(array), []).append(self)

    @abstractmethod
    def exclusive(self) -> AbstractContextManager[None]:
        """Waits for the device's running call. `refresh` and `will_change` are for use inside it."""

    @abstractmethod
    def _send(self, array: Array) -> None: ...

    @abstractmethod
    def _fetch(self, array: Array) -> None: ...

    def refresh(self) -> None:
        """Call this before the device reads its copy."""
        if self._state is _State.BEHIND and (array := self._array()) is not None:
            to_host(array, may_write=False)
            self._send(array)
            self._state = _State.EQUAL

    def will_change(self) -> None:
        """Call this before the device writes to its copy."""
        if self._state is not _State.AHEAD and (array := self._array()) is not None:
            self.refresh()
            for mirror in mirrors_of(array):
                mirror.fall_behind()
            self._state = _State.AHEAD

    def fall_behind(self) -> None:
        self._state = _State.BEHIND

    def write_back(self, array: Array) -> None:
        if self._state is _State.AHEAD:
            self._fetch(array)
            self._state = _State.EQUAL


def mirrors_of(array: object) -> Sequence[Mirror]:
    return mirrors.get(id(array), ())


def to_host(array: Any, may_write: bool = True) -> None:
    """Makes `array` current. Unless the host will only read it, devices fetch it again before their next use."""
    for mirror in mirrors_of(array):
        with mirror.exclusive():
            mirror.write_back(array)
            if may_write:
                mirror.fall_behind()
