"""Roots, exponentials and their relatives."""

from __future__ import annotations

import math

import numpy as np

from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Tensor
from unfreeze.ops._rules import same

__all__ = ["erf", "exp", "log", "rsqrt", "sqrt", "tanh"]


@primitive(same, lambda g, out, x: g / (2 * out))
def sqrt(x: Float) -> Tensor:
    """The square root; NaN below 0."""
    return np.sqrt(x)


@composite()
def rsqrt(x: Float) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@primitive(same, lambda g, out, x: g * out)
def exp(x: Float) -> Tensor:
    """e to the power `x`."""
    return np.exp(x)


@primitive(same, lambda g, out, x: g / x)
def log(x: Float) -> Tensor:
    """The natural logarithm; -inf at 0 and NaN below."""
    return np.log(x)


@primitive(same, lambda g, out, x: g * (1 - out * out))
def tanh(x: Float) -> Tensor:
    """The hyperbolic tangent."""
    return np.tanh(x)


@primitive(same, lambda g, out, x: g * (2 / math.sqrt(math.pi) * exp(-(x * x))))
def erf(x: Float) -> Tensor:
    """The error function."""
    import scipy.special  # slow to import, and most graphs never need it

    return scipy.special.erf(x).astype(x.dtype, copy=False)
