"""What finite differences cannot judge: kinks, straight-through gradients, complex values and failing checks."""

import operator

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches
from unfreeze import ops
from unfreeze._util.errors import OpError


def gradients(function, *values, engine="reference"):
    graph, feeds = uf.Graph(), {f"x{n}": np.array(value, np.float64) for n, value in enumerate(values)}
    result = function(*(graph.placeholder(name, "float64", array.shape) for name, array in feeds.items()))
    return list(graph.gradients(feeds, ops.sum(result), list(feeds), engine=engine).values())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (ops.clip, ([-1, 0, 1, 2, 3, 4], 0, 2), ([0, 1, 1, 1, 0, 0], 1, 2)),
        (ops.norm, ([0, 0],), ([0, 0],)),
        (lambda x: ops.norm(x, ord=0.5), ([0, 4],), ([0, 1],)),
        (ops.std, ([3, 3],), ([0, 0],)),
        (ops.hypot, (0, 0), (0, 0)),
        (ops.atan2, (0, 0), (0, 0)),
        (ops.entropy, ([0, 1],), ([0, -1],)),
        (ops.divide_no_nan, (3, 0), (0, 0)),
        (ops.logsumexp, ([-np.inf, 5],), ([0, 1],)),
        (ops.round, ([0.3],), ([0],)),
        (ops.round_straight_through, ([0.3],), ([1],)),
        (ops.fake_quantize, ([-2, 0.3, 5, 6], -1, 1), ([0, 1, 0, 0], 1, 2)),
        (lambda x, y: abs(ops.complex(x, y)), ([0, 3], [0, 4]), ([0, 0.6], [0, 0.8])),
    ],
)
def test_gradients_at_kinks(function, values, expected, engine):
    for got, want in zip(gradients(function, *values, engine=engine), expected, strict=True):
        assert_matches(got, np.array(want, np.float64))


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "tanh", "conj", "reciprocal"])
@pytest.mark.parametrize("part", ["real", "imag", "abs", "angle"])
def test_gradients_through_complex_values(name, part):
    def judge(x, y):
        return getattr(np, part)(getattr(np, name)(x + 1j * y) ** 2 * (2 - 1j))

    def function(x, y):
        return getattr(ops, part)(getattr(ops, name)(ops.complex(x, y)) ** 2 * (2 - 1j))

    x, y, h = 0.7, -0.4, 1e-6
    slopes = (judge(x + h, y) - judge(x - h, y)) / (2 * h), (judge(x, y + h) - judge(x, y - h)) / (2 * h)
    np.testing.assert_allclose(gradients(function, x, y), slopes, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("combine", [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift])
def test_operators_on_integers(combine):
    graph, data = uf.Graph(), np.int16([0, 3, 5, 9])
    x = graph.placeholder("x", "int16", (None,))
    results = graph.run({"x": data}, [combine(~x, 2), combine(77, x)])
    for got, want in zip(results.values(), [combine(~data, 2), combine(77, data)], strict=True):
        assert_matches(got, want)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_failing_check_says_where(engine):
    graph = uf.Graph()
    checked = ops.check_numerics(graph.placeholder("x", "float32", (None,)), "logits") + 1
    with pytest.raises(OpError, match=r"logits: expected finite numbers; it fails at index \(1,\)"):
        graph.run({"x": [0, np.inf]}, [checked], engine=engine)


def test_a_product_of_sizes_stays_symbolic():
    x = uf.Graph().placeholder("x", "float32", ("n", 3))
    assert ops.iota(ops.prod(ops.shape(x))).shape == ops.reshape(x, -1).shape
