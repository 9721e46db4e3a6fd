"""Whole graphs that we write: models, random graphs, training configs, each dtype, draws and sorting."""

import models
import numpy as np
import pytest

import unfreeze as uf
from tests.engine.differential import graphs
from tests.formats.samediff.test_samediff_writing import OPTIMIZERS, regression
from tests.support import small_models
from tests.support.helpers import assert_matches, normal
from tests.support.nd4j_driver import JAVA_NAMES
from tests.with_nd4j.differences import each
from tests.with_nd4j.our_files import save_or_skip
from unfreeze import ops


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ours.fb"


def assert_same_results(nd4j, graph, feeds, path, outputs, tolerance=None):
    got = nd4j.run(path, feeds, [output.name for output in outputs])
    for name, want in graph.run(feeds, outputs, "reference").items():
        assert_matches(got[name], want, tolerance)


TOKENS = np.array([[101, 7592, 2088, 7592, 102], [101, 2748, 102, 0, 0]])
SENTENCES = {"input_ids": TOKENS, "attention_mask": np.sign(TOKENS), "token_type_ids": 0 * TOKENS}
MODELS = {
    "transformer": (small_models.transformer, small_models.tokens(2, 5)),
    "residual": (small_models.residual_network, {"image": normal(2, 3, 9, 12)}),
    "LSTM": (lambda _: models.lstm_file(), {"x": normal(4, 2, 128)}),
    "ResNet-18": (lambda _: models.resnet18_file(), {"pixel_values": normal(2, 3, 224, 224)}),
    "MiniLM": (lambda _: models.minilm_file(), SENTENCES),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_from_onnx(name, nd4j, path):
    file, feeds = MODELS[name]
    graph = uf.load(file(path.with_suffix(".onnx")))
    graph.save(path)
    assert_same_results(nd4j, graph, feeds, path, graph.outputs, 1e-3)
    if name == "LSTM":  # SameDiff trains no loop, and only one of a fixed length is written out
        graph.set_shape("x", feeds["x"].shape)
    weights, first = [item.name for item in graph.unfreeze()], graph.outputs[0]
    cotangent = normal(*graph.run(feeds, [first], "reference")[first.name].shape)
    loss = ops.sum(first * cotangent).rename("loss")
    graph.save(path, [loss])
    nd4j.ask("load", path=path, feeds=feeds)
    got = nd4j.ask("gradients", loss="loss", names=weights)
    wanted = graph.gradients(feeds, loss, weights, engine="reference")
    largest = max(np.linalg.norm(want) for want in wanted.values())
    for weight, want in wanted.items():  # some, such as that of a key's bias, are nothing but rounding
        assert np.linalg.norm(got[weight] - want) <= 2e-3 * np.linalg.norm(want) + 1e-6 * largest, weight


@pytest.mark.parametrize("seed", each("random graphs", [("graph", seed) for seed in range(100)]))
def test_random_graph(seed, nd4j, path):
    case = graphs.from_seed(seed)
    arrays = [array for array in case.values[0].values() if isinstance(array, np.ndarray)]
    if case.graph._data.run_counter is not None or not all(array.dtype in JAVA_NAMES for array in arrays):
        pytest.skip("draws, or a dtype that ND4J lacks")
    if not all(array.size and (array.dtype == object or np.isfinite(array).all()) for array in arrays):
        pytest.skip("an empty tensor, NaN or infinity")
    save_or_skip(case.graph, path, case.outputs)
    got = nd4j.run(path, case.feeds[0], [output.name for output in case.outputs])
    for output in case.outputs:
        is_narrow = any(array.dtype.name in ("float16", "bfloat16") for array in arrays)
        assert_matches(got[output.name], case.values[0][output], 3e-2 if is_narrow else 1e-3)


SCHEDULES = [
    uf.schedules.Exponential(0.1, 0.9),
    uf.schedules.Inverse(0.1, 0.5, 2.0),
    uf.schedules.Sigmoid(0.1, 0.5, 3),
    uf.schedules.Warmup(0.1, 4),
]


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, *map(uf.optim.SGD, SCHEDULES)], ids=lambda x: type(x).__name__)
def test_training_resumes_there_and_back_here(optimizer, nd4j, path):
    (graph, loss), batch = regression(), {"x": normal(4, 2)}
    trainer = uf.Trainer(loss, optimizer, "reference")
    trainer.step(batch), trainer.step(batch)
    graph.save(path)
    nd4j.ask("load", path=path, feeds=batch)
    nd4j.ask("fit"), nd4j.ask("fit"), nd4j.ask("save", path=path)
    trainer.step(batch), trainer.step(batch)
    copy = uf.load(path)
    assert_matches(copy["w"].value, graph["w"].value, 1e-4)
    trainer.step(batch), uf.Trainer.from_config(copy, "reference").step(batch)
    assert_matches(copy["w"].value, graph["w"].value, 1e-4)


@pytest.mark.parametrize("dtype", JAVA_NAMES, ids=str)
def test_arrays_of_each_dtype(dtype, nd4j, path):
    graph = uf.Graph()
    values = np.array(["", "ab", "c"], object) if dtype == np.object_ else np.array([0, 300, -2]).astype(dtype)
    outputs = [ops.identity(graph.constant("stored", values)).rename("y")]
    graph.save(path, outputs)
    assert_same_results(nd4j, graph, {}, path, outputs)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize("shape", [(2, 7), ("rows", "columns")], ids=["static", "open"])
def test_sorting_is_stable(dtype, shape, nd4j, path):
    graph, values = uf.Graph(), np.array([[3, -0.0, 3, 0, -5e9, 1, 3], [2, 2, -1, 5e9, -1, 0, 2]])
    x = graph.placeholder("x", dtype, shape)
    outputs = [ops.argsort(x), ops.argsort(x, descending=True), ops.argsort(x, 0), *ops.top_k(x, 3)]
    graph.save(path, outputs)
    assert_same_results(nd4j, graph, {"x": values.astype(np.int64).astype(dtype)}, path, outputs)


def test_draws_and_dropout(nd4j, path):
    graph = uf.Graph()
    x = graph.parameter("x", np.ones(4000, np.float32))
    ops.sum(ops.dropout(x, 0.2).rename("dropped")).rename("loss")
    ops.random_normal([4000], 3.0, 2.0, ops.random_seed(x)).rename("normal")
    ops.random_uniform([4000], 3.0, 5.0, ops.random_seed(x)).rename("uniform")
    graph.save(path)
    names = ["dropped", "normal", "uniform"]
    first, second = nd4j.run(path, {}, names), nd4j.ask("output", names=names)
    moments = [(first[name].mean(), first[name].std()) for name in names]
    np.testing.assert_allclose(moments, [(1, 0.5), (3, 2), (4, 3**-0.5)], rtol=0.15)
    assert not any(np.array_equal(first[name], second[name]) for name in names)
    assert np.unique(nd4j.ask("gradients", loss="loss", names=["x"])["x"]).tolist() == [0, 1.25]
