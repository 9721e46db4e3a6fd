"""The generator is written again here with Python's integers. test_random_ops.py judges the distributions."""

import math

import numpy as np
import scipy.stats

from tests.ops.samples import f32, floats, sample
from unfreeze import ops
from unfreeze.core.registry import OPS

SEED, SHAPE = np.array(-7), (2, 3)


def squares(counter):
    x = y = counter * 0x548C9DECBCE65297 % 2**64
    z = y + 0x548C9DECBCE65297
    for addend in (y, z, y):
        x = (x * x + addend) % 2**64
        x = (x >> 32 | x << 32) % 2**64
    return (x * x + z) % 2**64


def bits(count, shape=SHAPE, lane=0):
    upper, lower = (squares(squares(int(SEED)) + 2 * lane + half) for half in (0, 1))
    words = [squares(upper + i) >> 32 << 32 | squares(lower + i) >> 32 for i in range(math.prod(shape))]
    return np.array([word >> 64 - count for word in words], np.uint64).reshape(shape)


level = (bits(52) + 0.5) / 2**52
unit = f32(bits(24) / 2**24)
normal = np.sqrt(-2 * np.log(level)) * np.cos(2 * np.pi * bits(53, lane=1) / 2**53)
centre, spread = floats(3, dtype=np.float64), floats(2, 1, low=0.5, high=2, dtype=np.float64)

sample(ops.random_uniform, unit * 3 - 1, SHAPE, f32(-1), f32([2, 2, 2]), SEED)
sample(ops.random_uniform, np.zeros((0, 2)), (0, 2), seed=SEED)
sample(ops.random_integers, (bits(64) % 12).astype(np.int32) - 5, SHAPE, np.array(-5, np.int32), 7, SEED)
sample(ops.random_normal, centre + spread * normal, SHAPE, centre, spread, SEED)
sample(ops.random_normal, f32(normal[0, 0]), (), seed=SEED, dtype="float32")
sample(ops.random_log_normal, np.exp(centre + spread * normal), SHAPE, centre, spread, SEED)
sample(
    ops.random_truncated_normal, scipy.stats.truncnorm.ppf(level, -2, 2, centre, spread), SHAPE, centre, spread, SEED
)
sample(ops.random_exponential, -spread * np.log(level), SHAPE, spread, SEED)
concentration = np.array([0.3, 1, 20])
sample(ops.random_gamma, scipy.stats.gamma.ppf(level, concentration, scale=spread), SHAPE, concentration, spread, SEED)
counts = np.arange(100)[:, None, None]
sample(ops.random_poisson, (scipy.stats.poisson.cdf(counts, [0, 2, 30]) < level).sum(0), SHAPE, f32([0, 2, 30]), SEED)
chances = f32([0, 0.5, 1])
sample(ops.random_binomial, (scipy.stats.binom.cdf(counts, 9, chances) < level).sum(0), SHAPE, 9, chances, SEED)
sample(ops.random_bernoulli, level < chances, SHAPE, chances, SEED)
logits = f32([[0, -np.inf, -np.inf], [-np.inf, -np.inf, 5]])
sample(ops.random_categorical, np.array([[0] * 4, [2] * 4]), logits, 4, SEED)
x = floats(*SHAPE)
sample(ops.random_shuffle, x[:, np.argsort(bits(64, (3,)))], x, SEED, axis=1)
row, column = map(int, bits(63, (2,)) % 2)
sample(ops.random_crop, x[row : row + 1, column : column + 2], x, (1, 2), SEED)
sample(ops.dropout, np.where(unit < 0.4, 0, x / 0.6), x, 0.4, seed=SEED)
sample(ops.dropout, np.where(unit[0] < 0.5, 0, 2 * x), x, f32(0.5), (1, 3), SEED)
sample(ops.dropout, f32([0, 0]), f32([1, np.inf]), 1, seed=SEED, smooth=False)
floor = -1.7580993408473766
scale = (0.6 + floor**2 * 0.4 * 0.6) ** -0.5
sample(ops.alpha_dropout, scale * np.where(unit < 0.4, floor, x) - scale * floor * 0.4, x, 0.4, seed=SEED)

sample(OPS["check_parameter"], x, x, np.array(True), "anything")
sample(OPS["normal_quantile"], np.array([0, 1.959963984540054]), np.array([0.5, 0.975]))
sample(OPS["log_gamma_quantile"], np.log(np.log([2.0])), np.array([1.0]), 0.5)
sample(OPS["poisson_quantile"], np.array([0.0, 1, 2]), 1.0, np.array([0.36, 0.37, 0.74]))
sample(OPS["binomial_quantile"], np.array([0.0, 1, 2]), 2.0, 0.5, np.array([0.2, 0.7, 0.8]))
