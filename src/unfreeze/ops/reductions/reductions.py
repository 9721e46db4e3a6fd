"""Ops that combine the elements along some axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Axes, Inexact, Mask, Number, Ordered, Real, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import rank
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.logic import equal, isnan, where
from unfreeze.ops.reductions.cumulative import cumprod
from unfreeze.ops.shapes.creation import cast, shape, size
from unfreeze.ops.shapes.shapes import accurate_sum, broadcast_to, expand_dims

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"]


def _reduced(x: TensorType, axis: Axes, keepdims: bool) -> TensorType:
    axes = normalize_axes(axis, x.ndim)
    return x.with_shape([1 if a in axes else extent for a, extent in enumerate(x.shape) if keepdims or a not in axes])


def aligned(result: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """A reduction's result, shaped to broadcast against its operand."""
    return result if keepdims or axis is None else expand_dims(result, axis)


@primitive(
    _reduced,
    lambda g, out, x, axis, keepdims: broadcast_to(aligned(g, axis, keepdims), shape(x)),
    on_sizes=True,
    traits=Trait.REDUCES,
)
def sum(x: Number, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis` (by default all axes), in the dtype of `x`. Floats are added up in float64."""
    return accurate_sum(x, normalize_axes(axis, x.ndim), keepdims)


@composite(traits=Trait.REDUCES)
def mean(x: Inexact, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The average along `axis`; NaN for no elements."""
    wide = widened(x)
    return restored(sum(wide, axis, keepdims) / cast(size(x, axis), wide.dtype), x)


def _extremum_gradient(g: Tensor, out: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    wins = equal(x, aligned(out, axis, keepdims)) | isnan(x)
    total = widened(aligned(g, axis, keepdims))
    return where(wins, restored(total / sum(cast(wins, total.dtype), axis, keepdims=True), g), 0)


@primitive(_reduced, _extremum_gradient, traits=Trait.CHOOSES | Trait.REDUCES)
def max(x: Ordered, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element: NaN if there is one, the dtype's lowest value for none at all. Ties share the gradient."""
    return np.max(x, normalize_axes(axis, x.ndim), keepdims=keepdims, initial=dtypes.lowest(x.dtype))


@primitive(_reduced, _extremum_gradient, traits=Trait.CHOOSES | Trait.REDUCES)
def min(x: Ordered, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element: NaN if there is one, the dtype's highest value for none at all. Ties share the gradient."""
    return np.min(x, normalize_axes(axis, x.ndim), keepdims=keepdims, initial=dtypes.highest(x.dtype))


@composite()
def any(x: Mask, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether at least one element is true."""
    return max(x, axis, keepdims)


@composite()
def all(x: Mask, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return min(x, axis, keepdims)


def _argmax_type(x: TensorType, axis: int | None, keepdims: bool) -> Any:
    for position in range(x.ndim) if axis is None else (normalize_axis(axis, x.ndim),):
        assumptions.require_at_least(x.shape[position], 1, f"the size of axis {position}")
    return TensorType(dtypes.INT64, _reduced(x, axis, keepdims).shape)


@primitive(_argmax_type)
def argmax(x: Real, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 position of the first largest element, or of the first NaN. Without `axis`, `x` is read flat."""
    return np.argmax(x, axis, keepdims=keepdims).astype(np.int64)


@composite()
def argmin(x: Real, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 position of the first smallest element, or of the first NaN. Without `axis`, `x` is read flat."""
    if dtypes.is_float(x.dtype):
        return argmax(-x, axis, keepdims)
    # Negation would wrap around; this mirrors the dtype's range onto itself.
    return argmax((dtypes.lowest(x.dtype) + dtypes.highest(x.dtype)) - x, axis, keepdims)


def _prod_gradient(g: Tensor, out: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    # The product of all the others, from those before and those after. Dividing `out` by `x` would fail at zeros.
    g = aligned(g, axis, keepdims)
    for position in normalize_axes(axis, rank(x)):
        g = g * (cumprod(x, position, exclusive=True) * cumprod(x, position, exclusive=True, reverse=True))
        x = prod(x, position, keepdims=True)
    return g


@primitive(_reduced, _prod_gradient, on_sizes=True)
def prod(x: Number, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product along `axis`, in the dtype of `x`; 1 for no elements. The gradient is right at zeros too."""
    return np.prod(x, normalize_axes(axis, x.ndim), dtypes.accumulating(x.dtype), keepdims=keepdims)
