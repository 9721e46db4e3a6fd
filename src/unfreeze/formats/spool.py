"""Reads the weights of a large file so that they need not stay in memory once they are packed.

Mapping the file itself would do that too, but then nothing could overwrite it while the graph is in use.
"""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeAlias

import numpy as np

from unfreeze.core import mapped
from unfreeze.core.dtypes import Array

SMALLEST_FILE = 2**28
_SMALLEST_RUN, _PIECE = 2**18, 2**22

Take: TypeAlias = Callable[[BinaryIO, int], Array]
"""Gives the next so many bytes of a file, or raises EOFError."""


def into_memory(file: BinaryIO, size: int) -> Array:
    content = np.empty(size, np.uint8)
    if file.readinto(content) != size:  # type: ignore[attr-defined]
        raise EOFError
    return content


@contextlib.contextmanager
def taking(file_size: int) -> Iterator[Take]:
    """Long runs go to a nameless temporary file, which is mapped. What finds no room there goes into memory."""
    with contextlib.ExitStack() as cleanup:
        spool = None
        if file_size >= SMALLEST_FILE and mapped.CAN_REPLACE_MAPPED:
            with contextlib.suppress(OSError):
                spool = _Spool(cleanup.enter_context(tempfile.TemporaryFile(buffering=0)), file_size)
        yield into_memory if spool is None else spool.take
        if spool is not None:
            spool.seal()


class _Spool:
    def __init__(self, own: BinaryIO, file_size: int) -> None:
        self._own, self._end = own, 0
        own.truncate(file_size + (file_size // _SMALLEST_RUN + 1) * mmap.PAGESIZE)
        self._mapping = mapped.MappedFile(own.fileno(), 0, access=mmap.ACCESS_READ)
        self._content = np.frombuffer(self._mapping, np.uint8)

    def take(self, file: BinaryIO, size: int) -> Array:
        source, start = file.tell(), self._end + -self._end % mmap.PAGESIZE
        if size >= _SMALLEST_RUN and start + size <= self._content.size:
            with contextlib.suppress(OSError):
                self._own.seek(start)
                pieces = (into_memory(file, min(_PIECE, size - done)) for done in range(0, size, _PIECE))
                if all(self._own.write(piece.data) == piece.size for piece in pieces):
                    self._end = start + size
                    return self._content[start : self._end]
            file.seek(source)
        return into_memory(file, size)

    def seal(self) -> None:
        self._mapping.watch(self._own)
