"""The kernels that take shortcuts to the best elements and boxes, against the plain way."""

import numpy as np
import pytest

from unfreeze import ops


def ranked(row, largest):
    """NaN is the largest, and the earlier wins a tie."""
    keys = [(x != x, 0 if x != x else x) for x in row.tolist()]
    return sorted(range(len(row)), key=keys.__getitem__, reverse=largest)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("length", "k"), [(3000, 1), (3000, 7), (100, 6), (100, 50), (9, 9), (9, 0)])
def test_top_k_with_ties_zeros_and_nans(length, k, largest, dtype):
    random = np.random.default_rng(length + k)
    x = np.round(random.standard_normal((4, length)) * [[1000], [2], [0.1], [5]])
    if np.dtype(dtype).kind == "f":
        x[1, random.integers(length, size=6)] = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0
        x[3, 2:] = np.nan
    x = (np.abs(x) % 256 if dtype == "uint8" else x).astype(dtype)
    want = np.array([ranked(row, largest) for row in x])
    values, places = ops.top_k(x.T, k, 0, largest)
    np.testing.assert_array_equal(places.T, want[:, :k])
    np.testing.assert_array_equal(values.T, np.take_along_axis(x, want[:, :k], 1))
    np.testing.assert_array_equal(ops.argsort(x, 1, largest), want)


def overlap(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@pytest.mark.parametrize("limit", [5, 150, 700])
def test_suppression_over_several_blocks_of_boxes(limit):
    random = np.random.default_rng(limit)
    corners = random.integers(100, size=(700, 2))
    boxes = np.hstack([corners, corners + random.integers(5, 25, (700, 2))]).astype(float)
    scores, want = np.round(random.random(700), 2), []
    for index in ranked(scores, True):
        if scores[index] > 0.1 and all(overlap(boxes[index], boxes[other]) <= 0.3 for other in want):
            want.append(index)
    chosen, kept = ops.non_max_suppression(boxes, scores, limit, 0.3, 0.1)
    assert 150 < len(want) < 500
    assert chosen.tolist() == want[:limit]
    np.testing.assert_array_equal(kept, scores[want[:limit]])
