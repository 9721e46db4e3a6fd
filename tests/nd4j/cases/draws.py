import numpy as np
from scipy import stats

from tests.nd4j.cases import case
from tests.ops.samples import f32

SHAPE = np.array([50, 80])
ones = np.ones(SHAPE, np.float32)


def like(distribution, shape=(50, 80), dtype=np.float32):
    """Most of these ops take no seed, so the bound is one that chance passes less than once in 10**10 runs."""

    def check(results):
        (draws,) = results
        assert (draws.shape, draws.dtype) == (shape, dtype)
        points = distribution.ppf(np.linspace(0.02, 0.98, 25))
        observed = (draws.reshape(-1, 1) <= points).mean(0)
        assert np.abs(observed - distribution.cdf(points)).max() < 0.055

    return check


def either(low, high, chance_of_high):
    def check(results):
        assert np.isin(results[0], [low, high]).all()
        like(stats.bernoulli(chance_of_high))([f32(results[0] == high)])

    return check


def reordered(results):
    assert sorted(results[0]) == list(range(50)) != list(results[0])


def window(results):
    assert list(results[0] - results[0][0]) == [0, 1, 2]


case("randomuniform", [SHAPE], like(stats.uniform(2, 3)), t_args=[2.0, 5.0])
case("randomuniform", [SHAPE, np.array(2), np.array(5)], like(stats.randint(2, 5), dtype=np.int32), i_args=[9])
case("random_normal", [SHAPE], like(stats.norm(1, 2)), t_args=[1.0, 2.0])
case("random_bernoulli", [SHAPE], either(0, 1, 0.2), t_args=[0.2])
case("random_exponential", [SHAPE], like(stats.expon(scale=0.25)), t_args=[4.0])
case("random_gamma", [SHAPE[:1], 3 * ones[0], f32(2)], like(stats.gamma(3, scale=0.5)), i_args=[5])
case("random_poisson", [SHAPE[:1], 3 * ones[0]], like(stats.poisson(3)), i_args=[5])
logits = np.log(f32([[0.8] * 80, [0.2] * 80]))
case("random_multinomial", [logits, np.array(50)], like(stats.bernoulli(0.2), dtype=np.int64), i_args=[0])
case("random_shuffle", [f32(range(50))], reordered)
case("random_crop", [f32(range(50)), np.array([3])], window, i_args=[5])
case("dropout", [ones], either(0, 1.25, 0.8), i_args=[5], t_args=[0.8])
case("dropout", [ones], either(0, 1, 0.8), t_args=[0.8], legacy=True)
case("dropout_inverted", [ones], either(0, 1.25, 0.8), t_args=[0.8])
case("dropout_bp", [ones, 2 * ones], either(0, 2.5, 0.8), i_args=[5], t_args=[0.8])
case("alpha_dropout", [ones], either(-5, 3, 0.8), t_args=[0.8, 2.0, 1.0, -3.0])
case("alpha_dropout_bp", [ones, 3 * ones], either(0, 6, 0.8), i_args=[5], t_args=[0.8, 2.0, 1.0, -3.0])
case("probablistic_merge", [ones, 2 * ones], either(1, 2, 0.2), t_args=[0.2])
case("choice", [f32([3, 7]), f32([0.8, 0.2])], either(3, 7, 0.2), i_args=[50, 80])
case("distribution_uniform", [], like(stats.uniform(2, 3)), i_args=[50, 80], t_args=[2.0, 5.0])
case("distribution_gaussian", [SHAPE], like(stats.norm(1, 2)), t_args=[1.0, 2.0])
case("distribution_lognormal", [SHAPE], like(stats.lognorm(2, scale=np.e)), t_args=[1.0, 2.0])
case("distribution_truncated", [ones], like(stats.truncnorm(-2, 2, 1, 2)), t_args=[1.0, 2.0])
case("distribution_binomial", [SHAPE], like(stats.binom(5, 0.3)), t_args=[5.0, 0.3])
case("distribution_binomial_ex", [0.3 * ones], like(stats.binom(5, 0.3)), t_args=[5.0, 0.0])
case("distribution_bernoulli", [SHAPE], either(0, 1, 0.2), t_args=[0.2])
