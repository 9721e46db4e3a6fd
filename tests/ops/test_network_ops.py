"""What samples cannot say about network ops: extreme inputs, padding and refusals."""

import numpy as np
import pytest

import unfreeze as uf
from tests.ops.samples.activations import JUDGES, OPTIONS
from tests.support.helpers import ENGINES, normal
from unfreeze import ops
from unfreeze._util.errors import OpError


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


BRIGHT, WIDE = 2000 + 100 * normal(1, 2, 8, 8), np.zeros((1, 70000))
PAST_FLOAT16 = {
    "avg_pool": (lambda x: ops.avg_pool(x, 8), BRIGHT),
    "avg_pool with padding": (lambda x: ops.avg_pool(x, 7, padding=1, count_padding=True), BRIGHT),
    "avg_pool of many": (lambda x: ops.avg_pool(x, 70000), WIDE[None] + 0.5),
    "roi_align": (lambda x: ops.roi_align(x, [[0.0, 0, 7, 7]], [0], [1, 1]), BRIGHT),
    "batch_norm": (lambda x: ops.batch_norm(x, [1, 1], [0, 0], [0, 0], [0, 0], epsilon=1e-8), BRIGHT / 1e4),
    "softmax": (ops.softmax, WIDE),
    "gradient of log_softmax": (lambda x: uf.grad(ops.log_softmax(x), x) + 1, WIDE),
    "gradient of max": (lambda x: uf.grad(ops.max(x), x), WIDE),
    "mse_loss": (lambda x: ops.mse_loss(x, ops.zeros_like(x)), np.array([300.0, 1, 2])),
    "huber_loss": (lambda x: ops.huber_loss(x, ops.zeros_like(x), delta=500), np.array([400.0, 1, 2])),
    "poisson_loss": (lambda x: ops.poisson_loss(x, ops.zeros_like(x)), np.array([11.5, 1, 2])),
    "soft_cross_entropy": (lambda x: ops.soft_cross_entropy(x, ops.zeros_like(x), label_smoothing=1), WIDE),
    "l2_penalty": (ops.l2_penalty, np.full(10, 100.0)),
}


@pytest.mark.parametrize("name", PAST_FLOAT16)
def test_float16_results_that_fit_are_right_even_if_their_sums_do_not(name):
    (function, x), found = PAST_FLOAT16[name], {}
    for dtype in ("float16", "float64"):
        graph = uf.Graph()
        function(graph.placeholder("x", dtype, x.shape)).rename("y")
        found[dtype] = graph.run({"x": x.astype("float16")}, "y", "reference")["y"]
    assert found["float16"].dtype == "float16"
    np.testing.assert_allclose(found["float16"], found["float64"], rtol=5e-3)
