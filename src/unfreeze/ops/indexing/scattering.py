"""Writing into tensors at indices, and reducing the slices that share a segment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Indices, Number, Tensor
from unfreeze.core.types import TensorType, normalize_axis
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.arithmetic import maximum, truncate_divide
from unfreeze.ops.elementwise.logic import equal, isnan, where
from unfreeze.ops.elementwise.transcendental import sqrt
from unfreeze.ops.indexing.gathering import merge_leading, tuple_positions
from unfreeze.ops.indexing.indexing import (
    check_indices,
    concatenate,
    require_in_range,
    require_shape,
    scatter_add,
    take,
)
from unfreeze.ops.reductions.reductions import max
from unfreeze.ops.shapes.coordinates import (
    along,
    coordinates,
    extents,
    flat_positions,
    positions,
    ravel,
    require_same_sizes,
    scalar,
    wide,
)
from unfreeze.ops.shapes.creation import cast, iota, shape, size, zeros_like
from unfreeze.ops.shapes.ranges import full, ones, zeros
from unfreeze.ops.shapes.shapes import broadcast_to, moveaxis, reshape

__all__ = ["dynamic_stitch", "scatter", "scatter_along_axis", "scatter_nd", "segment_reduce"]

ScatterMode: TypeAlias = Literal["set", "add", "multiply", "max", "min"]


def _product_gradient(g: Tensor, x: Tensor, rows: Tensor, updates: Tensor) -> Any:
    # The other factors' product, without dividing by zero. A lone zero stays a factor, for second derivatives.
    is_zero = equal(updates, 0)
    flags, nonzero, nulls = cast(is_zero, dtypes.INT64), where(is_zero, 1, updates), where(is_zero, updates, 0)
    count = take(scatter_add(zeros_like(x, dtypes.INT64), rows, flags), rows) - flags
    lone = take(scatter_add(zeros_like(x), rows, nulls), rows) - nulls
    others = take(combine_rows(x, rows, nonzero, "multiply"), rows) / nonzero
    others = where(count > 1, 0, where(count > 0, others * lone, others))
    return combine_rows(g, rows, updates, "multiply"), None, take(g, rows) * others


def _combine_gradient(g: Tensor, out: Tensor, x: Tensor, rows: Tensor, updates: Tensor, mode: str) -> Any:
    if mode == "multiply":
        return _product_gradient(g, x, rows, updates)
    if mode == "set":
        order = iota(size(rows))
        last = combine_rows(full([size(x, 0)], -1), rows, order, "max")
        kept, wins = along(last < 0, 0, rank(x)), along(equal(take(last, rows), order), 0, rank(x))
    else:
        kept, wins = equal(x, out) | isnan(x), equal(updates, take(out, rows)) | isnan(updates)
        ties, total = scatter_add(cast(kept, dtypes.INT64), rows, cast(wins, dtypes.INT64)), widened(g)
        g = restored(total / cast(ties, total.dtype), g)
    return where(kept, g, 0), None, where(wins, take(g, rows), 0)


def _combine_rows_type(x: TensorType, rows: TensorType, updates: TensorType, mode: str) -> TensorType:
    assumptions.require_at_least(x.ndim, 1, "the rank of x")
    require_shape(updates, (*rows.shape, *x.shape[1:]), "updates and the indexed rows")
    return x.with_shape(x.shape)


@primitive(_combine_rows_type, _combine_gradient)
def combine_rows(x: Tensor, rows: Indices, updates: Tensor, mode: Literal["set", "multiply", "max", "min"]) -> Tensor:
    """`x` with each of `updates` merged into its row. `rows` is a vector that `positions` has checked."""
    require_in_range(rows, len(x), from_end=False)
    result = x.copy()
    if mode == "set":  # NumPy does not promise which of several writes stays
        last = np.full(len(x), -1)
        np.maximum.at(last, rows, np.arange(rows.size))
        result[last >= 0] = updates[last[last >= 0]]
    else:
        {"multiply": np.multiply, "max": np.maximum, "min": np.minimum}[mode].at(result, rows, updates)
    return result


@composite()
def scatter(x: Tensor, indices: Indices, updates: Tensor, axis: int = 0, mode: ScatterMode = "set") -> Tensor:
    """`x` with `updates` written to the slices that `take` would pick; they broadcast to those.

    `mode` is "set", "add", "multiply", "max" or "min". Every repeat of an index counts, and with "set" the last stays.
    """
    axis, sizes = normalize_axis(axis, rank(x)), extents(x)
    if x.dtype == dtypes.STRING and mode != "set":
        raise OpError(f"expected the mode 'set' for strings, got {mode!r}")
    updates = broadcast_to(updates, [*sizes[:axis], *extents(indices), *sizes[axis + 1 :]])
    if mode == "add" and x.dtype != dtypes.BOOL:
        return scatter_add(x, indices, updates, axis)
    updates = moveaxis(reshape(updates, [*sizes[:axis], size(indices), *sizes[axis + 1 :]]), axis, 0)
    rows = positions(ravel(indices), sizes[axis])
    return moveaxis(combine_rows(moveaxis(x, axis, 0), rows, updates, "max" if mode == "add" else mode), 0, axis)


@composite()
def scatter_along_axis(
    x: Tensor, indices: Indices, updates: Tensor, axis: int = -1, mode: ScatterMode = "set"
) -> Tensor:
    """`scatter` by element: each update goes to its own position, but along `axis` to its index.

    `indices` has the rank of `x`, and is no larger along the other axes.
    """
    assumptions.require_equal(rank(indices), rank(x), "the ranks of indices and x")
    axis = normalize_axis(axis, rank(x))
    for other in set(range(rank(x))) - {axis}:
        assumptions.require_at_least(sizes_of(x)[other], sizes_of(indices)[other], f"the size of axis {other}")
    places = [positions(indices, size(x, a)) if a == axis else coordinates(indices, a) for a in range(rank(x))]
    return reshape(scatter(ravel(x), flat_positions(places, extents(x)), updates, 0, mode), shape(x))


@composite()
def scatter_nd(x: Tensor, indices: Indices, updates: Tensor, mode: ScatterMode = "set") -> Tensor:
    """`scatter` to the slices that `gather_nd` would pick."""
    places, count = tuple_positions(x, indices)
    return reshape(scatter(merge_leading(x, count), places, updates, 0, mode), shape(x))


def _rows_by(ids: Tensor, x: Tensor) -> Tensor:
    """`x` with one row for each id."""
    assumptions.require_at_least(rank(x), rank(ids), "the rank of the data")
    require_same_sizes(x, ids, range(rank(ids)), "the data and its ids")
    return merge_leading(x, rank(ids))


def count_of(ids: Tensor) -> Tensor:
    """One more than the largest id, and 0 if there is none."""
    return maximum(max(wide(ids)), -1) + 1


@composite()
def segment_reduce(
    x: Number,
    ids: Indices,
    count: Indices | None = None,
    empty: Number | None = None,
    mode: Literal["sum", "mean", "sqrt_n", "prod", "max", "min"] = "sum",
) -> Tensor:
    """Row `i` of `count` reduces the slices of `x` whose id is `i`. Ids need no order, and negative ones are left out.

    `mode` is "sum", "mean", "prod", "max", "min" or "sqrt_n" (the sum over the root of the number of terms). A segment
    without slices is `empty`: by default 0, for "prod" 1, and for "max" and "min" the lowest and highest value.
    """
    count = count_of(ids) if count is None else scalar(count, "count")
    x, ids = _rows_by(ids, x), ravel(wide(ids))
    rows = where(ids < 0, count, positions(maximum(ids, 0), count))  # a spare row takes what is left out
    spare = [count + 1, *extents(x)[1:]]
    members = along(scatter_add(zeros(spare[:1], dtypes.INT64), rows, ones(shape(rows), dtypes.INT64)), 0, rank(x))
    if mode == "prod":
        result = combine_rows(ones(spare, x.dtype), rows, x, "multiply")
    elif mode in ("max", "min"):
        start = np.array((dtypes.lowest if mode == "max" else dtypes.highest)(x.dtype), x.dtype)
        result = combine_rows(full(spare, start), rows, x, "max" if mode == "max" else "min")
    else:
        is_whole = not dtypes.carries_gradient(x.dtype)
        exact = dtypes.FLOAT64 if dtypes.is_float(x.dtype) else x.dtype
        exact = dtypes.INT64 if is_whole and x.dtype.itemsize < 8 else exact
        result, terms = scatter_add(zeros(spare, exact), rows, cast(x, exact)), cast(maximum(members, 1), exact)
        if mode == "mean":
            result = truncate_divide(result, terms) if is_whole else result / terms
        elif mode == "sqrt_n":
            result = result / sqrt(terms)
        result = cast(result, x.dtype)
    return (result if empty is None else where(members > 0, result, empty))[:-1]


@composite()
def dynamic_stitch(indices: Sequence[Indices], parts: Sequence[Tensor]) -> Tensor:
    """Merges parts, so that `result[indices[n][i]]` is `parts[n][i]`. The last write stays, and other rows are zero."""
    assumptions.require_equal(len(indices), len(parts), "the numbers of indices and parts")
    rows = concatenate([ravel(wide(item)) for item in indices])
    updates = concatenate([_rows_by(ids, part) for ids, part in zip(indices, parts, strict=True)])
    blank = zeros([count_of(rows), *extents(updates)[1:]], updates.dtype)
    return scatter(blank, check_indices(rows, blank), updates)
