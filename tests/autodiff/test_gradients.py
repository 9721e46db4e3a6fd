"""What autodiff promises beyond each op's own rule."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal
from unfreeze import ops

engines = pytest.mark.parametrize("engine", ENGINES)


@engines
def test_one_graph_serves_every_broadcast_pattern(engine):
    graph = uf.Graph()
    a, b = (graph.placeholder(name, "float32", (None, None)) for name in "ab")
    gradients = uf.grad(a * b, [a, b], [graph.placeholder("g", "float32", (None, None))])
    for left, right in [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((3, 4), (1, 1)), ((1, 1), (1, 1)), ((0, 4), (1, 4))]:
        feeds = {
            "a": normal(*left),
            "b": normal(*right, seed=1),
            "g": normal(*np.broadcast_shapes(left, right), seed=2),
        }
        results = graph.run(feeds, gradients, engine).values()
        for got, own, other in zip(results, "ab", "ba", strict=True):
            axes = tuple(axis for axis, size in enumerate(feeds[own].shape) if size == 1)
            assert_matches(got, (feeds["g"] * feeds[other]).sum(axes, keepdims=True))


@engines
def test_any_float_variable_has_a_gradient(engine):
    graph, x, g = uf.Graph(), normal(2, 3), normal(2, 3, seed=1)
    inner = (graph.placeholder("x", "float32", ("n", 3)) * graph.constant("c", normal(3))).rename("inner")
    y = inner * inner
    graph.parameter("unused", normal(2))
    graph.placeholder("unfed", "float32", (4,))
    before = graph.variables
    got = graph.gradients({"x": x}, y, ["inner", "c", "unused", "unfed"], [g], engine)
    assert_matches(got["inner"], 2 * x * normal(3) * g)
    assert_matches(got["c"], (2 * x * x * normal(3) * g).sum(0))
    assert_matches(got["unused"], np.zeros(2, np.float32))
    assert_matches(got["unfed"], np.zeros(4, np.float32))
    assert graph.variables == before


@engines
def test_outputs_are_summed_and_a_feed_cuts_the_gradient(engine):
    graph, x = uf.Graph(), normal(3)
    inner = (2 * graph.placeholder("x", "float32", None)).rename("inner")
    outputs = [inner * 3, inner + graph["x"]]
    assert_matches(graph.gradients({"x": x}, outputs, "x", engine=engine)["x"], np.full(3, 9, np.float32))
    assert_matches(graph.gradients({"x": x, "inner": x}, outputs, "x", engine=engine)["x"], np.ones(3, np.float32))


@engines
@pytest.mark.parametrize(
    ("function", "want"),
    [
        (ops.relu, [0, 1, 1]),
        (ops.abs, [0, 1, 1]),
        (ops.max, [0, 0.5, 0.5]),
        (lambda x: ops.maximum(x, 2), [0, 0.5, 0.5]),
        (lambda x: ops.max_pool(x[None, None], 3), [0, 1, 0]),
        (lambda x: x**0 + x**2, [0, 4, 4]),
        (lambda x: ops.stop_gradient(x) * x, [0, 2, 2]),
    ],
)
def test_kinks_and_ties(function, want, engine):
    graph = uf.Graph()
    y = function(graph.placeholder("x", "float32", (3,)))
    assert_matches(graph.gradients({"x": [0, 2, 2]}, y, "x", engine=engine)["x"], np.float32(want))


@engines
def test_bad_requests_are_named(engine):
    graph = uf.Graph()
    y = (graph.placeholder("x", "float32", ("n", 3)) * 2).rename("y")
    feeds = {"x": normal(2, 3)}
    with pytest.raises(uf.OpError, match=r"(?s)expected shape \(2, 3\), got \(1, 3\).*cotangent of y"):
        graph.gradients(feeds, y, "x", [normal(1, 3)], engine)
    with pytest.raises(uf.GradientError, match="one cotangent for each"):
        graph.gradients(feeds, y, "x", [normal(2, 3)] * 2, engine)
    with pytest.raises(uf.GradientError, match="float variables in wrt"):
        graph.gradients(feeds, y, graph.placeholder("i", "int32", ()), engine=engine)


@engines
def test_a_long_chain_needs_no_recursion(engine):
    graph = uf.Graph()
    y = x = graph.placeholder("x", "float64", (None,))
    for _ in range(1200):
        y = y * 1.001 + 1
    assert_matches(graph.gradients({x: np.ones(3)}, y, x, engine=engine)["x"], np.full(3, 1.001**1200))
