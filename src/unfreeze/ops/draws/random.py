"""Random draws. Each is a pure function of its seed, and parameters broadcast to the shape that is asked for."""

from __future__ import annotations

import math
from typing import Annotated, Any, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.coercion import find_trace
from unfreeze.core.dtypes import DType
from unfreeze.core.op import EagerTrace, composite, no_gradient
from unfreeze.core.schema import DTypeLike, Float, Integer, Role, Seed, Sizes, Tensor
from unfreeze.core.variable import rank, sizes_of, stored_value, type_of
from unfreeze.ops.draws.quantiles import (
    binomial_quantile,
    check_parameter,
    log_gamma_quantile,
    normal_quantile,
    poisson_quantile,
)
from unfreeze.ops.draws.random_bits import bits, open_unit, unit, working_dtype
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.logic import equal, isfinite, where
from unfreeze.ops.elementwise.transcendental import exp, log, sqrt
from unfreeze.ops.elementwise.trigonometry import cos
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.indexing.sorting import argsort
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes import creation
from unfreeze.ops.shapes.creation import cast, iota, size
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims

__all__ = [
    "alpha_dropout",
    "dropout",
    "random_bernoulli",
    "random_binomial",
    "random_categorical",
    "random_crop",
    "random_exponential",
    "random_gamma",
    "random_integers",
    "random_log_normal",
    "random_normal",
    "random_poisson",
    "random_seed",
    "random_shuffle",
    "random_truncated_normal",
    "random_uniform",
]

Setting: TypeAlias = Annotated[Any, Role("iuf", shared=False, learned=False)]
"""A number of any dtype that is never a weight."""

_SELU_FLOOR = -1.0507009873554805 * 1.6732632423543772


def random_seed(like: Tensor, seed: int | None = None) -> Tensor:
    """A stream of the graph that `like` belongs to: an int64 scalar that moves on with each run.

    As a `seed`, it puts a draw into that graph. For a loop, take it outside and add the step number in the body.
    """
    if seed is not None and not isinstance(seed, int | np.integer):
        raise OpError(f"random_seed: expected seed to be an int or None, got {seed!r}")
    trace = find_trace((like,))
    stream = (trace or EagerTrace()).random_seed(None if seed is None else int(seed))
    return stored_value(stream) if trace is None else stream


def _float_dtype(dtype: DType | None, parameter: Tensor) -> DType:
    chosen: DType = parameter.dtype if dtype is None else dtype
    if not dtypes.is_float(chosen):
        raise OpError(f"expected a float dtype, got {chosen}")
    return chosen


def _spread(parameter: Tensor, shape: Tensor, dtype: DType) -> Tensor:
    return broadcast_to(cast(parameter, dtype), shape)


@composite()
def random_uniform(
    shape: Sizes, low: Float = 0.0, high: Float = 1.0, seed: Seed = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Draws from `low` up to but not including `high`, in their dtype unless another is given."""
    dtype = _float_dtype(dtype, low)
    low, high = (_spread(bound, shape, working_dtype(dtype)) for bound in (low, high))
    draws = cast(low + (high - low) * cast(unit(shape, seed, dtype), low.dtype), dtype)
    return where(equal(draws, cast(high, dtype)), cast(low, dtype), draws)  # rounding can reach the upper bound


@composite()
def random_integers(shape: Sizes, low: Integer, high: Integer, seed: Seed = None) -> Tensor:
    """Integers from `low` up to but not including `high`. Each has its fair probability to within 2**-64."""
    high = check_parameter(high, high > low, "high to be above low")
    first, last = (_spread(bound, shape, np.dtype("uint64")) for bound in (low, high))
    return cast(first + bits(shape, seed, 64) % (last - first), low.dtype)


def _scaled(standard: Tensor, shape: Tensor, mean: Tensor, stddev: Tensor, dtype: DType) -> Tensor:
    wide = working_dtype(dtype)
    return _spread(mean, shape, wide) + _spread(stddev, shape, wide) * cast(standard, wide)


@composite()
def random_normal(
    shape: Sizes, mean: Float = 0.0, stddev: Float = 1.0, seed: Seed = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Normal draws, in the dtype of `mean` unless another is given."""
    dtype = _float_dtype(dtype, mean)
    wide = working_dtype(dtype)
    radius = sqrt(-2 * log(open_unit(shape, seed)))  # in float64, which reaches far into the tails
    standard = cast(radius, wide) * cos(2 * math.pi * unit(shape, seed, wide, lane=1))
    return cast(_scaled(standard, shape, mean, stddev, dtype), dtype)


@composite()
def random_truncated_normal(
    shape: Sizes,
    mean: Float = 0.0,
    stddev: Float = 1.0,
    seed: Seed = None,
    dtype: DTypeLike | None = None,
    lower: float = -2.0,
    upper: float = 2.0,
) -> Tensor:
    """Normal draws that lie between `lower` and `upper` standard deviations from the mean."""
    dtype = _float_dtype(dtype, mean)
    side = -1 if lower > 0 else 1  # probabilities near 0 have more digits than those near 1
    first, last = (math.erfc(-side * bound / math.sqrt(2)) / 2 for bound in (lower, upper))
    if not lower < upper or first == last:
        raise OpError(f"expected lower below upper, with some probability between them, got {lower} and {upper}")
    standard = side * normal_quantile(first + (last - first) * open_unit(shape, seed))
    return cast(_scaled(minimum(maximum(standard, lower), upper), shape, mean, stddev, dtype), dtype)


@composite()
def random_log_normal(
    shape: Sizes, mean: Float = 0.0, stddev: Float = 1.0, seed: Seed = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Draws whose logarithm is normal with this `mean` and `stddev`."""
    dtype = _float_dtype(dtype, mean)
    return cast(exp(random_normal(shape, mean, stddev, seed, working_dtype(dtype))), dtype)


def _stretched(standard: Tensor, shape: Tensor, scale: Tensor, dtype: DType | None) -> Tensor:
    factor = _spread(where(scale >= 0, scale, np.nan), shape, dtypes.FLOAT64)
    return cast(standard * factor, _float_dtype(dtype, scale))


@composite()
def random_exponential(shape: Sizes, scale: Float = 1.0, seed: Seed = None, dtype: DTypeLike | None = None) -> Tensor:
    """Exponential draws whose mean is `scale`, which is 1 over the rate. A negative scale gives NaN."""
    return _stretched(-log(open_unit(shape, seed)), shape, scale, dtype)


@composite()
def random_gamma(
    shape: Sizes, concentration: Float, scale: Float = 1.0, seed: Seed = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Gamma draws whose mean is `concentration * scale`, with gradients for both. A negative scale gives NaN."""
    logarithm = log_gamma_quantile(_spread(concentration, shape, dtypes.FLOAT64), open_unit(shape, seed))
    return _stretched(exp(logarithm), shape, scale, dtype)


@composite(no_gradient)
def random_poisson(shape: Sizes, rate: Setting, seed: Seed = None, dtype: DTypeLike = "int64") -> Tensor:
    """Poisson counts whose mean is `rate`."""
    return cast(poisson_quantile(_spread(rate, shape, dtypes.FLOAT64), open_unit(shape, seed)), dtype)


@composite(no_gradient)
def random_binomial(
    shape: Sizes, trials: Setting, probability: Setting, seed: Seed = None, dtype: DTypeLike = "int64"
) -> Tensor:
    """The number of successes in `trials` tries."""
    trials, probability = (_spread(item, shape, dtypes.FLOAT64) for item in (trials, probability))
    return cast(binomial_quantile(trials, probability, open_unit(shape, seed)), dtype)


@composite(no_gradient)
def random_bernoulli(shape: Sizes, probability: Setting = 0.5, seed: Seed = None, dtype: DTypeLike = "bool") -> Tensor:
    """True or 1 with this probability: never at 0 or below, and always at 1 or above."""
    return cast(open_unit(shape, seed) < _spread(probability, shape, dtypes.FLOAT64), dtype)


@composite(no_gradient)
def random_categorical(logits: Float, shape: Sizes = (), seed: Seed = None) -> Tensor:
    """Int64 classes, drawn with the probabilities `softmax(logits)` along the last axis.

    The result has the other axes of `logits`, and then `shape`.
    """
    assumptions.require_at_least(rank(logits), 1, "the rank of logits")
    largest = reductions.max(logits, -1, keepdims=True)
    largest = check_parameter(largest, isfinite(largest), "the largest logit to be finite")
    whole = (creation.shape(logits)[:-1], shape, size(logits, -1))
    aligned = expand_dims(
        cast(logits, dtypes.FLOAT64) - cast(largest, dtypes.FLOAT64), range(-1 - len(type_of(shape).entries()), -1)
    )
    return reductions.argmax(aligned - log(-log(open_unit(whole, seed))), -1)


@composite()
def random_shuffle(x: Tensor, seed: Seed = None, axis: int = 0) -> Tensor:
    """`x` with its slices along `axis` in a random order."""
    return take(x, argsort(bits([size(x, axis)], seed, 64)), axis)


@composite()
def random_crop(x: Tensor, shape: Sizes, seed: Seed = None) -> Tensor:
    """A block of this shape from a random place in `x`."""
    wanted = type_of(shape).entries()
    assumptions.require_equal(len(wanted), rank(x), "the length of shape and the rank of x")
    draws = cast(bits([rank(x)], seed, 63), dtypes.INT64)
    for axis, entry in enumerate(wanted):
        if entry is not None:
            assumptions.require_at_least(sizes_of(x)[axis], entry, f"the size of axis {axis}")
        length = cast(shape[axis], dtypes.INT64)
        x = take(x, draws[axis] % maximum(size(x, axis) - length + 1, 1) + iota(length), axis)
    return x


def _kept(x: Tensor, rate: Tensor, mask_shape: Tensor | None, seed: Tensor) -> tuple[Tensor, Tensor]:
    """Which elements stay, and the rate to compute with: NaN where it is no probability."""
    shape = creation.shape(x)
    rate = cast(rate, working_dtype(x.dtype))
    rate = broadcast_to(where((rate >= 0) & (rate <= 1), rate, np.nan), shape)
    draws = broadcast_to(unit(shape if mask_shape is None else mask_shape, seed, dtypes.FLOAT32), shape)
    return ~(cast(draws, rate.dtype) < rate), rate


@composite()
def dropout(x: Float, rate: Setting = 0.5, mask_shape: Sizes | None = None, seed: Seed = None) -> Tensor:
    """Zeroes each element with probability `rate`, and divides the others by `1 - rate`. Rates beyond [0, 1] give NaN.

    Along axes where `mask_shape` is 1, elements are dropped together.
    """
    kept, rate = _kept(x, rate, mask_shape, seed)
    return cast(where(kept, cast(x, rate.dtype) / where(kept, 1 - rate, 1), 0), x.dtype)


@composite()
def alpha_dropout(x: Float, rate: Setting = 0.5, mask_shape: Sizes | None = None, seed: Seed = None) -> Tensor:
    """Dropout for SELU networks: dropped elements go to SELU's floor, and a mean of 0 and variance of 1 are kept."""
    kept, rate = _kept(x, rate, mask_shape, seed)
    variance = where(equal(rate, 1), 1, (1 - rate) * (1 + rate * _SELU_FLOOR**2))
    return cast((where(kept, cast(x, rate.dtype), _SELU_FLOOR) - rate * _SELU_FLOOR) / sqrt(variance), x.dtype)
