"""Arithmetic, comparisons, bits, casts and strings."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, array_of, is_stored, type_of
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.onnx import tensors
from unfreeze.formats.onnx.export.runtime_dtypes import element_code
from unfreeze.formats.onnx.export.target import RULES, InexpressibleError, Target, known, rule
from unfreeze.ops._precision import widened

_RENAMES = {
    "abs": "Abs",
    "add": "Add",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "cos": "Cos",
    "equal": "Equal",
    "exp": "Exp",
    "greater": "Greater",
    "isinf": "IsInf",
    "isnan": "IsNaN",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "log": "Log",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "sigmoid": "Sigmoid",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "string_concat": "StringConcat",
    "subtract": "Sub",
    "tanh": "Tanh",
}


def _renamed(op_type: str, target: Target, *operands: Variable) -> Any:
    if op_type.startswith("Bitwise") and operands[0].dtype == dtypes.BOOL:
        op_type = op_type.removeprefix("Bitwise")
    return target.emit(op_type, *operands)


def _rounding(op_type: str, target: Target, x: Variable) -> Any:
    return target.emit(op_type, x) if dtypes.is_float(x.dtype) else x


RULES.update({ours: functools.partial(_renamed, theirs) for ours, theirs in _RENAMES.items()})
RULES.update({name: functools.partial(_rounding, name.title()) for name in ("ceil", "floor", "round")})


@rule("identity", "stop_gradient", "barrier")
def _unchanged(target: Target, x: Variable) -> Any:
    return x


@rule("check", "check_parameter")
def _check(target: Target, x: Variable, condition: Variable, **message: str) -> Any:
    return target.guarded(x, condition)


@rule("cast")
def _cast(target: Target, x: Variable, dtype: DType) -> Any:
    if x.dtype == dtype:
        return x
    if dtypes.is_float(x.dtype) and dtypes.kind(dtype) in "iu":
        return _to_integer(target, x, dtype)
    saturate = 0 if dtype.name.startswith("float8") and "e8m0" not in dtype.name else None
    return target.emit("Cast", x, to=element_code(dtype), saturate=saturate)


def _to_integer(target: Target, x: Any, dtype: DType) -> Any:
    """ONNX leaves NaN and numbers out of range undefined, and rounds to the narrowest integers."""
    low, high = dtypes.integer_limits(dtype)
    x = widened(x)
    wide = dtypes.INT32 if dtype.itemsize < 4 else dtype
    inside = ops.maximum(ops.where(x < float(high), x, 0), float(low))
    whole = target.emit("Cast", inside, type=TensorType(wide, type_of(x).sizes), to=element_code(wide))
    return as_dtype(ops.where(x >= float(high), high, whole), dtype)


@rule("greater_equal")
def _greater_equal(target: Target, x: Variable, y: Variable) -> Any:
    return target.emit("GreaterOrEqual", x, y) if target.opset >= 12 else (x > y) | ops.equal(x, y)


@rule("where")
def _where(target: Target, condition: Variable, x: Variable, y: Variable) -> Any:
    if x.dtype == dtypes.BOOL:
        return (condition & x) | (~condition & y)
    return target.emit("Where", condition, x, y)


@rule("divide")
def _divide(target: Target, x: Variable, y: Variable) -> Any:
    if is_stored(x) and array_of(x).size == 1 and array_of(x).item() == 1:
        # ONNX Runtime may break the graph when it merges 1 / y into a product.
        inverse = target.emit("Reciprocal", y, type=type_of(y))
        return x * inverse if x.name or x.shape else inverse
    return target.emit("Div", x, y)


@rule("power")
def _power(target: Target, x: Variable, y: Variable) -> Any:
    if dtypes.is_float(x.dtype):
        return target.emit("Pow", x, as_dtype(y, x.dtype))
    if (exponent := known(y)) is not None and exponent.shape == () and 1 <= exponent <= 4:
        return functools.reduce(ops.multiply, [x] * int(exponent))

    # Runtimes go through floats, which lose the low bits of large results.
    def square(_: Any, total: Any, base: Any, rest: Any) -> Any:
        return ops.where(ops.equal(rest % 2, 1), total * base, total), base * base, rest // 2

    base, exponent = int64(x), int64(y)
    total = target.repeat(np.int64(63), square, ops.ones_like(base * exponent), base, ops.abs(exponent))[0]
    return as_dtype(ops.where((exponent < 0) & ops.not_equal(ops.abs(base), 1), 0, total), x.dtype)


def _divided(target: Target, op_type: str, x: Variable, y: Variable, **attributes: Any) -> Any:
    """For integers. A divisor of 0 gives 0, where a runtime would stop."""
    type = replace(target.results[0], contents=None)
    if (divisor := known(y)) is not None and divisor.all():
        return target.emit(op_type, x, y, type=type, **attributes)
    is_zero = ops.equal(y, 0)
    return ops.where(is_zero, 0, target.emit(op_type, x, ops.where(is_zero, 1, y), type=type, **attributes))


@rule("truncate_divide")
def _truncate_divide(target: Target, x: Variable, y: Variable) -> Any:
    return _divided(target, "Div", x, y)


@rule("fmod")
def _fmod(target: Target, x: Variable, y: Variable) -> Any:
    if dtypes.is_float(x.dtype):
        return target.emit("Mod", x, y, fmod=1)
    return ops.where(ops.equal(y, 0), 0, x - ops.truncate_divide(x, y) * y)


@rule("mod")
def _mod(target: Target, x: Variable, y: Variable) -> Any:
    if not dtypes.is_float(x.dtype):
        return _divided(target, "Mod", x, y)
    remainder = ops.fmod(x, y)
    return ops.where(((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0)), remainder + y, remainder)


@rule("floor_divide")
def _floor_divide(target: Target, x: Variable, y: Variable) -> Any:
    if dtypes.kind(x.dtype) == "u":
        return ops.truncate_divide(x, y)
    remainder = ops.fmod(x, y)
    overshoots = ops.cast(((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0)), x.dtype)
    if not dtypes.is_float(x.dtype):
        return ops.truncate_divide(x, y) - overshoots
    return ops.where(ops.equal(y, 0), x / y, ops.round((x - remainder) / y) - overshoots)


def _width(x: Variable) -> int:
    return tensors.bits_of(x.dtype)


def _shifted(target: Target, x: Any, count: Variable, direction: str) -> Any:
    """ONNX shifts only unsigned numbers, and leaves counts that are out of range undefined."""
    steps = int64(count)
    inside = (steps >= 0) & (steps < _width(x))
    wide, steps = as_dtype(x, "uint64"), ops.cast(ops.where(inside, steps, 0), "uint64")
    type = TensorType(wide.dtype, target.results[0].sizes)
    return ops.where(inside, as_dtype(target.emit("BitShift", wide, steps, type=type, direction=direction), x.dtype), 0)


@rule("left_shift")
def _left_shift(target: Target, x: Variable, count: Variable) -> Any:
    return _shifted(target, x, count, "LEFT")


@rule("right_shift")
def _right_shift(target: Target, x: Variable, count: Variable) -> Any:
    if dtypes.kind(x.dtype) == "u":
        return _shifted(target, x, count, "RIGHT")
    moved = _shifted(target, ops.where(x < 0, -1 - x, x), count, "RIGHT")
    return ops.where(x < 0, -1 - moved, moved)


@rule("bitwise_count")
def _bitwise_count(target: Target, x: Variable) -> Any:
    bits = ops.expand_dims(as_dtype(x, "uint64"), -1) // (np.uint64(1) << np.arange(_width(x), dtype=np.uint64)) % 2
    return as_dtype(ops.sum(int64(bits), -1), x.dtype)


_PACKED = ("int2", "uint2", "int4", "uint4", "float4", "float6_")


@rule("bitcast")
def _bitcast(target: Target, x: Variable, dtype: DType) -> Any:
    def same_width(item: Any, to: DType) -> Any:
        if item.dtype == to or (item.dtype.kind in "iu" and to.kind in "iu"):
            return as_dtype(item, to)
        return target.emit("BitCast", item, type=TensorType(to, type_of(item).sizes), to=element_code(to))

    if x.dtype != dtype and any(item.name.startswith(_PACKED) for item in (x.dtype, dtype)):
        raise InexpressibleError("ONNX packs dtypes of less than a byte, which gives them other bits")
    before, after = (np.dtype(f"u{item.itemsize}") for item in (x.dtype, dtype))
    if before == after:
        return same_width(x, dtype)
    narrow, wide = sorted((before.itemsize, after.itemsize))
    weights = np.uint64(1) << np.arange(0, 8 * wide, 8 * narrow, dtype=np.uint64)
    bits = as_dtype(same_width(x, before), "uint64")
    if before.itemsize > after.itemsize:
        return same_width(ops.cast(ops.expand_dims(bits, -1) // weights, after), dtype)
    total = functools.reduce(ops.add, (bits[..., place] * weight for place, weight in enumerate(weights)))
    return same_width(as_dtype(total, after), dtype)


@rule("string_split")
def _string_split(target: Target, x: Variable, separator: str | None, max_splits: int) -> Any:
    limit = max_splits if max_splits >= 0 else None
    return target.emit_many("StringSplit", [x], target.results, delimiter=separator, maxsplit=limit)


@functools.cache
def _members(escape: str) -> str:
    """The ranges of characters that an escape such as `\\w` stands for in Python."""
    everything = "".join(map(chr, (*range(0xD800), *range(0xE000, 0x110000))))

    def spelled(character: str) -> str:
        return f"\\x{ord(character):02x}" if character.isascii() else character

    return "".join(f"{spelled(run[0])}-{spelled(run[-1])}" for run in re.findall(f"{escape}+", everything))


@rule("regex_full_match")
def _regex_full_match(target: Target, x: Variable, pattern: str) -> Any:
    """ONNX has RE2's syntax, in which classes of characters end at ASCII."""
    spelled, in_class, is_ascii = [], False, pattern.startswith("(?a)")
    for token in re.findall(r"\\.|\(\?<?[=!]|\[\^?\]?|.", pattern.removeprefix("(?a)"), re.DOTALL):
        letter = token[1:] if token[0] == "\\" else ""
        if token[:2] == "(?" or letter in tuple("Z123456789" if is_ascii else "bBZ123456789"):
            raise InexpressibleError(f"ONNX's regular expressions lack {token}, or read it differently")
        if letter in tuple("wWdDsS") and not is_ascii:
            spelled.append(_members(token) if in_class else f"[{_members(token)}]")
        else:
            spelled.append(token)
            in_class = token[0] == "[" or (in_class and token != "]")
    return target.emit("RegexFullMatch", x, pattern="".join(spelled))


@rule("string_to_number")
def _string_to_number(target: Target, x: Variable, dtype: DType) -> Any:
    return target.emit("Cast", x, to=element_code(dtype))


@rule("number_to_string")
def _number_to_string(target: Target, x: Variable, spec: str) -> Any:
    if x.dtype.kind not in "iu" or spec not in ("", "d"):
        raise InexpressibleError("ONNX leaves open how numbers other than plain integers are written")
    return target.emit("Cast", x, to=onnx.TensorProto.STRING)


@rule("range_width")
def _range_width(target: Target, low: Variable, high: Variable) -> Any:
    width = high - low
    return target.guarded(width, (high >= low) & (ops.isfinite(width) if dtypes.is_float(low.dtype) else True))
