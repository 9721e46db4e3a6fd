"""Random stacks of real layers with their gradients, compiled and by the reference kernels."""

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.differential import networks
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.engine import choice
from unfreeze.engine.compiler import rules


@pytest.mark.parametrize("seed", range(12))
def test_a_network_and_its_gradients_agree(seed):
    networks.compare(seed)


@pytest.mark.parametrize("batch", ["batch", 2])
def test_the_gradient_of_a_cropped_grouped_convolution(batch):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (batch, 8, 49))
    y = ops.tanh(ops.conv(x, normal(8, 4, 4), padding=2, groups=2)[..., :-1])
    (gradient,) = uf.grad(ops.sum(y * normal(2, 8, 49, seed=1)), [x])
    assert_matches(
        *(graph.run({"x": normal(2, 8, 49)}, gradient, engine)[gradient.name] for engine in ("compiled", "reference"))
    )


def test_a_fault_in_the_body_of_a_loop_is_survived_too(monkeypatch):
    monkeypatch.setitem(rules.RULES, "tanh", lambda site, x: {}["planted"])
    monkeypatch.setattr(choice, "_MOST_FED", 0)  # so that "auto" compiles at once
    graph, feeds = uf.Graph(), {"x": normal(2, 40_000)}
    x = graph.placeholder("x", "float32", (2, 40_000))
    last, _ = ops.scan(lambda state, row: (ops.tanh(row), state), x[0], x)
    with pytest.warns(RuntimeWarning, match="planted"):
        assert_matches(graph.run(feeds, last)[last.name], np.tanh(feeds["x"][1]))


def test_a_fault_of_the_compiler_costs_only_speed_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setitem(rules.RULES, "tanh", lambda site, x: {}["planted"])
    monkeypatch.setattr(choice, "_MOST_FED", 0)  # so that "auto" compiles at once
    graph, feeds = uf.Graph(), {"x": normal(300, 300)}
    y = ops.tanh(graph.placeholder("x", "float32", (None, 300)))
    with pytest.warns(RuntimeWarning, match="planted.*reference"):
        assert_matches(graph.run(feeds, y)[y.name], np.tanh(feeds["x"]))
    assert_matches(graph.run(feeds, y)[y.name], np.tanh(feeds["x"]))  # with no second warning
    with pytest.raises(uf.EngineError, match=r"planted.*engine='reference'"):
        graph.run(feeds, y, "compiled")
