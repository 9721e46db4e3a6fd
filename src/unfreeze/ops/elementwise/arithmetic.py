"""Arithmetic, element by element, with NumPy's broadcasting."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Exponent, Float, Inexact, Integer, Number, Real, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.ops._rules import broadcast, same
from unfreeze.ops.elementwise.complex import conj, is_complex, real, real_type
from unfreeze.ops.elementwise.logic import equal, isnan, one_for_zero, where
from unfreeze.ops.elementwise.transcendental import log
from unfreeze.ops.shapes.creation import cast

__all__ = [
    "abs",
    "add",
    "ceil",
    "divide",
    "divide_no_nan",
    "floor",
    "floor_divide",
    "fmod",
    "maximum",
    "minimum",
    "mod",
    "multiply",
    "negative",
    "power",
    "reciprocal",
    "sign",
    "square",
    "subtract",
    "truncate_divide",
    "xlogy",
]


@primitive(
    broadcast, lambda g, out, x, y: (g, g), broadcasts=True, on_sizes=True, traits=Trait.ELEMENTWISE | Trait.COMMUTATIVE
)
def add(x: Number, y: Number) -> Tensor:
    """`x + y`. Integers wrap around."""
    return np.add(x, y)


@primitive(broadcast, lambda g, out, x, y: (g, -g), broadcasts=True, on_sizes=True, traits=Trait.ELEMENTWISE)
def subtract(x: Number, y: Number) -> Tensor:
    """`x - y`."""
    return np.subtract(x, y)


@primitive(
    broadcast,
    lambda g, out, x, y: (g * y, g * x),
    broadcasts=True,
    on_sizes=True,
    traits=Trait.ELEMENTWISE | Trait.COMMUTATIVE,
)
def multiply(x: Number, y: Number) -> Tensor:
    """`x * y`."""
    return np.multiply(x, y)


def _divide_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Any:
    scaled = g / y
    return scaled, -(scaled * out)


@primitive(broadcast, _divide_gradient, broadcasts=True, traits=Trait.ELEMENTWISE | Trait.SINGULAR_AT_ZERO)
def divide(x: Inexact, y: Inexact) -> Tensor:
    """`x / y` for floats. For integers see `floor_divide` and `truncate_divide`."""
    return np.divide(x, y)


def _quiet(*arrays: Tensor) -> list[Tensor]:
    """Integers of less than a byte warn of a division by zero, whatever NumPy is told."""
    return [x.astype(np.int8) if x.dtype.kind not in "iu" and dtypes.kind(x.dtype) in "iu" else x for x in arrays]


def _floor_divide_sizes(x: Size, y: Size) -> Size | None:
    return x // y if assumptions.is_nonnegative(y - 1) else None


def _truncate_divide_sizes(x: Size, y: Size) -> Size | None:
    return _floor_divide_sizes(x, y) if assumptions.is_nonnegative(x) else None


def _mod_sizes(x: Size, y: Size) -> Size | None:
    return x % y if assumptions.is_nonnegative(y - 1) else None


@primitive(broadcast, no_gradient, on_sizes=np.frompyfunc(_floor_divide_sizes, 2, 1))
def floor_divide(x: Real, y: Real) -> Tensor:
    """`x // y`, rounded down. Integer division by zero gives 0."""
    return np.floor_divide(*_quiet(x, y))


@primitive(broadcast, on_sizes=np.frompyfunc(_truncate_divide_sizes, 2, 1))
def truncate_divide(x: Integer, y: Integer) -> Tensor:
    """Integer division rounded toward zero, as in C. Division by zero gives 0."""
    return np.floor_divide(x - np.fmod(x, y), y)


@primitive(
    broadcast,
    lambda g, out, x, y: (g, -g * (x // y)),
    broadcasts=True,
    on_sizes=np.frompyfunc(_mod_sizes, 2, 1),
    traits=Trait.ELEMENTWISE,
)
def mod(x: Real, y: Real) -> Tensor:
    """The remainder with the sign of the divisor, like Python's `%`. For integers, `mod(x, 0)` is 0."""
    return np.mod(*_quiet(x, y))


def _fmod_sizes(x: Size, y: Size) -> Size | None:
    return _mod_sizes(x, y) if assumptions.is_nonnegative(x) else None


def _fmod_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Any:
    return g, -g * sign(x) * sign(y) * (abs(x) // abs(y))


@primitive(
    broadcast, _fmod_gradient, broadcasts=True, on_sizes=np.frompyfunc(_fmod_sizes, 2, 1), traits=Trait.ELEMENTWISE
)
def fmod(x: Real, y: Real) -> Tensor:
    """The remainder with the sign of the dividend, as in C. For integers, `fmod(x, 0)` is 0."""
    return np.fmod(x, y)


@primitive(same, lambda g, out, x: -g, on_sizes=True, traits=Trait.ELEMENTWISE)
def negative(x: Number) -> Tensor:
    """`-x`."""
    return np.negative(x)


def _abs_sizes(x: Size) -> Size:
    return x if sizes.is_nonnegative(x) else sizes.maximum(x, -x)


def _abs_gradient(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return cast(g / one_for_zero(out), x.dtype) * conj(x) if is_complex(x) else g * sign(x)


@primitive(real_type, _abs_gradient, on_sizes=np.frompyfunc(_abs_sizes, 1, 1), traits=Trait.ELEMENTWISE)
def abs(x: Number) -> Tensor:
    """The absolute value, which is real for complex numbers too. Its gradient at 0 is 0."""
    return np.abs(x)


@primitive(same, no_gradient, traits=Trait.ELEMENTWISE)
def sign(x: Real) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    return np.sign(x)


@primitive(same, no_gradient, traits=Trait.ELEMENTWISE)
def floor(x: Float) -> Tensor:
    """The largest whole number not above `x`."""
    return np.floor(x)


@composite(no_gradient, traits=Trait.ELEMENTWISE)
def ceil(x: Float) -> Tensor:
    """The smallest whole number not below `x`."""
    return -floor(-x)


def _power_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Any:
    # Both formulas can be 0 * inf at x = 0. Masking their arguments keeps higher derivatives finite too.
    at_zero = equal(x, 0)
    by_base = y * where(equal(y, 0) & at_zero, 1, x) ** (y - 1)
    return g * by_base, g * out * log(where(at_zero & (real(y) >= 0), 1, x))


@primitive(broadcast, _power_gradient, broadcasts=True, traits=Trait.ELEMENTWISE | Trait.SINGULAR_AT_ZERO)
def power(x: Number, y: Exponent) -> Tensor:
    """`x ** y`. An integer to a negative power is rounded toward zero."""
    if dtypes.carries_gradient(x.dtype):
        return np.power(x, y)
    is_unit = (x == 1) | (x == -1)
    return np.where(y < 0, np.power(x, y & 1) * is_unit, np.power(x, np.maximum(y, 0)))


@composite(traits=Trait.ELEMENTWISE)
def square(x: Number) -> Tensor:
    """`x * x`."""
    return x * x


@composite(traits=Trait.ELEMENTWISE | Trait.SINGULAR_AT_ZERO)
def reciprocal(x: Inexact) -> Tensor:
    """`1 / x`."""
    return 1 / x


def _share_between(g: Tensor, tied: Tensor, x_loses: Tensor, y_loses: Tensor) -> Any:
    share = where(tied, g / 2, g)
    return where(x_loses, 0, share), where(y_loses, 0, share)


@primitive(
    broadcast,
    lambda g, out, x, y: _share_between(g, equal(x, y), x < y, y < x),
    broadcasts=True,
    on_sizes=np.frompyfunc(sizes.maximum, 2, 1),
    traits=Trait.ELEMENTWISE | Trait.CHOOSES | Trait.COMMUTATIVE,
)
def maximum(x: Real, y: Real) -> Tensor:
    """The larger of two, and NaN if either is. Tied operands share the gradient equally."""
    return np.maximum(x, y)


@primitive(
    broadcast,
    lambda g, out, x, y: _share_between(g, equal(x, y), x > y, y > x),
    broadcasts=True,
    on_sizes=np.frompyfunc(sizes.minimum, 2, 1),
    traits=Trait.ELEMENTWISE | Trait.CHOOSES | Trait.COMMUTATIVE,
)
def minimum(x: Real, y: Real) -> Tensor:
    """The smaller of two, and NaN if either is. Tied operands share the gradient equally."""
    return np.minimum(x, y)


@composite()
def divide_no_nan(x: Inexact, y: Inexact) -> Tensor:
    """`x / y`, but 0 with a gradient of 0 where `y` is 0."""
    by_zero = equal(y, 0)
    return where(by_zero, 0, x) / where(by_zero, 1, y)


def _xlogy_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Any:
    y = where(equal(x, 0) & (y <= 0), 1, y)
    return g * log(y), g * (x / y)


@composite(_xlogy_gradient, broadcasts=True, traits=Trait.ELEMENTWISE)
def xlogy(x: Float, y: Float) -> Tensor:
    """`x * log(y)`, but 0 where `x` is 0 and `y` is not NaN. The gradient at `(0, 0)` is 0."""
    return x * log(where(equal(x, 0) & ~isnan(y), 1, y))
