"""Activations, normalisation and losses."""

from __future__ import annotations

import math
from typing import Literal

from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Axes, Float, Indices, Real, Statistic, Tensor
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank
from unfreeze.ops import _reductions as reductions
from unfreeze.ops._arithmetic import maximum
from unfreeze.ops._creation import cast, iota, size, stop_gradient
from unfreeze.ops._indexing import check_indices, concatenate
from unfreeze.ops._logic import equal, where
from unfreeze.ops._shapes import expand_dims
from unfreeze.ops._transcendental import erf, exp, log, rsqrt

__all__ = ["batch_norm", "crelu", "cross_entropy", "gelu", "layer_norm", "log_softmax", "relu", "sigmoid", "softmax"]


@composite(lambda g, out, x: where(out <= 0, 0, g))
def relu(x: Real) -> Tensor:
    """`max(x, 0)`. NaN passes through, and the gradient at 0 is 0."""
    return maximum(x, 0)


@composite()
def crelu(x: Real) -> Tensor:
    """`relu(x)` and `relu(-x)`, joined along the last axis."""
    return concatenate([relu(x), where(x >= 0, 0, -x)], axis=-1)


@composite(lambda g, out, x: g * (out * (1 - out)))
def sigmoid(x: Float) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    small = exp(-abs(x))  # cannot overflow
    return where(x >= 0, 1, small) / (1 + small)


@composite()
def gelu(x: Float) -> Tensor:
    """`x` times the standard normal distribution function of `x`."""
    return x * (erf(x * math.sqrt(0.5)) + 1) * 0.5


def _shifted(x: Tensor, axis: Axes) -> Tensor:
    return x - stop_gradient(reductions.max(x, axis, keepdims=True))


@composite(lambda g, out, x, axis: out * (g - reductions.sum(g * out, axis, keepdims=True)))
def softmax(x: Float, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    weights = exp(_shifted(x, axis))
    return weights / reductions.sum(weights, axis, keepdims=True)


@composite(lambda g, out, x, axis: g - exp(out) * reductions.sum(g, axis, keepdims=True))
def log_softmax(x: Float, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, without overflow or underflow."""
    shifted = _shifted(x, axis)
    return shifted - log(reductions.sum(exp(shifted), axis, keepdims=True))


@composite()
def layer_norm(
    x: Float, scale: Float | None = None, bias: Float | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """Gives `x` mean 0 and variance 1 over the axes from `axis` on, and then scales and shifts it."""
    axes = range(normalize_axis(axis, rank(x)), rank(x))
    wide = cast(x, "float32") if x.dtype.itemsize < 4 else x
    centred = wide - reductions.mean(wide, axes, keepdims=True)
    result = cast(centred * rsqrt(reductions.mean(centred * centred, axes, keepdims=True) + epsilon), x.dtype)
    result = result if scale is None else result * scale
    return result if bias is None else result + bias


@composite()
def batch_norm(
    x: Float, scale: Float, bias: Float, mean: Statistic, variance: Statistic, *, axis: int = 1, epsilon: float = 1e-5
) -> Tensor:
    """Normalises each channel (along `axis`) by the given statistics, and then scales and shifts it."""
    axis = normalize_axis(axis, rank(x))
    for vector in (scale, bias, mean, variance):
        assumptions.require_equal(rank(vector), 1, "the rank of each per-channel operand and 1")
        assumptions.require_equal(vector._type.shape[0], x._type.shape[axis], "the channels of each operand")
    trailing = range(1, rank(x) - axis)
    gain = scale * rsqrt(variance + epsilon)
    return (x - expand_dims(mean, trailing)) * expand_dims(gain, trailing) + expand_dims(bias, trailing)


@composite()
def cross_entropy(logits: Float, labels: Indices, *, reduction: Literal["mean", "sum", "none"] = "mean") -> Tensor:
    """`-log_softmax(logits)` at each label. Classes run along the last axis; a label outside them is an error."""
    assumptions.require_equal(rank(labels) + 1, rank(logits), "the rank of labels plus 1 and that of logits")
    for axis, (ours, theirs) in enumerate(zip(labels._type.shape, logits._type.shape, strict=False)):
        assumptions.require_equal(ours, theirs, f"the sizes of axis {axis} of labels and logits")
    chosen = equal(expand_dims(cast(check_indices(labels, logits, -1), "int64"), -1), iota(size(logits, -1)))
    losses = -reductions.sum(where(chosen, log_softmax(logits), 0), axis=-1)
    return losses if reduction == "none" else reductions.sum(losses) if reduction == "sum" else reductions.mean(losses)
