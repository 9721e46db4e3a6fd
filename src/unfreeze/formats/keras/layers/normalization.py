"""Batch norm, and the norms of a single example."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.rules import Slot, always, rule
from unfreeze.passes.finishing import note_momentum


def axes_of(call: Call, x: Any) -> list[int]:
    stored = call.get("axis", -1)
    return sorted(normalize_axis(axis, rank(x)) for axis in (stored if isinstance(stored, list) else [stored]))


def along(weight: Any, x: Any, axes: list[int]) -> Any:
    """A weight for `axes` of `x`, in a shape that broadcasts."""
    shape = tuple(x.shape[axis] if axis in axes else 1 for axis in range(min(axes, default=rank(x)), rank(x)))
    return weight if weight is None or weight.shape == shape else ops.reshape(weight, shape)


def _scale_and_shift(layer: Layer, major: int) -> list[Slot]:
    config = layer.config
    if config.get("rms_scaling"):
        return [Slot("gamma")]
    return [Slot(name) for name, key in (("gamma", "scale"), ("beta", "center")) if config.get(key, True)]


def _affine(call: Call, y: Any, axes: list[int]) -> Any:
    gamma, beta = (along(call.weight(name), y, axes) for name in ("gamma", "beta"))
    y = y if gamma is None else y * gamma
    return y if beta is None else y + beta


def _batch_norm_slots(layer: Layer, major: int) -> list[Slot]:
    statistics = ["moving_mean", "moving_variance"]
    if layer.config.get("renorm"):
        statistics += ["moving_stddev", "renorm_mean", "renorm_stddev"]
    return [*_scale_and_shift(layer, major), *(Slot(name, is_learned=False) for name in statistics)]


@rule("BatchNormalization", "SyncBatchNormalization", slots=_batch_norm_slots, passes_mask=True)
def batch_normalization(call: Call, x: Any) -> Any:
    call.ignore("scale", "center", "synchronized", "fused", "renorm", "renorm_clipping", "renorm_momentum")
    x, translation = call.floats(x), call.translation
    axes, epsilon, momentum = axes_of(call, x), float(call.get("epsilon", 1e-3)), call.get("momentum", 0.99)
    if (mode := call.get("mode", 0)) == 1:  # Keras 1's, which normalises each example
        mean, variance = ops.moments(x, -1, keepdims=True)
        return _affine(call, (x - mean) / (ops.sqrt(variance + epsilon) + epsilon), axes)
    mean, variance = call.weight("moving_mean"), call.weight("moving_variance")
    note_momentum(mean, momentum)
    if call.training is not None or mode or momentum >= 1:
        translation.fixed_statistics |= {mean, variance}
    if call.major < 3 and rank(x) in (4, 5) and len(axes) == 1:  # TensorFlow's fused kernel
        translation.unbiased_variances.add(variance)
    if call.mask is not None or call.get("renorm"):
        translation.idle_in_training["the mask or renormalisation of a batch norm"] = None

    count = math.prod(mean.shape)
    gamma, beta = call.weight("gamma"), call.weight("beta")
    gamma = call.literal(np.ones(count, mean.dtype)) if gamma is None else gamma
    beta = call.literal(np.zeros(count, mean.dtype)) if beta is None else beta
    operands = [item if rank(item) == 1 else ops.reshape(item, [count]) for item in (gamma, beta, mean, variance)]

    def normalise(x: Any, axis: int) -> Any:
        always_by_batch = mode == 2 or (call.training and call.layer.is_trainable)
        statistics = ops.batch_statistics(x, axis) if always_by_batch else operands[2:]
        return ops.batch_norm(x, *operands[:2], *statistics, axis=axis, epsilon=epsilon)

    if len(axes) == 1:
        return normalise(x, axes[0])
    order = [axis for axis in range(rank(x)) if axis not in axes] + axes
    moved = ops.transpose(x, order)
    y = ops.reshape(normalise(ops.reshape(moved, [-1, count]), 1), ops.shape(moved))
    return ops.transpose(y, np.argsort(order).tolist())


@rule("LayerNormalization", slots=_scale_and_shift, passes_mask=True)
def layer_normalization(call: Call, x: Any) -> Any:
    call.ignore("scale", "center")
    axes, epsilon = axes_of(call, x), float(call.get("epsilon", 1e-3))
    if call.get("rms_scaling"):
        return _affine(call, x * ops.rsqrt(ops.var(x, axes, keepdims=True) + epsilon), axes)
    if axes != list(range(axes[0], rank(x))):
        return _affine(call, ops.standardize(x, axes, epsilon), axes)
    gamma, beta = (along(call.weight(name), x, axes) for name in ("gamma", "beta"))
    return ops.layer_norm(x, gamma, beta, axis=axes[0], epsilon=epsilon)


@rule("RMSNormalization", slots=always("scale"))
def rms_normalization(call: Call, x: Any) -> Any:
    power = ops.mean(x * x, axes_of(call, x), keepdims=True)
    return x * ops.rsqrt(power + float(call.get("epsilon", 1e-6))) * call.weight("scale")


@rule("GroupNormalization", slots=_scale_and_shift, passes_mask=True)
def group_normalization(call: Call, x: Any) -> Any:
    call.ignore("scale", "center")
    if call.mask is not None and call.major < 3:
        raise NotImplementedError("a mask is not supported")
    groups, epsilon = call.require("groups"), float(call.get("epsilon", 1e-3))
    gamma, beta, axis = call.weight("gamma"), call.weight("beta"), call.get("axis", -1)
    return ops.group_norm(x, gamma, beta, groups=None if groups == -1 else groups, axis=axis, epsilon=epsilon)


def unit_length(x: Any, axis: Any, least_square: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(x * x, axis, keepdims=True), least_square))


@rule("UnitNormalization", passes_mask=True)
def unit_normalization(call: Call, x: Any) -> Any:
    return unit_length(x, axes_of(call, x), 1e-24 if call.major == 3 else 1e-12)
