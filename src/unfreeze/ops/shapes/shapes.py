"""Ops that rearrange or repeat elements without changing them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Axes, Like, Number, Sizes, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.core.variable import rank
from unfreeze.ops._rules import require_broadcasts_to, shape_from
from unfreeze.ops.shapes import creation

__all__ = ["broadcast_to", "expand_dims", "flatten", "moveaxis", "reshape", "squeeze", "sum_like", "transpose"]


def _reshape_entry(x: TensorType, axis: int, entry: Size | None, zero_copies: bool) -> Size:
    """One requested size, with a 0 that means "as before" resolved. -1 stays."""
    if entry is None:
        return assumptions.unknown()
    if not isinstance(entry, int):
        # A computed size can turn out to be a special one, which a plan must guard against.
        if (nonnegative := assumptions.is_nonnegative(entry)) is None:
            return assumptions.unknown()
        if not nonnegative:
            entry = assumptions.require_equal(entry, -1, "a negative size and -1")
        elif zero_copies and not (axis < x.ndim and x.shape[axis] == entry) and assumptions.are_equal(entry, 0):
            entry = 0
    if zero_copies and entry == 0:
        assumptions.require_at_least(x.ndim, axis + 1, "the rank, for a size of 0 to copy an axis,")
        return x.shape[axis]
    return entry


def _reshape_type(x: TensorType, shape: TensorType, zero_copies: bool) -> TensorType:
    if x.sizes is None:
        special = (-1, 0) if zero_copies else (-1,)
        return x.with_shape(
            [assumptions.unknown() if size is None or size in special else size for size in shape.entries()]
        )
    wanted = [_reshape_entry(x, axis, entry, zero_copies) for axis, entry in enumerate(shape.entries())]
    asked = tuple(wanted)

    def refusal(expected: str) -> OpError:
        before, after = map(assumptions.shown_shape, (x.shape, asked))
        return OpError(f"cannot reshape {before} to {after}: expected {expected}")

    if wanted.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in wanted):
        raise refusal("sizes that are not negative, but for one -1")
    total = sizes.product(x.shape)
    if -1 in wanted:
        known = sizes.product(size for size in wanted if size != -1)
        if assumptions.are_equal(known, 0):
            raise refusal("no size of 0 beside a -1")
        wanted[wanted.index(-1)] = total // known
    if assumptions.are_equal(sizes.product(wanted), total) is False:
        raise refusal(f"a shape with {assumptions.shown(total)} elements")
    return x.with_shape(wanted)


def _reshape_gradient(g: Tensor, out: Tensor, x: Tensor, *others: Any, **attributes: Any) -> Tensor:
    return reshape(g, creation.shape(x))


@primitive(_reshape_type, _reshape_gradient, on_sizes=True, traits=Trait.RESHAPES)
def reshape(x: Tensor, shape: Sizes, *, zero_copies: bool = False) -> Tensor:
    """The same elements in another shape, whose sizes may be ints, names of sizes or integer variables.

    One size may be -1. With `zero_copies`, a size of 0 keeps that axis of `x`, as in ONNX.
    """
    return x.reshape([x.shape[axis] if zero_copies and size == 0 else size for axis, size in enumerate(shape.flat)])


def _inserted(shape: Sequence[Size], axis: int | Sequence[int]) -> list[Size]:
    count = 1 if isinstance(axis, int) else len(axis)
    result = list(shape)
    for position in sorted(normalize_axes(axis, len(shape) + count)):
        result.insert(position, 1)
    return result


@primitive(
    lambda x, axis: x.with_shape(_inserted(x.shape, axis)),
    lambda g, out, x, axis: squeeze(g, axis),
    on_sizes=True,
    traits=Trait.RESHAPES,
)
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """Inserts axes of size 1, at these positions of the result."""
    return x.reshape(_inserted(x.shape, axis))


def _squeeze_type(x: TensorType, axis: Axes) -> TensorType:
    if axis is None:
        ones = [assumptions.are_equal(size, 1) for size in x.shape]
        kept = [size for size, is_one in zip(x.shape, ones, strict=True) if not is_one]
        return TensorType(x.dtype, None) if None in ones else x.with_shape(kept)
    axes = normalize_axes(axis, x.ndim)
    for position in axes:
        assumptions.require_equal(x.shape[position], 1, f"the size of axis {position} and 1")
    return x.with_shape([size for position, size in enumerate(x.shape) if position not in axes])


@primitive(_squeeze_type, _reshape_gradient, on_sizes=True, traits=Trait.RESHAPES)
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Removes the given axes, which must have size 1; by default, all such axes."""
    return np.squeeze(x, axis)


@composite(traits=Trait.RESHAPES)
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    """A matrix, whose rows run over the axes before `axis` and whose columns run over the rest."""
    if not -rank(x) <= axis <= rank(x):
        raise OpError(f"expected an axis from {-rank(x)} to {rank(x)}, got {axis}")
    axes = range(rank(x))
    return reshape(x, (creation.size(x, axes[:axis]), creation.size(x, axes[axis:])))


def permutation(axes: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(reversed(range(ndim)))
    if len(axes) != ndim:
        raise OpError(f"expected axes to order all {ndim} axes, got {tuple(axes)}")
    return normalize_axes(axes, ndim)


def _transpose_gradient(g: Tensor, out: Tensor, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    return transpose(g, None if axes is None else np.argsort(permutation(axes, len(axes))).tolist())


@primitive(
    lambda x, axes: x.with_shape([x.shape[a] for a in permutation(axes, x.ndim)]),
    _transpose_gradient,
    on_sizes=True,
    traits=Trait.PERMUTES,
)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Reorders the axes; by default, reverses them."""
    return np.transpose(x, axes)


@composite(traits=Trait.PERMUTES)
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """Moves one axis to a new position, and keeps the others in order."""
    (source,), (destination,) = normalize_axes(source, rank(x)), normalize_axes(destination, rank(x))
    order = [axis for axis in range(rank(x)) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def _broadcast_to_type(x: TensorType, shape: TensorType) -> TensorType:
    target = shape_from(shape)
    require_broadcasts_to(x.shape, target)
    return x.with_shape(target)


@primitive(_broadcast_to_type, lambda g, out, x, shape: g, broadcasts=True, on_sizes=True, traits=Trait.REPEATS)
def broadcast_to(x: Tensor, shape: Sizes) -> Tensor:
    """Repeats `x` along new leading axes and axes of size 1, until it has this shape."""
    return np.broadcast_to(x, tuple(shape.flat))


def _sum_like_type(x: TensorType, like: TensorType) -> TensorType:
    require_broadcasts_to(like.shape, x.shape)
    return x.with_shape(like.shape)


def accurate_sum(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    # NumPy adds float32 naively along any axis but the last, which loses digits on long ones.
    total: Any = np.sum(x, axes, dtypes.accumulating(x.dtype), keepdims=keepdims)
    return np.asarray(total).astype(x.dtype, copy=False)


@primitive(_sum_like_type, lambda g, out, x, like: broadcast_to(g, creation.shape(x)))
def sum_like(x: Number, like: Like) -> Tensor:
    """Sums `x` down to the shape of `like`, which undoes broadcasting."""
    padded = (1,) * (x.ndim - like.ndim) + like.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (accurate_sum(x, axes, keepdims=True) if axes else x).reshape(like.shape)


def _check_shape_type(x: TensorType, like: TensorType) -> TensorType:
    if x.ndim != like.ndim or any(
        assumptions.are_equal(a, b) is False for a, b in zip(x.shape, like.shape, strict=True)
    ):
        raise OpError(f"expected shape {assumptions.shown_shape(like.shape)}, got {assumptions.shown_shape(x.shape)}")
    return x.with_shape(like.shape)


@primitive(_check_shape_type, lambda g, out, x, like: g)
def check_shape(x: Tensor, like: Like) -> Tensor:
    """`x` as it is, or an error unless it has exactly the shape of `like`."""
    return x
