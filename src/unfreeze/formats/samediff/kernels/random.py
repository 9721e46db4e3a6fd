"""Random draws and dropout. A seed of 0 means none, and probabilities are those of keeping an element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.samediff.settings import count_from, root_seed, seed_source
from unfreeze.formats.samediff.table import B, D, I, Is, MaybeI, T, dtype_of, kernel, pull_back


def _sizes(shape: Variable) -> Any:
    return ops.cast(shape, dtypes.INT64)


def _stream(x: Variable | None, seed: int = 0) -> Any:
    """The seed for a draw."""
    source = seed_source.get()
    return source(seed) if source else ops.random_seed(x, seed or None)


@kernel("get_seed")
def get_seed() -> Any:
    if (seed := root_seed.get()) is None:
        raise OpError("expected a call on arrays, as a graph has no global generator; give each draw a seed instead")
    return np.array(seed, np.int64)


@kernel("set_seed")
def set_seed(given: Variable | None = None, *, seed: MaybeI = None) -> Any:
    """Gives the new seed, which `DynamicCustomOp.execute` then keeps."""
    get_seed()
    return ops.cast(count_from(given, seed, "the seed"), dtypes.INT64)


@kernel("randomuniform")
def uniform(
    shape: Variable,
    low: Variable | None = None,
    high: Variable | None = None,
    *,
    dtype_number: I = 5,
    seed: I = 0,
    minimum: T = 0.0,
    maximum: T = 1.0,
    dtype: D = None,
) -> Any:
    dtype = dtype_of(dtype_number) if dtype is None else dtype
    first, last = (
        ops.cast(default if bound is None else ops.reshape(bound, ()), dtype)
        for bound, default in ((low, minimum), (high, maximum))
    )
    return (ops.random_uniform if dtypes.is_float(dtype) else ops.random_integers)(
        _sizes(shape), first, last, _stream(shape, seed)
    )


@kernel("random_normal")
def normal(shape: Variable, *, mean: T = 0.0, stddev: T = 1.0, dtype: D = dtypes.FLOAT32) -> Any:
    return ops.random_normal(_sizes(shape), mean, stddev, _stream(shape), dtype)


@kernel("random_bernoulli")
def bernoulli(shape: Variable, *, probability: T, dtype: D = dtypes.FLOAT32) -> Any:
    return ops.random_bernoulli(_sizes(shape), probability, _stream(shape), dtype)


@kernel("random_exponential")
def exponential(shape: Variable, *, rate: T, dtype: D = dtypes.FLOAT32) -> Any:
    if not rate > 0:
        raise OpError(f"expected a positive rate, got {rate}")
    return ops.random_exponential(_sizes(shape), 1 / rate, _stream(shape), dtype)


@kernel("random_gamma")
def gamma(shape: Variable, alpha: Variable, rate: Variable | None = None, *, seed: I = 0) -> Any:
    scale = ops.ones_like(alpha) if rate is None else 1 / ops.cast(rate, alpha.dtype)
    return ops.random_gamma((_sizes(shape), ops.shape(alpha * scale)), alpha, scale, _stream(shape, seed))


@kernel("random_poisson")
def poisson(shape: Variable, rate: Variable, *, seed: I = 0, dtype: D = None) -> Any:
    return ops.random_poisson(
        (_sizes(shape), ops.shape(rate)), rate, _stream(shape, seed), rate.dtype if dtype is None else dtype
    )


@kernel("random_multinomial")
def multinomial(logits: Variable, count: Variable, *, class_axis: I = -1, dtype_number: I = -1) -> Any:
    """The draws take the place of the classes."""
    scores = ops.moveaxis(ops.cast(logits, dtypes.FLOAT64), class_axis, -1)
    draws = ops.moveaxis(ops.random_categorical(scores, ops.reshape(count, [1]), _stream(logits)), -1, class_axis)
    return draws if dtype_number < 0 else ops.cast(draws, dtype_of(dtype_number))


@kernel("random_shuffle")
def shuffle(x: Variable, *, seed: I = 0) -> Any:
    return ops.random_shuffle(x, _stream(x, seed)) if rank(x) else ops.identity(x)


@kernel("random_crop")
def crop(x: Variable, shape: Variable, *, seed: I = 0) -> Any:
    return ops.random_crop(x, _sizes(shape), _stream(x, seed))


def _kept(x: Variable, keep: float, mask_shape: Variable | None = None, seed: int = 0) -> Any:
    if not 0 <= keep <= 1:
        raise OpError(f"expected a probability from 0 to 1, got {keep}")
    return ops.random_bernoulli(ops.shape(x) if mask_shape is None else _sizes(mask_shape), keep, _stream(x, seed))


@kernel("dropout")
def dropout(x: Variable, mask_shape: Variable | None = None, *, seed: I = 0, keep: T, inverted: B = False) -> Any:
    """With `inverted`, the probability is that of dropping."""
    if not 0 <= keep <= 1:
        raise OpError(f"expected a probability from 0 to 1, got {keep}")
    return ops.dropout(
        x, keep if inverted else 1 - keep, None if mask_shape is None else _sizes(mask_shape), _stream(x, seed)
    )


@kernel("dropout", legacy=True)
def unscaled_dropout(x: Variable, *, keep: T) -> Any:
    return ops.where(_kept(x, keep), x, 0)


@kernel("dropout_inverted")
def inverted_dropout(x: Variable, *, keep: T) -> Any:
    return dropout(x, keep=keep)


@kernel("alpha_dropout")
def alpha_dropout(
    x: Variable, mask_shape: Variable | None = None, *, seed: I = 0, keep: T, scale: T, shift: T, dropped: T
) -> Any:
    return scale * ops.where(_kept(x, keep, mask_shape, seed), x, dropped) + shift


def _register_backward(name: str, forward: Callable[..., Any]) -> None:
    """These take the gradient before the mask's shape, and can draw the forward mask again only from its seed."""

    @kernel(name, arguments_of=forward)
    def derived(x: Variable, gradient: Variable, mask_shape: Variable | None = None, **arguments: Any) -> Any:
        if not arguments.get("seed"):
            raise OpError("expected the seed of the forward op, other than 0, to draw the same mask")
        return pull_back(functools.partial(forward, mask_shape=mask_shape, **arguments), [x], [gradient])


_register_backward("dropout_bp", dropout)
_register_backward("alpha_dropout_bp", alpha_dropout)


@kernel("probablistic_merge")
def merge(x: Variable, y: Variable, *, probability: T) -> Any:
    return ops.where(_kept(x, probability), ops.cast(y, x.dtype), x)


@kernel("choice")
def choice(source: Variable, probabilities: Variable, *, shape: Is = ()) -> Any:
    picks = ops.random_categorical(
        ops.log(ops.reshape(probabilities, [-1])), shape or ops.shape(source), _stream(source)
    )
    return ops.take(ops.reshape(source, [-1]), picks)


def _target(x: Variable | None, shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
    """ND4J's legacy draws fill an array. Here its shape is an integer input, that of a float input, or the i_args."""
    if x is not None and dtypes.is_float(x.dtype):
        return {"shape": ops.shape(x), "dtype": x.dtype if dtype is None else dtype}
    return {"shape": shape if x is None else x, "dtype": dtypes.FLOAT32 if dtype is None else dtype}


def _register_legacy(name: str, draw: Callable[..., Any], first_default: float, second_default: float) -> None:
    @kernel(name)
    def fill(
        x: Variable | None = None,
        *,
        shape: Is = (),
        first: T = first_default,
        second: T = second_default,
        dtype: D = None,
    ) -> Any:
        target = _target(x, shape, dtype)
        return draw(target["shape"], first, second, _stream(x), target["dtype"])


_register_legacy("distribution_uniform", ops.random_uniform, 0.0, 1.0)
_register_legacy("distribution_gaussian", ops.random_normal, 0.0, 1.0)
_register_legacy("distribution_lognormal", ops.random_log_normal, 0.0, 1.0)
_register_legacy("distribution_truncated", ops.random_truncated_normal, 0.0, 1.0)
_register_legacy("distribution_binomial", ops.random_binomial, 1.0, 0.5)


@kernel("distribution_binomial_ex")
def binomial_each(
    x: Variable | None = None, *, shape: Is = (), trials: T, probability: T = 0.5, dtype: D = None
) -> Any:
    """A float input holds a probability for each element."""
    chance = x if x is not None and dtypes.is_float(x.dtype) else probability
    return ops.random_binomial(trials=trials, probability=chance, seed=_stream(x), **_target(x, shape, dtype))


@kernel("distribution_bernoulli")
def bernoulli_each(x: Variable | None = None, *, shape: Is = (), probability: T = 0.5, dtype: D = None) -> Any:
    """A float input holds a probability for each element."""
    chance = x if x is not None and dtypes.is_float(x.dtype) else probability
    return ops.random_bernoulli(probability=chance, seed=_stream(x), **_target(x, shape, dtype))
