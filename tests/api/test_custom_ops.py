import pickle

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime
from unfreeze import ops
from unfreeze.core.registry import OPS

X = normal(5, 3)


@uf.op
def my_affine(x, scale, shift=None, *, power=1):
    return (x * scale if shift is None else x * scale + shift) ** power


@uf.op(returns=lambda a, b: a, gradient=lambda g, out, a, b: (g * a / out, g * b / out))
def my_hypot(a, b):
    return np.hypot(a, b)


@pytest.fixture
def graph():
    graph = uf.Graph()
    graph.placeholder("x", "float32", ("batch", 3))
    return graph


@pytest.mark.parametrize("engine", ENGINES)
def test_user_ops_run_and_differentiate(graph, engine):
    w = graph.parameter("w", X[0])
    y = my_hypot(my_affine(graph["x"], 2, power=2), w).rename("y")
    assert (y.shape, y.node.op) == (("batch", 3), "my_hypot")
    want = np.hypot(4 * X**2, X[0])
    assert_matches(pickle.loads(pickle.dumps(graph)).run({"x": X}, "y", engine)["y"], want)
    assert_matches(graph.gradients({"x": X}, y, w, engine=engine)["w"], (X[0] / want).sum(0))
    assert_matches(my_hypot(my_affine(X, 2, power=2), X[0]), want)
    assert graph.explain({"x": X}, y).fallbacks == ("my_hypot node 'y'",)
    assert uf.check_gradients(y, ["x", w], {"x": X}, order=2)


@pytest.mark.parametrize("engine", ENGINES)
def test_rules_may_compute_compare_and_leave_sizes_open(graph, engine):
    @uf.op(returns=lambda x: ((x.dtype, (x.shape[0] * 2, 3)), ("int64", (None,))), outputs=2)
    def two_things(x):
        return np.tile(x, (2, 1)), np.flatnonzero(x > 0)

    @uf.op(returns=lambda x, most: (x.dtype, (min(x.shape[0], most), 3)))
    def first_rows(x, *, most):
        return x[:most]

    results = [*two_things(graph["x"]), first_rows(graph["x"], most=3)]
    assert [item.shape for item in results[:2]] == [("2*batch", 3), (None,)]
    for x in (X, X[:1]):
        expected = [np.tile(x, (2, 1)), np.flatnonzero(x > 0), x[:3]]
        for result, want in zip(results, expected, strict=True):
            assert_matches(graph.run({"x": x}, result, engine)[result.name], want)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kernel", [lambda x: x.astype(np.float64), lambda x: x[:1], lambda x: x[0]])
def test_a_kernel_is_held_to_its_rule(graph, engine, kernel):
    y = uf.op(kernel, returns=lambda x: x)(graph["x"]) + 1
    with pytest.raises(uf.OpError, match="as its rule declares"):
        graph.run({"x": X}, y, engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_name_can_be_defined_again(graph, engine):
    results = []
    for factor in (2, 3):

        @uf.op(returns=lambda x, factor=factor: x)
        def scaled(x, by=factor):
            return x * by

        results.append(scaled(graph["x"]))
    for got, factor in zip(graph.run({"x": X}, results, engine).values(), (2, 3), strict=True):
        assert_matches(got, X * factor)
    assert "scaled" not in OPS


def test_mistakes_are_named(graph):
    def tanh(x):
        return x

    x = graph["x"]
    with pytest.raises(uf.OpError, match="'tanh' is the name of a built-in"):
        uf.op(tanh)
    with pytest.raises(uf.OpError, match="expected power to be a number"):
        my_affine(x, 1, power=np.ones(3))
    with pytest.raises(uf.OpError, match=r"\(dtype, shape\)"):
        uf.op(lambda x: x, returns=lambda x: x.shape)(x)
    with pytest.raises(uf.GradientError, match="has no gradient"):
        uf.grad(uf.op(lambda x: x, returns=lambda x: x)(x), x)
    with pytest.raises(uf.GradientError, match="each of 2 operands"):
        uf.grad(uf.op(lambda a, b: a + b, gradient=lambda g, out, a, b: g)(x, x), x)
    with pytest.raises(uf.GradientError, match="a float32 variable for a"):
        uf.grad(uf.op(lambda a: a, gradient=lambda g, out, a: ops.cast(g, "float64"))(x), x)
    with pytest.raises(ValueError, match="read-only"):
        uf.op(lambda x: np.negative(x, out=x), returns=lambda x: x)(X)


def test_onnx_takes_a_composite_and_refuses_a_kernel(graph, tmp_path):
    y = my_affine(graph["x"], 2, 1)
    graph.save(tmp_path / "m.onnx", y)
    assert_matches(*run_in_onnxruntime(tmp_path / "m.onnx", {"x": X}), X * 2 + 1)
    with pytest.raises(uf.UnsupportedOpError) as refusal:
        graph.save(tmp_path / "m.onnx", my_hypot(y, y))
    assert refusal.value.ops == ("my_hypot",)
