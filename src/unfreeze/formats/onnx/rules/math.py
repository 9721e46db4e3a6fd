"""Element-wise mathematics, logic and small linear algebra."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, choice
from unfreeze.formats.onnx import names
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.ops._precision import widened

_IN_LOWER_CASE = (
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Det", "Expm1", "Log1p", "Round", "Sin", "Sinh",
    "Tan",
)  # fmt: skip
_RENAMES = {
    **names.RENAMES,
    **{op_type: op_type.lower() for op_type in _IN_LOWER_CASE},
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Xor": "logical_xor",
}


@rule(*_RENAMES)
def _renamed(node: Source, *inputs: Variable) -> Any:
    return OPS[_RENAMES[node.op_type]](*inputs)


@rule("Div")
def _div(node: Source, x: Variable, y: Variable) -> Any:
    return x / y if dtypes.is_float(x.dtype) else ops.truncate_divide(x, y)


@rule("Mod")
def _mod(node: Source, x: Variable, y: Variable) -> Any:
    return choice(node, "fmod", {0: ops.mod, 1: ops.fmod}, 0)(x, y)


@rule("Pow")
def _pow(node: Source, x: Variable, y: Variable) -> Any:
    """The result has the dtype of the base, which may be too narrow to hold the exponent."""
    if x.dtype == y.dtype:
        return x**y
    if dtypes.is_float(x.dtype):
        common = dtypes.FLOAT64 if dtypes.FLOAT64 in (x.dtype, y.dtype) else dtypes.FLOAT32
    else:
        common = dtypes.FLOAT64 if dtypes.is_float(y.dtype) else dtypes.INT64
    return as_dtype(as_dtype(x, common) ** as_dtype(y, common), x.dtype)


@rule("Max", "Min", "Sum")
def _fold(node: Source, first: Variable, *others: Variable) -> Any:
    return functools.reduce(OPS[{"Max": "maximum", "Min": "minimum", "Sum": "add"}[node.op_type]], others, first)


@rule("Mean")
def _mean(node: Source, first: Variable, *others: Variable) -> Any:
    total = functools.reduce(ops.add, map(widened, others), widened(first))
    return as_dtype(total / (1 + len(others)), first.dtype)


@rule("Clip")
def _clip(node: Source, x: Variable, low: Variable | None = None, high: Variable | None = None) -> Any:
    if node.opset >= 11:
        return ops.clip(x, *(None if bound is None else as_scalar(bound) for bound in (low, high)))
    with np.errstate(over="ignore"):  # exporters write float32's limits for "no bound", whatever the dtype
        bounds = [None if (bound := node.get(name)) is None else np.array(bound, x.dtype) for name in ("min", "max")]
    return ops.clip(x, *bounds)


@rule("IsInf")
def _is_inf(node: Source, x: Variable) -> Any:
    x, negative, positive = widened(x), node.get("detect_negative", 1), node.get("detect_positive", 1)
    if negative and positive:
        return ops.isinf(x)
    return ops.equal(x, np.inf if positive else -np.inf) if negative or positive else ops.zeros_like(x, "bool")


@rule("BitShift")
def _bit_shift(node: Source, x: Variable, count: Variable) -> Any:
    return choice(node, "direction", {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})(x, count)


@rule("Einsum")
def _einsum(node: Source, *operands: Variable) -> Any:
    return ops.einsum(node.require("equation"), *operands)
