"""Lowering rules for rounding, bits and the rarer element-wise functions."""

from __future__ import annotations

from unfreeze.core import dtypes
from unfreeze.engine.compiler.rules import Site, _map, _register_elementwise, rule
from unfreeze.engine.compiler.values import Value

for _name in (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("log1p", "expm1", "erfc", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_count"),
    *("left_shift", "right_shift"),
):
    _register_elementwise(_name)


@rule("round")
def _round(site: Site, x: Value) -> Value:
    return _map("round", site, x) if dtypes.is_float(x.dtype) else x


@rule("bitcast")
def _bitcast(site: Site, x: Value, dtype: dtypes.DType) -> Value | None:
    return _map("bitcast", site, x) if dtype.itemsize == x.dtype.itemsize else None
