"""What samples cannot say about network ops: extreme inputs, padding and refusals."""

import numpy as np
import pytest
from helpers import ENGINES, normal
from samples.activations import JUDGES, OPTIONS

import unfreeze as uf
from unfreeze import ops
from unfreeze.core.errors import OpError


@pytest.mark.parametrize("name", JUDGES)
def test_activations_hold_at_extremes(name):
    graph, options = uf.Graph(), OPTIONS.get(name, {})
    x = np.array([-1e30, -1e4, -60, 0, 60, 1e4, 1e30], np.float32)
    y = getattr(ops, name)(graph.placeholder("x", "float32", [7]), **options)
    (slope,) = uf.grad([ops.sum(y)], ["x"])
    for engine in ENGINES:
        values, slopes = graph.run({"x": x}, [y, slope], engine=engine).values()
        np.testing.assert_allclose(values, JUDGES[name](x.astype(np.float64), **options), rtol=1e-5, atol=1e-35)
        assert np.isfinite(slopes).all()


def test_nan_in_padding_reaches_no_gradient():
    graph, x = uf.Graph(), normal(3, 2, 4)
    x[2, 0] = np.nan
    weights = graph.placeholder("w", "float32", (4, 8))
    outputs, _, _ = ops.lstm(x, weights, normal(2, 8), lengths=[2, 3])
    (gradient,) = uf.grad([ops.sum(outputs)], ["w"])
    assert np.isfinite(graph.run({"w": normal(4, 8)}, [gradient])[gradient.name]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.mse_loss(normal(3, 1), normal(3)), "ranks of the predictions and targets"),
        (lambda: ops.mse_loss(normal(3), normal(3), normal(3, 1)), "broadcasts to"),
        (lambda: ops.cross_entropy(normal(2, 3), [0, 3], ignore_index=-100), "out of range"),
        (lambda: ops.ctc_loss(normal(1, 4, 3), [[1, 0]]), "out of range"),
        (lambda: ops.rnn(normal(3, 1, 2), normal(2, 2), normal(2, 2), lengths=[4]), "out of range"),
        (lambda: ops.gru(normal(3, 1, 2), normal(2, 8), normal(2, 6)), r"input_weights of shape \(2, 6\)"),
        (lambda: ops.attention(normal(1, 3, 2, 2), normal(1, 2, 2, 2), normal(1, 2, 2, 2)), "query heads left over"),
        (lambda: ops.group_norm(normal(2, 5), groups=2), "channels left over"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(OpError, match=message):
        call()
