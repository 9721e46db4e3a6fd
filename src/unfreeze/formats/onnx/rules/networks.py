"""The layers of neural networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.onnx import names
from unfreeze.formats.onnx.import_rules import Source, as_dtype, rule


@rule("Softmax", "LogSoftmax")
def _softmax(node: Source, x: Variable) -> Any:
    function = ops.softmax if node.op_type == "Softmax" else ops.log_softmax
    axis = node.get("axis", -1 if node.opset >= 13 else 1)
    if node.opset >= 13 or axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return function(x, axis)
    return ops.reshape(function(ops.flatten(x, axis)), ops.shape(x))  # older opsets take all axes from this one on


@rule("Gelu")
def _gelu(node: Source, x: Variable) -> Any:
    if node.get("approximate", "none") == "none":
        return ops.gelu(x)
    return 0.5 * x * (1 + ops.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


@rule("LayerNormalization")
def _layer_norm(node: Source, x: Variable, scale: Variable, bias: Variable | None = None) -> Any:
    node.ignore("stash_type")  # the statistics always have at least float32's precision
    return ops.layer_norm(x, scale, bias, axis=node.get("axis", -1), epsilon=node.get("epsilon", 1e-5))


@rule("BatchNormalization")
def _batch_norm(node: Source, x: Variable, scale: Variable, bias: Variable, mean: Variable, variance: Variable) -> Any:
    node.ignore("momentum")
    if node.get("training_mode", 0) or not node.get("spatial", 1):
        raise NotImplementedError("only inference mode with statistics for each channel is supported")
    return ops.batch_norm(
        x, *(as_dtype(item, x.dtype) for item in (scale, bias, mean, variance)), epsilon=node.get("epsilon", 1e-5)
    )


@rule("Gemm")
def _gemm(node: Source, a: Variable, b: Variable, c: Variable | None = None) -> Any:
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    product = (ops.transpose(a, (1, 0)) if node.get("transA", 0) else a) @ (
        ops.transpose(b, (1, 0)) if node.get("transB", 0) else b
    )
    product = product if alpha == 1 else product * alpha
    return product if c is None or beta == 0 else product + (c if beta == 1 else c * beta)


def _sliding(node: Source) -> dict[str, Any]:
    mode, pads = node.get("auto_pad", "NOTSET"), node.get("pads")
    if mode not in ("NOTSET", "VALID", *names.PADDINGS):
        raise ValueError(f"expected a known auto_pad, got {mode!r}")
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) if pads and mode == "NOTSET" else 0
    return {
        "strides": node.get("strides", 1),
        "dilations": node.get("dilations", 1),
        "padding": names.PADDINGS.get(mode, pairs),
    }


@rule("Conv")
def _conv(node: Source, x: Variable, weight: Variable, bias: Variable | None = None) -> Any:
    window: Sequence[int] | None = node.get("kernel_shape")
    if window and (static := weight._type.static_shape) and tuple(window) != static[2:]:
        raise ValueError(f"expected kernel_shape to match the weight's shape {static}, got {window}")
    return ops.conv(x, weight, bias, groups=node.get("group", 1), **_sliding(node))


@rule("MaxPool")
def _max_pool(node: Source, x: Variable) -> Any:
    node.ignore("storage_order")  # it concerns the indices, which are refused as a second output
    return ops.max_pool(x, node.require("kernel_shape"), ceil_mode=bool(node.get("ceil_mode", 0)), **_sliding(node))


@rule("AveragePool")
def _average_pool(node: Source, x: Variable) -> Any:
    flags = {"ceil_mode": bool(node.get("ceil_mode", 0)), "count_padding": bool(node.get("count_include_pad", 0))}
    return ops.avg_pool(x, node.require("kernel_shape"), **flags, **_sliding(node))


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Source, x: Variable) -> Any:
    return (ops.mean if node.op_type == "GlobalAveragePool" else ops.max)(x, range(2, rank(x)), keepdims=True)
