"""Element-wise arithmetic, comparisons, bits and casts: the custom ops, and the legacy transform and scalar ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.samediff.promotion import alike, as_float
from unfreeze.formats.samediff.settings import scalar_from
from unfreeze.formats.samediff.table import B, D, I, MaybeI, MaybeT, T, backward, dtype_of, kernel, slope

Function: TypeAlias = Callable[..., Any]
EPSILON = 1e-5
_STABLE_LIMIT = 3.79297773665


def _truth(x: Any) -> Any:
    return as_dtype(x, dtypes.BOOL)


def _on_floats(function: Function) -> Function:
    return lambda *operands: function(*map(as_float, operands))


def _on_truths(function: Function) -> Function:
    return lambda *operands: function(*map(_truth, operands))


def _rounding(function: Function) -> Function:
    return lambda x: function(x) if dtypes.is_float(x.dtype) else ops.identity(x)


def _round_half_away(x: Any) -> Any:
    """C's `round`. It is `rint` that takes halves to the even neighbour."""
    whole = ops.trunc(x)
    return ops.where(abs(x - whole) >= 0.5, whole + ops.sign(x), whole)


def _swapped(function: Function) -> Function:
    return lambda x, y: function(y, x)


def _mod(x: Any, y: Any) -> Any:
    """On integers ND4J's `mod` follows the dividend, as C does."""
    return (ops.mod if dtypes.is_float(x.dtype) else ops.fmod)(x, y)


def _remainder(x: Any, y: Any) -> Any:
    """IEEE's remainder, which is the one nearest to zero."""
    a, b = ops.cast(x, dtypes.FLOAT64), ops.cast(y, dtypes.FLOAT64)
    rest = ops.fmod(a, 2 * b)
    return ops.cast(rest - ops.round(rest / b) * ops.where(ops.isinf(b), 0, b), x.dtype)


def _assign(x: Any, y: Any) -> Any:
    return ops.where(ops.ones_like(x, dtypes.BOOL), y, x)


def _near(x: Any, y: Any, eps: float = EPSILON) -> Any:
    return ops.isclose(ops.cast(x, dtypes.FLOAT64), ops.cast(y, dtypes.FLOAT64), rtol=0, atol=eps)


def _unary(name: str, function: Function) -> None:
    kernel(name)(lambda x: function(x))


for _name in (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc", "exp"),
    *("expm1", "log", "log1p", "sqrt", "rsqrt", "lgamma", "digamma", "isfinite", "isinf", "isnan"),
):
    _unary(_name, _on_floats(getattr(ops, _name)))

_UNARY: dict[str, Function] = {
    "Log1p": _on_floats(ops.log1p),
    "Reciprocal": _on_floats(ops.reciprocal),
    "Floor": _rounding(ops.floor),
    "floor": _rounding(ops.floor),
    "ceil": _rounding(ops.ceil),
    "rint": ops.round,
    "round": _rounding(_round_half_away),
    "abs": ops.abs,
    "neg": ops.negative,
    "sign": ops.sign,
    "square": ops.square,
    "oneminus": lambda x: 1 - x,
    "timesoneminus": lambda x: x * (1 - x),
    "tanderivative": functools.partial(slope, ops.tan),
    "stop_gradient": ops.stop_gradient,
    "toggle_bits": ops.bitwise_not,
    "boolean_not": _on_truths(ops.logical_not),
    "bool_not": _on_truths(ops.logical_not),
    "to_double": functools.partial(ops.cast, dtype="float64"),
}
for _name, _function in _UNARY.items():
    _unary(_name, _function)
for _name in ("float16", "float32", "int32", "int64", "uint32", "uint64"):
    _unary(f"to_{_name}", functools.partial(ops.cast, dtype=_name))


def _pairwise(name: str, function: Function) -> Function:
    return kernel(name)(lambda x, y: function(*alike(x, y)))


_WITH_BACKWARD: dict[str, Function] = {
    "add": ops.add,
    "subtract": ops.subtract,
    "multiply": ops.multiply,
    "divide": borrowed.divided,
    "realdiv": borrowed.divided,
    "floordiv": borrowed.floor_divided,
    "floormod": ops.mod,
    "mod": _mod,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "Pow": ops.power,
    "reversedivide": _swapped(borrowed.divided),
    "reversemod": _swapped(_mod),
    "reversesubtract": _swapped(ops.subtract),
    "squaredsubtract": lambda x, y: ops.square(x - y),
}
for _name, _function in _WITH_BACKWARD.items():
    backward(f"{_name}_bp", _pairwise(_name, _function))

_PAIRWISE: dict[str, Function] = {
    "truncatediv": borrowed.truncate_divided,
    "divide_no_nan": _on_floats(ops.divide_no_nan),
    "tf_atan2": _on_floats(ops.atan2),
    "igamma": _on_floats(ops.igamma),
    "igammac": _on_floats(ops.igammac),
    "polygamma": _on_floats(ops.polygamma),
    "zeta": _on_floats(ops.zeta),
    "pow_pairwise": ops.power,
    "fmod": ops.fmod,
    "remainder": _remainder,
    "max_pairwise": ops.maximum,
    "min_pairwise": ops.minimum,
    "amax_pairwise": lambda x, y: ops.where(abs(x) > abs(y), x, y),
    "amin_pairwise": lambda x, y: ops.where(abs(x) < abs(y), x, y),
    "equals": ops.equal,
    "not_equals": ops.not_equal,
    "greater": ops.greater,
    "greater_equal": ops.greater_equal,
    "less": ops.less,
    "less_equal": ops.less_equal,
    "boolean_and": _on_truths(ops.logical_and),
    "boolean_or": _on_truths(ops.logical_or),
    "boolean_xor": _on_truths(ops.logical_xor),
    "bitwise_and": ops.bitwise_and,
    "bitwise_or": ops.bitwise_or,
    "bitwise_xor": ops.bitwise_xor,
    "shift_bits": ops.left_shift,
    "rshift_bits": ops.right_shift,
    "cyclic_shift_bits": ops.rotate_left,
    "cyclic_rshift_bits": ops.rotate_right,
    "bits_hamming_distance": lambda x, y: ops.sum(ops.cast(ops.bitwise_count(x ^ y), dtypes.INT64)),
}
for _name, _function in _PAIRWISE.items():
    _pairwise(_name, _function)


def _with_scalar(name: str, function: Function, compares: bool = False) -> None:
    @kernel(name)
    def apply(x: Variable, scalar: Variable | None = None, *, value: MaybeT = None) -> Any:
        number = scalar_from(scalar, value)
        if compares and dtypes.is_float(number.dtype) and not dtypes.is_float(x.dtype):
            x = ops.cast(x, dtypes.FLOAT64)  # or else 0 >= 0.5 would hold
        return function(x, as_dtype(number, x.dtype))


_SCALAR: dict[str, Function] = {
    "add_scalar": ops.add,
    "sub_scalar": ops.subtract,
    "rsub_scalar": _swapped(ops.subtract),
    "mul_scalar": ops.multiply,
    "div_scalar": borrowed.divided,
    "rdiv_scalar": _swapped(borrowed.divided),
    "fmod_scalar": ops.fmod,
    "remainder_scalar": _remainder,
    "max_scalar": ops.maximum,
    "setvalorless_scalar": ops.maximum,
    "scalar_min": ops.minimum,
    "set_scalar": _assign,
    "pow": ops.power,
    "_powderivative": lambda x, exponent: slope(lambda base: base**exponent, x),
    "log_x": lambda x, base: ops.log(x) / ops.log(base),
    "replace_nans": lambda x, value: ops.where(ops.not_equal(x, x), value, x),
    "step": lambda x, cutoff: ops.cast(x > cutoff, x.dtype),
}
_SCALAR_BOOL: dict[str, Function] = {
    "equals_scalar": ops.equal,
    "notequals_scalar": ops.not_equal,
    "not_scalar": ops.not_equal,
    "eps_scalar": _near,
    "greaterthan_scalar": ops.greater,
    "greaterthanorequal_scalar": ops.greater_equal,
    "lessthan_scalar": ops.less,
    "lessthanorequal_scalar": ops.less_equal,
    "and_scalar": _on_truths(ops.logical_and),
    "or_scalar": _on_truths(ops.logical_or),
    "xor_scalar": _on_truths(ops.logical_xor),
}
for _name, _function in (_SCALAR | _SCALAR_BOOL).items():
    _with_scalar(_name, _function, compares=_name in _SCALAR_BOOL)


def _between_scalars(name: str, compare: Function) -> None:
    _pairwise(name, lambda x, y: compare(ops.reshape(x, ()), ops.reshape(y, ())))


_between_scalars("eq_scalar", ops.equal)
_between_scalars("neq_scalar", ops.not_equal)
_between_scalars("gt_scalar", ops.greater)
_between_scalars("gte_scalar", ops.greater_equal)
_between_scalars("lt_scalar", ops.less)
_between_scalars("lte_scalar", ops.less_equal)


def _legacy_logic(name: str, function: Function) -> None:
    @kernel(name)
    def apply(x: Variable, y: Variable, *, false: T = 0.0) -> Any:
        return function(*(ops.not_equal(item, ops.cast(false, item.dtype)) for item in (x, y)))


_legacy_logic("and", ops.logical_and)
_legacy_logic("or", ops.logical_or)
_legacy_logic("xor", ops.logical_xor)


@kernel("not")
def legacy_not(x: Variable, y: Variable | None = None) -> Any:
    return ~_truth(x) if y is None else ops.not_equal(*alike(x, y))


@kernel("eps")
def near(x: Variable, y: Variable, *, eps: T = EPSILON) -> Any:
    return _near(x, y, eps)


@kernel("assign", "set", "copy")
def assign(x: Variable, y: Variable | None = None) -> Any:
    return ops.identity(x) if y is None else _assign(x, as_dtype(y, x.dtype))


backward("assign_bp", assign)


@kernel("axpy")
def axpy(x: Variable, y: Variable, factor: Variable | None = None, *, a: T = 1.0) -> Any:
    return x * as_dtype(scalar_from(factor, a), x.dtype) + as_dtype(y, x.dtype)


@kernel("betainc")
def betainc(a: Variable, b: Variable, x: Variable) -> Any:
    return ops.betainc(a, as_dtype(b, a.dtype), as_dtype(x, a.dtype))


@kernel("select")
def select(condition: Variable, x: Variable, y: Variable) -> Any:
    return borrowed.selected(_truth(condition), *alike(x, y))


def _target_dtype(number: int | None, dtype: Any) -> Any:
    if number is None and dtype is None:
        raise OpError("expected a dtype, in i_args or d_args")
    return dtype if number is None else dtype_of(number)


@kernel("cast")
def cast(x: Variable, *, number: MaybeI = None, dtype: D = None) -> Any:
    return ops.cast(x, _target_dtype(number, dtype))


@kernel("bitcast")
def bitcast(x: Variable, *, number: MaybeI = None, dtype: D = None) -> Any:
    return ops.bitcast(x, _target_dtype(number, dtype))


def matches(x: Variable, compare: float, eps: float, mode: float) -> Any:
    """ND4J's numbered conditions."""
    x = as_dtype(x, x.dtype if dtypes.is_float(x.dtype) else dtypes.FLOAT64)
    to = ops.cast(compare, x.dtype)
    conditions: list[Function] = [
        *(lambda: _near(x, to, eps), lambda: ~_near(x, to, eps)),
        *(lambda: x < to, lambda: x > to, lambda: x <= to, lambda: x >= to, lambda: abs(x) < to, lambda: abs(x) > to),
        *(lambda: ops.isinf(x), lambda: ops.isnan(x), lambda: ops.equal(x, to), lambda: ops.not_equal(x, to)),
        *(lambda: abs(x) >= to, lambda: abs(x) <= to, lambda: ops.isfinite(x), lambda: ~ops.isfinite(x)),
    ]
    if mode not in range(len(conditions)):
        raise OpError(f"expected a condition mode from 0 to {len(conditions) - 1}, got {mode}")
    return conditions[int(mode)]()


@kernel("match_condition_transform")
def match_condition_transform(x: Variable, *, compare: T, eps: T, mode: T) -> Any:
    return matches(x, compare, eps, mode)


@kernel("cas")
def compare_and_set(x: Variable, y: Variable | None = None, *, compare: T, value: T, eps: T, mode: T) -> Any:
    """With two inputs, the condition is on the second."""
    chosen = matches(x if y is None else y, compare, eps, mode)
    return ops.where(chosen, as_dtype(value if y is None else y, x.dtype), x)


@kernel("car")
def compare_and_replace(x: Variable, y: Variable, *, compare: T, value: T, eps: T, mode: T) -> Any:
    return ops.where(matches(x, compare, eps, mode), as_dtype(y, x.dtype), x)


@kernel("setrange")
def set_range(x: Variable, *, low: T = 0.0, high: T = 1.0) -> Any:
    source = ops.sigmoid(x) if (low, high) == (0, 1) else x
    return ops.where((x >= low) & (x <= high), x, ops.floor(source * (high - low)) + low)


@kernel("stabilize")
def stabilize(x: Variable, *, k: T = 1.0) -> Any:
    return ops.clip(x, -_STABLE_LIMIT / abs(k), _STABLE_LIMIT / abs(k)) if k else ops.identity(x)


def _bounds(x: Variable, *pairs: tuple[Variable | None, float | None]) -> list[Any]:
    return [as_dtype(scalar_from(None, number) if given is None else given, x.dtype) for given, number in pairs]


@kernel("clipbyvalue")
def clip_by_value(
    x: Variable, low: Variable | None = None, high: Variable | None = None, *, left: MaybeT = None, right: MaybeT = None
) -> Any:
    return ops.clip(x, *_bounds(x, (low, left), (high, right)))


@kernel("fake_quant_with_min_max_vars", "fake_quant_with_min_max_vars_per_channel")
def fake_quant(
    x: Variable,
    low: Variable | None = None,
    high: Variable | None = None,
    *,
    bits: I = 8,
    narrow_as_int: I = 0,
    left: MaybeT = None,
    right: MaybeT = None,
    narrow: B = False,
) -> Any:
    least, most = _bounds(x, (low, left), (high, right))
    return ops.fake_quantize(x, least, most, bits, narrow or bool(narrow_as_int))


@kernel("compare_and_bitpack")
def compare_and_bitpack(x: Variable, threshold: Variable) -> Any:
    return borrowed.packed_bits(x if x.dtype == dtypes.BOOL else ops.greater(*alike(x, threshold)))


@kernel("check_numerics")
def check_numerics(x: Variable, message: Variable | None = None) -> Any:
    return ops.check_numerics(x, "" if message is None else str(constant_scalar(message)))


@kernel("Assert")
def assertion(condition: Variable, *data: Variable) -> Any:
    return ops.check(condition, _truth(condition), "expected the assertion to hold")


@kernel("noop")
def noop(*inputs: Variable) -> Any:
    return []
