"""Layers that ONNX Runtime's optimiser joins to their activations, and its own forms of ordinary ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.constants import constant_list, constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import (
    convolving,
    fused,
    one_of,
    paired_pads,
    pooling,
    require_defaults,
    standard,
)

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish", "Identity"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""The activations that can be fused, and the attributes that a list of parameters stands for."""


def _activated(node: Source, x: Any, parameters: Sequence[float], **attributes: float) -> Any:
    name = node.get("activation") or "Identity"
    if name not in _PARAMETERS:
        raise NotImplementedError(f"the activation {name!r} is not supported")
    attributes |= dict(zip(_PARAMETERS[name], parameters, strict=False))
    return x if name == "Identity" else standard(node, name, x, opset=10, **attributes)


def finished_conv(node: Source, y: Any, addend: Any) -> Any:
    """The sum with a skip connection comes before the activation."""
    return _activated(node, y if addend is None else y + addend, node.get("activation_params", ()))


@fused("FusedConv")
def _fused_conv(
    node: Source, x: Variable, weight: Variable, bias: Variable | None = None, addend: Variable | None = None
) -> Any:
    return finished_conv(node, ops.conv(x, weight, bias, **convolving(node, weight)), addend)


@fused("NhwcFusedConv")
def _channels_last_conv(
    node: Source, x: Variable, weight: Variable, bias: Variable | None = None, addend: Variable | None = None
) -> Any:
    y = ops.conv(ops.moveaxis(x, -1, 1), weight, bias, **convolving(node, weight))
    return finished_conv(node, ops.moveaxis(y, 1, -1), addend)


@fused("FusedGemm")
def _fused_gemm(node: Source, *inputs: Variable) -> Any:
    settings = {name: node.get(name) for name in ("alpha", "beta", "transA", "transB")}
    parameters = {name: node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return _activated(node, standard(node, "Gemm", *inputs, **settings), (), **parameters)


@fused("NhwcMaxPool")
def _channels_last_max_pool(node: Source, x: Variable) -> Any:
    return ops.moveaxis(ops.max_pool(ops.moveaxis(x, -1, 1), **pooling(node)), 1, -1)


@fused("ConvTransposeWithDynamicPads")
def _conv_transpose(
    node: Source, x: Variable, weight: Variable, pads: Variable | None = None, bias: Variable | None = None
) -> Any:
    settings = convolving(node, weight) | ({} if pads is None else {"padding": paired_pads(constant_list(pads))})
    return ops.conv_transpose(x, weight, bias, output_padding=node.get("output_padding") or 0, **settings)


@fused("GatherND", "GridSample", "Pad", "Trilu")
def _since_standardised(node: Source, *inputs: Variable) -> Any:
    return standard(node, node.op_type, *inputs, **{name: node.get(name) for name in node.attributes})


@fused("Range")
def _range(node: Source, start: Variable, limit: Variable, delta: Variable | None = None) -> Any:
    return standard(node, "Range", start, limit, node.literal(1, start.dtype) if delta is None else delta)


@fused("Unique")
def _unique(node: Source, x: Variable) -> Any:
    values, _, places, counts = ops.unique(x, sorted=False)
    return values, places, counts


@fused("ExpandDims")
def _expand_dims(node: Source, x: Variable, axis: Variable) -> Any:
    return ops.expand_dims(x, constant_scalar(axis))


@fused("Inverse")
def _inverse(node: Source, x: Variable) -> Any:
    return ops.inv(x)


@fused("CDist")
def _distances(node: Source, a: Variable, b: Variable) -> Any:
    ord = one_of(node, "metric", {"sqeuclidean": None, "euclidean": 2})
    differences = ops.expand_dims(a, 1) - b
    return ops.sum(ops.square(differences), -1) if ord is None else ops.norm(differences, -1)


@fused("UnfoldTensor")
def _unfold(node: Source, x: Variable) -> Any:
    axis, size, step = node.get("dim", -1) % rank(x), node.require("size"), node.get("step", 1)
    starts = ops.iota((ops.size(x, axis) - size) // step + 1) * step
    return ops.moveaxis(ops.take(x, starts[:, None] + ops.iota(node.literal(size)), axis), axis + 1, -1)


@fused("CropAndResize")
def _crop_and_resize(node: Source, x: Variable, boxes: Variable, images: Variable, size: Variable) -> Any:
    method: Any = one_of(node, "mode", {"bilinear": "linear", "nearest": "nearest"})
    return ops.crop_and_resize(x, boxes, images, size, method=method, fill=node.get("extrapolation_value", 0.0))


@fused("GatedAdd")
def _gated_add(node: Source, x: Variable, y: Variable, gate: Variable, weight: Variable | None = None) -> Any:
    return x + y * (gate if weight is None else ops.sigmoid(gate @ weight))


@fused("ScaledSiLU")
def _scaled_silu(node: Source, x: Variable, scale: Variable | None = None) -> Any:
    alpha = node.get("alpha", 1.0)
    return ops.silu(x * (alpha if scale is None else as_dtype(as_scalar(scale), x.dtype)))


@fused("GatedRMSNorm")
def _gated_rms_norm(node: Source, x: Variable, scale: Variable, gate: Variable) -> Any:
    activation = one_of(node, "activation", {"silu": ops.silu, "swish": ops.silu, "sigmoid": ops.sigmoid})
    width = ops.size(scale, 0)
    groups = ops.reshape(x, [ops.shape(x)[:-1], ops.size(x, -1) // width, width])
    return ops.reshape(ops.rms_norm(groups, scale, epsilon=node.get("epsilon", 1e-5)), ops.shape(x)) * activation(gate)


@fused("CausalConvWithState")
def _causal_conv(
    node: Source, x: Variable, weight: Variable, bias: Variable | None = None, past: Variable | None = None
) -> Any:
    require_defaults(node, ndim=1, state_window=0, state_update_capacity=0, state_channels_last=-1, state_length=0)
    require_defaults(node, input_channel_offset=0, input_channels=0)
    is_last, gap, channels = node.get("channels_last", 0), node.get("dilation", 1), weight.shape and weight.shape[0]
    if not isinstance(channels, int):
        raise NotImplementedError("only a weight with a fixed number of channels is supported")

    def channels_first(item: Variable) -> Any:
        return ops.moveaxis(ops.reshape(item, [ops.shape(item)[:2], channels]), 2, 1) if is_last else item

    def like_x(item: Any) -> Any:
        return ops.reshape(ops.moveaxis(item, 1, 2), [ops.size(x, 0), ops.size(item, 2), ops.shape(x)[2:]])

    new, kept = channels_first(x), (ops.size(weight, 2) - 1) * gap
    whole = ops.pad(new, (kept, 0), axes=(2,)) if past is None else ops.concatenate([channels_first(past), new], 2)
    y = ops.conv(whole, weight, bias, dilations=gap, groups=channels)
    if one_of(node, "activation", {"none": False, "silu": True, "swish": True}):
        y = ops.silu(y)
    present = whole[:, :, ops.size(new, 2) :]
    return (like_x(y), like_x(present)) if is_last else (y, present)
