"""The layers of ONNX Runtime's own domain that its quantisers write. Each computes in floats, between roundings."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import convolving, filled, fused, one_of, pooling, standard, unpacked
from unfreeze.formats.onnx.rules.activations import scaled
from unfreeze.formats.onnx.rules.microsoft import embedded
from unfreeze.formats.onnx.rules.microsoft_attention import projected_attention
from unfreeze.formats.onnx.rules.quantization import real, requantized
from unfreeze.formats.onnx.rules.recurrent import lstm_layer
from unfreeze.ops.quantized.quantization import accumulator, dequantize, differentiable, dynamic_quantize, unpack_fields

_FLOAT4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NORMAL_FLOAT4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_CODEBOOKS = {0: np.concatenate([_FLOAT4, -_FLOAT4]), 1: np.array(_NORMAL_FLOAT4)}


@fused("QLinearSigmoid", "QLinearLeakyRelu")
def _activation(node: Source, *inputs: Variable) -> Any:
    x, x_scale, x_zero, scale, zero = filled(inputs, 4, 5)
    y = standard(node, node.op_type.removeprefix("QLinear"), real(x, x_scale, x_zero), alpha=node.get("alpha"))
    return requantized(y, scale, zero, x)


@fused("QLinearSoftmax")
def _softmax(node: Source, *inputs: Variable) -> Any:
    x, x_scale, x_zero, scale, zero = filled(inputs, 4, 5)
    y = standard(node, "Softmax", real(x, x_scale, x_zero), opset=node.require("opset"), axis=node.get("axis", -1))
    return requantized(y, scale, zero, x)


@fused("QLinearAveragePool")
def _average_pool(node: Source, *inputs: Variable) -> Any:
    x, x_scale, x_zero, scale, zero = filled(inputs, 4, 5)
    image, is_last = real(x, x_scale, x_zero), node.get("channels_last", 0)
    image = ops.moveaxis(image, -1, 1) if is_last else image
    y = ops.avg_pool(image, count_padding=bool(node.get("count_include_pad", 0)), **pooling(node))
    return requantized(ops.moveaxis(y, 1, -1) if is_last else y, scale, zero, x)


@fused("QLinearConv")
def _conv(node: Source, *inputs: Variable) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = filled(inputs, 8, 9)
    image, is_last = real(x, x_scale, x_zero), node.get("channels_last", 0)
    image = ops.moveaxis(image, -1, 1) if is_last else image
    bias = None if bias is None else real(bias, x_scale * weight_scale, None)
    y = ops.conv(image, real(weight, weight_scale, weight_zero, 0), bias, **convolving(node, weight))
    return requantized(ops.moveaxis(y, 1, -1) if is_last else y, scale, zero, x)


@fused("QLinearConcat")
def _concat(node: Source, scale: Variable, zero: Variable, *parts: Any) -> Any:
    if not parts or len(parts) % 3:
        raise ValueError(f"expected a scale and a zero point for each tensor, got {len(parts)} inputs for them")
    reals = [real(*parts[start : start + 3]) for start in range(0, len(parts), 3)]
    return requantized(ops.concatenate(reals, node.require("axis")), scale, zero, parts[0])


@fused("QLinearWhere")
def _where(node: Source, *inputs: Variable) -> Any:
    condition, x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = filled(inputs, 9, 9)
    return requantized(ops.where(condition, real(x, x_scale, x_zero), real(y, y_scale, y_zero)), scale, zero, x)


@fused("QGemm")
def _gemm(node: Source, *inputs: Variable) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = filled(inputs, 6, 9)
    flags = {name: node.get(name, 0) for name in ("transA", "transB")}
    operands = real(a, a_scale, a_zero), real(b, b_scale, b_zero, 0 if flags["transB"] else 1)
    bias = None if bias is None else real(bias, a_scale * b_scale, None)
    y = scaled(standard(node, "Gemm", *operands, bias, **flags), node.get("alpha", 1.0))
    return y if scale is None else requantized(y, scale, zero, a)


@fused("MatMulInteger16")
def _matmul_integer(node: Source, a: Variable, b: Variable) -> Any:
    return accumulator(ops.cast(a, "float64") @ ops.cast(b, "float64"))


@fused("QAttention")
def _attention(node: Source, *inputs: Variable) -> Any:
    x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = filled(inputs, 5, 9)
    operands = (
        as_dtype(real(*item), bias.dtype) for item in ((x, x_scale, x_zero), (weights, weight_scale, weight_zero))
    )
    return projected_attention(node, *operands, bias, mask, past)


@fused("QEmbedLayerNormalization")
def _embed_and_norm(node: Source, *inputs: Variable) -> Any:
    ids, segment_ids, *rest = filled(inputs, 18, 18)
    stored, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    tensors = [None if item[0] is None else real(*item) for item in zip(stored, scales, zeros, strict=True)]
    return embedded(node, ids, segment_ids, *tensors, mask)[:2]


def _rounded(x: Any) -> Any:
    levels, scale, zero, _ = dynamic_quantize(x)
    return real(levels, scale, zero)


@fused("DynamicQuantizeLSTM")
def _lstm(node: Source, *inputs: Variable) -> Any:
    x, weights, recurrent, bias, lengths, hidden, cell, peepholes, *settings = filled(inputs, 12, 12)

    def restored(levels: Variable, *parts: Any) -> Any:
        """There is a scale for each direction, or for each of its columns."""
        scale, zero = (ops.reshape(part, (ops.size(levels, 0), 1, -1)) for part in parts)
        return ops.moveaxis(real(levels, scale, zero), 2, 1)

    weights, recurrent = restored(weights, *settings[:2]), restored(recurrent, *settings[2:])
    layer = lstm_layer(node, recurrent)
    operands = [layer.gated(weights), layer.gated(recurrent), layer.bias(bias), layer.gated(peepholes, gates=(0, 2, 1))]
    zeros = ops.zeros((ops.size(weights, 0), ops.size(x, 1), ops.size(recurrent, 2)), x.dtype)
    operands += [layer.state(zeros if state is None else state) for state in (hidden, cell)]
    options = {"coupled": bool(node.get("input_forget", 0)), "gate_clip": layer.options["gate_clip"]}
    direction, activations, x = layer.options["direction"], layer.options["activations"], _rounded(x)
    if direction != "both":
        return layer.results(*_lstm_pass(x, lengths, direction == "reverse", operands, activations, options))
    passes = []
    for side in (0, 1):
        own = [None if item is None else item[side] for item in operands]
        passes.append(_lstm_pass(x, lengths, bool(side), own, activations[3 * side :][:3] or activations, options))
    outputs, last_hidden, last_cell = zip(*passes, strict=True)
    return layer.results(ops.concatenate(outputs, 2), ops.stack(last_hidden), ops.stack(last_cell))


def _lstm_pass(x: Any, lengths: Any, is_reversed: bool, operands: list[Any], activations: Any, options: Any) -> Any:
    """One direction. Each step rounds the outputs of the step before over their own range."""
    weights, recurrent, bias, peepholes, hidden, cell = operands
    steps = ops.size(x, 0)
    lengths = ops.broadcast_to(steps, [ops.size(x, 1)]) if lengths is None else ops.cast(lengths, "int64")

    def in_order(sequence: Any) -> Any:
        return ops.reverse_sequence(sequence, lengths, 0, 1) if is_reversed else sequence

    def step(carried: Any, row: Any) -> Any:
        (output, hidden, cell), (features, is_live) = carried, row
        new_hidden, new_cell = ops.lstm_cell(
            features, weights, recurrent, bias, _rounded(output), cell, peepholes, activations=activations, **options
        )
        output = ops.where(is_live, new_hidden, 0)
        return (output, ops.where(is_live, new_hidden, hidden), ops.where(is_live, new_cell, cell)), output

    is_live = ops.iota(steps)[:, None, None] < lengths[:, None]
    (_, hidden, cell), outputs = ops.scan(step, (hidden, hidden, cell), (in_order(x), is_live))
    return in_order(outputs), hidden, cell


def _fields(packed: Variable, bits: int, like: Variable | None = None) -> Any:
    """As many in each row as `like` has. A matrix is unpacked in the form whose weights can be written back."""
    shape, other = type_of(packed).static_shape, None if like is None else type_of(like).static_shape
    if shape and len(shape) == 2 and bits in (2, 4, 8) and (like is None or other):
        return unpack_fields(packed, bits, shape[0], other[-1] if other else shape[1] * 8 // bits)
    return unpacked(packed, bits) if like is None else unpacked(packed, bits)[..., : ops.size(like, -1)]


@fused("GatherBlockQuantized")
def _gather_blocks(
    node: Source, table: Variable, ids: Variable, scales: Variable, zeros: Variable | None = None
) -> Any:
    """The rows are looked up first, as the whole table would take several times its size as floats."""
    ndim, bits = rank(table), node.get("bits", 4)
    axis, along = node.get("gather_axis", 0) % ndim, node.get("quantize_axis", 1) % ndim
    block: Any = node.get("block_size", 128)
    count = ops.size(table, axis)
    is_inside = (ids >= -ops.cast(count, ids.dtype)) & (ids < ops.cast(count, ids.dtype))
    rows = ops.reshape(ops.where(is_inside, ops.cast(ids, "int64") % count, 0), (-1,))

    def rows_of(setting: Variable) -> Any:
        if setting.shape is not None and setting.shape[axis] == 1:
            return setting
        return ops.take(setting, rows // block if axis == along else rows, axis)

    if table.dtype == "uint8":
        zeros = node.literal(2 ** (bits - 1), "uint8") if zeros is None else _fields(zeros, bits, scales)
        table = _fields(table, bits)
    levels, row_scales = ops.take(table, rows, axis), rows_of(scales)
    row_zeros = zeros if zeros is None or zeros.shape == () else rows_of(zeros)
    layout = {"axis": along, "block_size": block} if block and axis != along else {"axis": None}
    found = dequantize(differentiable(levels), row_scales, row_zeros, dtype=scales.dtype, **layout)
    found = ops.where(ops.reshape(is_inside, (-1, *[1] * (ndim - axis - 1))), found, 0)
    return ops.reshape(found, [ops.shape(found)[:axis], ops.shape(ids), ops.shape(found)[axis + 1 :]])


@fused("MatMulBnb4")
def _matmul_codebook(node: Source, x: Variable, packed: Variable, scales: Variable) -> Any:
    node.ignore("training_mode")
    depth, width, codebook = node.require("K"), node.require("N"), one_of(node, "quant_type", _CODEBOOKS)
    pairs = np.stack(np.meshgrid(codebook, codebook, indexing="ij"), -1).reshape(256, 2)  # the high half comes first
    levels = ops.reshape(ops.take(node.literal(pairs, "float32"), ops.cast(packed, "int32")), (-1,))[: width * depth]
    weight = dequantize(levels, scales, dtype=x.dtype, axis=0, block_size=node.require("block_size"))
    weight = ops.reshape(weight, (width, depth))
    return x @ (ops.transpose(weight, (1, 0)) if node.get("transB", 1) else weight)
