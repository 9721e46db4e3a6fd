"""Quantised tensors, in the standard forms from which runtimes make their integer kernels."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Operands, Variable, producer, rank, type_of
from unfreeze.formats.onnx.export.target import Target, rule
from unfreeze.ops.quantized.quantization import dequantize, quantize, straight_through

_BY_AXIS_OPSET, _BY_BLOCK_OPSET = 13, 21
_FIRST_LEVELS = ("int8", "uint8", "int32")
_LEVELS = ("int8", "uint8", "int4", "uint4", "int16", "uint16")


def least_opset(node: Node) -> int:
    """Older ones would have to spell a `dequantize` out, and runtimes would then not know its layer as quantised."""
    is_plain = operands_to_write(node)[0].dtype.name in _FIRST_LEVELS and not node.attributes["block_size"]
    return _BY_AXIS_OPSET if is_plain else _BY_BLOCK_OPSET


def operands_to_write(node: Node) -> Operands:
    """A file needs no way for gradients, so `dequantize` reads the integers themselves."""
    source = producer(node.inputs[0]) if node.op is dequantize else None
    if source is not None and source.op is straight_through:
        return source.inputs[0], *node.operands[1:]
    return node.operands


def _layout(
    target: Target,
    x: Variable,
    scale: Variable | None,
    zero: Variable | None,
    levels: DType,
    axis: int | None,
    block_size: int,
) -> dict[str, Any] | None:
    """The attributes, if the standard ops can take these scales and zero points."""
    if scale is None or scale.dtype != dtypes.FLOAT32 or (shape := type_of(scale).static_shape) is None:
        return None
    if zero is not None and (zero.dtype, zero.shape) != (levels, shape):
        return None
    if levels.name not in _FIRST_LEVELS:
        target.require(_BY_BLOCK_OPSET)
    if shape in ((), (1,)):
        return {}
    if axis is not None and block_size:
        target.require(_BY_BLOCK_OPSET)
        return {"axis": axis, "block_size": block_size}
    if len(shape) > 1:
        return None
    target.require(_BY_AXIS_OPSET)
    return {"axis": -1 if axis is None or rank(x) == 1 else axis}


@rule("quantize")
def _quantize(
    target: Target, x: Variable, scale: Variable, zero: Variable | None, dtype: DType, saturate: bool, **where: Any
) -> Any:
    layout = _layout(target, x, scale, zero, dtype, **where)
    if layout is None or dtype.name not in _LEVELS or x.dtype != dtypes.FLOAT32:
        return None
    shift = ops.broadcast_to(target.variable(dtype.type(0)), ops.shape(scale)) if zero is None else zero
    levels = target.emit("QuantizeLinear", x, scale, shift, type=TensorType(dtype, type_of(x).sizes), **layout)
    attributes = {"dtype": dtype, "saturate": saturate, **where}
    return levels, quantize.expand((x, scale, zero), attributes)[1]  # type: ignore[attr-defined]


@rule("dequantize")
def _dequantize(
    target: Target, levels: Variable, scale: Variable | None, zero: Variable | None, dtype: DType, **where: Any
) -> Any:
    is_bias = levels.dtype == "int32" and zero is None
    if dtype != dtypes.FLOAT32 or not (levels.dtype.name in _LEVELS or is_bias):
        return None
    layout = _layout(target, levels, scale, zero, levels.dtype, **where)
    return None if layout is None else target.emit("DequantizeLinear", levels, scale, zero, **layout)
