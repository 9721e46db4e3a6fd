"""Arithmetic, reductions and linear algebra."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.borrowed import broadcast_shape
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.samediff.export.structure import broadcast_together
from unfreeze.formats.samediff.export.target import RULES, Target, rule

_SAME_NAMES = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "abs", "sign", "stop_gradient"),
    *("greater", "greater_equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
_RENAMES = {"negative": "neg", "power": "Pow", "equal": "equals", "not_equal": "not_equals", "mod": "floormod"}
_RENAMES |= {"truncate_divide": "divide", "inv": "matrix_inverse", "det": "matrix_determinant", "sqrtm": "sqrtm"}
_RENAMES |= {f"logical_{name}": f"boolean_{name}" for name in ("and", "or", "xor", "not")}
_ON_FLOATS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "lgamma", "digamma", "isnan", "isinf", "isfinite"),
    *("floor", "ceil", "sigmoid", "softplus", "softsign", "selu", "mish"),
)
_OF_ONE_SHAPE = {"where": "select", "atan2": "tf_atan2"} | {
    name: name for name in ("igamma", "igammac", "betainc", "zeta")
}


def _register_rename(ours: str, theirs: str, floats_only: bool = False) -> None:
    def export(target: Target, *operands: Variable) -> Any:
        if operands[0].dtype == dtypes.STRING or (floats_only and not dtypes.is_float(operands[0].dtype)):
            return operands[0] if ours in ("floor", "ceil", "round", "stop_gradient") else None
        return target.emit(theirs, *(broadcast_together(target, *operands) if ours in _OF_ONE_SHAPE else operands))

    RULES[ours] = export


for _ours, _theirs in ({name: name for name in _SAME_NAMES} | _RENAMES | _OF_ONE_SHAPE).items():
    _register_rename(_ours, _theirs)
for _ours, _theirs in ({name: name for name in _ON_FLOATS} | {"round": "rint", "silu": "swish"}).items():
    _register_rename(_ours, _theirs, floats_only=True)


@rule("polygamma")
def _polygamma(target: Target, n: Variable, x: Variable) -> Any:
    return target.emit("polygamma", *broadcast_together(target, as_dtype(n, x.dtype), x))


@rule("fmod")
def _fmod(target: Target, x: Variable, y: Variable) -> Any:
    """ND4J's `mod` follows the dividend for integers only."""
    if not dtypes.is_float(x.dtype):
        return target.emit("mod", x, y)
    sign = 1 - 2 * ops.cast(x < 0, x.dtype)
    return sign * ops.mod(sign * x, abs(y))


@rule("floor_divide")
def _floor_divide(target: Target, x: Variable, y: Variable) -> Any:
    """ND4J's `floordiv` truncates integers, and rounds the quotient of floats before it takes the floor."""
    if x.dtype.kind == "u":
        return ops.truncate_divide(x, y)
    rest = ops.fmod(x, y)
    correction = ops.cast(ops.not_equal(rest, 0) & ops.not_equal(rest < 0, y < 0), x.dtype)
    if dtypes.is_float(x.dtype):
        return ops.where(ops.equal(y, 0), x / y, ops.round((x - rest) / y) - correction)
    return ops.truncate_divide(x, y) - correction


@rule("hypot")
def _hypot(target: Target, x: Variable, y: Variable) -> Any:
    large, small = ops.maximum(abs(x), abs(y)), ops.minimum(abs(x), abs(y))
    ratio = ops.where(ops.isinf(large), 0, ops.divide_no_nan(small, large))
    return ops.where(ops.isinf(x) | ops.isinf(y), np.inf, large * ops.sqrt(1 + ratio * ratio))


def _register_shift(ours: str, theirs: str) -> None:
    @rule(ours)
    def export(target: Target, x: Variable, count: Variable) -> Any:
        """C leaves a count beyond the width undefined."""
        fits, widest = (count >= 0) & (count < 8 * x.dtype.itemsize), 8 * x.dtype.itemsize - 1
        shifted = target.emit(theirs, x, ops.where(fits, count, widest))
        return shifted if ours == "right_shift" and x.dtype.kind == "i" else ops.where(fits, shifted, 0)


_register_shift("left_shift", "shift_bits")
_register_shift("right_shift", "rshift_bits")


@rule("check", "check_parameter")
def _check(target: Target, x: Variable, condition: Variable, **texts: str) -> Any:
    passed = target.emit("Assert", ops.all(condition), giving=TensorType(dtypes.BOOL, ()))
    result = target.emit("identity", x)
    target.steps[-1].waits_for.append(target.wire(passed))
    return result


def _register_reduction(ours: str, theirs: str) -> None:
    @rule(ours)
    def export(target: Target, x: Variable, axis: Any, keepdims: bool) -> Any:
        axes = () if axis is None else (axis,) if isinstance(axis, int) else tuple(axis)
        if axis is not None and not axes:
            return as_dtype(x, target.results[0].dtype)
        return target.emit(theirs, x, listed=axes, keep=keepdims, properties={"keepDims": keepdims})


for _ours in ("sum", "max", "min", "prod", "mean"):
    _register_reduction(_ours, f"reduce_{_ours}")
for _ours in ("any", "all"):
    _register_reduction(_ours, _ours)


@rule("argmax")
def _argmax(target: Target, x: Variable, axis: int | None, keepdims: bool) -> Any:
    if keepdims:
        return ops.expand_dims(ops.argmax(x, axis), range(rank(x)) if axis is None else axis)
    return target.emit("argmax", x, listed=() if axis is None else (axis,))


def _register_scan(name: str) -> None:
    @rule(name)
    def export(target: Target, x: Variable, axis: int, exclusive: bool, reverse: bool) -> Any:
        axes = normalize_axes(axis, rank(x))
        properties = {"exclusive": exclusive, "reverse": reverse, "jaxis": np.array(axes, np.int32)}
        return target.emit(name, x, exclusive=int(exclusive), reverse=int(reverse), listed=axes, properties=properties)


_register_scan("cumsum")
_register_scan("cumprod")


def _with_one_batch(x: Variable, y: Variable) -> tuple[Any, Any]:
    """ND4J does not broadcast the leading axes of matrices."""
    if sizes_of(x)[:-2] == sizes_of(y)[:-2]:
        return x, y
    batch = broadcast_shape(ops.shape(x)[:-2], ops.shape(y)[:-2])
    return ops.broadcast_to(x, [batch, ops.shape(x)[-2:]]), ops.broadcast_to(y, [batch, ops.shape(y)[-2:]])


@rule("matmul")
def _matmul(target: Target, x: Variable, y: Variable) -> Any:
    if rank(y) == 1:
        return ops.squeeze(x @ ops.expand_dims(y, 1), -1)
    if rank(x) == 1:
        return ops.squeeze(ops.expand_dims(x, 0) @ y, -2)
    if rank(x) > rank(y) == 2:
        sizes = [ops.size(x, axis) for axis in range(rank(x) - 1)]
        rows = ops.reshape(x, [ops.size(x, range(rank(x) - 1)), ops.size(x, -1)])
        return ops.reshape(rows @ y, [*sizes, ops.size(y, 1)])
    properties = dict.fromkeys(("transposeA", "transposeB", "transposeResult"), False)
    return target.emit("mmul", *_with_one_batch(x, y), transpose_x=0, properties=properties)


@rule("solve")
def _solve(target: Target, a: Variable, b: Variable) -> Any:
    if rank(b) == 1:
        return ops.squeeze(ops.solve(a, ops.expand_dims(b, 1)), -1)
    return target.emit("solve", *_with_one_batch(a, b), adjoint=False)


@rule("triangular_solve")
def _triangular_solve(target: Target, a: Variable, b: Variable, lower: bool, unit_diagonal: bool) -> Any:
    if rank(b) == 1:
        return ops.squeeze(ops.triangular_solve(a, ops.expand_dims(b, 1), lower, unit_diagonal), -1)
    a = ops.set_diagonal(a, 1) if unit_diagonal else a
    return target.emit("triangular_solve", *_with_one_batch(a, b), lower=lower)


@rule("cholesky")
def _cholesky(target: Target, a: Variable) -> Any:
    return target.emit("cholesky", (a + ops.moveaxis(a, -1, -2)) / 2)


@rule("qr")
def _qr(target: Target, a: Variable, full_matrices: bool) -> Any:
    return target.emit("qr", a, full_matrices=full_matrices)


@rule("svd")
def _svd(target: Target, a: Variable, full_matrices: bool) -> Any:
    left, values, right = target.results
    types = [values, left, right.with_shape((*right.shape[:-2], right.shape[-1], right.shape[-2]))]
    s, u, v = target.emit("svd", a, full_matrices=int(full_matrices), with_vectors=1, giving=types)
    return u, s, ops.moveaxis(v, -1, -2)
