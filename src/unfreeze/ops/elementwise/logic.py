"""Comparisons, boolean algebra and selection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze.core import assumptions
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Mask, Real, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.ops._rules import broadcast, predicate

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "where",
]


def _on_sizes(decide: Callable[[Size, Size], bool | None]) -> Callable[..., Any]:
    return np.frompyfunc(decide, 2, 1)


@primitive(predicate, on_sizes=_on_sizes(assumptions.are_equal), traits=Trait.COMMUTATIVE | Trait.COMPARES)
def equal(x: Tensor, y: Tensor) -> Tensor:
    """`x == y`, element by element. NaN equals nothing."""
    return np.equal(x, y)


@composite(traits=Trait.COMMUTATIVE | Trait.COMPARES)
def not_equal(x: Tensor, y: Tensor) -> Tensor:
    """`x != y`, element by element. NaN differs from everything."""
    return ~equal(x, y)


@primitive(predicate, on_sizes=_on_sizes(lambda x, y: assumptions.is_nonnegative(x - y - 1)), traits=Trait.COMPARES)
def greater(x: Real, y: Real) -> Tensor:
    """`x > y`; false where either is NaN."""
    return np.greater(x, y)


@primitive(predicate, on_sizes=_on_sizes(lambda x, y: assumptions.is_nonnegative(x - y)), traits=Trait.COMPARES)
def greater_equal(x: Real, y: Real) -> Tensor:
    """`x >= y`; false where either is NaN."""
    return np.greater_equal(x, y)


@composite(traits=Trait.COMPARES)
def less(x: Real, y: Real) -> Tensor:
    """`x < y`; false where either is NaN."""
    return greater(y, x)


@composite(traits=Trait.COMPARES)
def less_equal(x: Real, y: Real) -> Tensor:
    """`x <= y`; false where either is NaN."""
    return greater_equal(y, x)


@primitive(predicate, traits=Trait.COMMUTATIVE)
def logical_and(x: Mask, y: Mask) -> Tensor:
    """True where both are."""
    return np.logical_and(x, y)


@primitive(predicate, traits=Trait.COMMUTATIVE)
def logical_or(x: Mask, y: Mask) -> Tensor:
    """True where either is."""
    return np.logical_or(x, y)


@primitive(predicate)
def logical_not(x: Mask) -> Tensor:
    """True where `x` is false."""
    return np.logical_not(x)


@composite()
def isnan(x: Float) -> Tensor:
    """True where `x` is NaN."""
    return not_equal(x, x)


@composite()
def isfinite(x: Float) -> Tensor:
    """True where `x` is neither infinite nor NaN."""
    return abs(x) < np.inf


def _where_gradient(g: Tensor, out: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Any:
    return None, where(condition, g, 0), where(condition, 0, g)


@primitive(broadcast, _where_gradient, broadcasts=True, on_sizes=True, traits=Trait.CHOOSES)
def where(condition: Mask, x: Tensor, y: Tensor) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    return np.where(condition, x, y)


def one_for_zero(x: Tensor) -> Tensor:
    """A divisor that is safe, where the result for 0 is chosen apart."""
    return where(equal(x, 0), 1, x)


@composite()
def logical_xor(x: Mask, y: Mask) -> Tensor:
    """True where exactly one is."""
    return not_equal(x, y)


@composite()
def isinf(x: Float) -> Tensor:
    """True where `x` is infinite, with either sign."""
    return equal(abs(x), np.inf)


@composite()
def isclose(x: Float, y: Float, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """True where `abs(x - y) <= atol + rtol * abs(y)`. An infinity is close only to itself."""
    close = equal(x, y) | ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y))
    return close | (isnan(x) & isnan(y)) if equal_nan else close
