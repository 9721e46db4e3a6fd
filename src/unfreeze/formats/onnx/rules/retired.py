"""The experimental ops that left the standard with opset 10. Files from Core ML, CNTK and Caffe2 still hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules.activations import scaled
from unfreeze.formats.onnx.tensors import dtype_of


@rule("Affine")
def _affine(node: Source, x: Variable) -> Any:
    return x * node.get("alpha", 1.0) + node.get("beta", 0.0)


@rule("Scale")
def _scale(node: Source, x: Variable) -> Any:
    return scaled(x, node.get("scale", 1.0))


@rule("ImageScaler")
def _image_scaler(node: Source, x: Variable) -> Any:
    result, bias = scaled(x, node.get("scale", 1.0)), node.get("bias")
    return result + node.literal(np.reshape(bias, (-1, 1, 1)), x.dtype) if bias else result


@rule("ScaledTanh", "ParametricSoftplus")
def _stretched(node: Source, x: Variable) -> Any:
    curve = ops.tanh if node.op_type == "ScaledTanh" else ops.softplus
    return curve(x * node.require("beta")) * node.require("alpha")


@rule("Crop")
def _crop(node: Source, x: Variable) -> Any:
    border, size = node.require("border"), node.get("scale")
    if len(border) != 4 or min(border) < 0 or (size and len(size) != 2):
        raise ValueError(f"expected four borders and perhaps two sizes, got {border} and {size}")
    left, top, right, bottom = border
    stops = [top + size[0], left + size[1]] if size else [ops.size(x, 2) - bottom, ops.size(x, 3) - right]
    fits = (ops.size(x, 2) >= stops[0]) & (ops.size(x, 3) >= stops[1])
    return ops.slice(ops.check(x, fits, "expected a crop inside the image"), [top, left], stops, (2, 3))


@rule("DynamicSlice")
def _dynamic_slice(node: Source, x: Variable, starts: Variable, ends: Variable, axes: Variable | None = None) -> Any:
    return ops.slice(x, starts, ends, constant_list(axes))


def _filled_shape(node: Source, like: Variable | None) -> Any:
    is_shape, extra, stated = node.get("input_as_shape", 0), node.get("extra_shape", []), node.get("shape", [])
    if like is None:
        return node.literal(stated, "int64")
    return [ops.cast(like, "int64") if is_shape else ops.shape(like), *extra]


@rule("ConstantFill")
def _constant_fill(node: Source, like: Variable | None = None) -> Any:
    value = node.literal(node.get("value", 0.0), dtype_of(node.get("dtype", 1)))
    return ops.broadcast_to(value, _filled_shape(node, like))


@rule("GivenTensorFill")
def _given_tensor_fill(node: Source, like: Variable | None = None) -> Any:
    return ops.reshape(node.literal(node.require("values"), "float32"), _filled_shape(node, like))


@rule("MemcpyFromHost", "MemcpyToHost")
def _copy_between_devices(node: Source, x: Variable) -> Any:
    """ONNX Runtime leaves these in a model that it optimised for a GPU."""
    return x
