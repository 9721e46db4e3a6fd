"""Arithmetic, reductions and linear algebra."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.samediff.export.structure import broadcast_together, is_above_one, may_be_flat_matrix
from unfreeze.formats.samediff.export.target import RULES, Target, rule

_SAME_NAMES = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "abs", "sign", "stop_gradient"),
    *("greater", "greater_equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
_RENAMES = {"negative": "neg", "power": "Pow", "equal": "equals", "not_equal": "not_equals"}
_RENAMES |= {"inv": "matrix_inverse", "det": "matrix_determinant", "sqrtm": "sqrtm"}
_RENAMES |= {f"logical_{name}": f"boolean_{name}" for name in ("and", "or", "xor", "not")}
_ON_FLOATS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "lgamma", "digamma", "isnan", "isinf", "isfinite"),
    *("floor", "ceil", "sigmoid", "softplus", "softsign", "selu"),
)
_OF_ONE_SHAPE = {"atan2": "tf_atan2"} | {name: name for name in ("igamma", "igammac", "betainc", "zeta")}


def _with_rank(x: Variable, wanted: int) -> Any:
    """A comparison in ND4J fails if the operand of the higher rank has one element."""
    return ops.expand_dims(x, range(wanted - rank(x))) if 0 < rank(x) < wanted else x


def _register_rename(ours: str, theirs: str, floats_only: bool = False) -> None:
    def export(target: Target, *operands: Variable) -> Any:
        if operands[0].dtype == dtypes.STRING or (floats_only and not dtypes.is_float(operands[0].dtype)):
            return operands[0] if ours in ("floor", "ceil", "round", "stop_gradient") else None
        if ours.startswith("bitwise_") and operands[0].dtype == dtypes.BOOL:
            return target.emit(theirs.replace("bitwise", "boolean"), *operands)
        if (shape := target.results[0].static_shape) and set(shape) == {1}:  # ND4J takes these for scalars
            operands = tuple(item if item.shape == shape else ops.reshape(item, shape) for item in operands)
        elif target.results[0].dtype == dtypes.BOOL and (sizes := target.results[0].sizes):
            operands = tuple(_with_rank(item, len(sizes)) for item in operands)
        is_gradient_unsummed = ours in ("maximum", "minimum") and target.trains(*operands)
        if ours in _OF_ONE_SHAPE or is_gradient_unsummed:
            return target.emit(theirs, *broadcast_together(target, *operands))
        return target.emit(theirs, *operands)

    RULES[ours] = export


for _ours, _theirs in ({name: name for name in _SAME_NAMES} | _RENAMES | _OF_ONE_SHAPE).items():
    _register_rename(_ours, _theirs)
for _ours, _theirs in ({name: name for name in _ON_FLOATS} | {"round": "rint", "silu": "swish"}).items():
    _register_rename(_ours, _theirs, floats_only=True)


@rule("polygamma")
def _polygamma(target: Target, n: Variable, x: Variable) -> Any:
    return target.emit("polygamma", *broadcast_together(target, as_dtype(n, x.dtype), x))


def _safe_divisor(target: Target, y: Variable) -> tuple[Any, Any]:
    """An integer division by 0, or of the least number by -1, ends the JVM. Gives a divisor and a factor."""
    if (known := target.known(y)) is not None and not np.isin(known, (0, -1)).any():
        return y, None
    is_unsafe = ops.equal(y, 0) if y.dtype.kind == "u" else ops.equal(y, 0) | ops.equal(y, -1)
    return ops.where(is_unsafe, 1, y), ops.where(is_unsafe, y, 1)


@rule("truncate_divide")
def _truncate_divide(target: Target, x: Variable, y: Variable) -> Any:
    divisor, factor = _safe_divisor(target, y)
    quotient = target.emit("divide", x, divisor)
    return quotient if factor is None else quotient * factor


@rule("mod")
def _mod(target: Target, x: Variable, y: Variable) -> Any:
    """ND4J's `floormod` takes integers through floats."""
    if dtypes.is_float(x.dtype):
        return target.emit("floormod", x, y)
    rest = ops.fmod(x, y)
    return rest if x.dtype.kind == "u" else rest + y * ops.cast(_rounded_up(rest, y), x.dtype)


def _rounded_up(rest: Variable, y: Variable) -> Any:
    return ops.not_equal(rest, 0) & ops.not_equal(rest < 0, y < 0)


@rule("fmod")
def _fmod(target: Target, x: Variable, y: Variable) -> Any:
    """ND4J's `mod` follows the dividend for integers only."""
    if not dtypes.is_float(x.dtype):
        return target.emit("mod", x, _safe_divisor(target, y)[0])
    sign = 1 - 2 * ops.cast(x < 0, x.dtype)
    return sign * ops.mod(sign * x, abs(y))


@rule("floor_divide")
def _floor_divide(target: Target, x: Variable, y: Variable) -> Any:
    """ND4J's `floordiv` truncates integers, and rounds the quotient of floats before it takes the floor."""
    if x.dtype.kind == "u":
        return ops.truncate_divide(x, y)
    rest = ops.fmod(x, y)
    correction = ops.cast(_rounded_up(rest, y), x.dtype)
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
        shifted = target.emit(theirs, *broadcast_together(target, x, ops.where(fits, count, widest)))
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
        if x.shape is not None:  # ND4J gives wrong results for axes that are out of order
            axes = tuple(sorted(normalize_axes(axes, rank(x))))
        if len(axes) == 1 and may_be_flat_matrix(x) and not is_above_one(sizes_of(x)[axes[0]]):
            # ND4J fails to reduce a matrix along an axis of size 1.
            return ops.squeeze(getattr(ops, ours)(ops.expand_dims(x, 0), axes[0] + 1, keepdims=keepdims), 0)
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


@rule("cumsum")
def _cumsum(target: Target, x: Variable, axis: int, exclusive: bool, reverse: bool) -> Any:
    """Once SameDiff has loaded it, its gradient is right only forwards along axis 0, given as an input."""
    if not dtypes.is_float(x.dtype):  # ND4J sums only floats, so each 32 bits are summed in float64
        wide = int64(x)
        parts = [ops.bitwise_and(wide, 2**32 - 1), ops.right_shift(wide, 32)] if x.dtype.itemsize == 8 else [wide]
        sums = [
            int64(ops.cumsum(ops.cast(part, "float64"), axis, exclusive=exclusive, reverse=reverse)) for part in parts
        ]
        return ops.cast(sums[0] + sums[1] * 2**32 if len(sums) == 2 else sums[0], target.results[0].dtype)
    if not target.trains(x):
        listed = normalize_axes(axis, rank(x))
        return target.emit("cumsum", x, exclusive=int(exclusive), reverse=int(reverse), listed=listed)
    rows = ops.moveaxis(ops.flip(x, axis) if reverse else x, axis, 0)
    giving = TensorType(x.dtype, sizes_of(rows))
    totals = target.emit("cumsum", rows, np.zeros(1, np.int32), exclusive=int(exclusive), reverse=0, giving=giving)
    totals = ops.moveaxis(totals, 0, axis)
    return ops.flip(totals, axis) if reverse else totals


@rule("cumprod")
def _cumprod(target: Target, x: Variable, axis: int, exclusive: bool, reverse: bool) -> Any:
    axes = normalize_axes(axis, rank(x))
    properties = {"exclusive": exclusive, "reverse": reverse, "jaxis": np.array(axes, np.int32)}
    return target.emit("cumprod", x, exclusive=int(exclusive), reverse=int(reverse), listed=axes, properties=properties)


def _with_one_batch(x: Variable, y: Variable) -> tuple[Any, Any]:
    """ND4J does not broadcast the leading axes of matrices."""
    if sizes_of(x)[:-2] == sizes_of(y)[:-2]:
        return x, y
    batch = []
    for axis in range(-max(rank(x), rank(y)), -2):
        first, *others = (ops.size(item, axis) for item in (x, y) if rank(item) >= -axis)
        batch.append(ops.where(ops.equal(first, 1), others[0], first) if others else first)
    x, y = (ops.broadcast_to(item, [*batch, ops.size(item, -2), ops.size(item, -1)]) for item in (x, y))
    return x, y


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
    arguments: dict[str, Any] = {"full_matrices": int(full_matrices), "with_vectors": 1}
    s, u, v = target.emit("svd", a, properties={"computeUv": True}, giving=types, **arguments)
    return u, s, ops.moveaxis(v, -1, -2)
