import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime
from unfreeze import ops

X, W = normal(5, 4), normal(4, 3)


@pytest.fixture
def graph():
    graph = uf.Graph()
    hidden = (graph.placeholder("x", "float32", ("batch", 4)) @ graph.parameter("w", W)).rename("hidden")
    ops.sum(ops.tanh(hidden).rename("active"), 1).rename("y")
    return graph


def value(graph, name="y", engine="reference"):
    return graph.run({"x": X}, name, engine)[name]


def state(graph):
    return graph.summary(), graph.nodes, graph.variables, graph.outputs, graph._data.revision


def test_nodes_lead_to_variables_and_back(graph):
    node = graph["y"].node
    assert (node.op, node.name, node.inputs, node.outputs) == ("sum", "y", (graph["active"],), (graph["y"],))
    assert node.attributes["axis"] == 1
    assert graph["x"].node is None
    assert graph["active"].readers == [node]
    square = graph["active"] * graph["active"]
    assert graph["active"].readers == [node, square.node]


@pytest.mark.parametrize("engine", ENGINES)
def test_edits_reach_plans_that_were_made_before(graph, engine):
    assert_matches(value(graph, engine=engine), np.tanh(X @ W).sum(1))
    graph["y"].node.set_attributes(axis=0)
    assert graph["y"].shape == (3,)
    assert_matches(value(graph, engine=engine), np.tanh(X @ W).sum(0))
    graph["hidden"].node.set_input(0, ops.exp(graph["x"]))  # an older node now reads a newer one
    assert [node.op for node in graph.nodes] == ["exp", "matmul", "tanh", "sum"]
    graph["hidden"].node.set_input(1, -W)
    assert_matches(value(graph, engine=engine), np.tanh(np.exp(X) @ -W).sum(0))


def test_replace_inserts_and_prune_clears_up(graph, tmp_path):
    graph.replace("hidden", graph["hidden"] * 2)
    graph.replace("active", ops.exp(graph["active"].node.inputs[0]))
    assert graph.outputs == [graph["y"]]
    active = graph["active"]
    assert graph.prune() == ["active"]
    with pytest.raises(uf.GraphError, match="'active' was removed"):
        active + 1
    graph.save(tmp_path / "m.onnx")
    assert_matches(*run_in_onnxruntime(tmp_path / "m.onnx", {"x": X}), np.exp(X @ W * 2).sum(1))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g["active"].node.set_input(0, "y"), "cycle"),
        (lambda g: g.replace("hidden", "active"), "cycle"),
        (lambda g: g["hidden"].node.set_input(1, np.ones((7, 3))), "does not fit"),
        (lambda g: g["hidden"].node.set_input(1, np.ones(4)), "axis"),
        (lambda g: g["hidden"].node.set_input(2, "w"), "2 inputs"),
        (lambda g: g["y"].node.set_attributes(axis=2), "axis 2"),
        (lambda g: g["y"].node.set_attributes(axis="rows"), "expected axis"),
        (lambda g: g["y"].node.set_attributes(axes=0), "no attribute 'axes'"),
        (lambda g: g.replace("x", uf.Graph().placeholder("x", "float32")), "another graph"),
        (lambda g: g.rewrite(lambda a: ops.tanh(a), lambda a: ops.sum(a * g.parameter("p", W[0]))), "does not fit"),
        (lambda g: g.rewrite(lambda a: ops.tanh(a), lambda a: g["y"] + 1), "cycle"),
        (lambda g: g.rewrite(lambda a, b: ops.tanh(a), lambda a, b: a), "ignores 'b'"),
        (lambda g: g.join(g.copy()), "both graphs have"),
        (lambda g: g.join(g.copy(), {"x": "hidden"}, scope="b"), "for the input 'x'"),
    ],
)
def test_a_refused_edit_changes_nothing(graph, edit, message):
    before = state(graph)
    with pytest.raises(uf.GraphError, match=message):
        edit(graph)
    assert state(graph) == before
    assert_matches(value(graph), np.tanh(X @ W).sum(1))


def test_no_edit_leaves_a_gradient_stale(graph):
    uf.grad(graph["y"], "hidden").rename("slope")
    for each in (graph, graph.copy(), graph.extract(["y", "slope"]), graph.astype("float64")):
        with pytest.raises(uf.GraphError, match="'slope' stale"):
            each.rewrite(lambda a: ops.tanh(a), lambda a: ops.exp(a))
    graph.replace("x", -graph["x"])  # upstream of all that was differentiated
    assert_matches(value(graph, "slope"), 1 - np.tanh(-X @ W) ** 2)
    graph.prune("y")
    graph.rewrite(lambda a: ops.tanh(a), lambda a: ops.exp(a))
    assert_matches(graph.gradients({"x": X}, "y", "hidden")["hidden"], np.exp(-X @ W))


def test_an_edit_may_not_open_a_path_that_a_gradient_misses():
    graph = uf.Graph()
    a, b = (graph.placeholder(name, "float32", ()) for name in "ab")
    side = ops.exp(b)
    uf.grad(a + side, a)
    with pytest.raises(uf.GraphError, match="stale"):
        side.node.set_input(0, a)


def test_a_trainer_notices_rewiring(graph):
    trainer = uf.Trainer(ops.mean(graph["y"]), uf.optim.SGD(0.1), "reference")
    trainer.step({"x": X})
    graph["y"].node.set_attributes(axis=0)
    with pytest.raises(uf.TrainingError, match="rewired"):
        trainer.step({"x": X})


def test_patterns_bind_arguments_constants_and_either_order():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (5, 4))
    gate = ops.sigmoid(1.702 * x)
    first = gate * x
    near_misses = x * ops.sigmoid(x * 1.7) + first * ops.sigmoid(x * 1.702)
    y = (first * ops.sigmoid(first * 1.702)).rename("y")
    graph.outputs = [y, gate, near_misses]

    def quick_gelu(a):
        return a * ops.sigmoid(a * 1.702)

    assert [(match.inputs["a"], match.output) for match in graph.match(quick_gelu)] == [(x, first), (first, y)]
    count = len(graph.nodes)
    assert graph.rewrite(quick_gelu, lambda a: ops.tanh(a) + 1) == 2
    assert len(graph.nodes) == count  # two go, two come, and the gate is still an output
    assert graph["y"] is y
    assert_matches(value(graph), np.tanh(np.tanh(X) + 1) + 1)
    assert_matches(value(graph, gate.name), 1 / (1 + np.exp(-1.702 * X)))


def test_patterns_take_shapes_and_can_delete(graph):
    z = ops.reshape(ops.reshape(graph["hidden"], (-1,)), (3, -1)).rename("z")
    assert graph.rewrite(lambda a, s, t: ops.reshape(ops.reshape(a, s), t), lambda a, s, t: ops.reshape(a, t)) == 1
    assert z.node.inputs[0] is graph["hidden"]
    assert graph.rewrite(lambda a: ops.tanh(a), lambda a: a, where=lambda match: False) == 0
    assert graph.rewrite(lambda a: ops.tanh(a), lambda a: a) == 1
    assert graph.match(lambda a: ops.sum(a, 0)) == []
    assert_matches(value(graph), (X @ W).sum(1))


def test_cutting_and_joining_gives_the_whole_again(graph):
    body, head = graph.extract("hidden"), graph.extract("y", inputs="hidden")
    assert head["hidden"].shape == ("batch", 3)
    assert body.join(head, {"hidden": "hidden"}) == body.outputs == [body["y"]]
    graph["w"].value = np.zeros((4, 3))
    assert_matches(value(body), np.tanh(X @ W).sum(1))


def test_astype_converts_weights_literals_and_casts(graph):
    z = (ops.cast(ops.argmax(graph["hidden"], 1), "float32") + graph["y"] * 1e6).rename("z")
    wide = graph.astype("float64")
    product = X.astype(float) @ W
    assert_matches(value(wide, "z"), product.argmax(1) + np.tanh(product).sum(1) * 1e6)
    assert (z.dtype, list(wide.parameters)) == (np.float32, ["w"])
    with pytest.raises(uf.GraphError, match="cannot hold"):
        graph.astype({"float32": "float16"})


def test_scopes_nest_and_reach_patterns():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (5, 4))
    with graph.scope("a"), graph.scope("b"):
        inner = x @ graph.constant("w", W)
    assert (inner.name, ops.exp(inner).name) == ("a/b/matmul", "exp")
    assert graph.unfreeze("a.*") == [graph["a/b/w"]]
    assert "matmul(x, a/b/w)" in graph.summary()
    assert "12 values in parameters" in graph.summary()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_copies_are_independent(graph, clone):
    value(graph, engine="compiled")
    twin = clone(graph)
    graph["w"].value = np.zeros((4, 3))
    twin.replace("hidden", -twin["hidden"])
    assert_matches(value(twin, engine="compiled"), np.tanh(-X @ W).sum(1))
    assert_matches(value(graph), np.zeros(5, np.float32))


def test_a_pickled_graph_grows_in_another_process(graph):
    ops.concatenate([graph["x"], graph.placeholder("more", "float32", (None, 4))])[::2]
    script = """
import pickle, sys, unfreeze as uf
y, graph = pickle.load(sys.stdin.buffer)
z = y * graph.placeholder("k", "float32", ("batch",))
assert z.shape == ("batch",)
print(graph.run({"x": [[1, 0, 0, 0]], "k": [2]}, z)[z.name][0])
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps((graph["y"], graph)),
        stdout=subprocess.PIPE,
        check=True,
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert float(done.stdout) == pytest.approx(2 * np.tanh(W[0]).sum(), rel=1e-5)


def test_20000_ops_need_no_recursion():
    graph = uf.Graph()
    y = x = graph.placeholder("x", "float64", ())
    for _ in range(20_000):
        y = -y
    graph.nodes[0].set_input(0, x * 3)
    y, graph = pickle.loads(pickle.dumps(copy.deepcopy((y, graph))))
    slope = uf.grad(y, "x")
    assert graph.run({"x": 2}, [y, slope], "reference") == {y.name: 6, slope.name: 3}


def test_eager_values_follow_the_graph():
    graph = uf.Graph(eager=True)
    x, w = graph.placeholder("x", "float32", ("batch", 4), example=X), graph.parameter("w", W)
    y = ops.tanh(x @ w)
    assert_matches(y.value, np.tanh(X @ W))
    w.value = 2 * W
    assert_matches(y.value, np.tanh(X @ (2 * W)))
    uf.Trainer(ops.mean(y), uf.optim.SGD(1.0), "reference").step({"x": X})
    assert_matches(y.value, np.tanh(X @ w.value))
    graph.replace(x, -x)
    assert_matches(y.value, np.tanh(-X @ w.value))
    assert_matches(graph.copy()[y.name].value, y.value)
    with pytest.warns(uf.StandInWarning, match="'scale'"):
        scale = graph.placeholder("scale", "float32", ("batch", None))
    assert_matches((scale + 1).value, np.full((5, 1), 2, np.float32))
    before = state(graph)
    with pytest.raises(uf.IndexRangeError):
        ops.take(x, [9], 0)
    with pytest.raises(uf.FeedError, match="batch = 5"):
        graph.placeholder("labels", "int64", ("batch",), example=[1])
    with pytest.raises(uf.FeedError, match="expected shape"):
        graph.set_shape(x, (2, 4))
    assert state(graph) == before


@pytest.mark.parametrize(
    ("name", "variance"),
    {
        "xavier_normal": 2 / 500, "xavier_uniform": 2 / 500, "he_normal": 2 / 400, "he_uniform": 2 / 400,
        "lecun_normal": 1 / 400, "lecun_uniform": 1 / 400, "sigmoid_uniform": 32 / 500, "variance_scaling": 1 / 400,
    }.items(),
)  # fmt: skip
def test_initialisers_have_their_variance(name, variance):
    draw = getattr(uf.init, name)
    for weights in (draw((400, 100), seed=1), draw((25, 100, 2, 2), seed=1), draw(40_000, fans=(400, 100), seed=1)):
        assert weights.dtype == np.float32
        assert np.mean(weights**2) == pytest.approx(variance, rel=0.04)
    assert np.array_equal(draw((3, 3), seed=1), draw((3, 3), seed=1))
    assert not np.array_equal(draw((3, 3), seed=1), draw((3, 3), seed=2))


def test_plain_initialisers():
    assert_matches(uf.init.identity((2, 3)), np.eye(2, 3, dtype=np.float32))
    assert_matches(uf.init.constant(2, 0.5, dtype="float64"), np.full(2, 0.5))
    assert 5.9 < np.abs(uf.init.truncated_normal(5000, 1, 3, seed=0) - 1).max() <= 6
    with pytest.raises(uf.OpError, match="float dtype"):
        uf.init.normal(3, dtype="int32")


def test_loops_are_edited_converted_and_pickled_with_their_gradients():
    graph = uf.Graph(eager=True)
    x, w = graph.placeholder("x", "float32", ("steps", 4), example=X), graph.parameter("w", W[:, 0])

    def step(state, row):
        state = ops.cond(row[0] > 0, lambda: ops.tanh(state * w + row), lambda: state * 0.5)
        return state, ops.sum(state)

    def by_hand(weight):
        state = np.zeros(4, weight.dtype)
        for row in X:
            state = np.tanh(state * weight + row) if row[0] > 0 else state * 0.5
        return state

    y = ops.scan(step, np.zeros(4, np.float32), x)[0].rename("y")
    graph.replace(w, -w)
    assert_matches(y.value, by_hand(-W[:, 0]))
    slope = uf.grad(y, w).rename("slope")
    wide = pickle.loads(pickle.dumps(graph)).copy().astype("float64")
    assert_matches(value(wide), by_hand(-W[:, 0].astype(float)))
    assert_matches(value(wide, "slope").astype(np.float32), slope.value)
    assert uf.check_gradients(y, [x, w], {"x": X}, order=2)


def test_joined_graphs_draw_different_random_numbers():
    graph = uf.Graph()
    graph._data.random_seed(None).rename("seed")
    (other,) = graph.join(graph.copy(), scope="b")
    first, second = (list(graph.run(outputs=["seed", other]).values()) for _ in range(2))
    assert len({int(seed) for seed in (*first, *second)}) == 4
