"""Building and running graphs."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal
from unfreeze import ops
from unfreeze.api.graph import data_of

engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture
def graph():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("batch", 4))
    hidden = (x @ graph.parameter("w", normal(4, 3))).rename("hidden")
    ops.relu(hidden + graph.constant("c", normal(3))).rename("y")
    return graph


def expected_y(x, w=None, c=None):
    return np.maximum(x @ (normal(4, 3) if w is None else w) + (normal(3) if c is None else c), 0)


def test_variables_know_their_types_without_data(graph):
    assert [(graph[name].kind, graph[name].shape) for name in ("x", "w", "c", "y")] == [
        ("placeholder", ("batch", 4)),
        ("parameter", (4, 3)),
        ("constant", (3,)),
        ("result", ("batch", 3)),
    ]
    assert (graph.inputs, graph.outputs, list(graph.parameters)) == ([graph["x"]], [graph["y"]], ["w"])
    assert ops.crelu(ops.reshape(graph["y"], (-1,))).shape == ("6*batch",)


def test_scalars_are_weak_and_variables_need_casts(graph):
    assert (graph["x"] - 0.5).dtype == (np.ones(4) * graph["x"]).dtype == np.float32
    count, before = graph.placeholder("count", "int32", ()), len(graph.variables)
    with pytest.raises(uf.OpError, match=r"(?s)add: expected y to be float32 like x, got int32.*'count'"):
        graph["x"] + count
    with pytest.raises(uf.OpError, match=r"int32, which cannot hold the value 0\.5"):
        count * 0.5
    with pytest.raises(uf.OpError, match="broadcast"):
        graph["x"] + np.ones(5)
    with pytest.raises(uf.OpError, match="sum: expected axis to be an int"):
        ops.sum(graph["x"], axis="rows")
    assert len(graph.variables) == before


def test_variables_of_two_graphs_do_not_mix(graph):
    with pytest.raises(uf.OpError, match="one graph"):
        graph["x"] + uf.Graph().placeholder("z", "float32", ())


@engines
def test_any_variable_can_be_fed(graph, engine):
    x, hidden = normal(2, 4), normal(5, 3)
    assert_matches(graph.run({"x": x}, engine=engine)["y"], expected_y(x))
    assert_matches(graph.run({graph["x"]: x, "c": np.ones(3)}, engine=engine)["y"], expected_y(x, c=np.float32(1)))
    assert_matches(graph.run({"hidden": hidden}, engine=engine)["y"], np.maximum(hidden + normal(3), 0))
    assert_matches(graph.run({"x": x}, engine=engine)["y"], expected_y(x))


@engines
def test_a_fed_or_assigned_shape_constant_changes_the_shapes_downstream(engine):
    graph, x = uf.Graph(), normal(6)
    target = graph.constant("target", [2, 3])
    y = ops.sum(ops.reshape(graph.placeholder("x", "float32", (6,)), target), axis=0).rename("y")
    assert_matches(graph.run({"x": x, "target": [1, 6]}, engine=engine)["y"], x)
    target.value = [3, 2]
    assert y.shape == (2,)
    assert_matches(graph.run({"x": x}, engine=engine)["y"], x.reshape(3, 2).sum(0))
    with pytest.raises(uf.OpError, match="cannot reshape"):
        target.value = [4, 2]
    assert target.value.tolist() == [3, 2]


@engines
def test_assigned_values_reach_plans_and_snapshots_stay(graph, engine):
    x, snapshots = normal(2, 4), (graph["w"].value, graph["c"].value)
    graph.run({"x": x}, engine=engine)
    graph["w"].value = w = normal(4, 3, seed=1)
    assert_matches(graph.run({"x": x}, engine=engine)["y"], expected_y(x, w))
    graph["c"].value = c = normal(3, seed=1)
    assert_matches(graph.run({"x": x}, engine=engine)["y"], expected_y(x, w, c))
    assert_matches(snapshots[0], normal(4, 3))
    assert_matches(snapshots[1], normal(3))
    assert not any(snapshot.flags.writeable for snapshot in snapshots)


@engines
def test_results_belong_to_the_caller(graph, engine):
    x = normal(2, 4)
    names = ["x", "w", "c", "y", ops.identity(graph["y"]), ops.transpose(graph["w"])]
    first = graph.run({"x": x}, names, engine)
    kept = {name: array.copy() for name, array in first.items()}
    for name, array in first.items():
        assert_matches(array, kept[name])
        array += 1
    for name, array in graph.run({"x": x}, names, engine).items():
        assert_matches(array, kept[name])
        assert_matches(first[name], kept[name] + 1)


@engines
@pytest.mark.parametrize(
    "key",
    [1, -1, slice(1, None), (..., 0), (None, slice(None, None, -2), ..., None, -2), (slice(None), [2, 0])],
    ids=str,
)
def test_indexing_follows_numpy(key, engine):
    graph, x = uf.Graph(), normal(3, 4, 5)
    y = graph.placeholder("x", "float32", None)[key]
    assert_matches(graph.run({"x": x}, y, engine)[y.name], x[key])


@engines
def test_unknown_ranks_and_sizes_follow_each_feed(engine):
    graph = uf.Graph()
    a, b = graph.placeholder("a", "float32", None), graph.placeholder("b", "float32", ("m",))
    ops.mean(a + b, axis=-1).rename("y")
    for shape, length in [((3,), 3), ((2, 1), 5), ((2, 5), 1), ((4, 2, 1), 1), ((0, 3), 3), ((2, 9), 9)]:
        feeds = {"a": normal(*shape), "b": normal(length, seed=1)}
        assert_matches(graph.run(feeds, engine=engine)["y"], (feeds["a"] + feeds["b"]).mean(-1))
    with pytest.raises(uf.OpError, match=r"(?s)add node.*broadcast.*'a': float32 \(2, 3\).*'b': float32 \(4,\)"):
        graph.run({"a": normal(2, 3), "b": normal(4)}, engine=engine)


def test_set_shape_infers_again_or_changes_nothing(graph):
    graph.set_shape("x", (7, 4))
    assert graph["y"].shape == (7, 3)
    with pytest.raises(uf.OpError, match="matmul node 'hidden'"):
        graph.set_shape("x", (2, 5))
    assert (graph["x"].shape, graph["y"].shape) == ((7, 4), (7, 3))


@engines
@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"missing a feed for 'x', expected float32 \(batch, 4\)"),
        ({"x": np.ones((2, 5))}, r"'x': expected shape \('batch', 4\), got \(2, 5\)"),
        ({"x": np.ones(4)}, r"'x': expected shape \('batch', 4\), got \(4,\)"),
        ({"x": [["a"] * 4]}, "'x': expected numbers"),
        ({"x": np.ones((2, 4)), "labels": [1, 2, 3]}, "'labels'.*batch = 2 as in 'x'"),
        ({"x": np.ones((2, 4)), "labels": [1.5, 2]}, "'labels': expected int64"),
        ({"xx": np.ones((2, 4))}, "did you mean 'x'"),
        ([np.ones((2, 4))], "mapping"),
    ],
)
def test_bad_feeds_are_named(graph, engine, feeds, message):
    graph.placeholder("labels", "int64", ("batch",))
    with pytest.raises(uf.FeedError, match=message):
        graph.run(feeds, engine=engine)


@engines
@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_named_and_the_graph_still_works(engine, index):
    graph, table = uf.Graph(), normal(5, 3)
    ops.take(graph.constant("table", table), graph.placeholder("ids", "int64", (None,))).rename("rows")
    with pytest.raises(uf.IndexRangeError, match=rf"(?s)'rows': index {index} .* expected -5 <= index < 5.*'ids'"):
        graph.run({"ids": [0, index]}, engine=engine)
    assert_matches(graph.run({"ids": [-5, 4]}, engine=engine)["rows"], table[[0, 4]])


def test_other_mistakes_are_named(graph):
    with pytest.raises(uf.GraphError, match="'x' is taken"):
        graph["y"].rename("x")
    with pytest.raises(uf.UnknownVariableError, match="did you mean 'hidden'"):
        graph["hiden"]
    with pytest.raises(uf.EngineError, match="'fast'"):
        graph.run({"x": normal(1, 4)}, engine="fast")
    with pytest.raises(uf.GraphError, match=r"'w': expected shape \(4, 3\)"):
        graph["w"].value = np.ones(3)
    with pytest.raises(uf.GraphError, match="no data"):
        bool(graph["y"] > 0)


def test_a_reduction_of_every_axis_is_a_scalar_whatever_the_rank():
    x = uf.Graph().placeholder("x", "float32")
    assert [item.shape for item in (ops.mean(x), ops.max(x), uf.losses.mse_loss(x, x))] == [(), (), ()]
    assert [item.shape for item in (ops.mean(x, 0), ops.sum(x, keepdims=True), x @ x, -x)] == [None] * 4


def test_results_are_found_by_variable_too():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ())
    results = graph.run({x: 2}, [y := x + 1])
    assert results[y] == 3
    with pytest.raises(KeyError, match=r"'x'.* is not among the results, which are 'add'"):
        results[x]


def test_a_state_lasts_through_copies_files_and_pruning(tmp_path):
    graph = uf.Graph()
    x, total = graph.placeholder("x", "float32", (2,)), graph.constant("total", np.float32([0.3, 0.7]))
    data_of(graph).states = {total: (total + x).rename("next")}
    (total * x).rename("y")
    assert ([item.name for item in graph.outputs], graph.prune()) == (["y"], [])
    graph.save(tmp_path / "m.ufz", ["y"])
    for other in (graph.copy(), graph.extract("y"), graph.astype("float64"), uf.load(tmp_path / "m.ufz")):
        assert other.states == {"total": "next"}
        assert other.run({"x": [1, 2], "total": [3, 4]}, "next")["next"].tolist() == [4, 6]
    with pytest.raises(uf.GraphError, match="no weights"):
        graph.unfreeze()
