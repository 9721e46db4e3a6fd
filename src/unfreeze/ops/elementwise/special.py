"""The gamma function and its relatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze._util.errors import GradientError
from unfreeze.core.dtypes import Array
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Statistic, Tensor
from unfreeze.core.traits import Trait
from unfreeze.ops._rules import broadcast, same
from unfreeze.ops.elementwise.arithmetic import xlogy
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.elementwise.transcendental import exp, log, log1p

__all__ = ["betainc", "digamma", "igamma", "igammac", "lgamma", "polygamma", "zeta"]


def _scipy() -> Any:
    import scipy.special  # slow to import, and most graphs never need it

    return scipy.special


@primitive(same, lambda g, out, x: g * digamma(x), traits=Trait.ELEMENTWISE)
def lgamma(x: Float) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    return _scipy().gammaln(x)


@composite(traits=Trait.ELEMENTWISE)
def digamma(x: Float) -> Tensor:
    """The derivative of `lgamma`."""
    return polygamma(0, x)


@primitive(broadcast, lambda g, out, n, x: (None, g * polygamma(n + 1, x)), broadcasts=True, traits=Trait.ELEMENTWISE)
def polygamma(n: Statistic, x: Float) -> Tensor:
    """Derivative number `n` of `digamma`; NaN unless `n` is a whole number from 0 up. `n` gets no gradient."""
    n, x = n.astype(np.float64), x.astype(np.float64)
    return np.where((n >= 0) & (n == np.floor(n)), _scipy().polygamma(n, x) if n.any() else _scipy().psi(x), np.nan)


def differences(function: Callable[[Array], Array], at: Array, step: Array, order: int) -> Array:
    """A derivative that has no closed form, by sixth-order central differences: about 10 digits for the first."""
    if order == 0:
        return function(at)
    lower = functools.partial(differences, function, step=step, order=order - 1)
    slopes = (weight * (lower(at + k * step) - lower(at - k * step)) for k, weight in enumerate((45, -9, 1), 1))
    return np.asarray(sum(slopes) / (60 * step))


def _shape_step(shape: Array, ratio: Array) -> Array:
    """A step well inside the range over which a distribution changes with its shape parameter."""
    steepness = np.nan_to_num(np.abs(np.log(ratio)), posinf=0)
    return np.asarray(np.minimum(shape, 1 / (shape**-0.5 + steepness)) / 64)


def _zeta_gradient(g: Tensor, out: Tensor, x: Tensor, q: Tensor, order: int = 0) -> Any:
    by_q = -x * zeta_derivative(x + 1, q, order)
    if order:
        by_q = by_q - order * zeta_derivative(x + 1, q, order - 1)
    return g * zeta_derivative(x, q, order + 1), g * by_q


@primitive(broadcast, _zeta_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def zeta_derivative(x: Float, q: Float, order: int) -> Tensor:
    """A derivative of `zeta` by `x`."""
    x, q = x.astype(np.float64), q.astype(np.float64)
    step = np.minimum(x - 1, 1 / (1 + np.abs(np.log(np.abs(q))))) / 128
    return differences(lambda at: _scipy().zeta(at, q), x, step, order)


@composite()
def zeta(x: Float, q: Float) -> Tensor:
    """The Hurwitz zeta function: the sum of `(q + k) ** -x` over k = 0, 1, ..."""
    return zeta_derivative(x, q, 0)


def _require_low_order(order: int, name: str) -> None:
    if order > 1:
        raise GradientError(f"{name} has derivatives up to the second only")


def _igamma_gradient(g: Tensor, out: Tensor, a: Tensor, x: Tensor, order: int = 0) -> Any:
    _require_low_order(order, "igamma")
    density = exp(xlogy(a - 1, x) - x - lgamma(a))
    return g * igamma_derivative(a, x, order + 1), g * (density * (log(x) - digamma(a)) if order else density)


@primitive(broadcast, _igamma_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def igamma_derivative(a: Float, x: Float, order: int) -> Tensor:
    """A derivative of `igamma` by `a`."""
    a, x = a.astype(np.float64), x.astype(np.float64)

    def smaller_tail(at: Array) -> Any:  # the other is near 1, where differences drown
        return np.where(x < a, _scipy().gammainc(at, x), -_scipy().gammaincc(at, x))

    return differences(smaller_tail, a, _shape_step(a, x / a), order)


@primitive(broadcast, _igamma_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def igamma(a: Float, x: Float) -> Tensor:
    """The regularised lower incomplete gamma function."""
    return _scipy().gammainc(a, x)


@primitive(broadcast, lambda g, out, a, x: _igamma_gradient(-g, out, a, x), broadcasts=True, traits=Trait.ELEMENTWISE)
def igammac(a: Float, x: Float) -> Tensor:
    """`1 - igamma(a, x)`, accurate in the tail too."""
    return _scipy().gammaincc(a, x)


def _betainc_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor, x: Tensor, by_a: int = 0, by_b: int = 0) -> Any:
    _require_low_order(by_a + by_b, "betainc")
    upper = (b - 1) * log1p(-where(equal(b, 1) & equal(x, 1), 0, x))
    by_x = exp(xlogy(a - 1, x) + upper + lgamma(a + b) - lgamma(a) - lgamma(b))
    if by_a or by_b:
        by_x = by_x * (digamma(a + b) + (log(x) - digamma(a) if by_a else log1p(-x) - digamma(b)))
    return g * betainc_derivative(a, b, x, by_a + 1, by_b), g * betainc_derivative(a, b, x, by_a, by_b + 1), g * by_x


@primitive(broadcast, _betainc_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def betainc_derivative(a: Float, b: Float, x: Float, by_a: int, by_b: int) -> Tensor:
    """A derivative of `betainc` by `a` and `b`."""
    a, b, x = (item.astype(np.float64) for item in (a, b, x))
    mean = a / (a + b)

    def smaller_tail(p: Array, q: Array) -> Any:
        return np.where(x < mean, _scipy().betainc(p, q, x), -_scipy().betaincc(p, q, x))

    def along_b(p: Array) -> Array:
        return differences(functools.partial(smaller_tail, p), b, _shape_step(b, (1 - x) / (1 - mean)), by_b)

    return differences(along_b, a, _shape_step(a, x / mean), by_a)


@primitive(broadcast, _betainc_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def betainc(a: Float, b: Float, x: Float) -> Tensor:
    """The regularised incomplete beta function."""
    return _scipy().betainc(a, b, x)
