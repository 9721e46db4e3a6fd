"""Which stored tensors are weights, and what exporters did to those."""

import numpy as np
import onnx
import pytest
import scipy.signal

import unfreeze as uf
from tests.support.command_line import call
from tests.support.helpers import assert_matches, normal, run_in_onnxruntime, write_onnx
from unfreeze import ops


def fourier(size, window):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    return np.concatenate([np.cos(angles), -np.sin(angles)]) * scipy.signal.get_window(window, size)


def mel(bins, bands):
    edges = np.geomspace(2, bins, bands + 2)
    return np.stack([np.interp(np.arange(bins), edges[k : k + 3], [0, 1, 0]) for k in range(bands)], 1)


def constant_q(size):
    rows = [scipy.signal.get_window("hann", n) * np.cos(50 * np.arange(n) / n) for n in range(size, size // 2, -8)]
    return np.stack([np.pad(row, (size - len(row)) // 2) for row in rows])


TABLES = {
    "Fourier basis": fourier(16, "boxcar").T,
    "Fourier basis under a Hann window": fourier(400, "hann").T,
    "Fourier basis under a Kaiser window": fourier(256, ("kaiser", 8)).T,
    "mel bank": mel(129, 20),
    "constant-Q basis": constant_q(256).T,
    "positions": np.sin(np.outer(np.arange(64), 1e4 ** -np.linspace(0, 1, 32))),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_from_a_formula_is_left_until_it_has_been_trained(name, dtype):
    table = TABLES[name]
    for array, is_weight in ((table, False), (table + 0.03 * normal(*table.shape), True)):
        graph = uf.Graph()
        x = graph.placeholder("x", dtype, ("n", len(table))) @ graph.constant("table", array.astype(dtype))
        x @ graph.constant("w", normal(table.shape[1], 2, dtype=dtype))
        assert [item.name for item in graph.unfreeze()] == ["table"] * is_weight + ["w"]
        assert graph.unfreeze("table")[0].kind == "parameter"


@pytest.mark.parametrize(
    "table", [np.ones((32, 32)), np.eye(32), np.arange(1024).reshape(32, 32), np.sin(np.arange(1024)).reshape(32, 32)]
)
def test_weights_that_were_written_by_hand_are_taken(table):
    graph = uf.Graph()
    graph.placeholder("x", "float32", ("n", 32)) @ graph.constant("w", np.float32(table))
    assert [item.name for item in graph.unfreeze()] == ["w"]


def test_the_constants_around_a_detector():
    graph = uf.Graph()

    def stored(name, values, *shape):
        return graph.constant(name, np.float32(values).reshape(shape or np.shape(values)))

    x = graph.placeholder("x", "float32", ("n", 3, 8, 8))
    x = (x - stored("mean", [0.48145466, 0.4578275, 0.40821073], 3, 1, 1)) * stored(
        "gain", [3.7226, 3.8269, 3.6259], 3, 1, 1
    )
    x = x * stored("window", np.hanning(8))
    x = ops.conv(x, stored("blur", np.tile(np.outer([1, 2, 1], [1, 2, 1]), (3, 1, 1, 1)) / 16), groups=3, padding=1)
    x = ops.conv(x, stored("kernel", normal(6, 3, 1, 1)))
    x = x * (ops.erf(x) + stored("one", [1], 1, 1, 1)) * stored("layer_scale", np.full((6, 1, 1), 1e-6))
    x = ops.conv(x, stored("head", normal(4, 6, 1, 1))) + stored("bias", np.zeros(4), 4, 1, 1)
    boxes = ops.sigmoid(ops.transpose(x, (0, 2, 3, 1)))
    (boxes[..., :2] + stored("grid", np.indices((8, 8)).T - 0.5)) * stored("stride", [8, 8])
    ops.exp(boxes[..., 2:]) * stored("anchors", [0.57273, 0.677385])
    assert [item.name for item in graph.unfreeze()] == ["kernel", "layer_scale", "head", "bias"]


def test_the_zeros_that_a_recurrence_starts_from():
    graph = uf.Graph()
    x, h, c = graph.placeholder("x", "float32", (1, 3)), *(graph.constant(name, np.zeros((1, 4), "f")) for name in "hc")
    gate = ops.sigmoid(x @ graph.constant("w", normal(3, 4)) + h @ graph.constant("r", normal(4, 4)))
    gate * c + gate
    assert [item.name for item in graph.unfreeze()] == ["w", "r"]


@pytest.mark.parametrize(
    "bias", ["<float b = {0.0}> {", "<float[1] b = {1.0}> {", "{ b = Constant<value = float[1, 1] {0.25}>()"]
)
def test_a_bias_of_one_number(bias, tmp_path):
    text = f"net (float[n, 3] x) => (float[n, 1] y) {bias} h = MatMul(x, w) y = Add(h, b) }}"
    assert {item.name for item in uf.load(write_onnx(tmp_path / "m.onnx", text, w=normal(3, 1))).unfreeze()} == {
        "w",
        "b",
    }


def test_a_norm_without_weights_and_the_reasons_that_inspect_gives(tmp_path):
    text = """net (float[n, 2, 5] x) => (float[n, 2, 5] y) {
        a = InstanceNormalization(x, val_3, val_5) y = InstanceNormalization(a, gamma, beta) }"""
    ones, zeros = np.ones(2, "f"), np.zeros(2, "f")
    path = write_onnx(tmp_path / "m.onnx", text, val_3=ones, val_5=zeros, gamma=ones, beta=zeros)
    assert [item.name for item in uf.load(path).unfreeze()] == ["gamma", "beta"]
    taken, left = call("inspect", path, "--weights").stdout.split("Each weight")[1].split("Not weights")
    assert "gamma" in taken
    assert "the scale of group_norm" in taken
    assert "val_3" in left
    assert "a norm that has no weights" in left


@pytest.fixture
def tied(tmp_path):
    text = "net (int64[n] ids) => (float[n, 11] y) { h = Gather(table, ids) y = MatMul(h, head) }"
    return uf.load(write_onnx(tmp_path / "m.onnx", text, table=normal(11, 6), head=normal(11, 6).T.copy()))


def test_a_tied_embedding_trains_as_one(tied, tmp_path):
    table, ids, cotangent = normal(11, 6), np.array([3, 7, 3]), normal(3, 11)
    assert [item.name for item in tied.unfreeze()] == ["table"]
    uf.Trainer(ops.sum(tied["y"] * cotangent), uf.optim.SGD(0.1)).step({"ids": ids})
    change = cotangent.T @ table[ids]
    np.add.at(change, ids, cotangent @ table)
    table = table - np.float32(0.1) * change
    tied.save(tmp_path / "tuned.onnx", ["y"])
    assert_matches(run_in_onnxruntime(tmp_path / "tuned.onnx", {"ids": ids})[0], table[ids] @ table.T)


def test_half_of_a_tie_gets_a_warning(tied):
    with pytest.warns(UserWarning, match="'head' is a copy of the embedding 'table'"):
        assert [item.name for item in tied.unfreeze("head")] == ["head"]


def test_equal_tensors_that_the_exporter_merged(tmp_path):
    text = """net (float[n, 3] x) => (float[n, 3] y) { %s
        a = LayerNormalization(x, first_weight) b = Relu(a) y = LayerNormalization(b, %s) }"""
    named = text % ("second_weight = Identity(first_weight)", "second_weight")
    graph = uf.load(write_onnx(tmp_path / "m.onnx", named, first_weight=np.ones(3, "f")))
    assert [item.name for item in graph.unfreeze("second*")] == ["second_weight"]
    graph["second_weight"].value = [2, 2, 2]
    graph.save(tmp_path / "apart.onnx")
    saved = onnx.load(tmp_path / "apart.onnx").graph
    assert [onnx.numpy_helper.to_array(item)[0] for item in saved.initializer] == [1, 2]
    graph = uf.load(write_onnx(tmp_path / "m.onnx", text % ("", "first_weight"), first_weight=np.ones(3, "f")))
    with pytest.warns(UserWarning, match="several layers read 'first_weight'"):
        graph.unfreeze()


def test_statistics_move_although_the_file_has_a_momentum_of_one(tmp_path):
    text = "net (float[n, 2] x) => (float[n, 2] y) { y = BatchNormalization<momentum = 1.0>(x, s, b, mean, var) }"
    ones, zeros = np.ones(2, "f"), np.zeros(2, "f")
    graph = uf.load(write_onnx(tmp_path / "m.onnx", text, s=ones, b=zeros, mean=zeros, var=ones))
    graph.unfreeze()
    with pytest.warns(UserWarning, match="momentum of 1"):
        trainer = uf.Trainer(ops.mean(graph["y"] ** 2), uf.optim.SGD(0.01), training_mode="batch_norm")
    trainer.step({"x": (x := normal(8, 2) + 5)})
    assert_matches(graph["mean"].value, np.float32(0.1) * x.mean(0))
