"""Indexing a variable gives what indexing an array gives."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import assert_matches, normal

X = normal(2, 3, 4)
KEYS = [
    X > 0,
    np.s_[:, X[0] > 0],
    np.s_[..., X[0] > 0, None],
    np.s_[[True, False], 1:, [0, 3]],
    np.s_[[[0], [1]], [2, -1]],
    np.s_[None, 0, ::-1, [1, 2]],
    np.s_[..., [0, 1], None, [1, 2]],
]


@pytest.mark.parametrize("key", KEYS)
def test_masks_and_several_arrays(key):
    graph = uf.Graph()
    result = graph.placeholder("x", "float32", ("batch", 3, 4))[key]
    assert_matches(graph.run({"x": X}, [result])[result.name], X[key])


def test_a_mask_must_have_the_sizes_of_its_axes():
    with pytest.raises(uf.OpError, match="expected shape"):
        uf.Graph().placeholder("x", "float32", (2, 3))[:, [True, False]]
