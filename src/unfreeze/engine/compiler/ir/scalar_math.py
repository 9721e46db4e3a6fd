"""Scalar functions written with the few that every back end has, free of branches so that they vectorise.

The float32 polynomials are minimax fits, with each coefficient rounded before the later ones were fitted again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from unfreeze.engine.compiler.ir.loops import Apply, Const, Expr

C_LIBRARY = (
    *("exp", "expm1", "log", "log1p", "erf", "erfc", "hypot", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
"""The functions that keep their names in C."""
NARROW = ("float16", "bfloat16", "int4", "uint4", "int2", "uint2")
"""Dtypes without arithmetic that generated code can move and widen. It can also round to the floats."""
_UINT16 = np.dtype("uint16")


class Term:
    """An expression with operators."""

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def call(self, function: str, *others: Any, dtype: DType | None = None) -> Term:
        args = (self.expr, *(self.like(other).expr for other in others))
        return Term(Apply(self.dtype if dtype is None else dtype, function, args))

    def like(self, number: Any) -> Term:
        return number if isinstance(number, Term) else Term(Const(self.dtype, self.dtype.type(number)))

    def select(self, then: Any, otherwise: Any) -> Term:
        typed = then if isinstance(then, Term) else otherwise
        return Term(Apply(typed.dtype, "where", (self.expr, typed.like(then).expr, typed.like(otherwise).expr)))

    def equals(self, other: Any) -> Term:
        return self.call("equal", other, dtype=BOOL)

    def __add__(self, other: Any) -> Term:
        return self.call("add", other)

    def __sub__(self, other: Any) -> Term:
        return self.call("subtract", other)

    def __rsub__(self, other: Any) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Term:
        return self.call("multiply", other)

    def __truediv__(self, other: Any) -> Term:
        return self.call("divide", other)

    def __neg__(self) -> Term:
        return self.call("negative")

    def __gt__(self, other: Any) -> Term:
        return self.call("greater", other, dtype=BOOL)

    def __lt__(self, other: Any) -> Term:
        return self.like(other) > self

    def __and__(self, other: Any) -> Term:
        return self.call("logical_and", other)

    def __or__(self, other: Any) -> Term:
        return self.call("logical_or", other)

    def __invert__(self) -> Term:
        return self.call("logical_not")


def _horner(x: Term, coefficients: Sequence[float]) -> Term:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.call("multiply_add", x, coefficient)
    return result


_LN2_HIGH = 0.693359375  # so few bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which then sits in the low bits


def _exp_parts(x: Term, ln2: Sequence[float] = (_LN2_HIGH, _LN2_LOW)) -> tuple[Term, Term]:
    """`exp(x)` as `(1 + excess) * 2**power`, with a small excess and an int32 power."""
    shifted = x.call("multiply_add", 1 / math.log(2), _ROUNDER)
    whole, rest = shifted - _ROUNDER, x
    for part in ln2:
        rest = whole.call("multiply_add", -part, rest)
    series = _horner(rest, (0.49999994, 0.16666521, 0.041668277, 0.008368687, 0.0013819826))
    power = shifted.call("bitcast", dtype=INT32) - np.float32(_ROUNDER).view(np.int32)
    return series.call("multiply_add", rest * rest, rest), power


def _two_to(power: Term) -> Term:
    return (power + 127).call("shift_left", 23).call("bitcast", dtype=FLOAT32)


def _moderate_exp(x: Term) -> Term:
    """For arguments whose result is a normal number."""
    excess, power = _exp_parts(x)
    scale = _two_to(power)
    return excess.call("multiply_add", scale, scale)


def _exp(x: Term) -> Term:
    vanishes = x < -104  # computed at 0 instead, because underflow is slow on some processors
    excess, power = _exp_parts(vanishes.select(0, (x > 89).select(89, x)))
    half = power.call("shift_right", 1)  # two steps reach subnormal results and the largest ones
    scale = _two_to(half)
    return vanishes.select(0, excess.call("multiply_add", scale, scale) * _two_to(power - half))


def _log(x: Term) -> Term:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).call("bitcast", dtype=INT32)
    power = (bits - np.float32(math.sqrt(0.5)).view(np.int32)).call("shift_right", 23)
    near_zero = (bits - power.call("shift_left", 23)).call("bitcast", dtype=FLOAT32) - 1
    whole = subnormal.select(power - 23, power).call("cast", dtype=FLOAT32)
    ratio, half_square = near_zero / (near_zero + 2), near_zero * near_zero * 0.5
    tail = ratio * ratio * _horner(ratio * ratio, (0.66666776, 0.39977577, 0.29871053))
    small = near_zero - (half_square - ratio.call("multiply_add", half_square + tail, whole * _LN2_LOW))
    result = whole.call("multiply_add", _LN2_HIGH, small)
    return ((x > 0) & (x < np.inf)).select(result, x.equals(0).select(-np.inf, (x < 0).select(np.nan, x)))


def _expm1(x: Term) -> Term:
    excess, power = _exp_parts((x < -20).select(-20, (x > 89).select(89, x)))
    half = _two_to(power - 1)  # the whole power of two may overflow where the result does not
    return (x.call("abs") < 2.0**-25).select(x, excess.call("multiply_add", half, half - 0.5) * 2)


def _log1p(x: Term) -> Term:
    """What rounding `1 + x` lost is added back, to first order."""
    rounded = x + 1
    is_plain = ~((rounded > 0) & (rounded < 2.0**24))
    lost = is_plain.select(0, (x - (rounded - 1)) / rounded)
    return rounded.equals(1).select(x, _log(rounded) + lost)


LARGEST_ANGLE = 2.0**20
"""Beyond it, a back end must take `sin` and `cos` from elsewhere."""
_PI_HIGH = round(math.pi * 2**30) / 2**30  # so few bits that its multiples are exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what `math.pi` itself lacks
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]


def _sine(x: Term, shift: float) -> Term:
    """`sin(x + shift * pi)`, by way of float64."""
    wide = x.call("cast", dtype=FLOAT64)
    whole = wide.call("multiply_add", 1 / math.pi, shift).call("round")
    rest = (whole - shift).call("multiply_add", -_PI_LOW, (whole - shift).call("multiply_add", -_PI_HIGH, wide))
    sine = (rest * _horner(rest * rest, _SINE)).call("cast", dtype=FLOAT32)
    odd = (whole.call("cast", dtype=FLOAT32) + _ROUNDER).call("bitcast", dtype=INT32).call("shift_left", 31)
    return _from_bits(_bits(sine).call("bitwise_xor", odd), FLOAT32)


def _sin(x: Term) -> Term:
    return x.equals(0).select(x, _sine(x, 0))


_ARCTANGENT = (
    *(1, -0.3333333173, 0.1999973933, -0.1427856875, 0.1103376411),
    *(-0.08656880423, 0.06250169432, -0.03587153885, 0.01350777135, -0.0023869973),
)
"""`atan(x) / x` as a polynomial in the square of `x`, up to 1."""


def _atan(x: Term) -> Term:
    size = x.call("abs").call("cast", dtype=FLOAT64)
    near = (size > 1).select(size.like(1) / size, size)
    angle = near * _horner(near * near, _ARCTANGENT)
    return (size > 1).select(math.pi / 2 - angle, angle).call("cast", dtype=FLOAT32).call("copysign", x)


def _tanh(x: Term) -> Term:
    size, square = x.call("abs"), x * x
    series = _horner(square, (-0.33333284, 0.13331485, -0.05374299, 0.02064901, -0.005715355))
    far = 1 - x.like(2) / (_moderate_exp((size > 10).select(10, size) * 2) + 1)
    return (size < 0.625).select((square * series).call("multiply_add", size, size), far).call("copysign", x)


_LOG_ERFC = (
    *(-0.12837917, -0.63661957, -0.102776304, 0.019147826, 0.00016948469),
    *(-0.0016756393, 0.0006373312, -0.000118848366, 9.386009e-06),
)
"""`log(erfc(x)) / x + 1`, up to 4."""


def _erf(x: Term) -> Term:
    """`-expm1(log(erfc))` is accurate near 0 and far from it, so one polynomial serves."""
    size = x.call("abs")
    size = (size > 4).select(4, size)
    excess, power = _exp_parts(_horner(size, _LOG_ERFC).call("multiply_add", size, -size), [math.log(2)])
    scale = _two_to(power)
    return (-scale).call("multiply_add", excess, 1 - scale).call("copysign", x)


def _maximum(x: Term, y: Term) -> Term:
    if x.dtype == BOOL:
        return x | y
    return (~x.equals(x)).select(x, (x > y).select(x, y)) if x.dtype.kind == "f" else (x > y).select(x, y)


def _minimum(x: Term, y: Term) -> Term:
    if x.dtype == BOOL:
        return x & y
    return (~x.equals(x)).select(x, (x < y).select(x, y)) if x.dtype.kind == "f" else (x < y).select(x, y)


def _sign(x: Term) -> Term:
    zero_or_nan = x.equals(0).select(0, x)
    return (x > 0).select(1, zero_or_nan if x.dtype.kind == "u" else (x < 0).select(-1, zero_or_nan))


def _safe_divisor(y: Term) -> Term:
    """Division traps on 0, and on -1 under the lowest integer."""
    return (y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0)).select(1, y)


def _truncate_divide(x: Term, y: Term) -> Term:
    quotient = y.equals(0).select(0, x.call("quotient", _safe_divisor(y)))
    return y.equals(-1).select(-x, quotient) if y.dtype.kind == "i" else quotient


def _fmod(x: Term, y: Term) -> Term:
    return x.call("remainder", y if x.dtype.kind == "f" else _safe_divisor(y))


def _rounded_up(remainder: Term, y: Term) -> Term:
    """Whether truncation gave a quotient above the floor."""
    return ~remainder.equals(0) & ~(remainder < 0).equals(y < 0)


def _mod(x: Term, y: Term) -> Term:
    remainder = _fmod(x, y)
    result = _rounded_up(remainder, y).select(remainder + y, remainder)
    return remainder.equals(0).select(x.like(0).call("copysign", y), result) if x.dtype.kind == "f" else result


def _floor_divide(x: Term, y: Term) -> Term:
    remainder = _fmod(x, y)
    quotient = (x - remainder) / y if x.dtype.kind == "f" else _truncate_divide(x, y)
    quotient = _rounded_up(remainder, y).select(quotient - 1, quotient)
    if x.dtype.kind != "f":
        return quotient
    whole = quotient.call("floor")  # the division may have landed just under a whole number
    whole = quotient.equals(0).select(
        x.like(0).call("copysign", x / y), (quotient - whole > 0.5).select(whole + 1, whole)
    )
    return y.equals(0).select(x / y, whole)


def _shift(function: str, x: Term, count: Term) -> Term:
    """The instructions are undefined for counts outside the width."""
    last = x.dtype.itemsize * 8 - 1
    outside = (count < 0) | (count > last)
    shifted = x.call(function, outside.select(last, count))
    return shifted if function == "shift_right" and x.dtype.kind == "i" else outside.select(0, shifted)


def converted(x: Expr, dtype: DType) -> Expr:
    """A cast. Narrow dtypes go by way of float32."""
    if x.dtype != dtype and FLOAT32 not in (x.dtype, dtype) and (x.dtype.name in NARROW or dtype.name in NARROW):
        x = Apply(FLOAT32, "cast", (x,))
    return x if x.dtype == dtype else Apply(dtype, "cast", (x,))


def _bits(x: Term) -> Term:
    unsigned = INT32 if x.dtype.itemsize == 4 else np.dtype(f"u{x.dtype.itemsize}")
    return x.call("bitcast", dtype=unsigned).call("cast", dtype=INT32)


def _from_bits(bits: Term, dtype: DType) -> Term:
    return (bits if dtype.itemsize == 4 else bits.call("cast", dtype=_UINT16)).call("bitcast", dtype=dtype)


def _widened(x: Term) -> Term:
    bits = _bits(x)
    if x.dtype.name == "bfloat16":
        return _from_bits(bits.call("shift_left", 16), FLOAT32)
    if x.dtype.name != "float16":
        spare = 32 - int(x.dtype.name[-1])
        signed = bits.call("shift_left", spare).call("shift_right", spare)
        whole = signed if dtypes.kind(x.dtype) == "i" else bits.call("bitwise_and", 2 ** (32 - spare) - 1)
        return whole.call("cast", dtype=FLOAT32)
    size = bits.call("bitwise_and", 0x7FFF).call("shift_left", 13)
    subnormal = _bits(_from_bits(size + (113 << 23), FLOAT32) - 2.0**-14)
    normal = size + (size < 31 << 23).select(size.like(112 << 23), 224 << 23)
    sign = bits.call("bitwise_and", 0x8000).call("shift_left", 16)
    return _from_bits((size < 1 << 23).select(subnormal, normal).call("bitwise_or", sign), FLOAT32)


def _rounded(x: Term, dtype: DType) -> Term:
    """A float32 as the nearest float16 or bfloat16, with ties to even."""
    size, dropped = _bits(x.call("abs")), 13 if dtype.name == "float16" else 16
    odd = size.call("shift_right", dropped).call("bitwise_and", 1)
    kept = (size + odd + (2 ** (dropped - 1) - 1)).call("shift_right", dropped)
    if dtype.name == "float16":
        subnormal = _bits(x.call("abs") + 0.5) - 0x3F000000
        kept = (size < 113 << 23).select(subnormal, (size < 143 << 23).select(kept - (112 << 10), 0x7C00))
    kept = x.equals(x).select(kept, 0x7E00 if dtype.name == "float16" else 0x7FC0)
    return _from_bits(kept.call("bitwise_or", _bits(x).call("shift_right", 16).call("bitwise_and", 0x8000)), dtype)


def _clamped(x: Term, low: Term, high: Term) -> Term:
    """NaN gives `low`, which makes each bound one instruction."""
    raised = (x > low).select(x, low)
    return (raised < high).select(raised, high)


def _to_level(ratio: Term, zero: Term) -> Term:
    """`round(ratio) + zero`, saturated in the dtype of `zero`. NaN gives 0."""
    shift = zero.call("cast", dtype=FLOAT32)
    low, high = (limit - shift for limit in dtypes.integer_limits(zero.dtype))
    level = _bits(_clamped(ratio, low, high) + _ROUNDER) + zero.call("cast", dtype=INT32)
    level = level if zero.dtype.kind == "u" else ratio.equals(ratio).select(level, 0)
    return level.call("cast", dtype=zero.dtype)


_ANY_DTYPE: dict[str, Callable[..., Term]] = {
    "left_shift": lambda x, count: _shift("shift_left", x, count),
    "right_shift": lambda x, count: _shift("shift_right", x, count),
    "to_level": _to_level,
    "maximum": _maximum,
    "minimum": _minimum,
    "sign": _sign,
    "truncate_divide": _truncate_divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "mod": _mod,
}
_FLOAT32: dict[str, Callable[..., Term]] = {
    **_ANY_DTYPE,
    **{"exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "tanh": _tanh, "erf": _erf},
    **{"sin": _sin, "cos": lambda x: _sine(x, 0.5), "atan": _atan},
}


def expand(call: Apply) -> Expr | None:
    """`call` in simpler functions, or None if the back end must provide it."""
    if call.function == "cast" and call.args[0].dtype.name in NARROW:
        return _widened(Term(call.args[0])).expr
    if call.function == "cast" and call.dtype.name in NARROW:
        return _rounded(Term(call.args[0]), call.dtype).expr
    expansion = (_FLOAT32 if call.dtype == FLOAT32 else _ANY_DTYPE).get(call.function)
    return expansion(*map(Term, call.args)).expr if expansion else None
