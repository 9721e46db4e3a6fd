"""Changes of dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.tensors import bits_of, dtype_of
from unfreeze.ops.quantized.quantization import differentiable


@rule("Cast")
def _cast(node: Source, x: Variable) -> Any:
    return _converted(node, x, dtype_of(node.require("to")))


@rule("CastLike")
def _cast_like(node: Source, x: Variable, like: Variable) -> Any:
    return _converted(node, x, like.dtype)


def _converted(node: Source, x: Variable, dtype: DType) -> Any:
    saturate, round_mode, kind = bool(node.get("saturate", 1)), node.get("round_mode", "up"), dtypes.kind(dtype)
    if x.dtype == dtype:
        return x
    if kind == "f":  # the product of MatMulInteger or ConvInteger takes up its gradient again here
        x = differentiable(x)
    if x.dtype == dtypes.STRING:
        x = ops.string_to_number(x, dtype if kind in "iu" and bits_of(dtype) >= 8 else "float64")
    if dtypes.is_float(x.dtype) and x.dtype.itemsize == 1:  # NumPy cannot convert between all of the narrow types
        x = ops.cast(x, "float32")
    elif bits_of(x.dtype) < 8 or (x.dtype == dtypes.BOOL and kind == "T"):
        x = ops.cast(x, "int32")
    if kind == "T":
        return ops.number_to_string(x)
    if kind == "f" and dtype.itemsize == 1:
        x = x if dtypes.is_float(x.dtype) else ops.cast(x, "float64")
        if dtype.name.endswith("fnuz") and node.opset < 24:
            x = ops.where(ops.isinf(x), np.nan, x)
        return ops.narrow_cast(x, dtype, saturate, round_mode)
    if bits_of(dtype) < 8 and dtypes.is_float(x.dtype):
        # Out of range is undefined. The onnx package leaves it to ml_dtypes, which wraps or gives 0, by its version.
        low, high = dtypes.integer_limits(dtype)
        with np.errstate(invalid="ignore"):
            wraps = np.array(high + 2, np.float32).astype(dtype) != 0
        x = ops.cast(x, "int32") if wraps else ops.where((x > low - 1) & (x < high + 1), x, 0)
    return as_dtype(x, dtype)


@rule("BitCast")
def _bit_cast(node: Source, x: Variable) -> Any:
    dtype = dtype_of(node.require("to"))
    if dtypes.STRING in (x.dtype, dtype) or bits_of(x.dtype) != bits_of(dtype):
        raise ValueError(f"expected two dtypes of numbers with the same width, got {x.dtype} and {dtype}")
    x = ops.cast(x, "uint8") if x.dtype == dtypes.BOOL else x
    if dtype == dtypes.BOOL:
        return ops.cast(ops.bitcast(x, "uint8"), dtype)
    if bits_of(dtype) < 8:  # the spare bits of each byte are not part of the value
        x = ops.bitwise_and(ops.bitcast(x, "uint8"), 2 ** bits_of(dtype) - 1)
    return ops.bitcast(x, dtype)
