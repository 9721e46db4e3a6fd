"""Keeps data in a temporary file once it is large, so that memory does not grow with the number of examples."""

from __future__ import annotations

import bisect
import itertools
import math
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze.core.dtypes import Array, DType

T = TypeVar("T")

_BYTES_IN_MEMORY = 2**22


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


class _Scratch:
    """Bytes that are only added to."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def add(self, content: bytes) -> None:
        try:
            self._file.seek(self.size)
            self.size += self._file.write(content)
        except OSError as error:
            raise DataError(
                f"cannot keep the examples in {tempfile.gettempdir()!r}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from None

    def read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)


class Spool:
    """A list that can only be added to."""

    def __init__(self) -> None:
        self._scratch, self._ends = _Scratch(), array("q", [0])

    @property
    def nbytes(self) -> int:
        return self._scratch.size

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, item: Any) -> int:
        """Returns its place."""
        self._scratch.add(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        self._ends.append(self._scratch.size)
        return len(self) - 1

    def __getitem__(self, place: int) -> Any:
        start, end = self._ends[place], self._ends[place + 1]
        return pickle.loads(self._scratch.read(start, end - start))


class StoredRows:
    """An array of numbers that grows along its first axis, and gives any of its rows."""

    def __init__(self, dtype: DType, row_shape: Sequence[int]) -> None:
        self.dtype, self.shape, self.ndim = dtype, (0, *row_shape), len(row_shape) + 1
        self._scratch, self._row_bytes = _Scratch(), math.prod(row_shape) * dtype.itemsize

    def extend(self, rows: Array) -> None:
        self._scratch.add(rows.astype(self.dtype, copy=False).tobytes())
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def __getitem__(self, rows: Array) -> Array:
        size = self._row_bytes
        content = bytearray().join([self._scratch.read(row * size, size) for row in rows.tolist()])
        return np.frombuffer(content, self.dtype).reshape(len(rows), *self.shape[1:])


class Column(Sequence[Any]):
    """Cells in chunks, which are quick to go through in order. The columns of a table share a spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._places, self._ends = spool, array("q"), array("q", [0])

    def extend(self, cells: list[Any]) -> None:
        self._places.append(self._spool.add(cells))
        self._ends.append(self._ends[-1] + len(cells))

    def __len__(self) -> int:
        return self._ends[-1]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(self._spool.__getitem__, self._places))

    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]
        chunk = bisect.bisect_right(self._ends, place) - 1
        return self._spool[self._places[chunk]][place - self._ends[chunk]]


class Names(Sequence[str]):
    """Each is made when it is asked for."""

    def __init__(self, count: int, name_of: Callable[[int], str]) -> None:
        self._count, self._name_of = count, name_of

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: Any) -> Any:
        return self._name_of(range(self._count)[place])
