import ml_dtypes
import numpy as np

from tests.ops.samples import bools, f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops.indexing.gathering import take_jointly
from unfreeze.ops.shapes.padding import pad_axes, pad_constant
from unfreeze.ops.shapes.ranges import range_length
from unfreeze.ops.shapes.rearranging import repeated_positions, split_by_sizes, split_equally, unstack_parts

words = np.array([["a", "bc", ""], ["d", "e", "fg"]], object)

sample(ops.full, lambda shape, value: np.full(shape, value), (2, 3), floats())
sample(ops.full, np.full((2, 0), 7, np.int8), np.array([2, 0]), np.array(7, np.int8))
sample(ops.zeros, np.zeros((2, 3), "f4"), np.array([2, 3]))
sample(ops.ones, np.ones((2, 3), "f4"), np.array([2, 3]))
sample(range_length, np.int64(3), np.array(7), 0, -3)
sample(ops.arange, np.int32([0, 1, 2]), np.array(3, np.int32))
sample(ops.arange, np.int64([]), np.array(3), 1)
sample(ops.arange, f32([2, 1.5, 1, 0.5]), f32(2), f32(0.2), f32(-0.5))
sample(ops.linspace, np.linspace, floats(2), floats(), 5)
sample(ops.linspace, np.linspace, floats(), floats(), np.array(1))
sample(ops.linspace, np.linspace, floats(), floats(), 4, endpoint=False)
sample(ops.meshgrid, lambda vectors: tuple(np.meshgrid(*vectors)), [floats(2), floats(3), floats(4)])
sample(ops.one_hot, f32([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]), np.int32([2, 0, -1, 3]), 3, axis=0)
sample(ops.sequence_mask, np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]], bool), np.int32([1, 3, 0]))
sample(ops.sequence_mask, f32([[1, 0], [1, 1]]), np.int32([1, 3]), 2, dtype="float32")

sample(pad_constant, f32([9, 9, 1, 2]), f32([1, 2, 3]), [2], [-1], f32(9))
sample(pad_constant, f32([0, 0]), f32([1, 2, 3]), [-4], [3], 0)
sample(pad_constant, f32([0, 0]), f32([1, 2, 3]), [3], [-4], 0)
x = floats(2, 3)
sample(pad_axes, np.pad(x, ((0, 0), (1, 2))), x, np.array([1]), np.array([2]), None, (-1,), "constant")
sample(ops.pad, np.pad(x, ((1, 0), (2, 11)), constant_values=5), x, ((1, 0), (2, 11)), value=5)
sample(ops.pad, np.pad(words, 1, constant_values=""), words, 1)
for mode in ("reflect", "symmetric", "edge", "wrap"):
    sample(ops.pad, np.pad, x, ((0, 1), (7, 4)), mode)
sample(ops.pad, np.pad(x[:, 1:], ((0, 0), (0, 3)), "reflect"), x, np.array([[0, 0], [-1, 3]]), "reflect")

sample(ops.eye, np.eye(2, 4, 1, "f4"), np.array(2), 4, 1)
sample(ops.tri, np.tri(3, k=-1, dtype=bool), np.array(3), offset=-1, dtype="bool")
sample(ops.tril, np.tril, floats(2, 3, 4), np.array(1))
sample(ops.triu, np.triu, floats(2, 4, 3), -1)
sample(ops.band_part, lambda x, below, above: np.triu(np.tril(x, 2), -1), floats(2, 4, 5), 1, 2)
sample(ops.band_part, lambda x, below, above: np.tril(x), floats(3, 3), -1, 0)
sample(ops.diagonal, np.diagonal, floats(4, 2, 3), -2, 0, 2)
sample(ops.diagonal, np.diagonal, floats(2, 3), 4)
sample(ops.diag_embed, lambda x, offset: np.stack([np.diag(row, offset) for row in x]), floats(2, 3), -1)
sample(ops.set_diagonal, f32([[1, 7, 3], [4, 5, 8]]), f32([[1, 2, 3], [4, 5, 6]]), f32([7, 8]), 1)
sample(ops.set_diagonal, f32([[1, 2, 3], [7, 5, 6]]), f32([[1, 2, 3], [4, 5, 6]]), f32(7), -1)

sample(ops.swapaxes, np.swapaxes, floats(2, 3, 4), 0, -1)
sample(ops.flip, np.flip, floats(2, 3, 4), (0, -1))
sample(ops.flip, np.flip, floats(2, 0))
sample(ops.flip, np.flip, words)
sample(ops.reverse_sequence, f32([[2, 1, 3], [6, 5, 4]]), f32([[1, 2, 3], [4, 5, 6]]), np.int32([2, 3]))
sample(ops.roll, np.roll, floats(3, 4), (-1, 6), (0, 1))
sample(ops.roll, np.roll, floats(2, 3), np.array([2]))
sample(ops.tile, np.tile, floats(2, 3), (2, 1, 3))
sample(ops.tile, np.tile, floats(2, 3).astype(ml_dtypes.bfloat16), np.array([2]), smooth=False)
sample(repeated_positions, np.int64([0, 0, 2]), np.int32([2, 0, 1]))
sample(ops.repeat, np.repeat, floats(2, 3), 2, 0)
sample(ops.repeat, np.repeat, floats(2, 3), np.int32([2, 0, 3]), -1)
sample(ops.repeat, np.repeat, bools(2, 2), 3)
x = floats(2, 6)
sample(split_equally, tuple(np.split(x, 3, -1)), x, 3, -1)
sample(split_by_sizes, tuple(np.split(x, [1, 1], 1)), x, np.array([1, 0, 5]), 3, 1)
sample(ops.split, tuple(np.split(x, [1, 4], 1)), x, (1, -1, 2), -1)
sample(unstack_parts, tuple(x), x, 2, 0)

sample(ops.take_along_axis, np.take_along_axis, floats(2, 4, 3), integers(2, 5, 1, low=-4, high=4), 1)
sample(ops.take_along_axis, np.take_along_axis, words, integers(2, 2, low=0, high=3), -1)
x, indices = floats(2, 3, 4, 2), integers(2, 5, low=-4, high=4)
sample(ops.gather, np.stack([item[:, picks] for item, picks in zip(x, indices, strict=True)]), x, indices, 2, 1)
indices = integers(2, 5, 2, low=-2, high=2)
sample(ops.gather_nd, x[indices[..., 0], indices[..., 1]], x, indices)
sample(ops.gather_nd, x[[[0], [1]], indices[..., 0], indices[..., 1]], x, indices, 1)
sample(ops.gather_nd, np.stack([x[0, 0]] * 3), x[0, 0], integers(3, 0))
rows, columns = np.array([[0], [-1]]), np.array([1, 1, 0])
sample(take_jointly, x[:, rows, columns], x, [rows, columns], (1, 2), True)
sample(take_jointly, x[:, rows, :, columns], x, [rows, columns], (1, -1), False)
