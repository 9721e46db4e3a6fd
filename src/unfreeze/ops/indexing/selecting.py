"""Selecting and counting elements by their values."""

from __future__ import annotations

import math

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Indices, Mask, Number, Real, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops._rules import broadcast
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.logic import equal, not_equal
from unfreeze.ops.indexing.indexing import check_indices, concatenate, take
from unfreeze.ops.indexing.scattering import count_of, segment_reduce
from unfreeze.ops.shapes.coordinates import extents, ravel, scalar, wide
from unfreeze.ops.shapes.creation import cast, iota, shape, size, zero_of
from unfreeze.ops.shapes.ranges import ones
from unfreeze.ops.shapes.shapes import check_shape, moveaxis, reshape
from unfreeze.ops.text.strings import encoded

__all__ = [
    "argwhere",
    "bincount",
    "boolean_mask",
    "compress",
    "confusion_matrix",
    "dynamic_partition",
    "histogram",
    "index_of",
    "nonzero",
    "setdiff",
    "unique",
]


@primitive(lambda mask: TensorType(dtypes.INT64, (assumptions.unknown(), mask.ndim)))
def true_places(mask: Mask) -> Tensor:
    """`argwhere` of bools."""
    return np.argwhere(mask)


@composite()
def argwhere(x: Tensor) -> Tensor:
    """One row of int64 coordinates for each element that is not zero, in row-major order."""
    return true_places(x if x.dtype == dtypes.BOOL else not_equal(x, zero_of(x.dtype)))


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero, as one vector for each axis."""
    places = argwhere(x)
    if places.shape is None:
        raise OpError("nonzero: expected an operand of known rank; declare one with set_shape, or use ops.argwhere")
    return tuple(take(places, axis, 1) for axis in range(places.shape[1]))


def _flat_places(mask: Tensor) -> Tensor:
    return take(true_places(ravel(mask)), 0, 1)


@composite()
def compress(condition: Mask, x: Tensor, axis: int | None = None) -> Tensor:
    """The slices along `axis` where the vector `condition`, which may end early, holds. Without `axis`, `x` is flat."""
    assumptions.require_equal(rank(condition), 1, "the rank of condition and that of a vector")
    return take(ravel(x) if axis is None else x, _flat_places(condition), axis or 0)


@composite()
def boolean_mask(x: Tensor, mask: Mask, axis: int = 0) -> Tensor:
    """The slices where `mask` holds, as in `x[mask]`. The axes that it covers, from `axis` on, become one."""
    start = axis + rank(x) if axis < 0 else axis
    end, sizes = start + rank(mask), extents(x)
    if start < 0 or end > rank(x):
        raise OpError(f"expected a mask that fits from axis {axis} of {rank(x)}, got one of rank {rank(mask)}")
    for covered, extent in zip(sizes_of(x)[start:end], sizes_of(mask), strict=True):
        assumptions.require_equal(covered, extent, "the sizes of x and mask")
    return take(reshape(x, [*sizes[:start], size(x, range(start, end)), *sizes[end:]]), _flat_places(mask), start)


@composite()
def dynamic_partition(x: Tensor, ids: Indices, count: int) -> tuple[Tensor, ...]:
    """`count` parts, of which part `i` has the slices of `x` whose id is `i`."""
    assumptions.require_at_least(count, 1, "count")
    ids = check_indices(wide(ids), np.empty((count, 0)))
    return tuple(boolean_mask(x, equal(ids, part)) for part in range(count))


def _groups_type(x: TensorType, sorted: bool) -> tuple[TensorType, ...]:
    assumptions.require_at_least(x.ndim, 1, "the rank")
    each_group = TensorType(dtypes.INT64, (assumptions.unknown(),))
    return each_group, TensorType(dtypes.INT64, x.shape[:1]), each_group


@primitive(_groups_type)
def equal_rows(x: Tensor, sorted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Groups equal rows. Gives each group's first row, each row's group and each group's size."""
    keys = x.astype(np.float32) if dtypes.is_narrow_float(x.dtype) else x
    if x.ndim > 1:  # codes stand in for strings and NaN, which NumPy cannot compare by rows
        codes = np.unique(keys.ravel(), return_inverse=True)[1].reshape(len(x), math.prod(x.shape[1:]))
        keys = np.unique(codes, return_inverse=True, axis=0)[1].ravel() if codes.size else np.zeros(len(x))
    _, first, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if sorted:
        return first, inverse, counts
    order = np.argsort(first)
    return first[order], np.argsort(order)[inverse], counts[order]


@composite()
def unique(x: Tensor, axis: int | None = None, sorted: bool = True) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices along `axis`, or elements without one: ascending, or else as they first occur.

    Gives `(values, first positions, inverse, counts)`, where `take(values, inverse)` restores `x`. All NaN are one.
    """
    x, axis = (ravel(x), 0) if axis is None else (x, axis)
    first, inverse, counts = equal_rows(moveaxis(x, axis, 0), sorted)
    return take(x, first, axis), first, inverse, counts


@composite()
def setdiff(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The elements of `x` that are not in `y`, in their order and with their repeats, and their flat positions."""
    x = ravel(x)
    first, inverse, _ = equal_rows(concatenate([ravel(y), x]), True)
    places = _flat_places((take(first, inverse[size(y) :]) >= size(y)) | not_equal(x, x))
    return take(x, places), places


def _index_of_type(x: TensorType, keys: TensorType) -> TensorType:
    assumptions.require_equal(keys.ndim, 1, "the rank of keys and that of a vector")
    return TensorType(dtypes.INT64, x.shape)


@primitive(_index_of_type, no_gradient)
def index_of(x: Tensor, keys: Tensor) -> Tensor:
    """The int64 position of each element in the vector `keys`, or -1. The last of equal keys counts; NaN finds NaN."""
    if x.dtype == dtypes.STRING:
        places = {encoded(key): place for place, key in enumerate(keys)}
        return np.reshape([places.get(encoded(item), -1) for item in x.flat], x.shape)
    if not keys.size:
        return np.full(x.shape, -1)
    if dtypes.is_narrow_float(x.dtype):
        x, keys = x.astype(np.float32), keys.astype(np.float32)
    order = np.argsort(keys, kind="stable")
    nearest = order[np.searchsorted(keys[order], x, "right") - 1]
    return np.where((keys[nearest] == x) | (np.isnan(keys[nearest]) & np.isnan(x)), nearest, -1)


@composite()
def bincount(x: Indices, weights: Number | None = None, length: Indices | None = None) -> Tensor:
    """How often each number from 0 occurs, as int64, or the sum of its `weights`, up to `length` if given."""
    x = wide(x)
    length = count_of(x) if length is None else scalar(length, "length")
    weights = ones(shape(x), dtypes.INT64) if weights is None else check_shape(weights, x)
    return segment_reduce(weights, check_indices(minimum(x, length), iota(length + 1)), length + 1)[:-1]


@primitive(broadcast)
def range_width(low: Real, high: Real) -> Tensor:
    """`high - low`, or an error if that is negative or not finite."""
    width = high - low
    if not (np.isfinite(width) & (high >= low)).all():
        raise OpError(f"expected a finite range with low <= high, got {low} and {high}")
    return width


@composite()
def histogram(x: Real, low: Real, high: Real, bins: Indices) -> Tensor:
    """The int64 counts in `bins` equal bins from `low` to `high`. Outliers count at the ends, and NaN nowhere."""
    x, low, high = (cast(item, dtypes.FLOAT64) for item in (x, low, high))
    bins = scalar(bins, "bins")
    places = cast((x - low) * cast(bins, dtypes.FLOAT64) / range_width(low, high), dtypes.INT64)
    return bincount(minimum(maximum(places, 0), bins - 1), cast(equal(x, x), dtypes.INT64), bins)


@composite()
def confusion_matrix(
    labels: Indices, predictions: Indices, classes: Indices | None = None, weights: Number | None = None
) -> Tensor:
    """Element `[i, j]` counts the label `i` predicted as `j`, as int64, or sums those `weights`."""
    classes = maximum(count_of(labels), count_of(predictions)) if classes is None else scalar(classes, "classes")
    rows, columns = (check_indices(wide(item), iota(classes)) for item in (labels, check_shape(predictions, labels)))
    return reshape(bincount(rows * classes + columns, weights, classes * classes), [classes, classes])
