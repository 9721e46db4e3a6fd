"""Quantised tensors, each of which comes with the two ends of its range, and the layers that work on them."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, choice
from unfreeze.formats.tensorflow.source import RULES, Source, rule
from unfreeze.ops.quantized.quantization import dequantize, differentiable, quantize

_MODES = {name: name for name in ("MIN_COMBINED", "MIN_FIRST", "SCALED")}


def _half_away(x: Any) -> Any:
    return ops.sign(x) * ops.floor(ops.abs(x) + 0.5)


def _grid(dtype: DType, low: Any, high: Any, mode: str = "MIN_FIRST", is_narrow: bool = False) -> tuple[Any, Any]:
    """The scale and the zero point, in float64. The zero point may lie between two levels."""
    least, most = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    low, high = as_dtype(low, "float64"), as_dtype(high, "float64")
    if mode == "SCALED":
        return ops.maximum(low / (least + is_narrow), high / most) if least else high / most, None
    scale = (high - low) / (most - least)
    steps = ops.divide_no_nan(low, scale)
    # TensorFlow rounds the low end in float32, which cannot tell 32-bit levels apart, and so leaves it as it is.
    return scale, least - (steps if mode == "MIN_COMBINED" or dtype.itemsize > 2 else _half_away(steps))


def _real(levels: Variable, low: Variable, high: Variable) -> Any:
    scale, zero = _grid(levels.dtype, as_scalar(low), as_scalar(high))
    return dequantize(differentiable(levels), scale, zero, dtype="float64", axis=None)


def _levels(x: Any, dtype: DType, low: Any, high: Any, mode: str = "MIN_FIRST") -> Any:
    """With the range, as TensorFlow's ops give it."""
    scale, zero = _grid(dtype, low, high, mode)
    if mode == "MIN_COMBINED":
        x, zero = x - as_dtype(low, x.dtype), np.float64(np.iinfo(dtype).min)
    return quantize(x, scale, zero, dtype=dtype, axis=None)[0], as_dtype(low, "float32"), as_dtype(high, "float32")


def _along(node: Source, setting: Any, x: Variable) -> Any:
    axis = node.get("axis", -1)
    if setting is None or axis == -1:
        return setting
    return ops.reshape(setting, [-1, ops.ones_like(ops.shape(x)[axis + 1 :])])


@rule("QuantizeV2")
def _quantize(node: Source, x: Variable, low: Any, high: Any) -> Any:
    dtype, mode = node.dtype("T"), choice(node, "mode", _MODES, "MIN_COMBINED")
    is_narrow, limits = node.get("narrow_range", False), np.iinfo(dtype)
    margin = ops.maximum(ops.maximum(ops.abs(low), ops.abs(high)), 1) * node.get("ensure_minimum_range", 0.01)
    low = ops.minimum(low, 0)
    high = ops.maximum(ops.maximum(high, low + margin), 0)
    scale, zero = _grid(dtype, low, high, mode, is_narrow)
    x = as_dtype(x, "float64")
    if mode == "SCALED":
        low, high = scale * float(limits.min + is_narrow), scale * float(limits.max)
        x = ops.clip(x, _along(node, low, x), _along(node, high, x))
    elif mode == "MIN_COMBINED":
        x, zero = x - _along(node, as_dtype(low, "float64"), x), ops.zeros_like(scale) + float(limits.min)
    scale, zero = _along(node, scale, x), _along(node, zero, x)
    if choice(node, "round_mode", {"HALF_AWAY_FROM_ZERO": True, "HALF_TO_EVEN": False}, "HALF_AWAY_FROM_ZERO"):
        shift = zero if mode == "MIN_COMBINED" else 0
        x = x + ops.stop_gradient((_half_away(x / scale + shift) - shift) * scale - x)
    return quantize(x, scale, zero, dtype=dtype, axis=None)[0], as_dtype(low, "float32"), as_dtype(high, "float32")


@rule("Dequantize")
def _dequantize(node: Source, levels: Variable, low: Variable, high: Variable) -> Any:
    grid = _grid(levels.dtype, low, high, choice(node, "mode", _MODES, "MIN_COMBINED"), node.get("narrow_range", False))
    scale, zero = (_along(node, item, levels) for item in grid)
    dtype = node.dtype("dtype", "float32")
    wide = "float64" if levels.dtype.itemsize > 2 else dtype
    return as_dtype(dequantize(differentiable(levels), scale, zero, dtype=wide, axis=None), dtype)


@rule("RequantizationRange")
def _used_range(node: Source, levels: Variable, low: Variable, high: Variable) -> Any:
    x = ops.stop_gradient(_real(levels, low, high))
    return as_dtype(ops.minimum(ops.min(x), 0), "float32"), as_dtype(ops.max(x), "float32")


@rule("Requantize", "QuantizeDownAndShrinkRange")
def _requantize(node: Source, levels: Variable, low: Variable, high: Variable, *wanted: Variable) -> Any:
    new_low, new_high = map(as_scalar, wanted or _used_range(node, levels, low, high))
    return _levels(_real(levels, low, high), node.dtype("out_type"), new_low, new_high, "MIN_COMBINED")


@rule("QuantizedMatMul", "QuantizedConv2D", "QuantizedMul")
def _product(node: Source, a: Variable, b: Variable, a_low: Any, a_high: Any, b_low: Any, b_high: Any) -> Any:
    product = RULES[node.op_type.removeprefix("Quantized")](node, _real(a, a_low, a_high), _real(b, b_low, b_high))
    scale = as_scalar(_grid(a.dtype, a_low, a_high)[0] * _grid(b.dtype, b_low, b_high)[0])
    ends = (as_dtype(scale * float(end), "float32") for end in (-(2**31), 2**31 - 1))
    return quantize(product, scale, dtype="int32", axis=None)[0], *ends


@rule("QuantizedAdd", "QuantizedBiasAdd")
def _sum(node: Source, a: Variable, b: Variable, a_low: Any, a_high: Any, b_low: Any, b_high: Any) -> Any:
    """The range leaves so much headroom that the sum has some 15 bits."""
    largest = as_scalar(ops.maximum(ops.maximum(a_high, -a_low), ops.maximum(b_high, -b_low)))
    high = largest * 2.0 ** (14 if node.op_type == "QuantizedAdd" else 17)
    total = _real(a, a_low, a_high) + _real(b, b_low, b_high)
    return quantize(total, as_dtype(high, "float64") / 2.0**31, dtype="int32", axis=None)[0], -high, high


@rule("QuantizedRelu", "QuantizedRelu6")
def _relu(node: Source, levels: Variable, low: Variable, high: Variable) -> Any:
    activation = ops.relu6 if node.op_type.endswith("6") else ops.relu
    return _levels(activation(_real(levels, low, high)), levels.dtype, low, high)


@rule("QuantizedMaxPool")
def _max_pool(node: Source, levels: Variable, low: Variable, high: Variable) -> Any:
    return RULES["MaxPool"](node, levels), low, high


@rule("QuantizedAvgPool")
def _average_pool(node: Source, levels: Variable, low: Variable, high: Variable) -> Any:
    """TensorFlow divides integers, which drops the remainder."""
    mean = RULES["AvgPool"](node, as_dtype(differentiable(levels), "float64"))
    whole = mean + ops.stop_gradient(ops.trunc(mean * (1 + 1e-12)) - mean)
    return quantize(whole, 1.0, dtype=levels.dtype)[0], low, high


@rule("QuantizedReshape")
def _reshape(node: Source, levels: Variable, shape: Variable, low: Variable, high: Variable) -> Any:
    return ops.reshape(levels, shape), low, high
