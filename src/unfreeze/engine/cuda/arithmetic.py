"""The C for dtypes, numbers and the basic scalar functions, without any behaviour that C leaves undefined."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.engine.compiler.ir.scalar_math import C_LIBRARY
from unfreeze.engine.compiler.ir.values import has_arithmetic

_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_OPERATORS = _WRAPPING | {
    **{"divide": "/", "quotient": "/", "remainder": "%", "shift_right": ">>"},
    **{"equal": "==", "greater": ">", "greater_equal": ">="},
    **{"logical_and": "&", "logical_or": "|", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
LIBRARY = {"power": "pow", "round": "rint", "multiply_add": "fma", "abs": "fabs", "remainder": "fmod"}
LIBRARY |= {name: name for name in (*C_LIBRARY, "sqrt", "floor", "copysign")}
"""The functions of floats that CUDA has."""


def c_type(dtype: DType) -> str:
    """Elements without arithmetic are only moved, as bits."""
    if not has_arithmetic(dtype):
        return "Bytes16" if dtype.itemsize == 16 else f"u{8 * dtype.itemsize}"
    names = {dtypes.BOOL: "bool", dtypes.FLOAT32: "float", dtypes.FLOAT64: "double"}
    return names.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")


def memory_type(dtype: DType) -> str:
    return "u8" if dtype == dtypes.BOOL else c_type(dtype)


def literal(dtype: DType, value: Any) -> str:
    if dtype == dtypes.BOOL:
        return "true" if value else "false"
    if dtype.kind != "f":
        return f"({c_type(dtype)}){int(value) % 2**64}ull"
    number = dtype.type(value)
    if math.isfinite(number):
        return f"({float(number).hex()}{'f' if dtype.itemsize == 4 else ''})"
    bits = int(number.view(f"u{dtype.itemsize}"))
    return f"bitcast<{c_type(dtype)}>((u{8 * dtype.itemsize}){bits:#x}ull)"


def apply(function: str, args: Sequence[str], source: DType, result: DType) -> str:
    """`source` is the dtype of the first argument. The caller converts what this gives to `result`."""
    x, is_float = args[0], source.kind == "f"
    unsigned = "" if is_float else "(u64)" if source.itemsize == 8 else "(u32)"
    if is_float and function in LIBRARY:
        return f"{LIBRARY[function]}{'f' if source.itemsize == 4 else ''}({', '.join(args)})"
    if function in _OPERATORS:
        wrap = unsigned if function in _WRAPPING else ""
        return f"{wrap}{x} {_OPERATORS[function]} {wrap}{args[1]}"
    match function:
        case "where":
            return f"{x} ? {args[1]} : {args[2]}"
        case "cast":
            return _cast(x, source, result)
        case "bitcast":
            return f"bitcast<{c_type(result)}>({x})"
        case "logical_not":
            return f"!{x}"
        case "negative":
            return f"-{unsigned}{x}"
        case "abs":
            return f"{x} < 0 ? -{unsigned}{x} : {unsigned}{x}" if source.kind == "i" else x
        case "bitwise_count":
            return f"__popcll((u{8 * source.itemsize}){x})"
    assert function == "to_bfloat16", f"no CUDA C for {function} of {source}"
    return f"to_bfloat16({x})"


def _cast(x: str, source: DType, result: DType) -> str:
    if result == dtypes.BOOL:
        return f"{x} != 0"
    if source.kind == "f" and result.kind != "f":
        lowest, highest = (literal(result, limit) for limit in dtypes.integer_limits(result))
        return f"saturate({x}, {lowest}, {highest})"
    return x
