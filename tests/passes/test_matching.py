"""The matcher, and that an op's traits are all that passes need to know of it."""

import numpy as np
import pytest

import unfreeze as uf
from unfreeze import ops
from unfreeze.core import registry
from unfreeze.core.op import composite
from unfreeze.core.schema import Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import producer
from unfreeze.passes.matching import ANY, Either, Pattern, made_by, match, number, readers_of

X = Pattern(name="x")


@pytest.fixture
def x():
    return uf.Graph().placeholder("x", "float32", ("n", 3))


def test_only_commutative_ops_match_in_either_order(x):
    assert match(Pattern(ops.add, [X, number(2)]), 2 + x) == {"x": x}
    assert match(Pattern(ops.subtract, [X, number(2)]), 2 - x) is None
    assert match(Pattern(ops.add, [X, number(2)]), 3 + x) is None


def test_a_name_stands_for_one_variable(x):
    square = Pattern(ops.multiply, [X, X])
    assert match(square, x * x) == {"x": x}
    assert match(square, x * ops.exp(x)) is None


def test_a_later_operand_can_undo_an_earlier_choice(x):
    inner = ops.exp(x)
    pattern = Pattern(ops.subtract, [Either(X, Pattern(ops.exp, [X])), X])
    assert match(pattern, inner - x) == {"x": x}


def test_traits_and_ops_that_are_looked_through(x):
    y = ops.exp(x)
    moved = ops.cast(ops.flatten(y), "float64")
    through = Trait.KEEPS_VALUES | Trait.RESHAPES
    assert made_by(moved, ops.exp) is None
    assert match(Pattern(ops.exp, [ANY], call="node", through=through), moved) == {"node": producer(y)}
    last = ops.tanh(moved)
    assert list(readers_of(y, through)) == [(producer(last), moved)]


def test_a_new_op_that_moves_data_needs_only_its_trait(monkeypatch):
    monkeypatch.setitem(registry.OPS, "upside_down", None)
    del registry.OPS["upside_down"]

    @composite(traits=Trait.PERMUTES)
    def upside_down(x: Tensor) -> Tensor:
        return ops.transpose(x)

    graph = uf.Graph()
    x, weight = graph.placeholder("x", "float32", ("n", 3)), graph.constant("w", np.eye(2, 3, dtype=np.float32))
    scores = x @ upside_down(weight)
    turned = upside_down(ops.softmax(scores))
    assert uf.tuning.logits(turned).node.inputs == (scores,)
    assert [item.name for item in uf.tuning.add_lora(graph, "w", rank=1)] == ["w.lora_A", "w.lora_B"]
