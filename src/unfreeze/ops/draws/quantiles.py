"""Inverse distribution functions, which turn uniform draws into those of other distributions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core.op import no_gradient, primitive
from unfreeze.core.schema import Float, Mask, Tensor
from unfreeze.ops._rules import broadcast, same
from unfreeze.ops.elementwise.special import differences
from unfreeze.ops.elementwise.transcendental import exp


def _require(valid: Tensor, values: Tensor, expected: str) -> None:
    if not valid.all():
        values, valid = np.broadcast_arrays(values, valid)
        raise OpError(f"expected {expected}, got {values[~valid].flat[0]}")


@primitive(same, lambda g, out, x, valid, expected: g)
def check_parameter(x: Tensor, valid: Mask, expected: str) -> Tensor:
    """`x` as it is, or an error that says what was `expected` unless `valid` holds everywhere."""
    _require(valid, x, expected)
    return x


@primitive(same, lambda g, out, level: g * math.sqrt(2 * math.pi) * exp(out * out / 2))
def normal_quantile(level: Float) -> Tensor:
    """The value that a standard normal draw stays below with probability `level`."""
    import scipy.special

    return scipy.special.ndtri(level)


def _log_gamma_quantile(concentration: Tensor, level: Tensor) -> Tensor:
    import scipy.special

    near_zero = (np.log(level) + scipy.special.gammaln(concentration + 1)) / concentration
    return np.where(near_zero < -40, near_zero, np.log(scipy.special.gammaincinv(concentration, level)))


def _log_gamma_quantile_gradient(g: Tensor, out: Tensor, concentration: Tensor, level: Tensor, order: int) -> Any:
    return g * log_gamma_quantile(concentration, level, order + 1)


@primitive(broadcast, _log_gamma_quantile_gradient, broadcasts=True)
def log_gamma_quantile(concentration: Float, level: Float, order: int = 0) -> Tensor:
    """The logarithm of a gamma distribution's quantile, or its derivative of this `order` by the concentration.

    `level` is a draw, and counts as a constant.
    """
    _require(concentration > 0, concentration, "a positive concentration")
    at, level = concentration.astype(np.float64), level.astype(np.float64)
    return differences(lambda moved: _log_gamma_quantile(moved, level), at, at / 256, order)


@primitive(broadcast, no_gradient)
def poisson_quantile(rate: Float, level: Float) -> Tensor:
    """The least count whose cumulative Poisson probability reaches `level`."""
    import scipy.stats

    _require((rate >= 0) & (rate <= 1e10), rate, "a rate from 0 to 1e10")
    return scipy.stats.poisson.ppf(level, rate)


@primitive(broadcast, no_gradient)
def binomial_quantile(trials: Float, probability: Float, level: Float) -> Tensor:
    """The least count whose cumulative binomial probability reaches `level`."""
    import scipy.stats

    _require((trials >= 0) & (trials % 1 == 0), trials, "a whole number of trials that is not negative")
    _require((probability >= 0) & (probability <= 1), probability, "a probability from 0 to 1")
    return scipy.stats.binom.ppf(level, trials, probability)
