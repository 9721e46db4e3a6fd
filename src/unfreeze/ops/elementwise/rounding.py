"""Rounding, clipping and the imitation of integer arithmetic in floats."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Float, Real, Role, Tensor
from unfreeze.core.traits import Trait
from unfreeze.ops._precision import restored, widened
from unfreeze.ops._rules import same
from unfreeze.ops.elementwise.arithmetic import ceil, divide_no_nan, floor, maximum, minimum
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.shapes.creation import identity

__all__ = ["clip", "fake_quantize", "round", "round_straight_through", "trunc"]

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


@composite(_clip_gradient, broadcasts=True, traits=Trait.CHOOSES)
def clip(x: Real, min: Bound | None = None, max: Bound | None = None) -> Tensor:
    """`x`, raised to `min` and then lowered to `max`. NaN stays. An `x` that is on a bound gets all the gradient."""
    x = identity(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _grid(min: Tensor, max: Tensor, bits: int, narrow_range: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The ends and the step of the levels, moved so that 0 is one of them."""
    if not 2 <= bits <= 16:
        raise OpError(f"expected from 2 to 16 bits, got {bits}")
    first, last = int(narrow_range), 2**bits - 1
    step = (max - min) / (last - first)
    zero = floor(clip(first - divide_no_nan(min, step), first, last) + 0.5)
    return (first - zero) * step, (last - zero) * step, step


def _fake_quantize_gradient(g: Tensor, out: Tensor, x: Tensor, min: Tensor, max: Tensor, **levels: Any) -> Any:
    low, high, _ = _grid(widened(min), widened(max), **levels)
    return _clip_gradient(g, out, widened(x), low, high)


@composite(_fake_quantize_gradient, broadcasts=True)
def fake_quantize(x: Float, min: Float, max: Float, bits: int = 8, narrow_range: bool = False) -> Tensor:
    """`x` on the nearest of `2 ** bits` even levels from about `min` to `max`, as in TensorFlow.

    The range moves so that 0 is a level, and `narrow_range` uses one level fewer. The gradient is that of `clip`.
    """
    low, high, step = _grid(widened(min), widened(max), bits, narrow_range)
    return restored(floor((clip(widened(x), low, high) - low) * divide_no_nan(1, step) + 0.5) * step + low, x)
