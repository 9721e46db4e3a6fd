"""Roots, exponentials and their relatives."""

from __future__ import annotations

import math

import numpy as np

from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Inexact, Tensor
from unfreeze.core.traits import Trait
from unfreeze.ops._rules import same

__all__ = ["erf", "erfc", "exp", "expm1", "log", "log1p", "rsqrt", "sqrt", "tanh"]


@primitive(same, lambda g, out, x: g / (2 * out), traits=Trait.ELEMENTWISE | Trait.SINGULAR_AT_ZERO)
def sqrt(x: Inexact) -> Tensor:
    """The square root; NaN below 0."""
    return np.sqrt(x)


@composite(traits=Trait.ELEMENTWISE | Trait.SINGULAR_AT_ZERO)
def rsqrt(x: Inexact) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@primitive(same, lambda g, out, x: g * out, traits=Trait.ELEMENTWISE)
def exp(x: Inexact) -> Tensor:
    """e to the power `x`."""
    return np.exp(x)


@primitive(same, lambda g, out, x: g / x, traits=Trait.ELEMENTWISE | Trait.SINGULAR_AT_ZERO)
def log(x: Inexact) -> Tensor:
    """The natural logarithm; -inf at 0 and NaN below."""
    return np.log(x)


@primitive(same, lambda g, out, x: g * (1 - out * out), traits=Trait.ELEMENTWISE)
def tanh(x: Inexact) -> Tensor:
    """The hyperbolic tangent."""
    return np.tanh(x)


@primitive(same, lambda g, out, x: g * (2 / math.sqrt(math.pi) * exp(-(x * x))), traits=Trait.ELEMENTWISE)
def erf(x: Float) -> Tensor:
    """The error function."""
    import scipy.special  # slow to import, and most graphs never need it

    return scipy.special.erf(x).astype(x.dtype, copy=False)


@primitive(same, lambda g, out, x: g * (-2 / math.sqrt(math.pi) * exp(-(x * x))), traits=Trait.ELEMENTWISE)
def erfc(x: Float) -> Tensor:
    """`1 - erf(x)`, accurate for large `x` too."""
    import scipy.special

    return scipy.special.erfc(x)


@primitive(same, lambda g, out, x: g * exp(x), traits=Trait.ELEMENTWISE)
def expm1(x: Float) -> Tensor:
    """`exp(x) - 1`, accurate near 0 too."""
    return np.expm1(x)


@primitive(same, lambda g, out, x: g / (1 + x), traits=Trait.ELEMENTWISE)
def log1p(x: Float) -> Tensor:
    """`log(1 + x)`, accurate near 0 too."""
    return np.log1p(x)
