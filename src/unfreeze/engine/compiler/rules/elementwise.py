"""Rules for element-wise ops."""

from __future__ import annotations

import functools

from unfreeze.core import dtypes
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.scalar_math import C_LIBRARY, NARROW
from unfreeze.engine.compiler.ir.values import Encoded, Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.decoding import decoded
from unfreeze.engine.compiler.rules.registry import Site, rule

_SCALAR_FUNCTIONS = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "truncate_divide", "mod", "fmod", "maximum", "minimum"),
    *("negative", "abs", "sign", "floor", "sqrt", *C_LIBRARY),
    *("equal", "greater", "greater_equal", "logical_or", "logical_not"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_count", "left_shift", "right_shift"),
)


def mapped(function: str, site: Site, *operands: Value) -> Value:
    return rewrites.elementwise(function, operands, site.result.dtype, site.result.shape)


for _name in _SCALAR_FUNCTIONS:
    rule(_name)(functools.partial(mapped, _name))


@rule("cast", narrow=True)
def _cast(site: Site, x: Value, dtype: dtypes.DType) -> Value | None:
    if x.dtype == dtype:
        return x
    if dtype.name in NARROW and (x.dtype == dtypes.FLOAT64 or not dtypes.is_float(dtype)):
        return None  # by way of float32, the first would round twice
    if (x.dtype.name in NARROW or x.constant is not None) and dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return decoded(Encoded(x), dtype)
    if dtypes.FLOAT32 not in (x.dtype, dtype) and (x.dtype.name in NARROW or dtype.name in NARROW):
        x = rewrites.elementwise("cast", [x], dtypes.FLOAT32, x.shape)
    return mapped("cast", site, x)


@rule("logical_and")
def _logical_and(site: Site, x: Value, y: Value) -> Value:
    for known, other in ((x, y), (y, x)):
        if (flag := values.uniform_value(known)) is not None:
            return values.broadcast(other if flag else known, site.result.shape)
    return mapped("logical_and", site, x, y)


@rule("where")
def _where(site: Site, condition: Value, x: Value, y: Value) -> Value:
    flag = values.uniform_value(condition)
    return (
        mapped("where", site, condition, x, y)
        if flag is None
        else values.broadcast(x if flag else y, site.result.shape)
    )


@rule("power")
def _power(site: Site, x: Value, y: Value) -> Value | None:
    exponent = values.uniform_value(y)
    if exponent in (1, 2, 3):
        result = values.broadcast(x, site.result.shape)
        for _ in range(int(exponent) - 1):
            result = mapped("multiply", site, result, x)
        return result
    return mapped("power", site, x, y) if dtypes.is_float(x.dtype) else None


@rule("round")
def _round(site: Site, x: Value) -> Value:
    return mapped("round", site, x) if dtypes.is_float(x.dtype) else x


@rule("bitcast")
def _bitcast(site: Site, x: Value, dtype: dtypes.DType) -> Value | None:
    return mapped("bitcast", site, x) if dtype.itemsize == x.dtype.itemsize else None
