"""Activations, normalisation, losses and fake quantisation."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.tensorflow.idioms import plain_rules, pull_back
from unfreeze.formats.tensorflow.source import Source, rule
from unfreeze.passes.finishing import note_momentum

_SELU_SCALE, _SELU_FLOOR = 1.0507009873554805, 1.7580993408473768

plain_rules(Relu=ops.relu, Relu6=ops.relu6, Elu=ops.elu, Selu=ops.selu, Softplus=ops.softplus)
plain_rules(Softsign=ops.softsign, Softmax=ops.softmax, LogSoftmax=ops.log_softmax, L2Loss=ops.l2_penalty)
plain_rules(
    ReluGrad=lambda g, x: ops.where(x > 0, g, 0),
    Relu6Grad=lambda g, x: ops.where((x > 0) & (x < 6), g, 0),
    EluGrad=lambda g, y: ops.where(y < 0, g * (y + 1), g),
    SeluGrad=lambda g, y: g * ops.where(y < 0, y + _SELU_FLOOR, _SELU_SCALE),
    SoftplusGrad=lambda g, x: g * ops.sigmoid(x),
    SoftsignGrad=lambda g, x: g / ops.square(1 + ops.abs(x)),
)


@rule("LeakyRelu")
def _leaky_relu(node: Source, x: Variable) -> Any:
    return ops.leaky_relu(x, node.get("alpha", 0.2))


@rule("LeakyReluGrad")
def _leaky_relu_grad(node: Source, g: Variable, x: Variable) -> Any:
    return ops.where(x > 0, g, g * node.get("alpha", 0.2))


def _channel_axis(node: Source) -> int:
    return choice(node, "data_format", {"NHWC": -1, "NDHWC": -1, "NCHW": 1, "NCDHW": 1}, "NHWC")


@rule("BiasAdd", "BiasAddV1")
def _bias_add(node: Source, x: Variable, bias: Variable) -> Any:
    return ops.add(x, bias if _channel_axis(node) == -1 else ops.expand_dims(bias, range(1, rank(x) - 1)))


@rule("BiasAddGrad")
def _bias_add_grad(node: Source, g: Variable) -> Any:
    return ops.sum(g, [axis for axis in range(rank(g)) if axis != _channel_axis(node) % rank(g)])


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _fused_batch_norm(
    node: Source, x: Variable, scale: Variable, bias: Variable, old_mean: Variable, old_variance: Variable
) -> Any:
    axis, epsilon, share = _channel_axis(node), node.get("epsilon", 1e-4), node.get("exponential_avg_factor", 1.0)
    wide = as_dtype(x, scale.dtype)
    used = reported = old_mean, old_variance
    if share != 1:  # which is what a node in inference mode says, whatever it was trained with
        note_momentum(old_mean, 1 - share)
    if node.get("is_training", True):
        used = ops.batch_statistics(wide, axis)
        count = ops.cast(ops.size(x) // ops.size(x, axis), scale.dtype)
        reported = used[0], used[1] * (count / ops.maximum(count - 1, 1))
        if share != 1:
            reported = old_mean * (1 - share) + reported[0] * share, old_variance * (1 - share) + reported[1] * share
    y = as_dtype(ops.batch_norm(wide, scale, bias, *used, axis=axis, epsilon=epsilon), x.dtype)
    return y, *reported, *used, *[np.zeros((), scale.dtype)] * node.op_type.endswith("V3")


@rule("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def _fused_batch_norm_grad(node: Source, g: Variable, x: Variable, scale: Variable, *saved: Variable) -> Any:
    def forward(*inputs: Variable) -> Any:
        return _fused_batch_norm(node, *inputs, *saved[:2])[0]

    return *pull_back(forward, [x, scale, ops.zeros_like(scale)], g), np.zeros(0, scale.dtype), np.zeros(0, scale.dtype)


@rule("BatchNormWithGlobalNormalization")
def _global_batch_norm(
    node: Source, x: Variable, mean: Variable, variance: Variable, bias: Variable, scale: Variable
) -> Any:
    scale = scale if node.require("scale_after_normalization") else ops.ones_like(scale)
    return ops.batch_norm(x, scale, bias, mean, variance, axis=-1, epsilon=node.require("variance_epsilon"))


@rule("LRN")
def _lrn(node: Source, x: Variable) -> Any:
    size = 2 * node.get("depth_radius", 5) + 1
    alpha = node.get("alpha", 1.0) * size  # TensorFlow scales the sum of squares, not their mean
    return ops.local_response_norm(x, size, alpha=alpha, beta=node.get("beta", 0.5), bias=node.get("bias", 1.0), axis=3)


@rule("LRNGrad")
def _lrn_grad(node: Source, g: Variable, x: Variable, y: Variable) -> Any:
    return pull_back(functools.partial(_lrn, node), [x], g)


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Source, logits: Variable, targets: Variable) -> Any:
    backward = ops.softmax(logits) - targets
    if logits.shape != targets.shape:
        logits, targets = (ops.broadcast_to(item, ops.shape(backward)) for item in (logits, targets))
    return ops.soft_cross_entropy(logits, targets, reduction="none"), backward


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(node: Source, logits: Variable, labels: Variable) -> Any:
    backward = ops.softmax(logits) - ops.one_hot(labels, ops.size(logits, -1), dtype=logits.dtype)
    return ops.cross_entropy(logits, labels, reduction="none"), backward


@rule("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant(node: Source, x: Variable, *bounds: Variable) -> Any:
    low, high = bounds or (node.get("min", -6.0), node.get("max", 6.0))
    return ops.fake_quantize(x, low, high, node.get("num_bits", 8), node.get("narrow_range", False))


@rule("FakeQuantWithMinMaxArgsGradient", "FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient")
def _fake_quant_gradient(node: Source, g: Variable, *inputs: Variable) -> Any:
    return pull_back(functools.partial(_fake_quant, node), inputs, g)


@rule("QuantizeAndDequantize", "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def _quantize_and_dequantize(node: Source, x: Variable, *inputs: Variable) -> Any:
    """Symmetric levels around 0. The gradient passes straight through, in version 4 only inside the range."""
    axis, bits = node.get("axis", -1), constant_scalar(inputs[2]) if inputs[2:] else node.get("num_bits", 8)
    others = None if axis == -1 else [other for other in range(rank(x)) if other != axis]
    low, high = inputs[:2] or [node.literal(node.get(name, 0.0), x.dtype) for name in ("input_min", "input_max")]
    if not (is_given := node.get("range_given", node.op_type.endswith("V3"))):
        low, high = ops.min(x, others, others is not None), ops.max(x, others, others is not None)
    elif others is not None:
        low, high = ops.expand_dims(low, others), ops.expand_dims(high, others)
    is_narrow, is_signed = node.get("narrow_range", False), node.get("signed_input", True)
    least, most = (is_narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if is_signed else (0, 2**bits - 1)
    largest = np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype))
    scale = ops.minimum(
        *(ops.where(end * level > 0, level / end, largest) for end, level in ((low, least), (high, most)))
    )
    scaled = (ops.clip(x, least / scale, most / scale) if is_given else x) * scale
    half_up = choice(node, "round_mode", {"HALF_TO_EVEN": False, "HALF_UP": True}, "HALF_TO_EVEN")
    rounded = (ops.floor(scaled + 0.5) if half_up else ops.round(scaled)) / scale
    passing = ops.where((x >= low) & (x <= high), x, 0) if node.op_type.endswith("V4") else x
    return ops.stop_gradient(rounded) + ops.where(ops.isfinite(passing), passing - ops.stop_gradient(passing), 0)
