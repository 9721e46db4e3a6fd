import numpy as np

from tests.ops.samples import f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops.indexing.indexing import check_indices, unslice
from unfreeze.ops.shapes.creation import barrier, fill_like
from unfreeze.ops.shapes.shapes import check_shape

sample(ops.zeros_like, np.zeros_like, f32([1, np.nan]))
sample(ops.zeros_like, np.zeros_like, floats(2, 3), dtype="int8")
sample(ops.ones_like, np.ones_like, floats(2, 3))
sample(fill_like, lambda x, value: np.full(x.shape, value), integers(2, 3), floats())
sample(barrier, np.copy, floats(2, 3))
sample(ops.shape, np.int64([2, 0, 3]), floats(2, 0, 3))
sample(ops.size, np.int64(24), floats(2, 3, 4))
sample(ops.size, np.int64(8), floats(2, 3, 4), axis=(0, -1))
sample(ops.iota, np.arange(5), np.array(5))

sample(ops.reshape, np.reshape, floats(2, 3, 4), (4, -1))
sample(ops.reshape, np.reshape, floats(2, 0), (0, 5))
sample(ops.reshape, np.reshape, floats(), (1, 1))
sample(ops.reshape, np.reshape, floats(2, 6), np.array([3, -1]))
sample(ops.reshape, lambda x, shape, zero_copies: x.reshape(2, 12), floats(2, 3, 4), (0, -1), zero_copies=True)
sample(ops.expand_dims, np.expand_dims, floats(2, 3), axis=(0, -1))
sample(ops.squeeze, np.squeeze, floats(2, 1, 3), axis=-2)
sample(ops.squeeze, np.squeeze, floats(1, 3, 1))
sample(ops.flatten, lambda x, axis: x.reshape(6, 4), floats(2, 3, 4), axis=-1)
sample(ops.flatten, lambda x, axis: x.reshape(1, 0), floats(2, 0), axis=0)
sample(ops.transpose, np.transpose, floats(2, 11, 4), axes=(2, 0, -2))
sample(ops.transpose, np.transpose, floats(9, 17))
sample(ops.moveaxis, np.moveaxis, floats(2, 3, 4), source=0, destination=-1)
sample(ops.broadcast_to, np.broadcast_to, floats(3, 1), (2, 3, 9))
sample(ops.sum_like, lambda x, like: x.sum((0, 2))[:, None], floats(2, 3, 9), floats(3, 1))
sample(check_shape, lambda x, like: x, floats(2, 3), integers(2, 3))

matrix = floats(7, 12)
sample(ops.slice, matrix[1:-2, 3:], matrix, (1, 3), (-2, 99))
sample(ops.slice, matrix[:, -2::-3], matrix, (-2,), (-(2**63),), axes=(-1,), steps=(-3,))
sample(ops.slice, matrix[5:2], matrix, (5,), (2,))
sample(ops.slice, matrix[2:6:2], matrix, np.array([2]), np.array([6]), steps=(2,))
sample(unslice, f32([0, 2, 0, 1, 0]), f32([1, 2]), floats(5), (3,), (0,), steps=(-2,))
sample(ops.take, np.take, floats(5, 9), np.array([[0, -1], [4, 4], [-5, 2]]), axis=0)
sample(ops.take, np.take, floats(2, 5), integers(11, low=0, high=5, dtype=np.uint8), axis=-1)
sample(ops.take, np.take, floats(4, 3), -2, axis=1)
sample(ops.take, np.take, floats(4, 3), integers(0), axis=0)
sample(check_indices, np.int32([2, 0]), np.int32([2, 0]), floats(3))
sample(ops.scatter_add, f32([[1, 1], [5, 7]]), np.ones((2, 2), "f4"), np.array([1, -1]), f32([[1, 2], [3, 4]]))
sample(ops.scatter_add, f32([[2, 0, 1], [4, 0, 3]]), np.zeros((2, 3), "f4"), np.array([2, 0]), f32([[1, 2], [3, 4]]), 1)
sample(ops.concatenate, np.concatenate, [floats(2, 9), floats(2, 0), floats(2, 3)], axis=-1)
sample(ops.concatenate, np.concatenate, [floats(1 + count % 2, 2) for count in range(19)])
sample(ops.stack, np.stack, [floats(2, 3), floats(2, 3)], axis=1)
