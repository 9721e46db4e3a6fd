"""Gathers, scatters, segments, ranks and counts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.samediff.settings import as_indices, as_sizes, count_from, number_from, reduced_axes
from unfreeze.formats.samediff.table import (
    B,
    D,
    I,
    Is,
    MaybeI,
    T,
    backward,
    dtype_of,
    kernel,
    pull_back,
)
from unfreeze.ops.indexing.subscript import END


@kernel("gather")
def gather(
    x: Variable, indices: Variable | None = None, given: Variable | None = None, *, axis: I = 0, listed: Is = ()
) -> Any:
    if indices is not None:
        return ops.take(x, as_indices(indices), number_from(given, axis))
    if not listed:
        raise OpError("expected indices as an input or among the i_args")
    return ops.take(x, listed[0] if len(listed) == 1 else list(listed), axis)


@kernel("gather_nd")
def gather_nd(x: Variable, indices: Variable) -> Any:
    return ops.gather_nd(x, as_indices(indices))


@kernel("embedding_lookup")
def embedding_lookup(first: Variable, second: Variable, *others: Variable) -> Any:
    """Of several tables, each is one row."""
    inputs = [first, second, *others]
    return ops.take(ops.stack(inputs[:-1]) if others else first, as_indices(inputs[-1]))


def _register_scatter(name: str, scatter: Callable[..., Any], mode: str) -> None:
    @kernel(name)
    def update(x: Variable, indices: Variable, updates: Variable) -> Any:
        return borrowed.updated(scatter, x, as_indices(indices), as_dtype(updates, x.dtype), mode)


for _name, _mode in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "max",
    "min": "min",
    "upd": "set",
}.items():
    _register_scatter(f"scatter_{_name}", ops.scatter, _mode)
for _name, _mode in {"add": "add", "sub": "subtract", "update": "set"}.items():
    _register_scatter(f"scatter_nd_{_name}", ops.scatter_nd, _mode)


@kernel("scatter_nd")
def scatter_nd(indices: Variable, updates: Variable, shape: Variable) -> Any:
    return ops.scatter_nd(ops.zeros(as_sizes(shape), updates.dtype), as_indices(indices), updates, "add")


@kernel("scatter_update")
def scatter_update(x: Variable, updates: Variable, *, operation: I, count: I, rest: Is) -> Any:
    """`rest` has the `count` axes of each slice, then the number of indices, then the indices."""
    modes = {0: "add", 1: "subtract", 2: "multiply", 3: "divide", 4: "set", 5: "set", 6: "set"}
    if operation not in modes:
        raise OpError(f"expected an operation from 0 to 6, got {operation}")
    inner, indices = sorted(normalize_axes(rest[:count], rank(x))), list(rest[count + 1 :])
    order = [axis for axis in range(rank(x)) if axis not in inner] + inner
    moved = ops.transpose(x, order)
    rows = ops.flatten(moved, rank(x) - count)
    news = ops.flatten(ops.transpose(as_dtype(updates, x.dtype), order), rank(x) - count)[: len(indices)]
    if operation in (4, 5):  # the update comes first, so repeats have to go one by one
        for number, index in enumerate(indices):
            old, new = rows[index], news[number]
            rows = ops.scatter(rows, index, new - old if operation == 4 else borrowed.divided(new, old))
    else:
        rows = borrowed.updated(ops.scatter, rows, indices, news, modes[operation])
    return ops.transpose(ops.reshape(rows, ops.shape(moved)), np.argsort(order).tolist())


def _register_segments(mode: borrowed.SegmentMode) -> None:
    def ordered(x: Variable, ids: Variable) -> Any:
        return ops.segment_reduce(x, as_indices(ids), None, int(mode == "prod"), mode)

    @kernel(f"unsorted_segment_{mode}")
    def unordered(x: Variable, ids: Variable, given: Variable | None = None, *, count: MaybeI = None) -> Any:
        return borrowed.unsorted_segments(x, as_indices(ids), count_from(given, count, "the number of segments"), mode)

    @kernel(f"unsorted_segment_{mode}_bp")
    def unordered_bp(x: Variable, ids: Variable, gradient: Variable, given: Variable | None = None) -> Any:
        return pull_back(lambda x, ids: unordered(x, ids, ops.size(gradient, 0)), [x, ids], [gradient])

    if mode != "sqrt_n":
        kernel(f"segment_{mode}")(ordered)
        backward(f"segment_{mode}_bp", ordered)


for _reduction in ("sum", "mean", "sqrt_n", "prod", "max", "min"):
    _register_segments(_reduction)


@kernel("dynamic_partition")
def dynamic_partition(x: Variable, ids: Variable, *, count: I) -> Any:
    return ops.dynamic_partition(x, as_indices(ids), count)


@kernel("dynamic_partition_bp")
def dynamic_partition_bp(x: Variable, ids: Variable, *gradients: Variable, count: I) -> Any:
    return pull_back(functools.partial(dynamic_partition, count=count), [x, ids], gradients)


@kernel("dynamic_stitch")
def dynamic_stitch(*inputs: Variable) -> Any:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    return ops.dynamic_stitch(list(map(as_indices, indices)), [as_dtype(part, parts[0].dtype) for part in parts])


@kernel("invert_permutation")
def invert_permutation(order: Variable) -> Any:
    return as_dtype(ops.invert_permutation(as_sizes(order)), order.dtype)


def _by_rows(condition: Variable, x: Variable) -> Any:
    """A vector chooses among the rows of a tensor of higher rank."""
    mask = as_dtype(condition, dtypes.BOOL)
    is_rows = mask.shape is not None and x.shape is not None and len(mask.shape) == 1
    return ops.expand_dims(mask, range(1, rank(x))) if is_rows else mask


@kernel("Where")
def where(condition: Variable, x: Variable | None = None, y: Variable | None = None) -> Any:
    if x is None or y is None:
        return ops.argwhere(condition)
    return ops.where(_by_rows(condition, x), x, as_dtype(y, x.dtype))


@kernel("where_np")
def where_np(condition: Variable, x: Variable | None = None, y: Variable | None = None) -> Any:
    """With a condition for each element, this is NumPy's `place`: the values of `y` go, in order, where it holds."""
    if x is None or y is None:
        return ops.nonzero(condition)
    if rank(condition) != rank(x):
        return where(condition, x, y)
    places = ops.argwhere(ops.reshape(condition, -1))[:, 0]
    values = ops.take(ops.reshape(as_dtype(y, x.dtype), -1), ops.iota(ops.size(places)) % ops.size(y))
    return ops.reshape(ops.scatter(ops.reshape(x, -1), places, values), ops.shape(x))


@kernel("top_k")
def top_k(x: Variable, given: Variable | None = None, *, k: I = 1, by_value: B = True) -> Any:
    values, places = ops.top_k(x, count_from(given, k, "k"))
    if not by_value:
        places = ops.sort(places)
        values = ops.take_along_axis(x, places)
    return values, places


@kernel("in_top_k")
def in_top_k(scores: Variable, targets: Variable, given: Variable | None = None, *, k: MaybeI = None) -> Any:
    return ops.in_top_k(scores, as_indices(targets), count_from(given, k, "k"))


@kernel("nth_element")
def nth_element(x: Variable, n: Variable, *, descending: I = 0) -> Any:
    return ops.nth_element(x, as_indices(n), -1, bool(descending))


@kernel("percentile")
def percentile(x: Variable, *, axes: Is = (), q: T, interpolation: T = 2.0, keepdims: T = 0.0) -> Any:
    if interpolation not in (0, 1, 2):
        raise OpError(f"expected the interpolation 0 (lower), 1 (higher) or 2 (nearest), got {interpolation}")
    by = functools.partial(ops.percentile, x, q, axes or None, bool(keepdims))
    if interpolation != 2:
        return by("higher" if interpolation else "lower")
    share = ops.cast(ops.size(x, axes or None) - 1, dtypes.FLOAT64) * (q / 100) % 1
    return ops.where(share > 0.5, by("higher"), by("lower"))  # a tie goes down, not to the even position


@kernel("ismax")
def ismax(x: Variable, *, axes: Is = ()) -> Any:
    inner = sorted(normalize_axes(reduced_axes(None, axes), rank(x)))
    order = [axis for axis in range(rank(x)) if axis not in inner] + inner
    moved = ops.transpose(x, order)
    rows = ops.flatten(moved, rank(x) - len(inner))
    hot = ops.one_hot(ops.argmax(rows, 1), ops.size(rows, 1), dtype=x.dtype)
    return ops.transpose(ops.reshape(hot, ops.shape(moved)), np.argsort(order).tolist())


@kernel("unique_with_counts")
def unique_with_counts(x: Variable) -> Any:
    values, _, inverse, counts = ops.unique(x, sorted=False)
    return values, inverse, counts


@kernel("unique")
def unique(x: Variable) -> Any:
    return unique_with_counts(x)[:2]


@kernel("listdiff")
def listdiff(x: Variable, y: Variable) -> Any:
    values, places = ops.setdiff(x, as_dtype(y, x.dtype))
    return values, ops.cast(places, dtypes.INT32)


@kernel("bincount")
def bincount(x: Variable, *others: Variable, least: I = 0, most: I = END, number: MaybeI = None) -> Any:
    """The other inputs are the weights, the two limits of the length, or all three."""
    x, weights = as_dtype(x, dtypes.INT64), others[0] if len(others) % 2 else None
    weights = None if weights is None or 0 in (weights.shape or ()) else weights
    limits = [as_dtype(as_scalar(item), dtypes.INT64) for item in others[-2:]] if len(others) > 1 else [least, most]
    length = ops.minimum(ops.maximum(ops.maximum(ops.max(x), -1) + 1, limits[0]), limits[1])
    return as_dtype(ops.bincount(x, weights, length), dtype_of(number or 9) if weights is None else None)


@kernel("histogram")
def histogram(x: Variable, *, bins: I) -> Any:
    return ops.histogram(x, ops.min(x), ops.max(x), bins)


@kernel("histogram_fixed_width")
def histogram_fixed_width(x: Variable, limits: Variable, given: Variable | None = None, *, bins: I = 100) -> Any:
    low, high = ops.reshape(as_dtype(limits, dtypes.FLOAT64), 2)
    return ops.histogram(as_dtype(x, dtypes.FLOAT64), low, high, count_from(given, bins, "the number of bins"))


@kernel("confusion_matrix")
def confusion_matrix(
    labels: Variable, predictions: Variable, weights: Variable | None = None, *, classes: MaybeI = None, dtype: D = None
) -> Any:
    return as_dtype(ops.confusion_matrix(as_indices(labels), as_indices(predictions), classes, weights), dtype)
