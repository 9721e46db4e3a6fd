"""Shapes, indexing and the making of tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.constants import constant_list
from unfreeze.formats.onnx.import_rules import Source, as_dtype, rule


@rule("Shape")
def _shape(node: Source, x: Variable) -> Any:
    return ops.shape(x)[node.get("start") or None : node.get("end")]


@rule("Size")
def _size(node: Source, x: Variable) -> Any:
    return ops.size(x)


@rule("ConstantOfShape")
def _constant_of_shape(node: Source, shape: Variable) -> Any:
    return ops.broadcast_to(node.literal(node.get("value", np.zeros((), np.float32)).reshape(())), shape)


@rule("Expand")
def _expand(node: Source, x: Variable, shape: Variable) -> Any:
    # Unlike broadcast_to, a 1 in the shape keeps the size that x has.
    return ops.where(ops.broadcast_to(node.literal(np.array(True)), shape), x, np.zeros((), x.dtype))


@rule("Range")
def _range(node: Source, start: Variable, limit: Variable, delta: Variable) -> Any:
    steps = ops.ceil((limit - start) / delta) if dtypes.is_float(start.dtype) else -((start - limit) // delta)
    return start + as_dtype(ops.iota(ops.maximum(as_dtype(steps, dtypes.INT64), 0)), start.dtype) * delta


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
