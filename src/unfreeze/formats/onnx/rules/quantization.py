"""Quantised tensors and layers. Gradients pass through the float twins of `ops/quantized/quantization.py`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import MICROSOFT, convolving, filled
from unfreeze.formats.onnx.tensors import dtype_of
from unfreeze.ops.quantized.packed_blocks import FORMATS, decode_blocks
from unfreeze.ops.quantized.quantization import (
    accumulator,
    dequantize,
    differentiable,
    dynamic_quantize,
    quantize,
    unpack_fields,
)

_EXACT_TERMS = 2**24 // 255**2  # float32 holds any sum of so many products of bytes


def _layout(node: Source) -> dict[str, Any]:
    return {"axis": node.get("axis", 1), "block_size": node.get("block_size", 0)}


@rule("QuantizeLinear")
@rule("QuantizeLinear", domain=MICROSOFT)
def _quantize(node: Source, x: Variable, scale: Variable, zero: Variable | None = None) -> Any:
    wanted, precision = node.get("output_dtype", 0), node.get("precision", 0)
    dtype = dtype_of(wanted) if wanted else np.dtype("uint8") if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise ValueError(f"expected the zero point to be {dtype} like output_dtype, got {zero.dtype}")
    working = dtype_of(precision) if precision else scale.dtype
    if not dtypes.is_float(working) or working.itemsize == 1:
        working = dtypes.FLOAT32 if dtypes.is_float(working) else dtypes.FLOAT64
    x, scale = as_dtype(x, working), as_dtype(scale, working)
    return quantize(x, scale, zero, dtype=dtype, saturate=bool(node.get("saturate", 1)), **_layout(node))[0]


@rule("DequantizeLinear")
@rule("DequantizeLinear", domain=MICROSOFT)
def _dequantize(node: Source, x: Variable, scale: Variable, zero: Variable | None = None) -> Any:
    wanted = node.get("output_dtype", 0)
    dtype = dtype_of(wanted) if wanted else scale.dtype if scale.dtype.itemsize > 1 else dtypes.FLOAT32
    return dequantize(differentiable(x), scale, zero, dtype=dtype, **_layout(node))


@rule("DequantizePacked")
def _dequantize_packed(node: Source, data: Variable) -> Any:
    family, _, name = node.require("format").partition(":")
    if family != "gguf" or name not in FORMATS:
        raise NotImplementedError(
            f"the format {node.get('format')!r} is not supported, only gguf: {', '.join(FORMATS)}"
        )
    return as_dtype(decode_blocks(data, name, node.require("shape")), dtype_of(node.get("output_dtype", 1)))


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(node: Source, x: Variable) -> Any:
    return dynamic_quantize(x)[:3]


def _exact_dtype(terms: Any) -> DType:
    """Products of integers run as products of floats, which are far quicker, in a dtype that rounds nothing."""
    return dtypes.FLOAT32 if isinstance(terms, int) and terms <= _EXACT_TERMS else dtypes.FLOAT64


def _along_rows(setting: Variable | None) -> Any:
    """A vector of scales or zero points for the left matrix has an entry for each row."""
    return ops.expand_dims(setting, 1) if setting is not None and rank(setting) == 1 else setting


def _centred(x: Variable, zero: Variable | None, dtype: DType, axis: int | None = None) -> Any:
    return dequantize(differentiable(x), None, zero, dtype=dtype, axis=axis)


def _product(a: Variable, b: Variable, a_zero: Variable | None, b_zero: Variable | None) -> Any:
    dtype = _exact_dtype(a.shape[-1] if a.shape else None)
    return _centred(a, _along_rows(a_zero) if rank(a) > 1 else a_zero, dtype) @ _centred(b, b_zero, dtype)


@rule("MatMulInteger")
def _matmul_integer(
    node: Source, a: Variable, b: Variable, a_zero: Variable | None = None, b_zero: Variable | None = None
) -> Any:
    return accumulator(_product(a, b, a_zero, b_zero))


@rule("ConvInteger")
def _conv_integer(
    node: Source, x: Variable, weight: Variable, x_zero: Variable | None = None, weight_zero: Variable | None = None
) -> Any:
    shape = type_of(weight).static_shape
    dtype = _exact_dtype(shape and math.prod(shape[1:]))
    operands = _centred(x, x_zero, dtype), _centred(weight, weight_zero, dtype, 0)
    return accumulator(ops.conv(*operands, **convolving(node, weight)))


def real(x: Variable, scale: Any, zero: Any, axis: int | None = None) -> Any:
    return dequantize(differentiable(x), scale, zero, dtype="float32", axis=axis)


def requantized(x: Variable, scale: Variable, zero: Variable | None, like: Variable) -> Any:
    return quantize(x, as_dtype(scale, x.dtype), zero, dtype=(like if zero is None else zero).dtype, axis=None)[0]


@rule("QLinearMatMul")
def _qlinear_matmul(node: Source, *inputs: Variable) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = filled(inputs, 8, 8)
    if rank(a) > 1:
        a_scale, a_zero = _along_rows(a_scale), _along_rows(a_zero)
    return requantized(real(a, a_scale, a_zero) @ real(b, b_scale, b_zero), scale, zero, a)


@rule("QLinearConv")
def _qlinear_conv(node: Source, *inputs: Variable) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = filled(inputs, 8, 9)
    if bias is not None:
        bias = real(bias, x_scale * weight_scale, None)
    operands = real(x, x_scale, x_zero), real(weight, weight_scale, weight_zero, 0), bias
    return requantized(ops.conv(*operands, **convolving(node, weight)), scale, zero, x)


@rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _qlinear_arithmetic(node: Source, *inputs: Variable) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = filled(inputs, 7, 8)
    combine = ops.add if node.op_type == "QLinearAdd" else ops.multiply
    return requantized(combine(real(a, a_scale, a_zero), real(b, b_scale, b_zero)), scale, zero, a)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def _qlinear_average(node: Source, *inputs: Variable) -> Any:
    x, x_scale, x_zero, scale, zero = filled(inputs, 5, 5)
    axes = range(1, rank(x) - 1) if node.get("channels_last", 0) else range(2, rank(x))
    return requantized(ops.mean(real(x, x_scale, x_zero), axes, keepdims=True), scale, zero, x)


@rule("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=MICROSOFT)
def _matmul_to_float(node: Source, *inputs: Variable) -> Any:
    if node.op_type == "MatMulIntegerToFloat":
        a, b, a_scale, b_scale, a_zero, b_zero, bias = filled(inputs, 4, 7)
    else:
        x, b, b_scale, b_zero, bias = filled(inputs, 3, 5)
        a, a_scale, a_zero, _ = dynamic_quantize(x)
    left, right = (
        dequantize(differentiable(levels), scale, zero, dtype=b_scale.dtype, axis=None)
        for levels, scale, zero in ((a, a_scale, a_zero), (b, b_scale, b_zero))
    )
    return left @ right if bias is None else left @ right + bias


@rule("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(node: Source, *inputs: Variable) -> Any:
    x, packed, scales, zeros, blocks_of_rows, bias = filled(inputs, 3, 6)
    node.ignore("accuracy_level")  # the least precision allowed
    depth, width, block_size, bits = (
        node.require("K"),
        node.require("N"),
        node.require("block_size"),
        node.get("bits", 4),
    )
    if bits not in (2, 4, 8) or node.get("weight_prepacked", 0):
        raise NotImplementedError("only weights of 2, 4 or 8 bits in the standard layout are supported")
    blocks = -(-depth // block_size)
    scales = ops.reshape(scales, (width, blocks))
    if zeros is None:
        zeros = node.literal(2 ** (bits - 1), "uint8")
    else:
        zeros = (
            unpack_fields(zeros, bits, width, blocks) if zeros.dtype == "uint8" else ops.reshape(zeros, (width, blocks))
        )
    if blocks_of_rows is not None:
        scales, zeros = (ops.take(item, blocks_of_rows[:depth], 1) if rank(item) else item for item in (scales, zeros))
        block_size = 1
    weight = dequantize(unpack_fields(packed, bits, width, depth), scales, zeros, dtype=x.dtype, block_size=block_size)
    product = x @ ops.transpose(weight, (1, 0))
    return product if bias is None else product + bias
