import operator

import numpy as np
import scipy.special

from tests.ops.samples import SPECIAL, bools, f32, floats, integers, sample
from unfreeze import ops

EVERY_PAIR = SPECIAL[:, None], SPECIAL
EDGES = np.array([0, 1, -1, 7, -7, 2, -2, 2**31 - 1, -(2**31)], np.int32)

for op, judge, domain in [
    (ops.negative, np.negative, {}),
    (ops.abs, np.abs, {}),
    (ops.sign, np.sign, {}),
    (ops.floor, np.floor, {}),
    (ops.ceil, np.ceil, {}),
    (ops.square, np.square, {}),
    (ops.reciprocal, np.reciprocal, {"low": 0.5, "high": 3}),
    (ops.sqrt, np.sqrt, {"low": 0.5, "high": 3}),
    (ops.rsqrt, lambda x: 1 / np.sqrt(x), {"low": 0.5, "high": 3}),
    (ops.exp, np.exp, {}),
    (ops.log, np.log, {"low": 0.5, "high": 3}),
    (ops.tanh, np.tanh, {}),
    (ops.erf, scipy.special.erf, {}),
    (ops.sigmoid, scipy.special.expit, {}),
    (ops.relu, lambda x: np.maximum(x, 0), {}),
    (ops.isnan, np.isnan, {}),
    (ops.isfinite, np.isfinite, {}),
    (ops.identity, np.copy, {}),
]:
    sample(op, judge, floats(3, 11, **domain))
    sample(op, judge, SPECIAL, smooth=False)
sample(ops.exp, np.exp, floats())
sample(ops.exp, np.exp, floats(0, 3))
sample(ops.exp, np.exp, floats(5, dtype=np.float16))
sample(ops.erf, scipy.special.erf, floats(9, dtype=np.float64))
sample(ops.abs, np.abs, EDGES)
sample(ops.sign, np.sign, EDGES)
sample(ops.stop_gradient, np.copy, floats(2, 3), smooth=False)
sample(ops.gelu, lambda x: x * scipy.special.ndtr(x), floats(3, 11))

for op, judge in [
    (ops.add, np.add),
    (ops.subtract, np.subtract),
    (ops.multiply, np.multiply),
    (ops.floor_divide, np.floor_divide),
    (ops.mod, np.mod),
    (ops.fmod, np.fmod),
    (ops.maximum, np.maximum),
    (ops.minimum, np.minimum),
    (ops.equal, operator.eq),
    (ops.not_equal, operator.ne),
    (ops.greater, operator.gt),
    (ops.greater_equal, operator.ge),
    (ops.less, operator.lt),
    (ops.less_equal, operator.le),
]:
    sample(op, judge, floats(3, 1, 9), floats(2, 1))
    sample(op, judge, *EVERY_PAIR, smooth=False)
    sample(op, judge, EDGES[:, None], EDGES)
sample(ops.add, np.add, floats(2, 0), floats())
sample(ops.mod, np.mod, integers(9, low=0, high=255, dtype=np.uint8), integers(9, low=0, high=4, dtype=np.uint8))
sample(ops.divide, np.divide, floats(3, 1, 9), floats(2, 1, low=1, high=2))
sample(ops.divide, np.divide, *EVERY_PAIR, smooth=False)
sample(ops.truncate_divide, np.int32([3, -3, -3, 3, 0]), np.int32([7, -7, 7, -7, 7]), np.int32([2, 2, -2, -2, 0]))
sample(ops.power, np.power, floats(3, 9, low=0.5, high=2), floats(9))
sample(ops.power, np.power, *EVERY_PAIR, smooth=False)
sample(ops.power, np.power, floats(3, 9), 2)
sample(ops.power, np.int32([8, 0, -1, 1, 1]), np.int32([2, 2, -1, 1, 0]), np.int32([3, -1, -3, -2, 0]))

sample(ops.logical_and, np.logical_and, bools(3, 1), bools(11))
sample(ops.logical_or, np.logical_or, bools(3, 1), bools(11))
sample(ops.logical_not, np.logical_not, bools(2, 11))
sample(ops.where, np.where, bools(3, 1), floats(3, 10), floats(10))
sample(ops.where, np.where, bools(9), bools(9), bools(9))

sample(ops.cast, lambda x, dtype: x.astype(dtype), floats(2, 9), dtype="float64", smooth=False)
sample(ops.cast, lambda x, dtype: x.astype(dtype), SPECIAL, dtype="bool")
sample(ops.cast, lambda x, dtype: x.astype(dtype), EDGES, dtype="uint8")
sample(ops.cast, lambda x, dtype: x.astype(dtype), EDGES, dtype="float32")
sample(ops.cast, lambda x, dtype: x.astype(dtype), bools(9), dtype="int8")
sample(ops.cast, np.int8([1, -1, 127, -128, 0]), f32([1.9, -1.9, 1e9, -np.inf, np.nan]), dtype="int8")
sample(ops.cast, np.uint64([0, 5, 2**64 - 1]), f32([-3, 5.5, 1e30]), dtype="uint64")
