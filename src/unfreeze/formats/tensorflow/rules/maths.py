"""Element-wise mathematics, logic, bits and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions, dtypes
from unfreeze.core.variable import Variable, sizes_of
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.tensorflow.idioms import FRACTION_BITS, conjugate, plain_rules
from unfreeze.formats.tensorflow.source import Source, rule
from unfreeze.ops.draws.quantiles import normal_quantile

plain_rules(Abs=ops.abs, ComplexAbs=ops.abs, Neg=ops.negative, Square=ops.square, Sqrt=ops.sqrt, Rsqrt=ops.rsqrt)
plain_rules(Floor=ops.floor, Ceil=ops.ceil, Rint=ops.round, Erf=ops.erf, Erfc=ops.erfc)
plain_rules(Exp=ops.exp, Log=ops.log)
plain_rules(Sin=ops.sin, Cos=ops.cos, Tan=ops.tan, Atan2=ops.atan2)
plain_rules(Sinh=ops.sinh, Cosh=ops.cosh, Tanh=ops.tanh)
plain_rules(Lgamma=ops.lgamma, Digamma=ops.digamma, Polygamma=ops.polygamma, Zeta=ops.zeta)
plain_rules(Igamma=ops.igamma, Igammac=ops.igammac, Betainc=ops.betainc, Ndtri=normal_quantile)
plain_rules(Sub=ops.subtract, Mul=ops.multiply, Pow=ops.power, Maximum=ops.maximum, Minimum=ops.minimum)
plain_rules(Div=borrowed.divided, RealDiv=borrowed.divided, DivNoNan=ops.divide_no_nan)
plain_rules(FloorDiv=borrowed.floor_divided, TruncateDiv=borrowed.truncate_divided)
plain_rules(Mod=ops.fmod, TruncateMod=ops.fmod, FloorMod=ops.mod)
plain_rules(Complex=ops.complex, Real=ops.real, Imag=ops.imag, Angle=ops.angle, Conj=conjugate)
plain_rules(Less=ops.less, LessEqual=ops.less_equal, Greater=ops.greater, GreaterEqual=ops.greater_equal)
plain_rules(IsFinite=ops.isfinite, IsInf=ops.isinf, IsNan=ops.isnan, Select=borrowed.selected, SelectV2=ops.where)
plain_rules(LogicalAnd=ops.logical_and, LogicalOr=ops.logical_or, LogicalNot=ops.logical_not)
plain_rules(BitwiseAnd=ops.bitwise_and, BitwiseOr=ops.bitwise_or, BitwiseXor=ops.bitwise_xor, Invert=ops.bitwise_not)
plain_rules(
    PopulationCount=lambda x: ops.cast(ops.bitwise_count(x), "uint8"),
    CompareAndBitpack=lambda x, threshold: borrowed.packed_bits(x > threshold),
    Round=lambda x: ops.round(x) if dtypes.is_float(x.dtype) else x,
    ClipByValue=lambda x, low, high: ops.clip(x, low, ops.maximum(low, high)),
    SqrtGrad=lambda y, g: g * 0.5 / conjugate(y),
    RsqrtGrad=lambda y, g: g * -0.5 * conjugate(y * y * y),
    TanhGrad=lambda y, g: g * conjugate(1 - y * y),
    SigmoidGrad=lambda y, g: g * conjugate(y * (1 - y)),
    ReciprocalGrad=lambda y, g: -g * conjugate(y * y),
    InvGrad=lambda y, g: -g * conjugate(y * y),
)


def _or_complex(on_reals: Callable[..., Any], formula: Callable[..., Any]) -> Callable[..., Any]:
    """The formulas cancel digits, so they work in double precision."""
    return lambda x: as_dtype(formula(as_dtype(x, "complex128")), x.dtype) if x.dtype.kind == "c" else on_reals(x)


def _asinh(z: Variable) -> Any:
    side = ops.cast(ops.where(ops.real(z) < 0, -1, 1), z.dtype)
    return side * ops.log(side * z + ops.sqrt(z * z + 1))


def _atanh(z: Variable) -> Any:
    return (ops.log(1 + z) - ops.log(1 - z)) / 2


plain_rules(
    Expm1=_or_complex(ops.expm1, lambda z: ops.exp(z) - 1),
    Log1p=_or_complex(ops.log1p, lambda z: ops.log(1 + z)),
    Sigmoid=_or_complex(ops.sigmoid, lambda z: (1 + ops.tanh(z / 2)) / 2),
    Asinh=_or_complex(ops.asinh, _asinh),
    Acosh=_or_complex(ops.acosh, lambda z: ops.log(z + ops.sqrt(z + 1) * ops.sqrt(z - 1))),
    Atanh=_or_complex(ops.atanh, _atanh),
    Asin=_or_complex(ops.asin, lambda z: -1j * _asinh(1j * z)),
    Acos=_or_complex(ops.acos, lambda z: math.pi / 2 + 1j * _asinh(1j * z)),
    Atan=_or_complex(ops.atan, lambda z: -1j * _atanh(1j * z)),
)


@rule("Add", "AddV2")
def _add(node: Source, x: Variable, y: Variable) -> Any:
    return ops.string_concat(x, y) if x.dtype == dtypes.STRING else ops.add(x, y)


@rule("Erfinv")
def _erfinv(node: Source, x: Variable) -> Any:
    wide = as_dtype(x, "float64")
    series = math.sqrt(math.pi) / 2 * wide * (1 + math.pi / 12 * wide * wide)  # near 0, `1 - x` would lose digits
    tail = normal_quantile((1 - ops.abs(wide)) / 2) * ops.sign(wide) * -math.sqrt(0.5)
    return as_dtype(ops.where(ops.abs(wide) < 1e-4, series, tail), x.dtype)


@rule("AddN", "AccumulateNV2")
def _add_n(node: Source, *terms: Variable) -> Any:
    node.ignore("shape")
    return functools.reduce(ops.add, terms)


@rule("Sign")
def _sign(node: Source, x: Variable) -> Any:
    return ops.divide_no_nan(x, ops.cast(ops.abs(x), x.dtype)) if x.dtype.kind == "c" else ops.sign(x)


@rule("Reciprocal", "Inv")
def _reciprocal(node: Source, x: Variable) -> Any:
    return ops.reciprocal(x) if dtypes.carries_gradient(x.dtype) else ops.truncate_divide(1, x)


@rule("SquaredDifference")
def _squared_difference(node: Source, x: Variable, y: Variable) -> Any:
    difference = x - y
    return ops.conj(difference) * difference if x.dtype.kind == "c" else ops.square(difference)


@rule("MulNoNan")
def _mul_no_nan(node: Source, x: Variable, y: Variable) -> Any:
    return ops.where(ops.equal(y, 0) & ops.not_equal(x * 0, 0), 0, x) * y


plain_rules(
    Xdivy=lambda x, y: ops.where(ops.equal(x, 0), 0, x / ops.where(ops.equal(x, 0), 1, y)),
    Xlogy=lambda x, y: x * ops.log(ops.where(ops.equal(x, 0), 1, y)),
    Xlog1py=lambda x, y: x * ops.log1p(ops.where(ops.equal(x, 0), 0, y)),
)


@rule("Equal")
def _equal(node: Source, x: Variable, y: Variable) -> Any:
    return np.array(False) if _cannot_be_compared(node, x, y) else ops.equal(x, y)


@rule("NotEqual")
def _not_equal(node: Source, x: Variable, y: Variable) -> Any:
    return np.array(True) if _cannot_be_compared(node, x, y) else ops.not_equal(x, y)


def _cannot_be_compared(node: Source, x: Variable, y: Variable) -> bool:
    if node.get("incompatible_shape_error", True) or () in (x.shape, y.shape):
        return False
    pairs = zip(sizes_of(x)[::-1], sizes_of(y)[::-1], strict=False)
    return any(
        a != b and 1 not in (a, b) and len({1, assumptions.fixed(a), assumptions.fixed(b)}) == 3 for a, b in pairs
    )


@rule("ApproximateEqual")
def _approximate_equal(node: Source, x: Variable, y: Variable) -> Any:
    return ops.abs(x - y) < node.get("tolerance", 1e-5)


def _shift_count(count: Variable) -> Any:
    return ops.minimum(ops.maximum(count, 0), count.dtype.itemsize * 8 - 1)


plain_rules(
    LeftShift=lambda x, count: ops.left_shift(x, _shift_count(count)),
    RightShift=lambda x, count: ops.right_shift(x, _shift_count(count)),
)


@rule("Bitcast")
def _bitcast(node: Source, x: Variable) -> Any:
    return ops.bitcast(x, node.dtype("type"))


@rule("Cast")
def _cast(node: Source, x: Variable) -> Any:
    dtype: Any = node.dtype("DstT")
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = ops.real(x)
    dropped = FRACTION_BITS.get(x.dtype.name, 0) - FRACTION_BITS.get(dtype.name, 52)
    if node.get("Truncate", False) and dropped > 0:
        truncated = ops.bitcast(ops.bitcast(x, f"int{x.dtype.itemsize * 8}") & -(1 << dropped), x.dtype)
        x = ops.where(ops.isfinite(x), x + ops.stop_gradient(truncated - x), x)
    return as_dtype(x, dtype)


@rule("Bucketize")
def _bucketize(node: Source, x: Variable) -> Any:
    x = x if dtypes.is_float(x.dtype) else ops.cast(x, "float32")
    return ops.cast(ops.searchsorted(np.array(node.get("boundaries", []), x.dtype), x, "right"), "int32")
