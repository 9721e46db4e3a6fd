"""Functions that ONNX lacks, or that runtimes have only for float32, from those that they have."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.export.target import RULES, InexpressibleError, Rule, Target, known, rule

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""Numbers 2, 4, ... for Stirling's series, which is summed `_SHIFT` further right, where it converges fast."""
_SHIFT = 10


def _formula(name: str, direct: str = "", least: DType = dtypes.FLOAT32) -> Callable[[Rule], Rule]:
    """Registers a function that computes in `least` or wider. Below float64, ONNX's op `direct` is taken instead."""

    def register(function: Rule) -> Rule:
        def export(target: Target, *operands: Variable) -> Any:
            dtype = target.results[0].dtype
            if direct and dtype != dtypes.FLOAT64:
                return target.emit(direct, *operands)
            wide = dtype if dtype.itemsize >= least.itemsize else least
            return as_dtype(function(target, *(as_dtype(item, wide) for item in operands)), dtype)

        RULES[name] = export
        return function

    return register


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    return functools.reduce(lambda total, term: total * x + float(term), coefficients[-2::-1], float(coefficients[-1]))


def _is_negative(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)


@_formula("log1p")
def _log1p(target: Target, x: Any) -> Any:
    rounded = 1 + x  # the quotient below undoes this rounding
    return ops.where(ops.equal(rounded, 1) | ops.equal(x, np.inf), x, ops.log(rounded) * (x / (rounded - 1)))


@_formula("expm1")
def _expm1(target: Target, x: Any) -> Any:
    power = ops.exp(x)
    near = ops.where(ops.equal(power, 1), x, (power - 1) * (x / ops.log(power)))
    return ops.where(ops.abs(x) < 1, near, power - 1)


@functools.cache
def _erfc_exponent(degree: int) -> list[float]:
    """`log(erfcx(z) / t)` as a polynomial in `2 * t - 1`, where `t = 2 / (2 + z)`."""
    import scipy.special

    def exponent(u: Any) -> Any:
        return np.log(scipy.special.erfcx(4 / (u + 1) - 2) * 2 / (u + 1))

    chebyshev = np.polynomial.chebyshev
    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(exponent, degree)))


@_formula("erfc")
def _erfc(target: Target, x: Any) -> Any:
    t = 2 / (2 + ops.abs(x))
    tail = t * ops.exp(_polynomial(2 * t - 1, _erfc_exponent(24 if x.dtype == dtypes.FLOAT64 else 11)) - x * x)
    return ops.where(x < 0, 2 - tail, tail)


@_formula("erf", "Erf")
def _erf(target: Target, x: Any) -> Any:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)]
    return ops.where(ops.abs(x) < 0.5, x * _polynomial(x * x, series), ops.sign(x) * (1 - ops.erfc(ops.abs(x))))


@_formula("normal_quantile", least=dtypes.FLOAT64)
def _normal_quantile(target: Target, level: Any) -> Any:
    """Hastings's approximation, good to three digits, and two steps of Halley's method."""
    tail = ops.minimum(level, 1 - level)
    t = ops.sqrt(-2 * ops.log(tail))
    z = _polynomial(t, (2.515517, 0.802853, 0.010328)) / _polynomial(t, (1, 1.432788, 0.189269, 0.001308)) - t
    for _ in range(2):
        step = (ops.erfc(z * -math.sqrt(0.5)) * 0.5 - tail) * math.sqrt(2 * math.pi) * ops.exp(z * z * 0.5)
        z = z - step / (1 + z * step * 0.5)
    z = ops.where(ops.equal(tail, 0), -np.inf, z)
    return ops.where(level > 0.5, -z, z)


@_formula("tan", "Tan")
def _tan(target: Target, x: Any) -> Any:
    return ops.sin(x) / ops.cos(x)


@_formula("atan", "Atan")
def _atan(target: Target, x: Any) -> Any:
    x = ops.clip(x, -1e30, 1e30)
    rough = ops.cast(ops.atan(ops.cast(x, dtypes.FLOAT32)), x.dtype)
    sine, cosine = ops.sin(rough), ops.cos(rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)  # the tangent of what is missing


@_formula("atan2")
def _atan2(target: Target, y: Any, x: Any) -> Any:
    rise, run = ops.abs(y), ops.abs(x)
    angle = ops.atan(ops.where(ops.equal(rise, run), ops.sign(rise), rise / run))
    angle = ops.where(_is_negative(x), math.pi - angle, angle)
    return ops.where(_is_negative(y), -angle, angle)


@_formula("asin", "Asin")
def _asin(target: Target, x: Any) -> Any:
    return ops.atan(x / ops.sqrt((1 - x) * (1 + x)))


@_formula("acos", "Acos")
def _acos(target: Target, x: Any) -> Any:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


@_formula("hypot")
def _hypot(target: Target, x: Any, y: Any) -> Any:
    x, y = ops.abs(x), ops.abs(y)
    large, small = ops.maximum(x, y), ops.minimum(x, y)
    length = ops.where(ops.equal(large, 0), 0, large * ops.sqrt(1 + ops.square(small / large)))
    return ops.where(ops.isinf(x) | ops.isinf(y), np.inf, length)


@_formula("sinh", "Sinh")
def _sinh(target: Target, x: Any) -> Any:
    return (ops.expm1(x) - ops.expm1(-x)) * 0.5


@_formula("cosh", "Cosh")
def _cosh(target: Target, x: Any) -> Any:
    return (ops.exp(x) + ops.exp(-x)) * 0.5


@_formula("asinh", "Asinh")
def _asinh(target: Target, x: Any) -> Any:
    size = ops.abs(x)
    moderate = ops.log1p(size + size * size / (1 + ops.sqrt(1 + size * size)))
    return ops.sign(x) * ops.where(size > 1e9, ops.log(size) + math.log(2), moderate)


@_formula("acosh", "Acosh")
def _acosh(target: Target, x: Any) -> Any:
    return ops.where(x > 1e9, ops.log(x) + math.log(2), ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1)))


@_formula("atanh", "Atanh")
def _atanh(target: Target, x: Any) -> Any:
    return (ops.log1p(x) - ops.log1p(-x)) * 0.5


def _reflected(x: Any) -> tuple[Any, Any]:
    """A positive argument, and the angle with which the reflection formulas lead back to `x`."""
    return ops.where(x < 0, 1 - x, x), (x - ops.round(x)) * math.pi


@_formula("lgamma", least=dtypes.FLOAT64)
def _lgamma(target: Target, x: Any) -> Any:
    positive, angle = _reflected(x)
    z = positive + _SHIFT
    series = _polynomial(1 / (z * z), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) / z
    value = (z - 0.5) * ops.log(z) - z + 0.5 * math.log(2 * math.pi) + series
    value = value - ops.sum(ops.log(ops.expand_dims(positive, -1) + np.arange(_SHIFT)), -1)
    value = ops.where(x < 0, math.log(math.pi) - ops.log(ops.abs(ops.sin(angle))) - value, value)
    return ops.where(ops.isinf(x), x, ops.where(ops.equal(x, 1) | ops.equal(x, 2), 0, value))


def _hurwitz(s: Any, q: Any) -> Any:
    """The first terms, and Euler and Maclaurin's formula for the rest. For positive `q`."""
    z = q + _SHIFT
    total = ops.sum((ops.expand_dims(q, -1) + np.arange(_SHIFT)) ** ops.expand_dims(-s, -1), -1)
    tail, factor = z / (s - 1) + 0.5, s / z
    for k, b in enumerate(_BERNOULLI, 1):
        tail, factor = tail + factor * (b / math.factorial(2 * k)), factor * (s + 2 * k - 1) * (s + 2 * k) / (z * z)
    return total + tail * z**-s


@rule("zeta_derivative")
def _zeta(target: Target, x: Variable, q: Variable, order: int) -> Any:
    if order:
        raise InexpressibleError("ONNX has nothing for the derivatives of zeta by its first argument")
    s, q = as_dtype(x, dtypes.FLOAT64), as_dtype(target.guarded(q, ~(q < 0)), dtypes.FLOAT64)
    return as_dtype(ops.where(s < 1, np.nan, _hurwitz(s, q)), target.results[0].dtype)


@rule("polygamma")
def _polygamma(target: Target, n: Any, x: Any) -> Any:
    is_digamma = (order := known(n)) is not None and order.shape == () and order == 0
    n, x = as_dtype(n, dtypes.FLOAT64), as_dtype(x, dtypes.FLOAT64)
    positive, angle = _reflected(x if is_digamma else target.guarded(x, ~((x < 0) & (n > 1))))
    z, steps = positive + _SHIFT, 1 / (ops.expand_dims(positive, -1) + np.arange(_SHIFT))
    series = _polynomial(1 / (z * z), [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]) / (z * z)
    value = ops.log(z) - 0.5 / z - series - ops.sum(steps, -1)
    value = ops.where(x < 0, ops.where(ops.equal(angle, 0), np.nan, value - math.pi / ops.tan(angle)), value)
    value = ops.where(ops.equal(x, 0), -1 / x, value)  # the side of the pole goes by the sign of the zero
    if not is_digamma:
        higher = (2 * (n % 2) - 1) * ops.exp(ops.lgamma(n + 1)) * _hurwitz(n + 1, positive)
        higher = ops.where(ops.equal(x, np.inf), 0, higher)
        higher = ops.where(x < 0, ops.square(math.pi / ops.sin(angle)) - higher, higher)
        value = ops.where(ops.equal(n, 0), value, ops.where((n > 0) & ops.equal(n, ops.floor(n)), higher, np.nan))
    return as_dtype(value, target.results[0].dtype)
