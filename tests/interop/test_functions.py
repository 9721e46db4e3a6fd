"""What both frameworks build on, without either."""

import numpy as np
import pytest

import unfreeze as uf
from unfreeze.interop.bridge import Bridge, in_order


@pytest.mark.parametrize("engine", ["reference", "compiled"])
def test_the_backward_pass_takes_what_the_forward_pass_kept(engine):
    x, w, seed = (np.random.default_rng(0).normal(size=shape) for shape in ((5, 3), (3, 4), (5, 4)))
    graph = uf.Graph()
    uf.ops.tanh(graph.placeholder("x", "float64", ("n", 3)) @ graph.parameter("w", w))
    forward = Bridge(graph, None, engine).function_for((x.shape, w.shape)).keeping((False, True))
    y, product = forward([x, w])
    assert product == pytest.approx(x @ w)
    assert forward.pullback((False, True))([x, w, seed, product])[0] == pytest.approx(x.T @ (seed * (1 - y**2)))
    assert forward.pushforward((True, False))([x, w, x])[0] == pytest.approx(x @ w * (1 - y**2))
    assert forward.result_shapes(((7, 3), (3, 4))) == ((7, 4), (7, 4))


@pytest.mark.parametrize(
    ("args", "named", "cause"),
    [([1], {}, "missing the inputs"), ([1, 2, 3], {}, "got 3"), ([1], {"a": 2}, "twice"), ([1], {"c": 2}, "no input")],
)
def test_wrong_inputs_are_named(args, named, cause):
    with pytest.raises(uf.FeedError, match=cause):
        in_order("ab", "ab", args, named)
