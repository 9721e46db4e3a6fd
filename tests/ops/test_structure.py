"""What the samples do not show of the ops that move data: refusals, inferred sizes and unusual dtypes."""

import ml_dtypes
import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES
from unfreeze import ops

REFUSALS = [
    ("sum of the sizes", ops.split, np.ones(4), [1, 2]),
    ("3 divides", ops.split, np.ones(4), 3),
    ("hold k elements", ops.top_k, np.ones(2), 3),
    ("out of range", ops.bincount, [-1]),
    ("out of range", ops.segment_reduce, np.ones(1), [2], 2),
    ("out of range", ops.gather_nd, np.ones((2, 2)), [[0, 2]]),
    ("out of range", ops.take_along_axis, np.ones((2, 2)), [[2], [0]]),
    ("broadcasts", ops.pad, np.ones((2, 2, 2)), [(1, 1), (1, 1)]),
    ("low <= high", ops.histogram, np.ones(3), 2, 1, 3),
    ("once", ops.invert_permutation, [0, 0]),
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=[refusal[1].__name__ for refusal in REFUSALS])
def test_bad_input_is_refused(refusal):
    message, op, *args = refusal
    with pytest.raises(uf.OpError, match=message):
        op(*args)


def test_sizes_stay_symbolic():
    x = uf.Graph().placeholder("x", "float32", ("n", 4))
    assert ops.pad(x, [(1, 0), (-1, 2)]).shape == ("n + 1", 5)
    assert ops.tile(x, (2, 3)).shape == ("2*n", 12)
    assert ops.split(x, [1, -1], 1)[1].shape == ("n", 3)
    assert ops.arange(ops.size(x, 0)).shape == ("n",)
    assert ops.top_k(x, 2)[1].shape == ("n", 2)


@pytest.mark.parametrize("dtype", [bool, ml_dtypes.bfloat16, np.complex64, object])
def test_data_of_any_dtype_moves(dtype):
    data = np.array([["a", "b"], ["", "c"]] if dtype is object else [[1, 2], [0, 3]], dtype)
    graph = uf.Graph()
    x = graph.placeholder("x", dtype, ("n", 2))
    moved = ops.scatter(ops.pad(ops.roll(x, 1, 0), [(0, 0), (1, 0)], "edge"), 0, x[:, 1], 1)
    for engine in ENGINES:
        result = graph.run({"x": data}, [moved], engine=engine)[moved.name]
        assert result.dtype == data.dtype
        assert (result == np.hstack([data[:, 1:], data[::-1]])).all()
