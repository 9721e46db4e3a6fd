"""Element-wise mathematics and reductions."""

from __future__ import annotations

import functools
from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Variable
from unfreeze.formats.onnx import names
from unfreeze.formats.onnx.import_rules import Source, as_dtype, rule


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
        return ops.cast(as_dtype(x, dtypes.FLOAT64) ** as_dtype(y, dtypes.FLOAT64), x.dtype)
    return x ** as_dtype(y, x.dtype)


@rule("Max", "Min", "Sum")
def _fold(node: Source, first: Variable, *others: Variable) -> Any:
    return functools.reduce(OPS[{"Max": "maximum", "Min": "minimum", "Sum": "add"}[node.op_type]], others, first)


@rule(*names.REDUCTIONS)
def _reduce(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    by_default = () if node.get("noop_with_empty_axes", 0) else None
    chosen, keepdims = node.axes(axes) or by_default, bool(node.get("keepdims", 1))
    if node.op_type == "ReduceMean" and not dtypes.is_float(x.dtype):
        return ops.truncate_divide(ops.sum(x, chosen, keepdims), as_dtype(ops.size(x, chosen), x.dtype))
    return OPS[names.REDUCTIONS[node.op_type]](x, chosen, keepdims)


@rule("ArgMax")
def _argmax(node: Source, x: Variable) -> Any:
    axis, keepdims = node.get("axis", 0), bool(node.get("keepdims", 1))
    if not node.get("select_last_index", 0):
        return ops.argmax(x, axis, keepdims)
    return ops.size(x, axis) - 1 - ops.argmax(ops.slice(x, [-1], [-(2**63)], [axis], [-1]), axis, keepdims)
