"""Sorting, ranks and searches. Sorts are stable, NaN counts as the largest value, and positions are int64."""

from __future__ import annotations

from typing import Literal

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Axes, Indices, Ordered, Real, Tensor
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import rank, sizes_of, type_of
from unfreeze.ops.elementwise.arithmetic import ceil, floor
from unfreeze.ops.elementwise.logic import equal, isfinite, isnan, where
from unfreeze.ops.indexing.gathering import take_along_axis
from unfreeze.ops.indexing.indexing import check_indices, slice, take
from unfreeze.ops.reductions.reductions import all, sum
from unfreeze.ops.shapes.coordinates import extents, scalar, wide
from unfreeze.ops.shapes.creation import cast, size
from unfreeze.ops.shapes.shapes import expand_dims, reshape, squeeze, transpose

__all__ = ["argsort", "in_top_k", "invert_permutation", "nth_element", "percentile", "searchsorted", "sort", "top_k"]


def _argsort_type(x: TensorType, axis: int, descending: bool) -> TensorType:
    normalize_axis(axis, x.ndim)
    return TensorType(dtypes.INT64, x.shape)


@primitive(_argsort_type)
def argsort(x: Ordered, axis: int = -1, descending: bool = False) -> Tensor:
    """The positions that would sort `x` along `axis`. Equal elements keep their order, in either direction."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@composite()
def sort(x: Ordered, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in order along `axis`."""
    return take_along_axis(x, argsort(x, axis, descending), axis)


@composite()
def top_k(x: Ordered, k: Indices, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, best first, and their positions. The earlier wins a tie."""
    axis, k = normalize_axis(axis, rank(x)), scalar(k, "k")
    for known in type_of(k).contents or ():
        assumptions.require_at_least(known, 0, "k")
        assumptions.require_at_least(sizes_of(x)[axis], known, "the size of the axis, to hold k elements,")
    sizes = extents(x)
    sizes[axis] = k
    places = reshape(slice(argsort(x, axis, largest), [0], [k], [axis]), sizes)
    return take_along_axis(x, places, axis), places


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
