"""Reductions and running totals."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.ops._precision import widened


def _mean(x: Variable, axes: Any, keepdims: bool) -> Any:
    if dtypes.is_float(x.dtype):
        return ops.mean(x, axes, keepdims)
    total = ops.sum(as_dtype(x, f"{x.dtype.kind}8"), axes, keepdims)
    return ops.truncate_divide(total, as_dtype(ops.size(x, axes), total.dtype))


def _as_float(x: Variable) -> Any:
    return widened(x) if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT64)


_REDUCTIONS: dict[str, Any] = {
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.norm(_as_float(x), *how),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(_as_float(x), *how)),
    "ReduceLogSumExp": lambda x, *how: ops.logsumexp(_as_float(x), *how),
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, *how: ops.sum(ops.square(widened(x)), *how),
}


@rule(*_REDUCTIONS)
def _reduce(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    by_default = () if node.get("noop_with_empty_axes", 0) else None
    chosen = None if axes is not None and axes.shape == (0,) else node.axes(axes)
    return as_dtype(_REDUCTIONS[node.op_type](x, chosen or by_default, bool(node.get("keepdims", 1))), x.dtype)


@rule("ArgMax", "ArgMin")
def _arg_extremum(node: Source, x: Variable) -> Any:
    find = ops.argmax if node.op_type == "ArgMax" else ops.argmin
    axis, keepdims = node.get("axis", 0), bool(node.get("keepdims", 1))
    if not node.get("select_last_index", 0):
        return find(x, axis, keepdims)
    return ops.size(x, axis) - 1 - find(ops.flip(x, axis), axis, keepdims)


@rule("CumSum", "CumProd")
def _cumulative(node: Source, x: Variable, axis: Variable) -> Any:
    flags = {name: bool(node.get(name, 0)) for name in ("exclusive", "reverse")}
    return (ops.cumsum if node.op_type == "CumSum" else ops.cumprod)(x, constant_scalar(axis), **flags)
