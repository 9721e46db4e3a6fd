import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal
from unfreeze import ops

X, W, V = (normal(*shape, seed=seed, dtype=np.float64) for seed, shape in enumerate([(2, 4), (4, 3), (2, 4)]))
SLOPE = 1 - np.tanh(X @ W) ** 2


def layer(dtype="float64"):
    graph = uf.Graph()
    x, w = graph.placeholder("x", dtype, ("batch", 4)), graph.parameter("w", W.astype(dtype))
    return graph, x, w, ops.tanh((x @ w).rename("hidden")).rename("y")


@pytest.mark.parametrize("engine", ENGINES)
def test_products_with_vectors(engine):
    graph, x, w, y = layer()
    results = [uf.jvp(y, x, V), *uf.jvp([y], [x, w], [V, W]), uf.hvp(y, x, V)]
    expected = [SLOPE * (V @ W), SLOPE * (V @ W + X @ W), (-2 * np.tanh(X @ W) * SLOPE * (V @ W)) @ W.T]
    for got, want in zip(graph.run({"x": X}, results, engine).values(), expected, strict=True):
        assert_matches(got, want)
    assert uf.check_gradients(results, [x, w], {"x": X})


@pytest.mark.parametrize("engine", ENGINES)
def test_jacobians(engine):
    graph, x, w, y = layer()
    results = uf.jacobian(y, [x, w, graph.parameter("unused", np.ones(2))])
    by_x, by_w, by_unused = graph.run({"x": X}, results, engine).values()
    assert_matches(by_x, np.einsum("bj,bc,ij->bjci", SLOPE, np.eye(2), W))
    assert_matches(by_w, np.einsum("bj,bi,jk->bjik", SLOPE, X, np.eye(3)))
    assert_matches(by_unused, np.zeros((2, 3, 2)))


def test_jacobians_pass_through_composites_and_differentiate_again():
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", (4,))
    matrix = uf.jacobian(ops.softmax(ops.gelu(x)), x)
    assert matrix.shape == (4, 4)
    product = uf.jvp(graph["softmax"], x, V[0])
    values = graph.run({"x": X[0]}, [matrix, product])
    assert_matches(values[matrix.name] @ V[0], values[product.name])
    assert uf.check_gradients(matrix, x, {"x": X[0]})


def test_a_refused_tangent_adds_nothing():
    graph, x, w, y = layer()
    before = graph.variables
    with pytest.raises(uf.GradientError, match="one tangent for each"):
        uf.jvp(y, [x, w], [V])
    with pytest.raises(uf.OpError, match="expected shape"):
        uf.hvp(y, w, V)
    assert graph.variables == before


def test_the_check_works_in_float64_on_any_variable():
    graph, x, w, y = layer("float32")
    before = graph.variables
    assert uf.check_gradients([y, "hidden"], [x, w, "hidden"], {"x": X}, order=3)
    assert uf.check_gradients(y, "hidden", {"hidden": X @ W})
    assert graph.variables == before


def test_the_check_names_the_order_the_variable_and_the_node():
    @uf.op(gradient=lambda g, out, a, b: (g * ops.stop_gradient(b), g * a))
    def first_order_only(a, b):
        return a * b

    @uf.op(gradient=lambda g, out, a: g[::-1] * 2)  # right for a cotangent of ones
    def double(a):
        return a * 2

    _, x, w, y = layer()
    z = ops.exp(first_order_only(ops.sum(x), ops.sum(w)).rename("product"))
    assert uf.check_gradients(z, [x, w], {"x": X})
    report = uf.check_gradients(z, [x, w], {"x": X}, order=2)
    assert [(item.of, item.wrt, item.order) for item in report.mismatches] == [(z.name, "w", 2)]
    assert report.nodes == ("first_order_only node 'product'",)
    assert "double node" in str(uf.check_gradients(double(y), x, {"x": X}))
    assert not uf.check_gradients(ops.log(x), x, {"x": -np.abs(X)})


def test_each_example_of_a_batch_gets_its_own_jacobian():
    graph, random = uf.Graph(), np.random.default_rng(0)
    x, w = graph.placeholder("x", "float64", ("batch", 3)), graph.parameter("w", random.normal(size=(3, 4)))
    y, batch = ops.tanh(x @ w), random.normal(size=(5, 3))
    each = uf.jacobian(y, x, per_example=True)
    want = (1 - np.tanh(batch @ w.value) ** 2)[:, :, None] * w.value.T
    for engine in ("reference", "compiled"):
        np.testing.assert_allclose(graph.run({x: batch}, each, engine)[each], want, rtol=1e-10)
    with pytest.raises(uf.UnfreezeError, match="same batch axis"):
        uf.jacobian(y, w, per_example=True)
