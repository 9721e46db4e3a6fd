"""Reductions that are built from sums and extremes: spreads, norms, distances and counts."""

from __future__ import annotations

import math

from unfreeze.core import dtypes
from unfreeze.core.op import composite, no_gradient
from unfreeze.core.schema import Axes, Float, Inexact, Mask, Tensor
from unfreeze.core.variable import rank
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.arithmetic import maximum, square, xlogy
from unfreeze.ops.elementwise.complex import is_complex
from unfreeze.ops.elementwise.logic import equal, isfinite, one_for_zero, where
from unfreeze.ops.elementwise.transcendental import exp, log, sqrt
from unfreeze.ops.reductions.reductions import aligned, max, mean, min, sum
from unfreeze.ops.shapes.coordinates import coordinates
from unfreeze.ops.shapes.creation import cast, shape, size, stop_gradient
from unfreeze.ops.shapes.shapes import broadcast_to, squeeze

__all__ = [
    "clip_by_norm", "cosine_similarity", "count_nonzero", "entropy", "first_index", "last_index", "logsumexp",
    "moments", "norm", "std", "var",
]  # fmt: skip


def _root(x: Tensor, degree: float = 2) -> Tensor:
    """With gradient 0 at 0, where it would be infinite."""
    return where(equal(x, 0), 0, sqrt(one_for_zero(x)) if degree == 2 else one_for_zero(x) ** (1 / degree))


def _dropped(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return x if keepdims else squeeze(x, tuple(range(rank(x))) if axis is None else axis)


@composite()
def logsumexp(x: Float, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow; -inf for no elements."""
    wide = widened(x)
    peak = stop_gradient(max(wide, axis, keepdims))
    peak = where(isfinite(peak), peak, 0)
    return restored(log(sum(exp(wide - aligned(peak, axis, keepdims)), axis, keepdims)) + peak, x)


@composite()
def var(x: Float, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The variance: the squared distances from the mean, summed and divided by their number less `ddof`."""
    wide = widened(x)
    squares = sum(square(wide - mean(wide, axis, keepdims=True)), axis, keepdims)
    return restored(squares / cast(maximum(size(x, axis) - ddof, 0), wide.dtype), x)


@composite()
def std(x: Float, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The square root of `var`. Its gradient is 0 where all elements are equal."""
    return restored(_root(var(widened(x), axis, keepdims, ddof=ddof)), x)


@composite()
def moments(x: Float, axis: Axes = None, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    return mean(x, axis, keepdims), var(x, axis, keepdims)


@composite()
def norm(x: Inexact, axis: Axes = None, keepdims: bool = False, *, ord: float = 2) -> Tensor:
    """The vector norm of order `ord`, which may be 0 or infinite, over all of `axis`. Its gradient at 0 is 0."""
    x = abs(x) if is_complex(x) or ord != 2 else x
    if ord == 0:
        return cast(count_nonzero(x, axis, keepdims), x.dtype)
    if ord == 1:
        return sum(x, axis, keepdims)
    if ord == -math.inf:
        return min(x, axis, keepdims)
    if ord == math.inf:
        return maximum(max(x, axis, keepdims), 0)
    # Dividing by the dominant element keeps the powers from overflowing or vanishing.
    wide = widened(x)
    scale = stop_gradient((max if ord > 0 else min)(abs(wide), axis, keepdims=True))
    scale = where(isfinite(scale) & (scale > 0), scale, 1)
    unit = wide / scale
    powers = square(unit) if ord == 2 else where(equal(unit, 0), 0 if ord > 0 else math.inf, one_for_zero(unit) ** ord)
    return restored(_dropped(_root(sum(powers, axis, keepdims=True), ord) * scale, axis, keepdims), x)


@composite()
def clip_by_norm(x: Float, limit: Float, axis: Axes = None) -> Tensor:
    """`x`, scaled down where its Euclidean norm over `axis` is above `limit`."""
    length, bound = norm(widened(x), axis, keepdims=True), widened(limit)
    within = length <= bound
    return restored(widened(x) * where(within, 1, bound / where(within, 1, length)), x)


@composite()
def cosine_similarity(x: Float, y: Float, axis: Axes = -1, keepdims: bool = False) -> Tensor:
    """The cosine of the angle between vectors that run along `axis`; 0 if either is all zeros."""
    a, b = (widened(broadcast_to(item, shape(x * y))) for item in (x, y))
    a, b = (item / one_for_zero(norm(item, axis, keepdims=True)) for item in (a, b))
    return restored(sum(a * b, axis, keepdims), x)


@composite()
def entropy(p: Float, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`-sum(p * log(p))`, in nats, to which a probability of 0 adds nothing. `p` is not normalised first."""
    return -sum(xlogy(p, p), axis, keepdims)


@composite(no_gradient)
def count_nonzero(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero, as int64. NaN counts."""
    return sum(cast(cast(x, dtypes.BOOL), dtypes.INT64), axis, keepdims)


@composite()
def first_index(condition: Mask, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The int64 position of the first true element along `axis`, or -1 if there is none."""
    length = size(condition, axis)
    first = min(where(condition, coordinates(condition, axis), length), axis, keepdims)
    return where(first < length, first, -1)


@composite()
def last_index(condition: Mask, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The int64 position of the last true element along `axis`, or -1 if there is none."""
    return maximum(max(where(condition, coordinates(condition, axis), -1), axis, keepdims), -1)
