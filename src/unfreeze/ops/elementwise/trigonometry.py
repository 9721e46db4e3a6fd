"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Inexact, Tensor
from unfreeze.core.traits import Trait
from unfreeze.ops._rules import broadcast, same
from unfreeze.ops.elementwise.complex import imag, real
from unfreeze.ops.elementwise.logic import one_for_zero
from unfreeze.ops.elementwise.transcendental import sqrt

__all__ = [
    "acos", "acosh", "angle", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "hypot", "sin", "sinh", "tan",
]  # fmt: skip


@primitive(same, lambda g, out, x: g * cos(x), traits=Trait.ELEMENTWISE)
def sin(x: Inexact) -> Tensor:
    """The sine of an angle in radians."""
    return np.sin(x)


@primitive(same, lambda g, out, x: -g * sin(x), traits=Trait.ELEMENTWISE)
def cos(x: Inexact) -> Tensor:
    """The cosine of an angle in radians."""
    return np.cos(x)


@primitive(same, lambda g, out, x: g * (1 + out * out), traits=Trait.ELEMENTWISE)
def tan(x: Inexact) -> Tensor:
    """The tangent of an angle in radians."""
    return np.tan(x)


@primitive(same, lambda g, out, x: g / sqrt((1 - x) * (1 + x)), traits=Trait.ELEMENTWISE)
def asin(x: Float) -> Tensor:
    """The inverse sine; NaN outside [-1, 1]."""
    return np.arcsin(x)


@primitive(same, lambda g, out, x: -g / sqrt((1 - x) * (1 + x)), traits=Trait.ELEMENTWISE)
def acos(x: Float) -> Tensor:
    """The inverse cosine; NaN outside [-1, 1]."""
    return np.arccos(x)


@primitive(same, lambda g, out, x: g / (1 + x * x), traits=Trait.ELEMENTWISE)
def atan(x: Float) -> Tensor:
    """The inverse tangent."""
    return np.arctan(x)


def _hypot_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Any:
    radius = one_for_zero(out)
    return g * (x / radius), g * (y / radius)


@primitive(broadcast, _hypot_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def hypot(x: Float, y: Float) -> Tensor:
    """`sqrt(x * x + y * y)` without overflow. Its gradient at the origin is 0."""
    return np.hypot(x, y)


def _atan2_gradient(g: Tensor, out: Tensor, y: Tensor, x: Tensor) -> Any:
    radius = one_for_zero(hypot(x, y))
    return g * (x / radius / radius), -g * (y / radius / radius)


@primitive(broadcast, _atan2_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def atan2(y: Float, x: Float) -> Tensor:
    """The angle of the point `(x, y)`, from -pi to pi. Its gradient at the origin is 0."""
    return np.arctan2(y, x)


@composite(traits=Trait.ELEMENTWISE)
def angle(x: Inexact) -> Tensor:
    """The argument of a complex number, from -pi to pi."""
    return atan2(imag(x), real(x))


@primitive(same, lambda g, out, x: g * cosh(x), traits=Trait.ELEMENTWISE)
def sinh(x: Inexact) -> Tensor:
    """The hyperbolic sine."""
    return np.sinh(x)


@primitive(same, lambda g, out, x: g * sinh(x), traits=Trait.ELEMENTWISE)
def cosh(x: Inexact) -> Tensor:
    """The hyperbolic cosine."""
    return np.cosh(x)


@primitive(same, lambda g, out, x: g / hypot(x, 1), traits=Trait.ELEMENTWISE)
def asinh(x: Float) -> Tensor:
    """The inverse hyperbolic sine."""
    return np.arcsinh(x)


@primitive(same, lambda g, out, x: g / (sqrt(x - 1) * sqrt(x + 1)), traits=Trait.ELEMENTWISE)
def acosh(x: Float) -> Tensor:
    """The inverse hyperbolic cosine; NaN below 1."""
    return np.arccosh(x)


@primitive(same, lambda g, out, x: g / ((1 - x) * (1 + x)), traits=Trait.ELEMENTWISE)
def atanh(x: Float) -> Tensor:
    """The inverse hyperbolic tangent; NaN outside [-1, 1]."""
    return np.arctanh(x)
