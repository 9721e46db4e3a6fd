"""Graphs mean the same after a trip through a .fb file."""

import numpy as np
import pytest

import unfreeze as uf
from tests.ops.samples import SAMPLES
from tests.support import small_models
from tests.support.helpers import assert_matches, normal, write_onnx
from tests.support.sample_graphs import build
from unfreeze import ops
from unfreeze.core.op import Composite
from unfreeze.formats.samediff import arrays, records, writer
from unfreeze.formats.samediff.export.target import RULES

pytestmark = pytest.mark.filterwarnings("ignore:unfreeze can open .* SameDiff cannot run")
assert writer  # importing it fills RULES
_FIRST = {sample.name: sample for sample in reversed(SAMPLES)}
WITH_RULES = [
    s
    for s in SAMPLES
    if s.name in RULES
    and (s is _FIRST[s.name] or not isinstance(s.op, Composite) or "conv" in s.name or "pool" in s.name)
]


@pytest.fixture
def again(tmp_path):
    def saved_and_loaded(graph, outputs=None):
        graph.save(tmp_path / "graph.fb", outputs)
        return uf.load(tmp_path / "graph.fb")

    return saved_and_loaded


def assert_same_results(graph, copy, feeds):
    wanted, got = graph.run(feeds, engine="reference"), copy.run(feeds, engine="reference")
    assert list(got) == list(wanted)
    for name in wanted:
        assert_matches(got[name], wanted[name])


@pytest.mark.parametrize("sample", WITH_RULES, ids=lambda sample: sample.name)
def test_each_op_with_a_rule(sample, again):
    graph, feeds, outputs = build(sample, "static")
    if any(array.dtype.kind == "c" or "float8" in array.dtype.name for array in (*feeds.values(), *sample.expected)):
        with pytest.raises(uf.UnsupportedOpError):
            again(graph, outputs)
        return
    copy = again(graph, outputs)
    got = copy.run({item.name: feeds[item.name] for item in copy.inputs}, engine="reference")
    for output, want in zip(outputs, sample.expected, strict=True):
        assert_matches(got[output.name], want, sample.tolerance)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (small_models.transformer, small_models.tokens(2, 5)),
        (small_models.residual_network, {"image": normal(2, 3, 9, 12)}),
    ],
)
@pytest.mark.filterwarnings("ignore:SameDiff can run .* but not train it")  # of the file of gradients
def test_onnx_models_keep_their_names_sizes_and_gradients(model, feeds, tmp_path, again):
    graph = uf.load(model(tmp_path / "model.onnx"))
    copy = again(graph)
    assert [(item.name, item.shape) for item in copy.inputs] == [(item.name, item.shape) for item in graph.inputs]
    assert_same_results(graph, copy, feeds)
    weights = [item.name for item in graph.unfreeze()]
    assert [item.name for item in copy.unfreeze()] == weights
    losses = [ops.sum(ops.sin(item.outputs[0])).rename("loss") for item in (graph, copy)]
    wanted = graph.gradients(feeds, of=losses[:1], wrt=weights, engine="reference")
    gradients = uf.grad(losses[0], weights)
    written = again(graph, gradients).run(feeds, engine="reference").values()
    for name, from_file in zip(weights, written, strict=True):
        assert_matches(from_file, wanted[name], 1e-4)
    for name, got in copy.gradients(feeds, of=losses[1:], wrt=weights, engine="reference").items():
        assert_matches(got, wanted[name], 1e-4)


def test_nested_branches_and_loops(again):
    graph = uf.Graph()
    x, limit = graph.placeholder("x", "float32", ("n",)), graph.placeholder("limit", "int64", ())

    def body(count, value, last):
        def grown():
            return ops.while_loop(lambda v: ops.sum(abs(v)) < 9, lambda v: v * 3 + x, value, max_iterations=9)

        return count + 1, ops.cond(ops.equal(count % 2, 0), grown, lambda: -x), np.float32(7)

    ops.while_loop(lambda count, *rest: count < limit, body, (np.int64(0), x, np.float32(0)))
    ops.cond(limit > 1, lambda: np.float32(1), lambda: np.float32(2))
    copy = again(graph)
    for count in range(4):
        assert_same_results(graph, copy, {"x": np.float32([1, 2]), "limit": np.int64(count)})


def test_the_file_is_laid_out_as_samediff_does(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("batch", 3))
    ops.sum(ops.relu(x + graph.parameter("b", np.float32([1, 2, 3]))), 1, keepdims=True).rename("y")
    graph.save(tmp_path / "y.fb")
    flat = records.decode(records.FlatGraph, (tmp_path / "y.fb").read_bytes())
    assert [(node.op_type, node.op_number) for node in flat.nodes] == [(21, -5176033361941572836), (10, 39), (6, 0)]
    assert [(item.id.first, item.kind) for item in flat.variables] == [(1, 3), (2, 0), (3, 2), (4, 2), (5, 2)]
    last, bias = flat.nodes[-1], flat.variables[1].array
    assert (last.dimensions, last.b_args, last.output_positions, last.setting("keepDims")) == (
        (1,),
        (True, True),
        (4,),
        True,
    )
    assert (bias.shape, bias.byte_order, bytes(bias.buffer[:4])) == ((1, 3, 1, 8192, 1, 99), 1, b"\x3f\x80\0\0")
    assert (flat.placeholders, flat.variables[0].shape) == (["x"], (-1, 3))


def test_checks_and_strings_survive(again):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ())
    graph.constant("words", np.array(["", "é", b"\xff"], object))
    ops.check(x, x > 0).rename("y")
    copy = again(graph)
    assert (copy["words"].value.tolist(), copy["x"].shape) == (["", "é", b"\xff"], ())
    assert copy.run({"x": 2.0})["y"] == 2
    with pytest.raises(uf.OpError, match="assertion"):
        copy.run({"x": -2.0})


def test_draws_are_left_to_the_generator_of_nd4j(again):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (2000,))
    ops.dropout(x, 0.2).rename("dropped")
    ops.random_normal([2000], 3.0, 2.0, ops.random_seed(x)).rename("normal")
    ops.random_uniform([2000], 3.0, 5.0, ops.random_seed(x)).rename("uniform")
    ops.random_bernoulli([2000], 0.2, ops.random_seed(x)).rename("coin")
    copy = again(graph)
    first, second = (copy.run({"x": np.ones(2000, np.float32)}, engine="reference") for _ in range(2))
    assert np.unique(first["dropped"]).tolist() == [0, 1.25]
    moments = [(array.mean(), array.std()) for array in first.values()]
    np.testing.assert_allclose(moments, [(1, 0.5), (3, 2), (4, 3**-0.5), (0.2, 0.4)], rtol=0.15)
    assert not any(np.array_equal(first[name], second[name]) for name in first)


def test_all_that_cannot_be_written_is_listed_and_the_old_file_stays(tmp_path):
    graph, path = uf.Graph(), tmp_path / "old.fb"
    x = graph.placeholder("x", "float32", (2, 2))
    ops.eigh(x), ops.complex(x, x), ops.alpha_dropout(x)
    path.write_bytes(b"old")
    with pytest.raises(uf.UnsupportedOpError, match=r"old\.fb") as caught:
        graph.save(path)
    assert caught.value.ops == ("alpha_dropout", "complex", "eigh")
    assert path.read_bytes() == b"old"


def regression():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("batch", 2))
    return graph, ops.mean(ops.square(x @ graph.parameter("w", normal(2, 3)) - 1)).rename("loss")


RATE = uf.schedules.Warmup(uf.schedules.Piecewise({0: 0.1, 3: 0.05}), 5)
OPTIMIZERS = [
    uf.optim.SGD(RATE, weight_decay=0.1, l1=0.01),
    uf.optim.SGD(0.1, uf.schedules.Step(0.9, 0.5, 2), nesterov=True, variant="samediff"),
    uf.optim.AdaDelta(),
    *(getattr(uf.optim, name)(RATE, variant="samediff") for name in ("AdamW", "Nadam", "AMSGrad", "AdaMax")),
    *(getattr(uf.optim, name)(0.1, variant="samediff") for name in ("AdaBelief", "AdaGrad", "RMSProp")),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
def test_training_resumes_where_it_stopped(optimizer, again):
    (graph, loss), batch = regression(), {"x": normal(4, 2)}
    trainer = uf.Trainer(loss, optimizer, "reference")
    trainer.step(batch), trainer.step(batch)
    copy = again(graph)
    for each in (trainer, uf.Trainer.from_config(copy, "reference")):
        each.step(batch), each.step(batch)
    assert_matches(copy["w"].value, graph["w"].value)


def test_an_optimiser_that_samediff_lacks_is_left_out_with_a_warning(again):
    graph, loss = regression()
    uf.Trainer(loss, uf.optim.Adam())
    with pytest.warns(UserWarning, match="without a training config.*variant='samediff'"):
        copy = again(graph)
    with pytest.raises(uf.TrainingError, match="no training config"):
        uf.Trainer.from_config(copy)


def nodes_of(graph, path):
    graph.save(path)
    return records.decode(records.FlatGraph, path.read_bytes()).nodes


def test_a_node_has_the_name_of_its_output(tmp_path):
    """SameDiff wires a node to the variable of its name."""
    text = "m (float[2] x) => (float[2] z) { [z] y = Relu(x) \n [y] z = Tanh(y) }"
    nodes = nodes_of(uf.load(write_onnx(tmp_path / "m.onnx", text)), tmp_path / "m.fb")
    assert [(node.op_name, node.name, *node.output_names) for node in nodes] == [("relu", "y", "y"), ("tanh", "z", "z")]


def test_ops_that_samediff_cannot_load_or_differentiate_are_spelled_with_others(tmp_path):
    graph = uf.Graph()
    x = ops.transpose(ops.broadcast_to(graph.parameter("w", normal(3)), (2, 3)), (1, 0))
    ops.cross_entropy(ops.mish(ops.where(x > 0, x, 0)), graph.placeholder("labels", "int64", (3,)))
    names = {node.op_name for node in nodes_of(graph, tmp_path / "m.fb")}
    assert {"permute", "reverse_sequence"} <= names
    assert not {"transpose", "mish", "log_softmax"} & names


def test_a_same_convolution_names_its_padding_mode(tmp_path):
    graph = uf.Graph()
    ops.conv(graph.placeholder("x", "float32", (1, 1, 4, 4)), normal(1, 1, 3, 3), padding="same")
    assert nodes_of(graph, tmp_path / "m.fb")[-1].setting("paddingMode") == "SAME"


@pytest.mark.parametrize("dtype", ["bfloat16", "uint16", "uint32", "uint64"])
def test_arrays_are_stored_as_nd4j_reads_them(dtype, tmp_path, again):
    graph = uf.Graph()
    stored = graph.constant("stored", ops.cast(np.array([1, 300]), dtype))
    assert_same_results(graph, again(graph, [(stored + stored).rename("y")]), {})
    array = records.decode(records.FlatGraph, (tmp_path / "graph.fb").read_bytes()).variables[0].array
    assert (array.dtype, array.byte_order) in {(17, 0), (12, 0), (9, 1), (10, 1)}


def test_the_six_word_shape_of_a_scalar_is_read():
    flat = records.FlatArray([0, 0, 1, 8192, 1, 99], b"\x3f\x80\0\0", 5, byte_order=1)
    assert_matches(arrays.from_flat(flat), np.float32(1))


def test_what_samediff_cannot_train_is_named(tmp_path):
    graph = uf.Graph()
    ops.det(graph.parameter("w", normal(2, 2)))
    with pytest.warns(UserWarning, match="but not train it.*matrix_determinant"):
        graph.save(tmp_path / "m.fb")
    graph.freeze()
    graph.save(tmp_path / "m.fb")
