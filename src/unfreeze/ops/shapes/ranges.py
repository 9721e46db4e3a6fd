"""Tensors made from sizes and a few numbers: fills, ranges, grids and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import DTypeLike, Float, Indices, Real, Sizes, Tensor
from unfreeze.core.types import TensorType, normalize_axis
from unfreeze.core.variable import rank
from unfreeze.ops.elementwise.arithmetic import maximum
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.reductions.reductions import max
from unfreeze.ops.shapes.coordinates import along, ravel, scalar, wide
from unfreeze.ops.shapes.creation import cast, iota, size, zero_of
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims

__all__ = ["arange", "full", "linspace", "meshgrid", "one_hot", "ones", "sequence_mask", "zeros"]


@composite()
def full(shape: Sizes, value: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of this shape that is `value` everywhere, in the dtype of `value` unless another is given."""
    return broadcast_to(value if dtype is None else cast(value, dtype), shape)


@composite()
def zeros(shape: Sizes, dtype: DTypeLike = "float32") -> Tensor:
    """Zeros of this shape; for strings, empty ones."""
    return broadcast_to(zero_of(dtype), shape)


@composite()
def ones(shape: Sizes, dtype: DTypeLike = "float32") -> Tensor:
    """Ones of this shape."""
    return broadcast_to(np.ones((), dtype), shape)


def _range_length_type(*bounds: TensorType) -> TensorType:
    for bound in bounds:
        assumptions.require_equal(bound.ndim, 0, "the rank of start, stop or step and that of a scalar")
    return TensorType(dtypes.INT64, ())


def _range_length_sizes(*bounds: Any) -> Any:
    start, stop, step = (bound.item() for bound in bounds)
    if not isinstance(step, int) or step == 0:
        return None
    return sizes.ceildiv(sizes.maximum(stop - start if step > 0 else start - stop, 0), abs(step))


@primitive(_range_length_type, on_sizes=_range_length_sizes)
def range_length(start: Real, stop: Real, step: Real) -> Tensor:
    """How many elements `arange` gives."""
    if step == 0:
        raise OpError("expected a step other than 0")
    if not dtypes.is_float(start.dtype):
        return _range_length_sizes(start, stop, step)
    count = np.ceil((stop - start) / step)
    if not np.isfinite(count):
        raise OpError(f"expected a finite range, got {start} to {stop} in steps of {step}")
    return np.maximum(count, 0)


@composite()
def arange(start: Real, stop: Real | None = None, step: Real = 1) -> Tensor:
    """`start`, `start + step`, ... up to but not including `stop`, in their dtype. One argument is the `stop`."""
    if stop is None:
        start, stop = zero_of(start.dtype), start
    steps = iota(range_length(start, stop, step))
    if not dtypes.is_float(start.dtype):
        return start + cast(steps, start.dtype) * step
    return cast(cast(start, dtypes.FLOAT64) + cast(steps, dtypes.FLOAT64) * cast(step, dtypes.FLOAT64), start.dtype)


@composite()
def linspace(start: Float, stop: Float, count: Indices, endpoint: bool = True) -> Tensor:
    """`count` evenly spaced values from `start` to `stop`, along a new first axis if those are not scalars."""
    first, last, count = cast(start, dtypes.FLOAT64), cast(stop, dtypes.FLOAT64), scalar(count, "count")
    steps, intervals = along(iota(count), 0, rank(last - first) + 1), maximum(count - int(endpoint), 1)
    values = first + cast(steps, dtypes.FLOAT64) * ((last - first) / cast(intervals, dtypes.FLOAT64))
    return cast(where(equal(steps, intervals), last, values), start.dtype)


@composite()
def meshgrid(vectors: Sequence[Tensor], indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """One grid for each vector, which varies along that vector's axis. With "xy", the first two axes swap."""
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [size(vectors[axis]) for axis in axes]
    return tuple(
        broadcast_to(along(ravel(vector), axis, len(axes)), shape) for vector, axis in zip(vectors, axes, strict=True)
    )


@composite(no_gradient)
def one_hot(indices: Indices, depth: Indices, axis: int = -1, dtype: DTypeLike = "float32") -> Tensor:
    """A new axis of size `depth` that is 1 at each index and 0 elsewhere; all 0 unless `0 <= index < depth`."""
    axis = normalize_axis(axis, rank(indices) + 1)
    classes = along(iota(scalar(depth, "depth")), axis, rank(indices) + 1)
    return cast(equal(expand_dims(wide(indices), axis), classes), dtype)


@composite(no_gradient)
def sequence_mask(lengths: Indices, width: Indices | None = None, dtype: DTypeLike = "bool") -> Tensor:
    """A new last axis that is true before each length. Its size is `width`, by default the largest length."""
    width = maximum(max(wide(lengths)), 0) if width is None else scalar(width, "width")
    return cast(iota(width) < expand_dims(wide(lengths), -1), dtype)
