"""For examples of different lengths, such as texts: padded batches, and pooling that leaves the padding out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.arguments import require_count
from unfreeze._util.errors import DataError
from unfreeze.core.dtypes import Array

__all__ = ["PaddedBatches", "first_pool", "mean_pool", "pad", "unit_vectors"]

Side: TypeAlias = Literal["right", "left"]


def pad(
    sequences: Sequence[Any], value: Any = 0, *, length: int | None = None, side: Side = "right"
) -> tuple[Array, Array]:
    """One array of the sequences, filled up with `value`, and a mask that is True where it is not filling.

    `length` is by default that of the longest. A sequence may have further axes, such as a vector for each token.
    """
    if side not in ("right", "left"):
        raise DataError(f"expected side to be 'right' or 'left', got {side!r}")
    rows = [np.asarray(sequence) for sequence in sequences]
    if not rows or any(row.ndim == 0 for row in rows):
        raise DataError("expected a list of sequences to pad, at least one")
    longest = max(rows, key=len)
    if length is not None and len(longest) > length:
        raise DataError(f"a sequence has {len(longest)} items, which is more than length={length}; cut it first")
    shape = (len(rows), len(longest) if length is None else length)
    dtype = np.result_type(*({row.dtype for row in rows if len(row)} or {longest.dtype}))
    padded, mask = np.full(shape + longest.shape[1:], value, dtype), np.zeros(shape, bool)
    for place, row in enumerate(rows):
        span = slice(len(row)) if side == "right" else slice(shape[1] - len(row), None)
        padded[place, span], mask[place, span] = row, True
    return padded, mask


class PaddedBatches:
    """Data for `Trainer.fit` and `evaluate`, in which each batch is padded to its own longest example.

    `columns` has a list of examples for each input. `fill` says which of them to pad, and with what. `mask` names an
    input that gets 1 for each item of the first of those, and 0 for its padding. The order follows from `seed` and the
    epoch, so a resumed run sees the same batches.
    """

    def __init__(
        self,
        columns: Mapping[str, Sequence[Any]],
        fill: Mapping[str, Any],
        *,
        mask: str | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        side: Side = "right",
    ) -> None:
        require_count("batch_size", batch_size)
        if not fill or not fill.keys() <= columns.keys():
            raise DataError(f"expected fill to name some of the columns {list(columns)}, got {list(fill)}")
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) != 1:
            raise DataError(f"expected columns with the same number of examples, got {counts}")
        self._columns, self._fill, self._mask, self._side = dict(columns), dict(fill), mask, side
        self._count, self._size, self._epoch = max(counts.values()), batch_size, 0
        self._seed = seed if shuffle else None

    def set_epoch(self, epoch: int) -> None:
        """`fit` calls this."""
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-self._count // self._size)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        order = np.arange(self._count)
        if self._seed is not None:
            np.random.default_rng([self._seed, self._epoch]).shuffle(order)
        for start in range(0, self._count, self._size):
            yield self._batch(order[start : start + self._size].tolist())

    def _batch(self, rows: list[int]) -> dict[str, Array]:
        examples = {name: [column[row] for row in rows] for name, column in self._columns.items()}
        batch = {name: np.asarray(items) for name, items in examples.items() if name not in self._fill}
        for name, value in self._fill.items():
            batch[name], real = pad(examples[name], value, side=self._side)
            if self._mask is not None:
                batch.setdefault(self._mask, real.astype(np.int64))
        return batch


def _widened(x: Any) -> Any:
    """Sums over many tokens overflow in float16."""
    return ops.cast(x, "float32") if x.dtype.itemsize < 4 else x


def _like(result: Any, x: Any) -> Any:
    return result if result.dtype == x.dtype else ops.cast(result, x.dtype)


def mean_pool(features: Any, mask: Any) -> Any:
    """From `(batch, length, width)` to `(batch, width)`: the mean over the places where `mask` is not 0."""
    wide = _widened(features)
    counted = ops.expand_dims(ops.cast(ops.not_equal(mask, 0), wide.dtype), -1)
    return _like(ops.sum(wide * counted, axis=1) / ops.maximum(ops.sum(counted, axis=1), 1), features)


def first_pool(features: Any, mask: Any) -> Any:
    """Like `mean_pool`, but takes the first place that is not padding, such as BERT's `[CLS]`."""
    real = ops.cast(ops.not_equal(mask, 0), "int64")
    return mean_pool(features, real * ops.cast(ops.equal(ops.cumsum(real, 1), 1), "int64"))


def unit_vectors(x: Any) -> Any:
    """Scales the last axis to a length of 1, so that dot products are cosines. A vector of zeros stays."""
    wide = _widened(x)
    return _like(wide / ops.sqrt(ops.maximum(ops.sum(wide * wide, -1, keepdims=True), 1e-24)), x)
