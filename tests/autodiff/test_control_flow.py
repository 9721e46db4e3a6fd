import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal
from unfreeze import ops
from unfreeze.core.op import Primitive

engines = pytest.mark.parametrize("engine", ENGINES)


@engines
def test_only_the_taken_branch_runs(engine):
    graph = uf.Graph()
    x, i = graph.placeholder("x", "float32", (None,)), graph.placeholder("i", "int64", ())
    ops.cond(i < ops.size(x), lambda: x[i], lambda: -1).rename("y")
    assert [graph.run({"x": [5, 6], "i": i}, engine=engine)["y"] for i in (1, 2)] == [6, -1]
    with pytest.raises(uf.IndexRangeError, match="index -3"):
        graph.run({"x": [5, 6], "i": -3}, engine=engine)


@engines
def test_a_branch_may_guard_against_a_shape(engine):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None, 3))
    ops.cond(ops.equal(ops.size(x, 0), 1), lambda: ops.squeeze(x, 0), lambda: x).rename("y")
    for rows in (1, 2, 1):
        assert_matches(graph.run({"x": normal(rows, 3)}, engine=engine)["y"], normal(rows, 3).squeeze())


def test_types_are_known_and_checked():
    graph = uf.Graph()
    x, flag = graph.placeholder("x", "float32", ("n", 3)), graph.placeholder("flag", "bool", ())
    assert ops.while_loop(lambda y: ops.size(y) < 99, lambda y: ops.concatenate([y, y]), x).shape == (None, 3)
    assert [part.shape for part in ops.scan(lambda h, row: (h + row, row[:2]), x[0], x)] == [(3,), ("n", 2)]
    with pytest.raises(uf.OpError, match="both branches to have one dtype"):
        ops.cond(flag, lambda: x, lambda: ops.cast(x, "int32"))
    with pytest.raises(uf.OpError, match=r"to stay float32 \(3,\)"):
        ops.scan(lambda h, row: (h[1:], None), x[0], x)
    with pytest.raises(uf.OpError, match="one bool"):
        ops.while_loop(lambda y: y[0] > 0, lambda y: y, x)


@engines
def test_a_loop_can_be_given_a_limit(engine):
    graph = uf.Graph()
    ops.while_loop(lambda x: x > 0, lambda x: x - 1, graph.placeholder("x", "int32", ()), max_iterations=5).rename("y")
    assert graph.run({"x": 5}, engine=engine)["y"] == 0
    with pytest.raises(uf.OpError, match="within 5 iterations"):
        graph.run({"x": 6}, engine=engine)


def test_bodies_and_their_gradients_run_as_generated_code(monkeypatch):
    graph, rows = uf.Graph(), normal(5, 2, 4)
    w, x = graph.parameter("w", normal(4, 4)), graph.placeholder("x", "float32", (None, 2, 4))
    scanned = ops.scan(lambda h, row: (ops.tanh(h @ w + row), None), x[0], x)[0]
    looped = ops.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, ops.tanh(h @ w)), (0, scanned))[1]
    want = graph.gradients({x: rows}, looped, w, engine="reference")["w"]
    evaluated, evaluate = set(), Primitive.evaluate
    monkeypatch.setattr(Primitive, "evaluate", lambda op, *args: evaluated.add(op.name) or evaluate(op, *args))
    assert_matches(graph.gradients({x: rows}, looped, w, engine="compiled")["w"], want)
    assert "list_put" in evaluated
    assert not evaluated & {"matmul", "tanh"}


@engines
def test_a_recurrent_model_trains(engine):
    graph, rows = uf.Graph(), normal(6, 20)
    decay, x = graph.parameter("decay", np.float32(0.1)), graph.placeholder("x", "float32", (None, 20))
    last = ops.scan(lambda h, row: (decay * h + row, None), np.zeros(20, np.float32), x)[0]
    loss = ops.mean((last - 0.7 ** np.arange(6)[::-1] @ rows) ** 2)
    uf.Trainer(loss, uf.optim.SGD(lr=0.05), engine).fit([{x: rows}], epochs=80)
    assert decay.value == pytest.approx(0.7, abs=1e-3)


@engines
def test_lists_come_back_as_python_lists(engine):
    graph, x = uf.Graph(), normal(3, 2)
    items = ops.list_split(graph.placeholder("x", "float32", (None, 2)), (1, 2)).rename("items")
    ops.list_get(items, -1).rename("last")
    first, second = graph.run({"x": x}, "items", engine)["items"]
    assert_matches(second, x[1:])
    assert not np.shares_memory(first, x)
    assert_matches(graph.run({"items": [x, x[:1]]}, "last", engine)["last"], x[:1])
    with pytest.raises(uf.OpError, match="never written"):
        graph.run({"items": [None]}, "last", engine)
    with pytest.raises(uf.OpError, match="expected x to be a tensor, got list"):
        ops.exp(items)


@pytest.mark.parametrize("position", [3, -4])
def test_a_position_outside_a_list_is_refused(position):
    items = [normal(1), normal(2)]
    for edit in (lambda: ops.list_insert(items, normal(3), position), lambda: ops.list_erase(items, position)):
        with pytest.raises(uf.IndexRangeError):
            edit()


@pytest.mark.parametrize(("reverse", "length"), [(False, 4), (True, 3), (False, 0)])
def test_a_recurrence_has_the_first_and_second_derivatives_of_its_unrolled_form(reverse, length):
    graph, random = uf.Graph(), np.random.default_rng(0)
    x = graph.placeholder("x", "float64", ("time", "batch", 3))
    start = graph.placeholder("start", "float64", ("batch", 3))
    w, bias = graph.parameter("w", random.normal(size=(3, 3))), graph.parameter("bias", random.normal(size=3))
    feeds = {x: random.normal(size=(length, 2, 3)), start: random.normal(size=(2, 3))}
    on_rows, on_last = random.normal(size=(length, 2, 3)), random.normal(size=(2, 3))

    def step(state, row):
        state = ops.tanh(row + ops.linear(ops.sigmoid(state @ w) * state, w, bias))
        return state, state * row

    last, rows = ops.scan(step, start, x, reverse=reverse)
    looped, state, unrolled = ops.sum(rows * on_rows) + ops.sum(last * on_last), start, 0
    for time in range(length)[:: -1 if reverse else 1]:
        state, row = step(state, x[time])
        unrolled += ops.sum(row * on_rows[time])
    sides = []
    for total in (looped, unrolled + ops.sum(state * on_last)):
        first = uf.grad(total, [x, start, w, bias])
        sides.append([*first, *uf.grad(sum(ops.sum(item * item) for item in first), [x, start, w, bias])])
    want = graph.run(feeds, sides[1], "reference")
    for engine in ("reference", "compiled"):
        got = graph.run(feeds, sides[0], engine)
        for ours, theirs in zip(*sides, strict=True):
            np.testing.assert_allclose(got[ours], want[theirs], rtol=1e-9, atol=1e-12)
