"""Rounding, clipping and the imitation of integer arithmetic in floats."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Float, Real, Role, Tensor
from unfreeze.ops._arithmetic import ceil, floor, maximum, minimum
from unfreeze.ops._creation import identity
from unfreeze.ops._logic import where
from unfreeze.ops._rules import same

__all__ = ["clip", "round", "round_straight_through", "trunc"]

Bound: TypeAlias = Annotated[Any, Role("iuf", learned=False)]


@primitive(same, no_gradient)
def round(x: Real) -> Tensor:
    """The nearest whole number; halves go to the even one."""
    return np.rint(x) if dtypes.is_float(x.dtype) else x


@composite(no_gradient)
def trunc(x: Float) -> Tensor:
    """The nearest whole number toward zero."""
    return where(x < 0, ceil(x), floor(x))


@composite(lambda g, out, x: g)
def round_straight_through(x: Float) -> Tensor:
    """`round(x)` with the gradient of `x` itself, so that a quantised model can be trained."""
    return round(x)


def _clip_gradient(g: Tensor, out: Tensor, x: Tensor, min: Tensor, max: Tensor) -> Any:
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    return (
        where((x >= low) & (x <= high), g, 0),
        None if min is None else where((x < min) & (min <= high), g, 0),
        None if max is None else where((x > max) | (max < low), g, 0),
    )


@composite(_clip_gradient, broadcasts=True)
def clip(x: Real, min: Bound | None = None, max: Bound | None = None) -> Tensor:
    """`x`, raised to `min` and then lowered to `max`. NaN stays. An `x` that is on a bound gets all the gradient."""
    x = identity(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)
