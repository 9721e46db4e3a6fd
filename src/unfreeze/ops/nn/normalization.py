"""Normalisation layers. Their statistics are computed in at least float32."""

from __future__ import annotations

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Axes, Float, Statistic, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.elementwise.transcendental import rsqrt
from unfreeze.ops.indexing.indexing import slice
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes import creation
from unfreeze.ops.shapes.padding import pad
from unfreeze.ops.shapes.shapes import expand_dims, reshape, squeeze

__all__ = [
    "batch_norm",
    "batch_statistics",
    "group_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
    "standardize",
]


def _moments(x: Tensor, axis: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less the mean, and the variance, all of the rank of `x`."""
    wide = widened(x)
    mean = reductions.mean(wide, axis, keepdims=True)
    centred = wide - mean
    return mean, centred, reductions.mean(centred * centred, axis, keepdims=True)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


@composite()
def standardize(x: Float, axis: Axes = -1, epsilon: float = 0.0) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon)` along `axis`. Without `epsilon`, values that are all equal give 0."""
    _, centred, variance = _moments(x, axis)
    if epsilon:
        return restored(centred * rsqrt(variance + epsilon), x)
    # The mean of equal values can be off by a rounding error, which the division would blow up to 1.
    flat = equal(reductions.max(x, axis, keepdims=True), reductions.min(x, axis, keepdims=True)) | equal(variance, 0)
    return restored(where(flat, 0, centred * rsqrt(where(flat, 1, variance))), x)


@composite()
def layer_norm(
    x: Float, scale: Float | None = None, bias: Float | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """Gives `x` mean 0 and variance 1 over the axes from `axis` on, and then scales and shifts it."""
    _, centred, variance = _moments(x, range(normalize_axis(axis, rank(x)), rank(x)))
    return _affine(restored(centred * rsqrt(variance + epsilon), x), scale, bias)


@composite()
def rms_norm(x: Float, scale: Float | None = None, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    """Divides `x` by its root mean square over the axes from `axis` on, and then scales it."""
    wide = widened(x)
    power = reductions.mean(wide * wide, range(normalize_axis(axis, rank(x)), rank(x)), keepdims=True)
    return _affine(restored(wide * rsqrt(power + epsilon), x), scale, None)


def _per_channel(vector: Tensor | None, x: Tensor, axis: int) -> Tensor:
    if vector is None:
        return None
    assumptions.require_equal(rank(vector), 1, "the rank of each per-channel operand and 1")
    assumptions.require_equal(sizes_of(vector)[0], sizes_of(x)[axis], "the channels of each operand")
    return expand_dims(vector, range(1, rank(x) - axis))


@composite(traits=Trait.HOLDS_WEIGHTS)
def group_norm(
    x: Float,
    scale: Float | None = None,
    bias: Float | None = None,
    *,
    groups: int | None,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalises each group of channels (along `axis`) of each example, and then scales and shifts each channel.

    `groups=None` makes each channel a group, which is instance normalisation.
    """
    axis = normalize_axis(axis, rank(x))
    if axis == 0 or (groups is not None and groups < 1):
        raise OpError(f"expected at least 1 group and an axis after the batch's, got {groups} and axis {axis}")
    grouped = x
    if groups is not None:
        assumptions.require_equal(sizes_of(x)[axis] % groups, 0, f"the channels left over by {groups} groups and 0")
        sizes = [creation.size(x, position) for position in range(rank(x))]
        grouped = reshape(x, [*sizes[:axis], groups, sizes[axis] // groups, *sizes[axis + 1 :]])
    _, centred, variance = _moments(grouped, [other for other in range(1, rank(grouped)) if other != axis])
    result = reshape(restored(centred * rsqrt(variance + epsilon), x), creation.shape(x))
    return _affine(result, _per_channel(scale, x, axis), _per_channel(bias, x, axis))


@composite(traits=Trait.HOLDS_WEIGHTS)
def batch_norm(
    x: Float, scale: Float, bias: Float, mean: Statistic, variance: Statistic, *, axis: int = 1, epsilon: float = 1e-5
) -> Tensor:
    """Normalises each channel (along `axis`) by the given statistics, and then scales and shifts it."""
    axis = normalize_axis(axis, rank(x))
    scale, bias, mean, variance = (_per_channel(widened(item), x, axis) for item in (scale, bias, mean, variance))
    return restored((widened(x) - mean) * (scale * rsqrt(variance + epsilon)) + bias, x)


@composite()
def batch_statistics(x: Float, axis: int = 1) -> tuple[Tensor, Tensor]:
    """The mean and (biased) variance of each channel along `axis`: what `batch_norm` takes during training."""
    others = [other for other in range(rank(x)) if other != normalize_axis(axis, rank(x))]
    assumptions.require_at_least(rank(x), 1, "the rank")
    mean, _, variance = _moments(x, others)
    return restored(squeeze(mean, others), x), restored(squeeze(variance, others), x)


@composite()
def local_response_norm(
    x: Float, size: int, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, axis: int = 1
) -> Tensor:
    """`x / (bias + alpha * m) ** beta`, where `m` is the mean square of `size` neighbouring channels along `axis`.

    Channels past the ends count as 0. A window of even size reaches further up than down, as in ONNX.
    """
    if size < 1:
        raise OpError(f"expected a size of at least 1, got {size}")
    axis, wide = normalize_axis(axis, rank(x)), widened(x)
    squares, channels = pad(wide * wide, ((size - 1) // 2, size // 2), axes=(axis,)), creation.size(x, axis)
    first, *others = (slice(squares, [start], [channels + start], axes=(axis,)) for start in range(size))
    return restored(wide * (sum(others, first) * (alpha / size) + bias) ** -beta, x)


@composite()
def moving_average(old: Statistic, new: Float, momentum: float) -> Tensor:
    """The next value of a running statistic, which is not a weight."""
    return old * momentum + new * (1 - momentum)
