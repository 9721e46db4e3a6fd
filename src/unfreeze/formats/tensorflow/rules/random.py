"""Random draws whose distribution is TensorFlow's, although their numbers are not. See `philox` for those that are."""

from __future__ import annotations

import math
from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.tensorflow.idioms import require_ranks
from unfreeze.formats.tensorflow.source import Source, rule
from unfreeze.ops.draws.quantiles import normal_quantile

_MIXER = -0x61C8864680B583EB  # odd, so that the product keeps every bit of a word


def _seed(*parts: Variable) -> Any:
    """One integer from the seed of a stateless op, or from its key and counter."""
    words = ops.concatenate([int64(ops.bitcast(part, f"int{8 * part.dtype.itemsize}")) for part in parts])
    return ops.sum(words * ops.cumprod(ops.zeros_like(words) + _MIXER))


@rule("RandomUniform")
def _uniform(node: Source, shape: Variable) -> Any:
    return ops.random_uniform(shape, seed=node.seed(), dtype=node.dtype("dtype"))


@rule("RandomUniformInt")
def _integers(node: Source, shape: Variable, low: Variable, high: Variable) -> Any:
    return ops.random_integers(shape, low, high, node.seed())


@rule("RandomStandardNormal")
def _normal(node: Source, shape: Variable) -> Any:
    return ops.random_normal(shape, seed=node.seed(), dtype=node.dtype("dtype"))


@rule("TruncatedNormal", "StatelessTruncatedNormal", "StatelessTruncatedNormalV2")
def _truncated_normal(node: Source, shape: Variable, *state: Variable) -> Any:
    seed = _seed(*state[:2]) if state else node.seed()
    return ops.random_truncated_normal(shape, seed=seed, dtype=node.dtype("dtype", "float32"))


def _bounded_normal(shape: Variable, seed: Variable, mean: Any, stddev: Any, low: Any, high: Any) -> Any:
    """Inverts the distribution function in its lower half, where it keeps its digits."""
    first, last = (ops.cast((bound - mean) / stddev, "float64") for bound in (low, high))
    side = ops.where(first > 0, -1, ops.ones_like(first))
    start, stop = (ops.erfc(side * bound * -math.sqrt(0.5)) / 2 for bound in (first, last))
    levels = start + (stop - start) * ops.random_uniform(shape, seed=seed, dtype="float64")
    return ops.clip(mean + stddev * as_dtype(side * normal_quantile(levels), mean.dtype), low, high)


@rule("ParameterizedTruncatedNormal")
def _parameterized_normal(node: Source, shape: Variable, *parameters: Variable) -> Any:
    """The parameters run along the first axis."""
    column = [-1, ops.ones_like(shape[1:])]
    return _bounded_normal(shape, node.seed(), *(ops.reshape(item, column) for item in parameters))


@rule("StatelessParameterizedTruncatedNormal")
def _stateless_parameterized_normal(node: Source, shape: Variable, seed: Variable, *parameters: Variable) -> Any:
    return _bounded_normal(shape, _seed(seed), *parameters)


@rule("RandomGamma")
def _gamma(node: Source, shape: Variable, alpha: Variable) -> Any:
    return ops.random_gamma([shape, ops.shape(alpha)], alpha, seed=node.seed())


@rule("StatelessRandomGammaV2", "StatelessRandomGammaV3")
def _stateless_gamma(node: Source, shape: Variable, *inputs: Variable) -> Any:
    return ops.random_gamma(shape, inputs[-1], seed=_seed(*inputs[:-1][:2]))


def _floating(x: Variable) -> Any:
    return x if dtypes.is_float(x.dtype) else ops.cast(x, "float64")


@rule("RandomPoisson", "RandomPoissonV2")
def _poisson(node: Source, shape: Variable, rate: Variable) -> Any:
    return ops.random_poisson([shape, ops.shape(rate)], _floating(rate), node.seed(), node.dtype("dtype", "int64"))


@rule("StatelessRandomPoisson")
def _stateless_poisson(node: Source, shape: Variable, seed: Variable, rate: Variable) -> Any:
    return ops.random_poisson(shape, _floating(rate), _seed(seed), node.dtype("dtype"))


@rule("StatelessRandomBinomial")
def _binomial(node: Source, shape: Variable, seed: Variable, trials: Variable, probability: Variable) -> Any:
    dtype = node.dtype("dtype", "int64")
    return ops.random_binomial(shape, _floating(trials), _floating(probability), _seed(seed), dtype)


@rule("Multinomial", "StatelessMultinomial")
def _multinomial(node: Source, logits: Variable, count: Variable, *state: Variable) -> Any:
    draws = ops.random_categorical(_floating(logits), [count], _seed(*state) if state else node.seed())
    return as_dtype(draws, node.dtype("output_dtype", "int64"))


@rule("RandomShuffle", "StatelessShuffle")
def _shuffle(node: Source, x: Variable, *state: Variable) -> Any:
    seed = _seed(*state[:2]) if state else node.seed()
    return ops.random_shuffle(x, seed) if rank(x) else x


@rule("RandomCrop")
def _crop(node: Source, image: Variable, size: Variable) -> Any:
    require_ranks(image)
    return ops.random_crop(image, [size, ops.size(image, 2)], node.seed())
