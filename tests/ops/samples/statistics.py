import numpy as np
import scipy.special

from tests.ops.samples import bools, f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops.reductions.cumulative import linear_recurrence

WITH_ZEROS = f32([[2, 0, 3, -1, 0.5], [0, 4, 0, 2, 1], [1.5, -2, 1, 3, 0.5]])

sample(ops.prod, np.prod, WITH_ZEROS, axis=1)
sample(ops.prod, np.prod, floats(2, 3, 2), axis=(2, 0), keepdims=True)
sample(ops.prod, np.prod, floats(2, 0), axis=1)
sample(ops.prod, np.prod, integers(4, low=1, dtype=np.int64))
sample(ops.argmin, np.argmin, f32([[3, 1, 1], [0, np.nan, -1]]), axis=1)
sample(ops.argmin, np.argmin, np.int8([[5, -128], [127, -128]]), keepdims=True)
sample(ops.argmin, np.argmin, np.uint8([3, 255, 0, 0]))


def running(reduce):
    def judge(x, axis, exclusive=False, reverse=False):
        rows = np.moveaxis(x, axis, 0)
        spans = [rows[i + exclusive :] if reverse else rows[: i + 1 - exclusive] for i in range(len(rows))]
        return np.stack([reduce(span, 0, x.dtype) for span in spans], axis)

    return judge


for op, reduce in [(ops.cumsum, np.sum), (ops.cumprod, np.prod)]:
    sample(op, running(reduce), WITH_ZEROS, axis=-1)
    sample(op, running(reduce), WITH_ZEROS, axis=1, exclusive=True, reverse=True)
    sample(op, running(reduce), integers(4, 2), axis=0, reverse=True)
    sample(op, floats(0, 2), floats(0, 2), exclusive=True)
sample(linear_recurrence, f32([0, 1, 5, 23]), f32([9, 3, 4, 9]), f32([1, 2, 3, 9]), axis=0, reverse=False)

sample(ops.logsumexp, scipy.special.logsumexp, floats(3, 9), axis=1)
sample(ops.logsumexp, f32([1e3, -np.inf, np.inf]), f32([[1e3, 0], [-np.inf] * 2, [np.inf, 0]]), axis=1, smooth=False)
sample(ops.var, np.var, floats(3, 4, 2), axis=(0, 2), ddof=1)
sample(ops.std, f32(np.sqrt(13)), f32(range(12)).reshape(3, 4), ddof=1)
sample(ops.std, np.std, floats(3, 9), axis=1, keepdims=True)
sample(ops.std, np.float16(500), np.float16([-500, 500]), smooth=False)
sample(ops.moments, lambda x, axis: (x.mean(axis), x.var(axis)), floats(5, 3), axis=0)
for order in (2, 1, 0, 3, -1, np.inf, -np.inf):
    sample(ops.norm, np.linalg.norm, floats(3, 5), axis=1, ord=order)
sample(ops.norm, f32([5e30, 5e-30, 0]), f32([[3e30, 4e30], [3e-30, 4e-30], [0, 0]]), axis=1, smooth=False)
sample(ops.norm, np.linalg.norm, floats(4) + 1j * floats(4))
sample(ops.clip_by_norm, f32([[1.2, 1.6], [0.3, 0.4], [0, 0]]), f32([[3, 4], [0.3, 0.4], [0, 0]]), f32(2), axis=1)
sample(ops.cosine_similarity, f32([0.6, -0.8]), f32([[3, 4], [-8, 6]]), f32([2, 0]))
sample(ops.entropy, lambda p, axis: scipy.special.entr(p).sum(axis), floats(2, 5, low=0.1, high=1), axis=1)
sample(ops.entropy, f32(np.log(2)), f32([0.5, 0, 0.5]), smooth=False)
sample(ops.count_nonzero, np.count_nonzero, WITH_ZEROS, axis=1)
sample(ops.first_index, np.int64([1, 0, -1]), WITH_ZEROS == 0)
sample(ops.last_index, np.int64([1, 0, 1, -1, -1]), WITH_ZEROS == 0, axis=0)
for op in (ops.first_index, ops.last_index):
    sample(op, np.int64([-1, -1]), bools(2, 0))
