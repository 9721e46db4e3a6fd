"""Rounding to floats of eight bits or fewer."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.op import composite
from unfreeze.core.schema import DTypeLike, Float, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import producer
from unfreeze.ops._precision import widened
from unfreeze.ops.elementwise.arithmetic import abs
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.shapes.creation import cast

__all__ = ["narrow_cast"]


def _unrounded(g: Tensor, dtype: DType) -> Tensor:
    """The cotangent of a narrow float as it was before it was rounded to that dtype, in which most would be zero."""
    node = producer(g)
    if node is not None and node.op.name == "cast":
        return cast(node.inputs[0], dtype)
    if node is not None and (node.op.has(Trait.FORWARDS | Trait.RESHAPES | Trait.PERMUTES) or node.op.name == "add"):
        operands = [_unrounded(item, dtype) if item.dtype == g.dtype else item for item in node.inputs]
        return node.op(*operands, **node.attributes)
    return cast(g, dtype)


def _straight_through(g: Tensor, out: Tensor, x: Tensor, **attributes: Any) -> Tensor:
    return _unrounded(g, x.dtype)


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    return where(x < low, low, where(x > high, high, x))


@composite(_straight_through)
def narrow_cast(
    x: Float, dtype: DTypeLike, saturate: bool = True, powers: Literal["up", "down", "nearest"] = "up"
) -> Tensor:
    """`x` rounded to a float of eight bits or fewer, with the gradient of `x` itself.

    What is out of range becomes the largest value, or without `saturate` an infinity or NaN where `dtype` has one.
    `powers` is the way to round to `float8_e8m0fnu`, which holds only positive powers of two.
    """
    import ml_dtypes

    if not dtypes.is_float(dtype) or dtype.itemsize != 1:
        raise OpError(f"expected a float dtype of eight bits or fewer, got {dtype}")
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    high = float(limits.max)
    if dtype.name != "float8_e8m0fnu":
        return cast(_clamped(widened(x), -high, high) if saturate else widened(x), dtype)
    magnitude, low = abs(cast(x, "float64")), float(limits.tiny)
    inside = _clamped(magnitude, low, high)
    near = cast(cast(inside, dtype), "float64")
    below = where(near > inside, near / 2, near)
    rounds_up = inside > below if powers == "up" else inside >= 1.5 * below
    power = below if powers == "down" else where(rounds_up, 2 * below, below)
    return cast(power if saturate else where((magnitude < low) | (magnitude > high), np.nan, power), dtype)
