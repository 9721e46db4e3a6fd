"""Picking elements out of tensors, and putting tensors together."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unfreeze._util.errors import IndexRangeError, OpError
from unfreeze.core import assumptions, sizes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Indices, Like, Number, Sizes, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.ops.shapes.creation import size, zeros_like
from unfreeze.ops.shapes.shapes import expand_dims

__all__ = ["concatenate", "scatter_add", "slice", "stack", "take"]

_BEYOND_ANY_SIZE = 2**62
_LONGEST_STEP = 2**40  # longer than any axis, and short enough for arithmetic in 64 bits


class Span(NamedTuple):
    """The elements `start + step * i` for `0 <= i < length` of one axis."""

    start: Size
    step: int
    length: Size


def _clamped(bound: Size | None, extent: Size, low: Size, high: Size) -> Size | None:
    if isinstance(bound, int) and abs(bound) >= _BEYOND_ANY_SIZE:
        return high if bound > 0 else low
    if bound is None or (from_front := assumptions.is_nonnegative(bound)) is None:
        return None
    return sizes.minimum(bound, high) if from_front else sizes.maximum(bound + extent, low)


def spans(
    x: TensorType, starts: TensorType, stops: TensorType, axes: Sequence[int] | None, steps: Sequence[int] | None
) -> list[Span]:
    """What a slice takes of each axis of `x`."""
    count = len(starts.entries())
    axes = normalize_axes(range(count) if axes is None else axes, x.ndim)
    steps = (1,) * count if steps is None else steps
    if not count == len(stops.entries()) == len(axes) == len(steps) or 0 in steps:
        raise OpError("expected starts, stops, axes and steps of one length, and no step of 0")
    result = [Span(0, 1, extent) for extent in x.shape]
    for axis, step, *bounds in zip(axes, steps, starts.entries(), stops.entries(), strict=True):
        extent = x.shape[axis]
        low, high = (0, extent) if step > 0 else (-1, extent - 1)
        start, stop = (_clamped(bound, extent, low, high) for bound in bounds)
        if start is None or stop is None:
            result[axis] = Span(assumptions.unknown(), step, assumptions.unknown())
        else:
            step = max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
            distance = sizes.maximum(stop - start if step > 0 else start - stop, 0)
            result[axis] = Span(start, step, sizes.ceildiv(distance, abs(step)))
    return result


def _python_key(
    ndim: int, starts: Tensor, stops: Tensor, axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Any:
    key = [builtins.slice(None)] * ndim
    for position, (start, stop) in enumerate(zip(starts.ravel().tolist(), stops.ravel().tolist(), strict=True)):
        key[axes[position] if axes else position] = builtins.slice(start, stop, steps[position] if steps else 1)
    return (*key, ...)


def _slice_type(x: TensorType, starts: TensorType, stops: TensorType, **where: Any) -> TensorType:
    return x.with_shape([span.length for span in spans(x, starts, stops, **where)])


@primitive(
    _slice_type,
    lambda g, out, x, starts, stops, **where: unslice(g, x, starts, stops, **where),
    on_sizes=True,
    traits=Trait.SLICES,
)
def slice(
    x: Tensor, starts: Sizes, stops: Sizes, axes: Sequence[int] | None = None, steps: Sequence[int] | None = None
) -> Tensor:
    """`x[start:stop:step]` along each of `axes` (by default the leading ones). Bounds are clamped as in Python."""
    return x[_python_key(x.ndim, starts, stops, axes, steps)]


def _unslice_type(x: TensorType, like: TensorType, starts: TensorType, stops: TensorType, **where: Any) -> TensorType:
    require_shape(x, _slice_type(like, starts, stops, **where).shape, "x and the slice")
    return x.with_shape(like.shape)


@primitive(_unslice_type, lambda g, out, x, like, starts, stops, **where: slice(g, starts, stops, **where))
def unslice(
    x: Tensor,
    like: Like,
    starts: Sizes,
    stops: Sizes,
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    """Zeros in the shape of `like`, with `x` in the place that `slice` would take."""
    result = np.zeros(like.shape, x.dtype)
    result[_python_key(like.ndim, starts, stops, axes, steps)] = x
    return result


def require_shape(x: TensorType, shape: Sequence[Size], what: str) -> None:
    assumptions.require_equal(x.ndim, len(shape), f"the ranks of {what}")
    for axis, (actual, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        assumptions.require_equal(actual, wanted, f"the sizes of axis {axis} of {what}")


def out_of_range(index: int, extent: int, from_end: bool) -> IndexRangeError:
    return IndexRangeError(f"index {index} is out of range: expected {-extent if from_end else 0} <= index < {extent}")


def require_in_range(indices: Tensor, extent: int, from_end: bool) -> None:
    outside = (indices >= extent) | (indices < (-extent if from_end else 0))
    if outside.any():
        raise out_of_range(indices[outside].flat[0], extent, from_end)


def _check_indices_type(indices: TensorType, like: TensorType, axis: int) -> TensorType:
    normalize_axis(axis, like.ndim)
    return indices.with_shape(indices.shape)


@primitive(_check_indices_type)
def check_indices(indices: Indices, like: Like, axis: int = 0) -> Tensor:
    """`indices` as they are, or an error unless each is a position along `axis` of `like`, counted from the front."""
    require_in_range(indices, like.shape[axis], from_end=False)
    return indices


def _take_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    axis = normalize_axis(axis, x.ndim)
    return x.with_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@primitive(
    _take_type,
    lambda g, out, x, indices, axis: scatter_add(zeros_like(x), indices, g, axis),
    on_sizes=True,
    traits=Trait.LOOKS_UP,
)
def take(x: Tensor, indices: Indices, axis: int = 0) -> Tensor:
    """The slices of `x` at `indices` along `axis`. Negative ones count from the end; one out of range is an error."""
    require_in_range(indices, x.shape[axis], from_end=True)
    return x[(*[builtins.slice(None)] * (axis % x.ndim), indices.astype(np.intp), ...)]


def _scatter_add_type(x: TensorType, indices: TensorType, updates: TensorType, axis: int) -> TensorType:
    require_shape(updates, _take_type(x, indices, axis).shape, "updates and the indexed slices")
    return x.with_shape(x.shape)


@primitive(_scatter_add_type, lambda g, out, x, indices, updates, axis: (g, None, take(g, indices, axis)))
def scatter_add(x: Number, indices: Indices, updates: Number, axis: int = 0) -> Tensor:
    """`x` with `updates` added to the slices that `take` would pick. Repeated indices add up."""
    require_in_range(indices, x.shape[axis], from_end=True)
    result = x.copy()
    places: Any = (*[builtins.slice(None)] * (axis % x.ndim), indices.astype(np.intp))
    np.add.at(result, places, updates)
    return result


def _concatenate_type(tensors: Sequence[TensorType], axis: int) -> TensorType:
    shape = list(tensors[0].shape)
    axis = normalize_axis(axis, len(shape))
    for tensor in tensors[1:]:
        assumptions.require_equal(len(shape), tensor.ndim, "the ranks")
        for position, extent in enumerate(tensor.shape):
            if position == axis:
                shape[axis] += extent
            else:
                shape[position] = assumptions.require_equal(shape[position], extent, f"the sizes of axis {position}")
    return tensors[0].with_shape(shape)


def _concatenate_gradient(g: Tensor, out: Tensor, tensors: Sequence[Tensor], axis: int) -> Any:
    pieces, start = [], 0
    for tensor in tensors:
        stop = start + size(tensor, axis)
        pieces.append(slice(g, [start], [stop], axes=(axis,)))
        start = stop
    return (tuple(pieces),)


@primitive(_concatenate_type, _concatenate_gradient, on_sizes=True, traits=Trait.JOINS)
def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors along an existing axis."""
    return np.concatenate(tensors, axis)


@composite(traits=Trait.JOINS)
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return concatenate([expand_dims(tensor, axis) for tensor in tensors], axis)
