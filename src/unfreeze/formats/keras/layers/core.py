"""Dense layers, embeddings, activations and dropout."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import rank
from unfreeze.formats.keras.activations import activation
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.rules import Slot, always, each_rank, rule, with_bias
from unfreeze.ops.nn.tuning import noise_site

MASKED_OUT = -1e9
"""What Keras gives the scores that a softmax is to pass over."""


@rule("Dense", slots=with_bias("kernel"), passes_mask=True)
def dense(call: Call, x: Any) -> Any:
    call.ignore("use_bias")
    units = call.require("units")
    return activation(call)(ops.linear(call.floats(x), call.weight("kernel", units), call.weight("bias", units)))


@rule("EinsumDense", slots=lambda layer, major: [Slot("kernel"), *[Slot("bias")] * bool(layer.config.get("bias_axes"))])
def einsum_dense(call: Call, x: Any) -> Any:
    call.ignore("output_shape", "bias_axes")
    y, bias = ops.einsum(call.require("equation"), call.floats(x), call.weight("kernel")), call.weight("bias")
    return activation(call)(y if bias is None else y + bias)


def _embedding_slots(layer: Layer, major: int) -> list[Slot]:
    return [Slot("embeddings"), *[Slot("reverse_embeddings")] * (not layer.config.get("tie_weights", True))]


@rule("Embedding", "ReversibleEmbedding", slots=_embedding_slots, casts=False)
def embedding(call: Call, x: Any, reverse: bool = False) -> Any:
    table = call.weight("embeddings", call.get("input_dim"), call.require("output_dim"))
    masks, limit = call.get("mask_zero"), call.get("logit_soft_cap")
    call.ignore("tie_weights", "reverse_dtype")
    if reverse:
        untied = call.weight("reverse_embeddings")
        logits = x @ (ops.transpose(table) if untied is None else untied)
        return ops.tanh(logits / limit) * limit if limit else logits
    if rate := call.get("dropout"):  # Keras 1 dropped whole words
        table = call.dropout(table, rate, [table.shape[0], 1])
    rows = ops.take(table, x if x.dtype.kind in "iu" else ops.cast(x, "int32"))
    return call.with_mask(rows, ops.not_equal(x, 0) if masks else None)


@rule("Masking")
def masking(call: Call, x: Any) -> Any:
    counts = ops.any(ops.not_equal(x, np.asarray(call.get("mask_value", 0)).astype(x.dtype)), -1)
    return call.with_mask(ops.where(ops.expand_dims(counts, -1), x, 0), counts)


@rule("Identity", "InputLayer", passes_mask=True, casts=False)
def identity(call: Call, x: Any) -> Any:
    return x


@rule("ActivityRegularization", passes_mask=True)
def activity_regularization(call: Call, x: Any) -> Any:
    if not call.get("activity_regularizer"):
        settings = {"l1": call.get("l1", 0), "l2": call.get("l2", 0)}
        call.translation.activities.append((x, {"class_name": "L1L2", "config": settings}))
    call.ignore("l1", "l2")
    return x


@rule("Activation", passes_mask=True)
def activation_layer(call: Call, x: Any) -> Any:
    return activation(call)(x)


@rule("ReLU", passes_mask=True)
def relu(call: Call, x: Any) -> Any:
    limit, slope, threshold = call.get("max_value"), call.get("negative_slope") or 0, call.get("threshold") or 0
    if not threshold and limit is None:
        return ops.leaky_relu(x, float(slope)) if slope else ops.relu(x)
    if not threshold and limit == 6:
        y = ops.relu6(x)
    else:
        y = ops.thresholded_relu(x, float(threshold))
        y = y if limit is None else ops.clip(y, 0, float(limit))
    return y - float(slope) * ops.relu(float(threshold) - x) if slope else y


@rule("LeakyReLU", passes_mask=True)
def leaky_relu(call: Call, x: Any) -> Any:
    return ops.leaky_relu(x, float(call.get("negative_slope", call.get("alpha", 0.3))))


@rule("ELU", passes_mask=True)
def elu(call: Call, x: Any) -> Any:
    return ops.elu(x, float(call.get("alpha", 1)))


@rule("ThresholdedReLU", passes_mask=True)
def thresholded_relu(call: Call, x: Any) -> Any:
    return ops.thresholded_relu(x, float(call.get("theta", 1)))


@rule("PReLU", slots=always("alpha"), passes_mask=True)
def prelu(call: Call, x: Any) -> Any:
    call.ignore("shared_axes")
    return ops.relu(x) - call.weight("alpha") * ops.relu(-x)


def masked_softmax(call: Call, x: Any, mask: Any, axis: int | list[int] = -1, zeroes: bool = True) -> Any:
    """Where nothing is let through, Keras 2 gives equal shares, and Keras 3 zeros if `zeroes`."""
    if mask is not None:
        mask = mask if mask.dtype == np.bool_ else ops.cast(mask, "float32") > 0.5
        lowest = -65504.0 if x.dtype == np.float16 else MASKED_OUT
        adds = call.major < 3 and not (call.get("robust_masking") or call.get("softmax_robust_masking"))
        x = x + ops.cast(~mask, x.dtype) * lowest if adds else ops.where(mask, x, lowest)
    axes = axis if isinstance(axis, list) else [axis]
    y = ops.softmax(x, axes[0]) if len(axes) == 1 else ops.exp(x - ops.logsumexp(x, axes, keepdims=True))
    return ops.where(mask, y, 0) if mask is not None and call.major == 3 and zeroes else y


@rule("Softmax", passes_mask=True)
def softmax(call: Call, x: Any) -> Any:
    call.ignore("robust_masking")
    return masked_softmax(call, x, call.mask if call.version >= (2, 4) else None, call.get("axis", -1))


@rule("Dropout", "AlphaDropout", passes_mask=True)
def dropout(call: Call, x: Any) -> Any:
    shape = call.get("noise_shape")
    shape = shape and [ops.size(x, axis - len(shape)) if size is None else size for axis, size in enumerate(shape)]
    return call.dropout(x, call.require("rate"), shape, alpha=call.layer.kind == "AlphaDropout")


@rule(*each_rank("SpatialDropout{}D"), passes_mask=True)
def spatial_dropout(call: Call, x: Any) -> Any:
    call.ignore("noise_shape")
    channels = 1 if call.is_channels_first else rank(x) - 1
    shape = [ops.size(x, axis) if axis in (0, channels) else 1 for axis in range(rank(x))]
    return call.dropout(x, call.require("rate"), shape)


@rule("GaussianNoise", "GaussianDropout", passes_mask=True)
def gaussian_noise(call: Call, x: Any) -> Any:
    multiplies = call.layer.kind == "GaussianDropout"
    rate = call.require("rate") if multiplies else 0
    stddev = float((rate / (1 - rate)) ** 0.5 if multiplies else call.require("stddev"))
    if call.training is False or not stddev:
        return x
    if not call.training:
        return noise_site(x, stddev=stddev, multiplies=multiplies)
    noise = ops.random_normal(ops.shape(x), 0.0, stddev, dtype=x.dtype)
    return x * (1 + noise) if multiplies else x + noise
