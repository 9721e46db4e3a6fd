"""Random ops: their distributions at fixed seeds, and how streams behave in a graph."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches
from unfreeze import ops

N = 20_000


@pytest.mark.parametrize(
    ("op", "arguments", "distribution"),
    [
        (ops.random_uniform, {"low": -1, "high": 3}, stats.uniform(-1, 4)),
        (ops.random_uniform, {"dtype": "float32"}, stats.uniform()),
        (ops.random_normal, {"mean": 1, "stddev": 2, "dtype": "float32"}, stats.norm(1, 2)),
        (ops.random_truncated_normal, {"mean": 1, "stddev": 2}, stats.truncnorm(-2, 2, 1, 2)),
        (ops.random_truncated_normal, {"lower": 10, "upper": np.inf}, stats.truncnorm(10, np.inf)),
        (ops.random_log_normal, {"stddev": 0.5}, stats.lognorm(0.5)),
        (ops.random_exponential, {"scale": 3}, stats.expon(scale=3)),
        (ops.random_gamma, {"concentration": 0.05, "scale": 2}, stats.gamma(0.05, scale=2)),
    ],
)
def test_continuous_distributions(op, arguments, distribution):
    assert stats.kstest(op(N, seed=1, **arguments), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: ops.random_integers(N, -3, 8, 1), stats.randint(-3, 8)),
        (lambda: ops.random_poisson(N, 4.5, 1), stats.poisson(4.5)),
        (lambda: ops.random_binomial(N, 12, 0.3, 1), stats.binom(12, 0.3)),
        (lambda: ops.random_bernoulli(N, 0.1, 1), stats.bernoulli(0.1)),
        (lambda: ops.random_categorical(stats.binom.logpmf(range(4), 3, 0.3) + 9, N, 1), stats.binom(3, 0.3)),
        (lambda: ops.dropout(np.ones(N), 0.2, seed=1) != 0, stats.bernoulli(0.8)),
    ],
)
def test_discrete_distributions(draw, distribution):
    edges = np.unique(distribution.ppf(np.linspace(0.01, 0.99, 99)))[:-1]
    expected = N * np.diff([0, *distribution.cdf(edges), 1])
    assert stats.chisquare(np.bincount(np.searchsorted(edges, draw())), expected).pvalue > 0.001


def test_every_order_and_every_crop_is_as_likely():
    orders = [tuple(ops.random_shuffle(np.arange(3), seed)) for seed in range(120)]
    assert stats.chisquare([orders.count(order) for order in itertools.permutations(range(3))]).pvalue > 0.001
    starts = [ops.random_crop(np.arange(5), [3], seed)[0] for seed in range(60)]
    assert stats.chisquare(np.bincount(starts, minlength=3)).pvalue > 0.001


def test_neighbouring_seeds_and_positions_are_unrelated():
    streams = np.array([ops.random_uniform(N, seed=seed) for seed in range(-2, 6)])
    assert len(np.unique(streams)) == streams.size
    correlations = np.corrcoef([*streams[:, 1:], *streams[:, :-1]]) - np.eye(16)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(N)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_uniform_never_reaches_its_upper_bound(dtype):
    assert ops.random_uniform(N, 100, 101, 1, dtype).astype(np.float64).max() < 101


def test_alpha_dropout_keeps_mean_and_variance():
    result = ops.alpha_dropout(ops.random_normal(N, seed=1), 0.3, seed=2)
    assert (result.mean(), result.var()) == pytest.approx((0, 1), abs=0.04)


def runs(engine, seed):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ["n"])
    outputs = [ops.dropout(x, seed=seed), ops.dropout(x), ops.random_integers(99, 0, 2**62, ops.random_seed(x))]
    return [list(graph.run({"x": np.ones(99)}, outputs, engine=engine).values()) for _ in range(2)]


@pytest.mark.parametrize("seed", [None, 3])
def test_each_run_draws_afresh_and_both_engines_repeat_the_same_bits(seed):
    (first, second), compiled = (runs(engine, seed) for engine in ENGINES)
    np.testing.assert_equal(compiled, [first, second])
    assert not any(map(np.array_equal, first, second))
    assert not np.array_equal(first[0], first[1])


def test_a_gradient_sees_the_mask_of_its_own_run():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", [99])
    y = ops.dropout(x)
    assert_matches(*graph.run({"x": np.ones(99)}, [y, *uf.grad([y], [x])]).values())


@pytest.mark.parametrize("engine", ENGINES)
def test_each_step_of_a_loop_draws_afresh(engine):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", [3, 99])
    _, rows = ops.scan(lambda seed, row: (seed + 1, ops.dropout(row, seed=seed)), ops.random_seed(x), x)
    draws = [graph.run({"x": np.ones((3, 99))}, [rows], engine=engine)[rows.name] for _ in range(2)]
    assert len(np.unique(np.concatenate(draws), axis=0)) == 6


def test_the_gamma_gradient_is_unbiased():
    graph = uf.Graph()
    a = graph.placeholder("a", "float64", [])
    mean_logarithm = ops.mean(ops.log(ops.random_gamma(4000, a, seed=1)))
    assert graph.gradients({"a": 2.5}, mean_logarithm, ["a"])["a"] == pytest.approx(special.polygamma(1, 2.5), rel=0.03)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.random_integers(2, 3, 3),
        lambda: ops.random_gamma(2, 0.0),
        lambda: ops.random_poisson(2, -1),
        lambda: ops.random_binomial(2, 3, 1.5),
        lambda: ops.random_normal(2, np.zeros(3)),
        lambda: ops.random_uniform(2, dtype="int32"),
        lambda: ops.random_categorical([0.0, np.nan]),
        lambda: ops.random_categorical([-np.inf, -np.inf]),
        lambda: ops.random_crop(np.zeros(2), [3]),
    ],
)
def test_impossible_parameters_are_errors(call):
    with pytest.raises(uf.OpError, match="expected"):
        call()


def test_a_rate_that_is_no_probability_gives_nan():
    assert np.isnan(ops.dropout(np.ones(3), 1.5)).all()
