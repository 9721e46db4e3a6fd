"""Files whose bytes are used in place. If another program writes to one, its arrays change or crash when read."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from unfreeze._util.errors import ModelFileError
from unfreeze.core.dtypes import Array

SMALLEST_MAPPED = 2**24
"""Bytes. Copying less takes no time, and leaves the graph independent of its file."""
CAN_REPLACE_MAPPED = os.name != "nt"
"""Windows neither replaces nor deletes a mapped file, so a model could not be saved over its own."""
_ALIGNMENT = 64


class MappedFile(mmap.mmap):
    def watch(self, file: BinaryIO) -> None:
        self._name, self._descriptor = str(file.name), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        _live.add(self)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ModelFileError(
                f"{self._name!r} was written to after it was loaded, and this graph's weights are mapped from it; "
                "load it again. To replace a file that is in use, rename another over it, as `mv` and `save` do"
            )


_live: weakref.WeakSet[MappedFile] = weakref.WeakSet()


def aligned_bytes(size: int) -> Array:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def contents(file: BinaryIO, writable: bool) -> Array:
    """All of a file's bytes. Writing to them never reaches the file."""
    size = os.fstat(file.fileno()).st_size
    if size < SMALLEST_MAPPED or not CAN_REPLACE_MAPPED:
        file.seek(0)
        content = aligned_bytes(size)
        content = content[: file.readinto(content)]  # type: ignore[attr-defined]
        content.flags.writeable = writable
        return content
    mapped = MappedFile(file.fileno(), 0, access=mmap.ACCESS_COPY if writable else mmap.ACCESS_READ)
    mapped.watch(file)
    return np.frombuffer(mapped, np.uint8)


def files_behind(arrays: Iterable[Any]) -> set[MappedFile]:
    found = set()
    for owner in arrays if _live else ():
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, MappedFile):
            found.add(owner)
    return found


def let_go(array: Array) -> None:
    """Takes a read-only file's pages under `array` out of this process's memory. They come back if it is read again."""
    for file in files_behind([array]) if hasattr(mmap, "MADV_DONTNEED") else ():
        whole = np.frombuffer(file, np.uint8)
        if not whole.flags.writeable and array.size:  # or else changes would be lost
            first, end = (address - whole.ctypes.data for address in np.lib.array_utils.byte_bounds(array))
            first -= first % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # locked pages stay
                file.madvise(mmap.MADV_DONTNEED, first, end - first)


def require_unchanged(arrays: Iterable[Any]) -> None:
    for file in files_behind(arrays):
        file.require_unchanged()
