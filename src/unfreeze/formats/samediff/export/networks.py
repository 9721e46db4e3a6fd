"""Activations, convolution, pooling and losses.

Some are left to their bodies: ND4J's `gelu` is an approximation, and it cannot load `log_softmax` or `lstmLayer`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.samediff.export.target import Target, rule
from unfreeze.ops.nn.windows import fill_value, per_axis

_LOSS_MODES = {"none": "NONE", "sum": "SUM", "mean": "MEAN_BY_WEIGHT", "nonzero_mean": "MEAN_BY_NONZERO_WEIGHT_COUNT"}


def _register_rectifier(name: str) -> None:
    @rule(name)
    def export(target: Target, x: Variable) -> Any:
        return target.emit(name, x, scalar=np.zeros((), x.dtype))


_register_rectifier("relu")
_register_rectifier("relu6")


@rule("leaky_relu")
def _leaky_relu(target: Target, x: Variable, negative_slope: float) -> Any:
    slope = float(negative_slope)
    return target.emit("leakyrelu", x, alpha=slope, scalar=np.array(slope, x.dtype), properties={"alpha": slope})


@rule("elu")
def _elu(target: Target, x: Variable, alpha: float) -> Any:
    return target.emit("elu", x, alpha=alpha, properties={"alpha": float(alpha)})


@rule("softmax")
def _softmax(target: Target, x: Variable, axis: Any) -> Any:
    if not isinstance(axis, int):
        return None
    return target.emit("softmax", x, axis=axis, properties={"dimension": np.int32(axis)})


@rule("binary_cross_entropy")
def _log_loss(
    target: Target, x: Variable, labels: Variable, weights: Variable | None, epsilon: float, reduction: str
) -> Any:
    if target.trains(x, labels):  # SameDiff's losses ignore the gradient that reaches them
        return None
    if reduction not in _LOSS_MODES or (weights is not None and rank(weights) not in (0, rank(x))):
        return None
    inputs = x, np.ones((), x.dtype) if weights is None else ops.cast(weights, x.dtype), ops.cast(labels, x.dtype)
    properties = {"epsilon": float(epsilon), "lossReduce": _LOSS_MODES[reduction]}
    return target.emit(
        "log_loss", *inputs, mode=list(_LOSS_MODES).index(reduction), epsilon=epsilon, properties=properties
    )


@rule("batch_norm")
def _batch_norm(target: Target, x: Variable, *vectors: Variable, axis: int, epsilon: float) -> Any:
    if target.trains(x, *vectors):  # SameDiff loses the axis before it differentiates
        return None
    scale, bias, mean, variance = vectors
    axes = normalize_axes(axis, rank(x))
    properties = {"applyGamma": True, "applyBeta": True, "epsilon": float(epsilon), "jaxis": np.array(axes, np.int32)}
    arguments: dict[str, Any] = {"has_scale": 1, "has_offset": 1, "axes": axes, "epsilon": epsilon}
    return target.emit("batchnorm", x, mean, variance, scale, bias, properties=properties, **arguments)


def _pairs(padding: Any, count: int) -> list[tuple[int, ...]]:
    return [per_axis(pad, 2, "padding") for pad in per_axis(padding, count, "padding")]


def _sweep(
    window: Sequence[int], strides: Any, padding: Any, dilations: Any
) -> tuple[list[int], dict[str, Any]] | None:
    """The arguments up to the padding mode, and the same as properties. None for padding that ND4J lacks."""
    count, is_same = len(window), padding == "same"
    if count not in (2, 3) or padding == "same_lower":
        return None
    pairs = _pairs(0 if is_same else padding, count)
    if any(before != after for before, after in pairs):
        return None
    parts = {"k": window, "s": per_axis(strides, count, "strides"), "p": [before for before, _ in pairs]}
    parts["d"] = per_axis(dilations, count, "dilations")
    sizes = {key + axis: size for key, part in parts.items() for axis, size in zip("DHW"[-count:], part, strict=True)}
    return [*sizes.values(), int(is_same)], sizes | {
        "isSameMode": is_same,
        "paddingMode": "SAME" if is_same else "VALID",
    }


@rule("conv")
def _conv(
    target: Target,
    x: Variable,
    weight: Variable,
    bias: Variable | None,
    strides: Any,
    padding: Any,
    dilations: Any,
    groups: int,
) -> Any:
    """The weights are laid out as `(*window, channels, filters)`, which every release of ND4J reads."""
    filters, channels, *window = type_of(weight).static_shape or (0, 0)
    count = len(window)
    if count == 1:
        wider = {
            "strides": (1, *per_axis(strides, 1, "strides")),
            "dilations": (1, *per_axis(dilations, 1, "dilations")),
        }
        pads: Any = padding if isinstance(padding, str) else [(0, 0), *_pairs(padding, 1)]
        result = ops.conv(ops.expand_dims(x, 2), ops.expand_dims(weight, 2), bias, padding=pads, groups=groups, **wider)
        return ops.squeeze(result, 2)
    if count and not isinstance(padding, str) and any(before != after for before, after in _pairs(padding, count)):
        x, padding = ops.pad(x, _pairs(padding, count), axes=range(2, 2 + count)), 0
    if (sweep := _sweep(window, strides, padding, dilations)) is None or (groups > 1 and (channels, count) != (1, 2)):
        return None
    arguments, properties = sweep
    if groups > 1:
        name, weight = "depthwise_conv2d", ops.reshape(weight, (groups, filters // groups, *window))
        weight = ops.transpose(weight, (2, 3, 0, 1))
    else:
        name, weight = "conv2d" if count == 2 else "conv3dnew", ops.transpose(weight, (*range(2, 2 + count), 1, 0))
    properties |= {"dataFormat": "NCHW"} if count == 2 else {"dataFormat": "NCDHW", "biasUsed": bias is not None}
    biases = [] if bias is None else [bias]
    return target.emit(name, x, weight, *biases, arguments=[*arguments, 0], properties=properties)


@rule("max_pool", "avg_pool")
def _pool(
    target: Target,
    x: Variable,
    window: Any,
    strides: Any,
    padding: Any,
    dilations: Any,
    ceil_mode: bool,
    count_padding: bool | None = None,
) -> Any:
    window = per_axis(window, rank(x) - 2, "window")
    sweep = _sweep(window, window if strides is None else strides, padding, dilations)
    if sweep is None or ceil_mode or not dtypes.is_float(x.dtype):
        return None
    (arguments, properties), kind = sweep, "max" if count_padding is None else "avg"
    properties["type"] = kind.upper()
    if len(window) == 2:
        properties |= {"extra": float(bool(count_padding)), "isNHWC": False}
    name = f"{kind}pool2d" if len(window) == 2 else f"{kind}pool3dnew"
    return target.emit(name, x, arguments=[*arguments, int(bool(count_padding)), 0], properties=properties)


def _taps(image: Variable, window: Any, strides: Any, dilations: Any, padding: Any, ceil_mode: bool) -> list[Any]:
    """For each spatial axis, a `(windows, taps)` matrix of positions. The axis's size stands for the padding."""
    settings, result = (window, strides, dilations, padding), []
    columns = [per_axis(setting, rank(image) - 2, "each setting") for setting in settings]
    for axis, (taps, stride, dilation, pad) in enumerate(zip(*columns, strict=True), 1):
        extent, reach = ops.size(image, axis), (taps - 1) * dilation + 1
        if isinstance(pad, str):
            count = ops.truncate_divide(extent + (stride - 1), stride)
            before = ops.truncate_divide(ops.maximum((count - 1) * stride + reach - extent, 0) + (pad != "same"), 2)
        else:
            before, after = per_axis(pad, 2, "padding")
            count = ops.truncate_divide(extent + (before + after - reach + stride + (stride - 1) * ceil_mode), stride)
            if ceil_mode:
                count = ops.minimum(count, ops.truncate_divide(extent + (before + stride - 1), stride))
        places = ops.expand_dims(ops.iota(count) * stride - before, 1) + np.arange(taps) * dilation
        result.append(ops.where((places >= 0) & (places < extent), places, extent))
    return result


def _paired_axes(count: int) -> list[int]:
    """The order that puts each tap axis of `(batch, *places, *taps, channels)` behind its place axis."""
    return [0, *np.arange(1, 2 * count + 1).reshape(2, count).T.ravel().tolist(), 2 * count + 1]


@rule("windows")
def _windows(target: Target, x: Variable, fill: float, **geometry: Any) -> Any:
    taps = _taps(x, **geometry)
    x = ops.pad(x, (0, 1), value=fill_value(fill, x.dtype), axes=range(1, len(taps) + 1))
    for axis in range(len(taps), 0, -1):
        x = ops.take(x, taps[axis - 1], axis)
    return ops.transpose(x, np.argsort(_paired_axes(len(taps))).tolist())


@rule("overlap_add")
def _overlap_add(target: Target, x: Variable, like: Variable, **geometry: Any) -> Any:
    taps = _taps(like, **geometry)
    x = ops.transpose(x, _paired_axes(len(taps)))
    for axis, places in enumerate(taps, 1):
        extent = ops.size(like, axis)
        padded = ops.zeros([ops.shape(x)[:axis], extent + 1, ops.shape(x)[axis + 2 :]], x.dtype)
        x = ops.slice(ops.scatter_add(padded, places, x, axis), [0], [extent], [axis])
    return x
