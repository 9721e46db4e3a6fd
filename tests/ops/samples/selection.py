import numpy as np

from tests.ops.samples import bools, f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops.indexing.scattering import combine_rows
from unfreeze.ops.indexing.selecting import equal_rows, range_width, true_places

UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum, "set": lambda old, new: new}
i64 = np.int64


def scattered(x, indices, updates, axis, mode):
    result = x.copy()
    for number, index in enumerate(indices):
        result[:, index] = UFUNCS[mode](result[:, index], updates[:, number])
    return result


for mode in UFUNCS:
    sample(ops.scatter, scattered, floats(2, 4), np.int32([3, 0, -1]), floats(2, 3), 1, mode)
sample(combine_rows, f32([0, 0, 4]), f32([2, 3, 4]), i64([0, 0, 1, 1]), f32([0, 5, 0, 0]), "multiply")
sample(
    ops.scatter, np.array(["a", "z"], object), np.array(["a", "b"], object), i64([1, 1]), np.array(["y", "z"], object)
)
sample(ops.scatter_along_axis, f32([[7, 2, 6], [4, 5, 6]]), f32([[1, 2, 3], [4, 5, 6]]), i64([[-1, 0]]), f32([[6, 7]]))
sample(ops.scatter_nd, f32([[1, 2], [15, 4]]), f32([[1, 2], [3, 4]]), i64([[1, 0], [-1, 0]]), f32([5, 7]), "add")
x, ids = floats(5, 2), np.int32([2, 0, -1, 2, 2])
JUDGES = {"sum": np.sum, "mean": np.mean, "prod": np.prod, "max": np.max, "min": np.min}
for mode, judge in (JUDGES | {"sqrt_n": lambda rows, axis: rows.sum(axis) / 3**0.5}).items():
    sample(ops.segment_reduce, f32([x[1], [9, 9], judge(x[ids == 2], 0)]), x, ids, 3, 9, mode)
sample(ops.segment_reduce, np.int8([0, 110]), np.int8([100, 121]), i64([1, 1]), mode="mean")
sample(ops.dynamic_stitch, f32([2, 0, 3]), [i64([2, 0]), np.array(2)], [f32([1, 2]), f32(3)])

sample(ops.argsort, i64([2, 0, 3, 1]), f32([3, 1, np.nan, 3]), descending=True)
sample(ops.sort, np.sort, floats(4, 3), 0)
sample(ops.top_k, (np.uint8([[5, 5], [9, 2]]), i64([[0, 2], [1, 2]])), np.uint8([[5, 0, 5], [1, 9, 2]]), 2)
sample(ops.top_k, (f32([1, 2]), i64([1, 2])), f32([3, 1, 2]), np.array(2), largest=False)
sample(ops.nth_element, lambda x, n: np.sort(x)[:, 1], floats(2, 4), 1)
sample(ops.in_top_k, np.array([True, False, False]), f32([[1, 1, 2], [1, 2, 3], [1, 2, 3]]), i64([0, 0, 3]), 2)
for method in ("linear", "nearest"):
    x = floats(2, 3, 4)
    sample(ops.percentile, f32(np.percentile(x, 40, (0, 2), method=method)), x, 40, (0, 2), method=method)
rows, values = np.sort(integers(2, 6, low=0, high=4)), integers(2, 9, low=-1, high=5)
for side in ("left", "right"):
    sample(ops.searchsorted, np.stack([np.searchsorted(rows[n], values[n], side) for n in (0, 1)]), rows, values, side)
sample(ops.invert_permutation, np.int32([1, 2, 0]), np.int32([2, 0, 1]))

sample(true_places, np.argwhere, np.array(True))
sample(ops.argwhere, np.argwhere, integers(3, 4, low=0, high=2))
sample(ops.compress, np.compress, np.array([True, False, True]), floats(2, 4), 1)
sample(ops.boolean_mask, lambda x, mask, axis: x[:, mask], floats(2, 3, 4), bools(3, 4), 1)
sample(ops.dynamic_partition, (f32([2]), f32([]), f32([1, 3])), f32([1, 2, 3]), i64([2, 0, 2]), 3)
sample(equal_rows, (i64([0, 1]), i64([0, 1, 0]), i64([2, 1])), np.array(["b", "a", "b"], object), False)
x = integers(2, 7, low=0, high=2)
sample(ops.unique, np.unique(x, True, True, True, 1), x, 1)
sample(ops.setdiff, (f32([3, 1.5]), i64([0, 2])), f32([3, 2, 1.5]), f32([2, 7]), smooth=False)
sample(ops.index_of, i64([[2, -1], [1, -1]]), f32([[3, 9], [np.nan, -4]]), f32([3, np.nan, 3, 0]), smooth=False)
sample(ops.index_of, i64([1, -1]), np.array(["b", "c"], object), np.array(["a", "b"], object))
sample(ops.index_of, i64(-1), i64(3), i64([]))
sample(ops.bincount, np.bincount, integers(9, low=0, high=5))
sample(ops.bincount, f32([0, 4]), i64([1, 5, 1]), f32([1, 2, 3]), 2)
sample(range_width, f32(2), f32(1), f32(3), smooth=False)
sample(ops.histogram, i64([2, 1, 2]), f32([-1, 0, 1, 3, 9, np.nan]), 0, 3, 3)
sample(ops.confusion_matrix, i64([[0, 0, 1], [0, 2, 0], [0, 0, 0]]), i64([1, 0, 1]), i64([1, 2, 1]))

x = floats(2, 3, 4, 2)
cut = x.reshape(2, 3, 2, 2, 1, 2)
for mode, order in [("DCR", (0, 3, 5, 1, 2, 4)), ("CRD", (0, 1, 3, 5, 2, 4))]:
    deep = cut.transpose(order).reshape(2, 12, 2, 1)
    sample(ops.space_to_depth, deep, x, 2, mode)
    sample(ops.depth_to_space, x, deep, 2, mode)
batches = np.concatenate([x[:, row::3, column::2] for row in range(3) for column in range(2)])
sample(ops.space_to_batch, batches, x, (3, 2))
sample(ops.batch_to_space, x, batches, (3, 2))
