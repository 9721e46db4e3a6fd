"""Softmax, dense layers, normalisation and attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.samediff.kernels.activations import relu
from unfreeze.formats.samediff.promotion import as_float, floats
from unfreeze.formats.samediff.settings import reduced_axes
from unfreeze.formats.samediff.table import B, I, Is, T, backward, kernel, pull_back


@kernel("softmax")
def softmax(x: Variable, *, axis: I = -1) -> Any:
    return ops.softmax(as_float(x), axis)


@kernel("softmax_bp")
def softmax_bp(x: Variable, gradient: Variable, result: Variable | None = None, *, axis: I = -1) -> Any:
    return pull_back(functools.partial(softmax, axis=axis), [x], [gradient])


@kernel("log_softmax")
def log_softmax(x: Variable, *, axis: I = -1) -> Any:
    return ops.log_softmax(as_float(x), axis)


def _along(vector: Variable, x: Variable, axes: Sequence[int]) -> Any:
    """`vector`, shaped to broadcast against `x` with its elements along `axes`."""
    axes = normalize_axes(axes, rank(x))
    return ops.reshape(vector, [ops.size(x, axis) if axis in axes else 1 for axis in range(rank(x))])


@kernel("biasadd")
def bias_add(x: Variable, bias: Variable, *, channels_first: B = False) -> Any:
    x, bias = floats(x, bias)
    return x + (_along(bias, x, [1]) if channels_first else ops.reshape(bias, [ops.size(x, -1)]))


@kernel("xw_plus_b")
def dense(x: Variable, weights: Variable, bias: Variable, *, transposes: Is = ()) -> Any:
    """One flag transposes the weights. Later releases pass three: for x, the weights and the result."""
    x, weights, bias = floats(x, weights, bias)
    of_x, of_weights, of_result = (*transposes, 0)[:3] if len(transposes) > 1 else (0, any(transposes), 0)
    if of_result:
        raise NotImplementedError("xw_plus_b with a transposed result")
    x, weights = ops.transpose(x) if of_x else x, ops.transpose(weights) if of_weights else weights
    return ops.linear(x, weights, ops.reshape(bias, [ops.size(weights, 1)]))


@kernel("relu_layer")
def relu_layer(x: Variable, weights: Variable, bias: Variable, *, cutoff: T = 0.0) -> Any:
    return relu(dense(x, weights, bias), cutoff=cutoff)


@kernel("standardize")
def standardize(x: Variable, given_axes: Variable | None = None, *, axes: Is = ()) -> Any:
    return ops.standardize(as_float(x), reduced_axes(given_axes, axes))


@kernel("layer_norm")
def layer_norm(
    x: Variable, gain: Variable, bias: Variable | None = None, *, axes: Is = (), channels_first: B = True
) -> Any:
    x, gain, bias = floats(x, gain, bias)
    channel = [1 if channels_first else -1]
    scaled = standardize(x, axes=axes) * _along(gain, x, channel)
    return scaled if bias is None else scaled + _along(bias, x, channel)


@kernel("batchnorm")
def batch_norm(
    x: Variable,
    mean: Variable,
    variance: Variable,
    *learned: Variable,
    has_scale: I,
    has_offset: I,
    axes: Is = (),
    epsilon: T,
) -> Any:
    if len(learned) != (wanted := bool(has_scale) + bool(has_offset)):
        raise OpError(f"expected {3 + wanted} inputs for these flags, got {3 + len(learned)}")
    x, mean, variance, *rest = floats(x, mean, variance, *learned)
    scale, offset = rest[0] if has_scale else ops.ones_like(mean), rest[-1] if has_offset else ops.zeros_like(mean)
    if len(axes) < 2:
        vectors = (
            item if len(item.shape or ()) == 1 else ops.reshape(item, [-1]) for item in (scale, offset, mean, variance)
        )
        return ops.batch_norm(x, *vectors, axis=axes[0] if axes else -1, epsilon=epsilon)
    scale, offset, mean, variance = (_along(vector, x, axes) for vector in (scale, offset, mean, variance))
    return (x - mean) * (scale * ops.rsqrt(variance + epsilon)) + offset


@kernel("fused_batch_norm")
def fused_batch_norm(
    x: Variable,
    scale: Variable,
    offset: Variable,
    mean: Variable | None = None,
    variance: Variable | None = None,
    *,
    channels_first: I,
    training: I,
    epsilon: T = 1e-3,
) -> Any:
    """Also gives the batch's mean and unbiased variance, or zeros when not training."""
    scale, offset, wide, mean, variance = floats(scale, offset, x, mean, variance)
    axis, reported = 1 if channels_first else -1, [ops.zeros_like(scale)] * 2
    if training:
        mean, variance = ops.batch_statistics(wide, axis)
        count = ops.size(x) // ops.size(x, axis)
        correction = ops.cast(count, "float64") / ops.cast(ops.maximum(count - 1, 1), "float64")
        reported = [mean, variance * ops.cast(correction, wide.dtype)]
    result = ops.batch_norm(wide, scale, offset, mean, variance, axis=axis, epsilon=max(epsilon, 1.001e-5))
    return ops.cast(result, x.dtype), *reported


@kernel("lrn")
def local_response_norm(x: Variable, *, radius: I, bias: T, alpha: T, beta: T) -> Any:
    size = 2 * radius + 1
    return ops.local_response_norm(as_float(x), size, alpha=alpha * size, beta=beta, bias=bias, axis=-1)


def _swapped(x: Variable) -> Any:
    return ops.moveaxis(x, -1, -2)


@kernel("dot_product_attention")
def attention(
    queries: Variable, keys: Variable, values: Variable, mask: Variable | None = None, *, scaled: I, with_weights: I = 0
) -> Any:
    """Operands are (batch, [heads,] features, positions), and the mask is (batch, keys)."""
    queries, keys, values, mask = floats(queries, keys, values, mask)
    seen = None if mask is None else ops.expand_dims(ops.not_equal(mask, 0), range(1, rank(queries) - 1))
    weights = _swapped(ops.attention_weights(_swapped(queries), _swapped(keys), seen, scale=None if scaled else 1.0))
    return (values @ weights, weights) if with_weights else values @ weights


@kernel("dot_product_attention_bp")
def attention_bp(
    queries: Variable, keys: Variable, values: Variable, gradient: Variable, mask: Variable | None = None, *, scaled: I
) -> Any:
    return pull_back(functools.partial(attention, mask=mask, scaled=scaled), [queries, keys, values], [gradient])


@kernel("multi_head_dot_product_attention")
def multi_head_attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    for_queries: Variable,
    for_keys: Variable,
    for_values: Variable,
    for_output: Variable,
    mask: Variable | None = None,
    *,
    scaled: I,
    with_weights: I = 0,
) -> Any:
    """The first three projections are (heads, projected, features), and the last is (heads * projected, outputs)."""
    *operands, for_output = floats(queries, keys, values, for_queries, for_keys, for_values, for_output)
    queries, keys, values = (w @ ops.expand_dims(x, 1) for x, w in zip(operands[:3], operands[3:], strict=True))
    heads, weights = attention(queries, keys, values, mask, scaled=scaled, with_weights=1)
    result = _swapped(for_output) @ ops.reshape(heads, [ops.size(heads, axes) for axes in (0, (1, 2), 3)])
    return (result, weights) if with_weights else result


@kernel("multi_head_dot_product_attention_bp")
def multi_head_attention_bp(*inputs: Variable, scaled: I) -> Any:
    if len(inputs) not in (8, 9):
        raise OpError(f"expected 7 operands, a gradient and perhaps a mask, got {len(inputs)} inputs")
    forward = functools.partial(multi_head_attention, mask=inputs[8] if len(inputs) == 9 else None, scaled=scaled)
    return pull_back(forward, inputs[:7], inputs[7:8])


backward("log_softmax_bp", log_softmax)
backward("biasadd_bp", bias_add)
backward("xw_plus_b_bp", dense)
backward("layer_norm_bp", layer_norm)
backward("batchnorm_bp", batch_norm)
backward("lrn_bp", local_response_norm)


@kernel("standardize_bp")
def standardize_bp(x: Variable, second: Variable, third: Variable | None = None, *, axes: Is = ()) -> Any:
    given_axes, gradient = (None, second) if third is None else (second, third)
    return pull_back(lambda x: standardize(x, given_axes, axes=axes), [x], [gradient])
