"""Sorting, ranks and searches. Sorts are stable, NaN counts as the largest value, and positions are int64."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Axes, Indices, Ordered, Real, Tensor
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import rank
from unfreeze.ops.elementwise.arithmetic import ceil, floor
from unfreeze.ops.elementwise.logic import equal, isfinite, isnan, where
from unfreeze.ops.indexing.gathering import take_along_axis
from unfreeze.ops.indexing.indexing import check_indices, take
from unfreeze.ops.indexing.scattering import scatter_along_axis
from unfreeze.ops.reductions.reductions import all, sum
from unfreeze.ops.shapes.coordinates import scalar, wide
from unfreeze.ops.shapes.creation import cast, size, zeros_like
from unfreeze.ops.shapes.shapes import expand_dims, reshape, squeeze, transpose

__all__ = ["argsort", "in_top_k", "invert_permutation", "nth_element", "percentile", "searchsorted", "sort", "top_k"]

_FEWEST_PER_CHOICE = 16
"""With fewer elements for each one that `top_k` gives, sorting them all is quicker."""


def _argsort_type(x: TensorType, axis: int, descending: bool) -> TensorType:
    normalize_axis(axis, x.ndim)
    return TensorType(dtypes.INT64, x.shape)


def _order(x: Array, axis: int, descending: bool) -> Any:
    if x.dtype == dtypes.FLOAT32 and x.shape[axis] < 2**32:
        return np.moveaxis(_order_by_keys(np.moveaxis(x, axis, -1), descending), -1, axis)
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _order_by_keys(rows: Array, descending: bool) -> Any:
    """With its position in the low half no two keys are equal, so NumPy's far quicker unstable sort will do."""
    bits = np.where(np.isnan(rows), np.float32(np.nan), rows + np.float32(0)).view(np.int32)  # one NaN, and one zero
    ranks = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (~ranks if descending else ranks).astype(np.int64) << 32 | np.arange(rows.shape[-1])
    return np.sort(keys) & 0xFFFFFFFF


@primitive(_argsort_type)
def argsort(x: Ordered, axis: int = -1, descending: bool = False) -> Tensor:
    """The positions that would sort `x` along `axis`. Equal elements keep their order, in either direction."""
    return _order(x, axis, descending)


@composite()
def sort(x: Ordered, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in order along `axis`."""
    return take_along_axis(x, argsort(x, axis, descending), axis)


def _top_k_type(x: TensorType, k: TensorType, axis: int, largest: bool) -> tuple[TensorType, TensorType]:
    axis = normalize_axis(axis, x.ndim)
    for extent in k.shape:
        assumptions.require_equal(extent, 1, "the size of k and 1")
    count = assumptions.unknown() if k.contents is None else k.contents[0]
    if k.contents is not None:
        assumptions.require_at_least(count, 0, "k")
        assumptions.require_at_least(x.shape[axis], count, "the size of the axis, to hold k elements,")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return x.with_shape(shape), TensorType(dtypes.INT64, shape)


def _top_k_gradient(g: Any, out: Any, x: Tensor, k: Tensor, axis: int, largest: bool) -> Any:
    return scatter_along_axis(zeros_like(x), out[1], g[0], axis, "add"), None


def _best_in_rows(rows: Array, count: int, largest: bool) -> Any:
    """Sorts only the elements that are as good as the `count`-th best of a sample."""
    length = rows.shape[1]
    sample = rows[:, :: max(math.isqrt(length // (32 * count)), 1)]
    place = sample.shape[1] - count if largest else count - 1
    bar = np.partition(sample, place)[:, place, None]
    # A NaN is among the largest, and compares false.
    which, places = np.divmod(np.flatnonzero(~(rows < bar if largest else rows > bar)), length)
    if largest:  # by rising value, with the earlier of equals last, and then all turned round
        order = np.lexsort((-places, rows[which, places], -which))[::-1]
    else:
        order = np.lexsort((rows[which, places], which))
    return places[order[np.searchsorted(which, np.arange(len(rows)))[:, None] + np.arange(count)]]


@primitive(_top_k_type, _top_k_gradient)
def top_k(x: Ordered, k: Indices, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, best first, and their positions. The earlier wins a tie."""
    rows, count = np.moveaxis(x, axis, -1), k.item()
    if rows.size and 0 < count * _FEWEST_PER_CHOICE <= rows.shape[-1]:
        places = _best_in_rows(rows.reshape(-1, rows.shape[-1]), count, largest).reshape(*rows.shape[:-1], count)
    else:
        places = _order(rows, -1, largest)[..., :count]
    return np.moveaxis(np.take_along_axis(rows, places, -1), -1, axis), np.moveaxis(places, -1, axis)


@composite()
def nth_element(x: Ordered, n: Indices, axis: int = -1, descending: bool = False) -> Tensor:
    """The element that sorting along `axis` would put at position `n`."""
    return take(sort(x, axis, descending), check_indices(scalar(n, "n"), x, axis), axis)


@composite()
def in_top_k(scores: Real, targets: Indices, k: Indices) -> Tensor:
    """Whether fewer than `k` classes of the last axis beat each target.

    It is false for a target that is no class, and where a score is not finite.
    """
    targets = expand_dims(wide(targets), -1)
    valid = (targets >= 0) & (targets < size(scores, -1))
    if dtypes.is_float(scores.dtype):
        valid = valid & all(isfinite(scores), -1, keepdims=True)
    better = cast(scores > take_along_axis(scores, where(valid, targets, 0)), dtypes.INT64)
    return squeeze(valid, -1) & (sum(better, -1) < scalar(k, "k"))


@composite()
def percentile(
    x: Real,
    q: float,
    axis: Axes = None,
    keepdims: bool = False,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
) -> Tensor:
    """The value that `q` percent of the elements lie below, or NaN if one is. `method` is as in NumPy."""
    if not 0 <= q <= 100:
        raise OpError(f"expected q from 0 to 100, got {q}")
    axes = normalize_axes(axis, rank(x))
    kept = [other for other in range(rank(x)) if other not in axes]
    ordered = sort(reshape(transpose(x, [*kept, *axes]), [*(size(x, other) for other in kept), size(x, axes)]))
    place = cast(size(x, axes) - 1, dtypes.FLOAT64) * (q / 100)
    share = place - floor(place)
    low, high = (take(ordered, cast(rounded(place), dtypes.INT64), -1) for rounded in (floor, ceil))
    if method in ("lower", "higher"):
        result = low if method == "lower" else high
    elif method == "nearest":
        result = where((share > 0.5) | equal(place % 2, 1.5), high, low)
    elif not dtypes.is_float(x.dtype):
        raise OpError(f"expected floats for the method {method!r}, got {x.dtype}; use ops.cast")
    else:
        weight = cast(share, x.dtype) if method == "linear" else 0.5
        result = where(share > 0, low * (1 - weight) + high * weight, low)
    if dtypes.is_float(x.dtype):
        result = where(isnan(ordered[..., -1]), ordered[..., -1], result)
    return expand_dims(result, axes) if keepdims else result


def _searchsorted_type(ordered: TensorType, values: TensorType, side: str) -> TensorType:
    assumptions.require_at_least(ordered.ndim, 1, "the rank of ordered")
    if ordered.ndim > 1:
        assumptions.require_equal(ordered.ndim, values.ndim, "the ranks")
        for rows, wanted in zip(ordered.shape[:-1], values.shape[:-1], strict=True):
            assumptions.require_equal(rows, wanted, "the sizes of the leading axes")
    return TensorType(dtypes.INT64, values.shape)


@primitive(_searchsorted_type)
def searchsorted(ordered: Real, values: Real, side: Literal["left", "right"] = "left") -> Tensor:
    """Where each value would go in an ascending vector, or in its own row of several: left or right of its equals."""
    if ordered.ndim == 1:
        return np.searchsorted(ordered, values, side)
    found, length = np.zeros(values.shape, np.int64), ordered.shape[-1]
    for bit in reversed(range(length.bit_length())):  # one binary search over all rows at once
        further = np.minimum(found + (1 << bit), length)
        passed = np.take_along_axis(ordered, further - 1, -1)
        before = passed < values if side == "left" else passed <= values
        before |= np.isnan(values) & (~np.isnan(passed) | (side == "right"))
        found = np.where(before, further, found)
    return found


def _invert_permutation_type(order: TensorType) -> TensorType:
    assumptions.require_equal(order.ndim, 1, "the rank and that of a vector")
    return order.with_shape(order.shape)


@primitive(_invert_permutation_type)
def invert_permutation(order: Indices) -> Tensor:
    """The permutation that undoes `order`, in its dtype."""
    inverse = np.argsort(order)
    if (order[inverse] != np.arange(order.size)).any():
        raise OpError(f"expected each number from 0 to {order.size - 1} once")
    return inverse
