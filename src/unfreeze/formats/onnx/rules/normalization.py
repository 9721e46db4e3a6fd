"""Normalisation layers."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import all_as, one_of, widest
from unfreeze.formats.onnx.tensors import dtype_of
from unfreeze.ops._precision import widened
from unfreeze.ops.nn.normalization import moving_average
from unfreeze.passes.finishing import note_momentum


def _trailing_axes(x: Variable, axis: int) -> range:
    return range(axis, 0 if axis < 0 else rank(x))


def saved_statistics(x: Variable, axis: int, epsilon: float, *, centred: bool, dtype: Any = "float32") -> Any:
    """The mean and the inverse standard deviation that a normalisation can give beside its result."""
    wide, axes = as_dtype(x, dtype if x.dtype == dtypes.as_dtype(dtype) else "float64"), _trailing_axes(x, axis)
    mean = ops.mean(wide, axes, keepdims=True)
    spread = ops.mean(ops.square(wide - mean if centred else wide), axes, keepdims=True)
    return all_as(dtype, mean if centred else ops.zeros_like(mean), ops.rsqrt(spread + epsilon))


@rule("LayerNormalization")
def _layer_norm(node: Source, x: Variable, scale: Variable, bias: Variable | None = None) -> Any:
    axis, epsilon, stash = node.get("axis", -1), node.get("epsilon", 1e-5), dtype_of(node.get("stash_type", 1))
    result = as_dtype(
        ops.layer_norm(*all_as(widest(x, scale), x, scale, bias), axis=axis, epsilon=epsilon), scale.dtype
    )
    if node.wants(1) or node.wants(2):
        return result, *saved_statistics(x, axis, epsilon, centred=True, dtype=stash)
    return result


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: Source, x: Variable, scale: Variable) -> Any:
    axis, epsilon, stash = node.get("axis", -1), node.get("epsilon", 1e-5), dtype_of(node.get("stash_type", 1))
    result = as_dtype(ops.rms_norm(*all_as(widest(x, scale), x, scale), axis=axis, epsilon=epsilon), scale.dtype)
    return result, saved_statistics(x, axis, epsilon, centred=False, dtype=stash)[1] if node.wants(1) else None


@rule("BatchNormalization")
def _batch_norm(node: Source, x: Variable, scale: Variable, bias: Variable, mean: Variable, variance: Variable) -> Any:
    epsilon, momentum = node.get("epsilon", 1e-5), node.get("momentum", 0.9)
    training = node.get("training_mode", 0) if node.opset >= 14 else any(map(node.wants, range(1, 5)))
    note_momentum(mean, momentum)
    data, *vectors = all_as(widest(x, scale, mean), x, scale, bias, mean, variance)
    if not node.get("spatial", 1):  # each element of an example has statistics of its own
        data, vectors = ops.flatten(data, 1), [ops.reshape(vector, (-1,)) for vector in vectors]
    elif x.shape is not None and len(x.shape) == 1:
        data = ops.expand_dims(data, 1)
    used = ops.batch_statistics(data) if training else vectors[2:]
    result = ops.batch_norm(data, vectors[0], vectors[1], used[0], used[1], epsilon=epsilon)
    result = as_dtype(result if data.shape == x.shape else ops.reshape(result, ops.shape(x)), x.dtype)
    if not training:
        return result
    running = [moving_average(old, new, momentum) for old, new in zip(vectors[2:], used, strict=True)]
    return result, *(ops.reshape(as_dtype(item, mean.dtype), ops.shape(mean)) for item in (*running, *used))


@rule("InstanceNormalization")
def _instance_norm(node: Source, x: Variable, scale: Variable, bias: Variable) -> Any:
    return ops.group_norm(x, scale, bias, groups=None, epsilon=node.get("epsilon", 1e-5))


@rule("GroupNormalization")
def _group_norm(node: Source, x: Variable, scale: Variable, bias: Variable) -> Any:
    node.ignore("stash_type")  # the statistics always have at least float32's precision
    groups = node.require("num_groups")
    if node.opset < 21:  # one scale and bias for each group
        per_channel = (groups, ops.size(x, 1) // groups)
        scale, bias = (ops.reshape(ops.broadcast_to(item[:, None], per_channel), (-1,)) for item in (scale, bias))
    return ops.group_norm(x, scale, bias, groups=groups, epsilon=node.get("epsilon", 1e-5))


@rule("MeanVarianceNormalization")
def _mean_variance_norm(node: Source, x: Variable) -> Any:
    axes = node.get("axes", (0, 2, 3)) or None
    wide = widened(x)
    centred = wide - ops.mean(wide, axes, keepdims=True)
    return as_dtype(centred / (ops.std(wide, axes, keepdims=True) + node.get("epsilon", 1e-9)), x.dtype)


@rule("LpNormalization")
def _lp_norm(node: Source, x: Variable) -> Any:
    return ops.divide_no_nan(x, ops.norm(x, node.get("axis", -1), True, ord=one_of(node, "p", {2: 2, 1: 1})))


@rule("LRN")
def _local_response_norm(node: Source, x: Variable) -> Any:
    settings = {name: node.get(name, default) for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))}
    return ops.local_response_norm(x, node.require("size"), **settings)
