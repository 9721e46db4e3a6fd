"""What each ONNX op means in ours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.constants import constant_list
from unfreeze.formats.onnx import names
from unfreeze.formats.onnx.tensors import dtype_of

OLDEST_OPSET = 7
"""Before it, broadcasting was not NumPy's."""


class Source:
    """One ONNX node. It records which attributes were read, because one that was not may change the meaning."""

    def __init__(self, op_type: str, opset: int, attributes: dict[str, Any]) -> None:
        self.op_type, self.opset, self.unread = op_type, opset, attributes

    def get(self, name: str, default: Any = None) -> Any:
        return self.unread.pop(name, default)

    def ignore(self, *names: str) -> None:
        for name in names:
            self.get(name)

    def require(self, name: str) -> Any:
        if name not in self.unread:
            raise ValueError(f"expected the attribute {name!r}")
        return self.get(name)

    def axes(self, operand: Variable | None) -> Any:
        return constant_list(operand) if names.takes_axes_as_input(self.op_type, self.opset) else self.get("axes")


Rule: TypeAlias = Callable[..., Any]
"""`(source, *inputs)`, with None for an input that is left out -> a variable."""
RULES: dict[str, Rule] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def _as(x: Variable, dtype: dtypes.DType) -> Any:
    return x if x.dtype == dtype else ops.cast(x, dtype)


@rule(*names.RENAMES)
def _renamed(node: Source, *inputs: Variable) -> Any:
    return OPS[names.RENAMES[node.op_type]](*inputs)


@rule("Div")
def _div(node: Source, x: Variable, y: Variable) -> Any:
    return x / y if dtypes.is_float(x.dtype) else ops.truncate_divide(x, y)


@rule("Mod")
def _mod(node: Source, x: Variable, y: Variable) -> Any:
    return ops.fmod(x, y) if node.get("fmod", 0) else x % y


@rule("Pow")
def _pow(node: Source, x: Variable, y: Variable) -> Any:
    if dtypes.is_float(y.dtype) and not dtypes.is_float(x.dtype):
        return ops.cast(_as(x, dtypes.FLOAT64) ** _as(y, dtypes.FLOAT64), x.dtype)
    return x ** _as(y, x.dtype)


@rule("Max", "Min", "Sum")
def _fold(node: Source, first: Variable, *others: Variable) -> Any:
    return functools.reduce(OPS[{"Max": "maximum", "Min": "minimum", "Sum": "add"}[node.op_type]], others, first)


@rule("Cast")
def _cast(node: Source, x: Variable) -> Any:
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats only
    return ops.cast(x, dtype_of(node.require("to")))


@rule("Shape")
def _shape(node: Source, x: Variable) -> Any:
    return ops.shape(x)[node.get("start") or None : node.get("end")]


@rule("Size")
def _size(node: Source, x: Variable) -> Any:
    return ops.size(x)


@rule("ConstantOfShape")
def _constant_of_shape(node: Source, shape: Variable) -> Any:
    return ops.broadcast_to(shape._trace.literal(node.get("value", np.zeros((), np.float32)).reshape(())), shape)


@rule("Expand")
def _expand(node: Source, x: Variable, shape: Variable) -> Any:
    # Unlike broadcast_to, a 1 in the shape keeps the size that x has.
    return ops.where(ops.broadcast_to(shape._trace.literal(np.array(True)), shape), x, np.zeros((), x.dtype))


@rule("Range")
def _range(node: Source, start: Variable, limit: Variable, delta: Variable) -> Any:
    steps = ops.ceil((limit - start) / delta) if dtypes.is_float(start.dtype) else -((start - limit) // delta)
    return start + _as(ops.iota(ops.maximum(_as(steps, dtypes.INT64), 0)), start.dtype) * delta


@rule("Reshape")
def _reshape(node: Source, x: Variable, shape: Variable) -> Any:
    return ops.reshape(x, shape, zero_copies=not node.get("allowzero", 0))


@rule("Flatten")
def _flatten(node: Source, x: Variable) -> Any:
    return ops.flatten(x, node.get("axis", 1))


@rule("Unsqueeze")
def _unsqueeze(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    return ops.expand_dims(x, node.axes(axes))


@rule("Squeeze")
def _squeeze(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    return ops.squeeze(x, node.axes(axes))


@rule("Transpose")
def _transpose(node: Source, x: Variable) -> Any:
    return ops.transpose(x, node.get("perm"))


@rule("Concat")
def _concat(node: Source, *tensors: Variable) -> Any:
    return ops.concatenate(tensors, node.require("axis"))


@rule("Gather")
def _gather(node: Source, x: Variable, indices: Variable) -> Any:
    return ops.take(x, indices, node.get("axis", 0))


@rule("Slice")
def _slice(node: Source, x: Variable, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Any:
    if node.opset < 10:
        return ops.slice(x, node.require("starts"), node.require("ends"), node.get("axes"))
    return ops.slice(x, starts, ends, constant_list(axes), constant_list(steps))


@rule(*names.REDUCTIONS)
def _reduce(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    by_default = () if node.get("noop_with_empty_axes", 0) else None
    chosen, keepdims = node.axes(axes) or by_default, bool(node.get("keepdims", 1))
    if node.op_type == "ReduceMean" and not dtypes.is_float(x.dtype):
        return ops.truncate_divide(ops.sum(x, chosen, keepdims), _as(ops.size(x, chosen), x.dtype))
    return OPS[names.REDUCTIONS[node.op_type]](x, chosen, keepdims)


@rule("ArgMax")
def _argmax(node: Source, x: Variable) -> Any:
    axis, keepdims = node.get("axis", 0), bool(node.get("keepdims", 1))
    if not node.get("select_last_index", 0):
        return ops.argmax(x, axis, keepdims)
    return ops.size(x, axis) - 1 - ops.argmax(ops.slice(x, [-1], [-(2**63)], [axis], [-1]), axis, keepdims)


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
        x, *(_as(item, x.dtype) for item in (scale, bias, mean, variance)), epsilon=node.get("epsilon", 1e-5)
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
