"""Ops that exporters spell out have the gradients of the ops themselves, and loops over rows cost no more than rows."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal
from unfreeze import ops


def gradient(function, x, cotangent, engine):
    graph = uf.Graph()
    variable = graph.placeholder("x", x.dtype, x.shape)
    return graph.gradients({"x": x}, function(variable), "x", [cotangent], engine=engine)["x"]


def safe_softmax(x):
    weights = ops.softmax(x + np.where(VISIBLE, 0, -np.inf).astype(np.float32))
    return ops.where(ops.isnan(weights), 0, weights)


VISIBLE = np.tril(np.ones((3, 3), bool)) & [False, True, True]
ROWS = np.float32([[0, 0, 0], [3, 4, 12], [2, 2, 2]])
WIDE = np.float32([[-200, 0.5, 200], [100, -100, 1]])
SPELLED = {
    "norm": (lambda x: ops.sqrt(ops.sum(x * x, 1)), lambda x: ops.norm(x, 1), ROWS),
    "p-norm": (lambda x: ops.sum(abs(x) ** 3, 1) ** (1 / 3), lambda x: ops.norm(x, 1, ord=3), ROWS),
    "std": (
        lambda x: ops.sqrt(ops.mean((x - ops.mean(x, 1, True)) ** 2, 1) * 3 / 2),
        lambda x: ops.std(x, 1, ddof=1),
        ROWS,
    ),
    "magnitude": (lambda x: ops.sqrt(x[:, 0] ** 2 + x[:, 1] ** 2), lambda x: ops.hypot(x[:, 0], x[:, 1]), ROWS),
    "atan2": (lambda x: ops.atan(x[:, 1] / (x[:, 0] - 3)), lambda x: ops.atan2(x[:, 1], x[:, 0] - 3), ROWS),
    "xlogx": (lambda x: ops.where(x > 0, x * ops.log(x), 0), lambda x: ops.xlogy(x, x), ROWS),
    "sigmoid": (lambda x: 1 / (1 + ops.exp(-x)), ops.sigmoid, WIDE),
    "log_sigmoid": (lambda x: ops.log(ops.sigmoid(x)), ops.log_sigmoid, WIDE),
    "log_softmax": (lambda x: ops.log(ops.softmax(x)), ops.log_softmax, WIDE),
    "elu": (lambda x: ops.where(x > 0, x, ops.exp(x) - 1), ops.elu, WIDE),
    "softplus": (lambda x: ops.where(x > 20, x, ops.log(1 + ops.exp(x))), ops.softplus, WIDE),
    "mish": (lambda x: x * ops.tanh(ops.log(1 + ops.exp(x))), ops.mish, WIDE),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SPELLED)
def test_a_spelled_out_op_has_the_gradient_of_the_op(name, engine):
    spelled, whole, x = SPELLED[name]
    cotangent = normal(*whole(x).shape)
    want = gradient(whole, x, cotangent, "reference")
    assert np.isfinite(want).all()
    assert_matches(gradient(spelled, x, cotangent, engine), want)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_padded_query_gets_no_gradient_and_spoils_no_other(engine):
    x, cotangent = normal(2, 3, 3), normal(2, 3, 3, seed=1)
    weights = np.exp(x) * VISIBLE
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    want = weights * (cotangent - (cotangent * weights).sum(-1, keepdims=True))
    assert_matches(gradient(safe_softmax, x, cotangent, engine), want)


def test_a_nan_that_nothing_hides_stays():
    got = gradient(lambda x: ops.where(x < 1, ops.sqrt(x), 0), np.float32([-1, 4]), np.float32([1, 1]), "reference")
    assert np.isnan(got[0])
    assert got[1] == 0


def test_a_cotangent_of_zero_still_has_a_derivative():
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", (2,))
    y = ops.where(x > 0, ops.log(x), 0)
    second = uf.grad(uf.grad(ops.sum(y * y), x), x)
    assert graph.run({x: [1.0, -1.0]})[second].tolist() == [2, 0]


def by_while(x, order):
    def step(i, total):
        return i + 1, ops.tanh(total + x[order[i]] * ops.take(x, [0, 0], 1)[i, 1])

    return ops.while_loop(lambda i, _: i < ops.size(order), step, (np.int64(0), np.zeros(3)))[1]


def by_scan(x, order):
    def step(total, pair):
        return ops.tanh(total + x[pair[0]] * ops.take(x, [0, 0], 1)[pair[1], 1]), ()

    return ops.scan(step, np.zeros(3), (order, ops.iota(ops.size(order))))[0]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("order", [[3, 0, 3, -1], []])
@pytest.mark.parametrize("loop", [by_while, by_scan])
def test_rows_that_a_loop_takes_are_added_up_once_after_it(loop, order, engine, tmp_path):
    graph, unrolled = uf.Graph(), uf.Graph()
    x, twin = (item.placeholder("x", "float64", ("n", 3)) for item in (graph, unrolled))
    total = 0 * twin[0]
    for i, row in enumerate(order):
        total = ops.tanh(total + twin[row] * twin[i, 0])
    weights, feeds = normal(3, dtype=np.float64), {"x": normal(5, 3, dtype=np.float64)}
    for result, source in ((loop(x, graph.placeholder("order", "int64", ("m",))), x), (total, twin)):
        first = uf.grad(ops.sum(result * weights), source).rename("first")
        uf.grad(ops.sum(first * first), source).rename("second")
    assert "scatter_add" in {node.op for node in graph.nodes}
    graph.save(tmp_path / "loop.ufz")
    got = uf.load(tmp_path / "loop.ufz").run(feeds | {"order": np.int64(order)}, ["first", "second"], engine)
    for name, want in unrolled.run(feeds, ["first", "second"]).items():
        assert_matches(got[name], want)
