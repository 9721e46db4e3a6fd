import numpy as np

from tests.ops.samples import bools, f32, floats, integers, sample
from unfreeze import ops

for op, judge in [(ops.sum, np.sum), (ops.mean, np.mean), (ops.max, np.max), (ops.min, np.min)]:
    sample(op, judge, floats(3, 21), axis=-1)
    sample(op, judge, floats(3, 2, 37), axis=0, keepdims=True)
    sample(op, judge, floats(3, 4, 5), axis=(0, 2))
    sample(op, judge, floats(4, 5))
    sample(op, judge, floats())
    sample(op, judge, f32([[1, np.nan, 3], [np.inf, 0, -1]]), axis=1, smooth=False)
sample(ops.sum, np.zeros(3, "f4"), floats(3, 0), axis=1)
sample(ops.sum, lambda x, axis: x.sum(axis, np.int8), integers(2, 40, low=50, high=99, dtype=np.int8), axis=1)
sample(ops.max, f32([-np.inf] * 2), floats(0, 2), axis=0, smooth=False)
sample(ops.min, np.min, integers(3, 20), axis=1)
sample(ops.any, np.any, bools(5, 3), axis=1)
sample(ops.all, np.all, bools(2, 9), axis=0)
sample(ops.argmax, np.argmax, integers(4, 19, low=0, high=3), axis=1)
sample(ops.argmax, np.argmax, f32([[1, np.nan], [9, np.nan]]), keepdims=True)
