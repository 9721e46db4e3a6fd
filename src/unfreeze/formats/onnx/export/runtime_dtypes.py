"""The dtypes that ONNX Runtime has CPU kernels for, and what stands in for the others."""

from __future__ import annotations

import functools

import numpy as np
import onnx

from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType

_COMMON = "float32 float64 int32 int64"
_KERNELS = {
    op_type: frozenset(names.split())
    for op_types, names in {
        "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Erf": "float32",
        "Ceil Floor Round Cos Sin Exp Log Sqrt Reciprocal": "float32 float64",
        "Relu Sigmoid Tanh Softmax LogSoftmax IsNaN IsInf": "float32 float64",
        "CumSum Einsum Pow ReduceMean ReduceProd ReduceSum Trilu": _COMMON,
        "ArgMax ArgMin ReduceMax ReduceMin TopK": f"{_COMMON} uint8",
        "Max Min": f"{_COMMON} uint32 uint64",
        "Add Sub Mul Div MatMul": f"{_COMMON} uint32 uint64",
        "Neg": _COMMON,
        "Pad": f"{_COMMON} bool uint8 uint32 uint64",
        "Where": f"{_COMMON} uint8 object",
        "MaxPool": "float32 float64 int8 uint8",
        "Unique": "float32 float64 int64 object",
        "Expand Tile Size": f"{_COMMON} bool int8 int16 uint8 uint16 uint32 uint64 object",
        "Abs Mod Greater GreaterOrEqual Less LessOrEqual": f"{_COMMON} int8 int16 uint8 uint16 uint32 uint64",
        "Equal": f"{_COMMON} bool uint32 uint64 object",
        "ScatterElements": f"{_COMMON} int8 int16 uint8 uint16 uint32 uint64 object",
        "SplitToSequence": f"{_COMMON} bool object",
    }.items()
    for op_type in op_types.split()
}
_TAKE_ANY_WIDTH = (
    "BitCast",
    "Cast",
    "Constant",
    "Identity",
    "If",
    "Loop",
    "Scan",
    "Shape",
    "QuantizeLinear",
    "DequantizeLinear",
)
_NOT_FOR_FLOAT16 = ("ScatterElements",)
"""Elsewhere the runtime widens float16 by itself, and only on hardware that needs it."""


def _stand_ins(dtype: DType) -> tuple[str, ...]:
    """Best first. All are exact, but for 64-bit dtypes; uint64 keeps its bits in int64."""
    if dtypes.is_float(dtype):
        return ("float32",)
    if dtypes.kind(dtype) not in "biu":
        return ()
    return ("int32", "int64", "float32") if dtype.itemsize < 4 else ("int64", "float64")


def element_code(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@functools.cache
def allows(op_type: str, opset: int, parameter: str, dtype: DType, containers: tuple[str, ...] = ()) -> bool:
    """Whether the standard lets this type parameter of the op be such a type."""
    constraints = {
        item.type_param_str: item.allowed_type_strs for item in onnx.defs.get_schema(op_type, opset).type_constraints
    }
    spelled = f"tensor({onnx.TensorProto.DataType.Name(element_code(dtype)).lower()})"
    for container in reversed(containers):
        spelled = f"{'seq' if container == 'list' else container}({spelled})"
    return spelled in constraints.get(parameter, (parameter,))


@functools.cache
def working_dtype(op_type: str, opset: int, parameter: str, dtype: DType) -> DType | None:
    """The dtype in which to run the op on data of `dtype`, or None if there is none."""

    def runs(candidate: DType) -> bool:
        if not allows(op_type, opset, parameter, candidate):
            return False
        if op_type in _TAKE_ANY_WIDTH or (candidate == np.float16 and op_type not in _NOT_FOR_FLOAT16):
            return True
        if op_type in _KERNELS:
            return candidate.name in _KERNELS[op_type]
        return candidate.kind in "biufO" and candidate.isbuiltin == 1

    stand_ins = () if op_type in _TAKE_ANY_WIDTH else _stand_ins(dtype)
    return next(filter(runs, (dtype, *map(np.dtype, stand_ins))), None)
