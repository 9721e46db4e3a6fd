"""Logits behind probabilities, and new heads."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from scipy import special

import unfreeze as uf
from tests.support.helpers import run_in_onnxruntime
from unfreeze import ops, tuning

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def written_out(z):
    powers = ops.exp(z - ops.max(z, -1, keepdims=True))
    return powers / ops.sum(powers, -1, keepdims=True)


ENDINGS = {
    "softmax": ops.softmax,
    "log_softmax": lambda z: ops.identity(ops.log_softmax(z)),
    "sigmoid": ops.sigmoid,
    "log of softmax": lambda z: ops.log(ops.softmax(z)),
    "exp of log_softmax": lambda z: ops.exp(ops.log_softmax(z)),
    "written out": written_out,
    "reciprocal": lambda z: (e := ops.exp(z)) * ops.reciprocal(ops.expand_dims(ops.sum(e, 1), 1)),
    "logsumexp": lambda z: z - ops.logsumexp(z, -1, keepdims=True),
    "log of sum": lambda z: z - ops.log(ops.sum(ops.exp(z), -1, keepdims=True)),
    "sigmoid written out": lambda z: 1 / (1 + ops.exp(-z)),
    "reshaped": lambda z: ops.reshape(ops.softmax(ops.reshape(z, (-1, 1, 3))), ops.shape(z)),
    "cast": lambda z: ops.cast(ops.softmax(ops.cast(z, "float64")), "float32"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_logits_are_found(ending):
    z = uf.Graph().placeholder("z", "float32", ("n", 3))
    assert tuning.logits(ENDINGS[ending](z)) is z


@pytest.mark.parametrize(
    "ending",
    [
        ops.relu,
        lambda z: ops.softmax(z)[:, 1],
        lambda z: ops.softmax(z)[:, :2],
        lambda z: (e := ops.exp(z)) / ops.sum(e, 1),  # a row's total meets a column
        lambda z: 1 / (2 + ops.exp(-z)),
    ],
)
def test_lookalikes_are_left_alone(ending):
    result = ending(uf.Graph().placeholder("z", "float32", (3, 3)))
    assert tuning.logits(result) is result


def test_losses_on_probabilities_use_the_logits():
    graph, data, labels = uf.Graph(), normal(4, 5, 3) * 30, np.array([0, 2, 1, 1])
    z = graph.placeholder("z", "float32", ("n", "t", 3))
    last, ones = ops.softmax(z)[:, -1], np.eye(3, dtype=np.float32)[labels]
    losses = [
        uf.losses.cross_entropy(last, labels),
        uf.losses.soft_cross_entropy(logits=ops.transpose(last), targets=ones.T, axis=0),
        uf.losses.binary_cross_entropy_with_logits(ops.sigmoid(z)[:, -1], ones),
        uf.losses.cross_entropy(ops.softmax(z, 1)[:, -1] + 0, labels),
        uf.losses.cross_entropy(ops.softmax(z[:, -1], 0), labels),  # not over the classes
    ]

    def entropy(scores):
        return -special.log_softmax(scores, -1)[range(4), labels].mean()

    binary = np.mean(np.logaddexp(0, data[:, -1]) - ones * data[:, -1])
    others = entropy(special.softmax(data, 1)[:, -1]), entropy(special.softmax(data[:, -1], 0))
    expected = [entropy(data[:, -1]), entropy(data[:, -1]), binary, *others]
    np.testing.assert_allclose(list(graph.run({z: data}, losses).values()), expected, rtol=1e-5)


def load(tmp_path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, tmp_path / "in.onnx")
    return uf.load(tmp_path / "in.onnx")


HEADS = {
    "gemm": ("z = Gemm<transB = 1>(h, w, b)", {"w": normal(7, 4), "b": normal(7)}),
    "matmul": ("p = MatMul(h, w) z = Add(b, p)", {"w": normal(4, 7), "b": normal(7)}),
    "no bias": ("z = MatMul(h, w)", {"w": normal(4, 7)}),
    "conv": (
        "i = Reshape(h, image) c = Conv(i, w, b) z = Reshape(c, flat)",
        {"w": normal(7, 4, 1, 1), "b": normal(7), "image": np.array([-1, 4, 1, 1]), "flat": np.array([-1, 7])},
    ),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_new_head_keeps_the_output_and_its_softmax(tmp_path, kind):
    nodes, weights = HEADS[kind]
    text = f"(float[n, 4] x) => (float[n, 7] y) {{ h = Tanh(x) {nodes} y = Softmax(z) }}"
    graph = load(tmp_path, text, **weights)
    graph.unfreeze()
    tuning.replace_head(graph, 5)
    logits, x = tuning.replace_head(graph, 3), normal(6, 4)
    assert logits is graph["z"]
    assert list(graph.parameters) == ["head.weight", "head.bias"]
    graph["head.bias"].value = bias = normal(3)
    weight = graph["head.weight"].value
    expected = special.softmax(np.tanh(x) @ (weight[..., 0, 0].T if kind == "conv" else weight) + bias, -1)
    graph.save(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    (found,) = ReferenceEvaluator(str(tmp_path / "out.onnx")).run(["y"], {"x": x})
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_head_that_is_pooled_channels_last():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 2, 2, 4))
    maps = ops.moveaxis(ops.conv(ops.moveaxis(x, -1, 1), graph.constant("w", normal(7, 4, 1, 1))), 1, -1)
    written_out(ops.mean(maps + graph.constant("b", normal(7)), (1, 2))).rename("y")
    logits, data = tuning.replace_head(graph, 3), normal(5, 2, 2, 4)
    assert graph.outputs == [graph["y"]]
    expected = data.mean((1, 2)) @ graph["head.weight"].value[..., 0, 0].T
    np.testing.assert_allclose(graph.run({x: data}, [logits])[logits.name], expected, atol=1e-6)


def test_refusals_change_nothing():
    graph = uf.Graph()
    hidden = graph.placeholder("x", "float32", ("n", 4)) @ graph.constant("w", normal(4, 4))
    features = ops.layer_norm(hidden)
    with pytest.raises(uf.GraphError, match=r"no head to replace.*layer_norm"):
        tuning.replace_head(graph, 3)
    first, second = (features @ graph.constant(name, normal(4, 7)) for name in "ab")
    with pytest.raises(uf.GraphError, match="choose one"):
        tuning.replace_head(graph, 3)
    ops.take(graph.constant("names", np.arange(7) + 10), ops.argmax(first, 1))
    second + graph.placeholder("old", "float32", ("n", 7))
    before = graph.summary()
    with pytest.raises(uf.GraphError, match="old classes"):
        tuning.replace_head(graph, 3, output=first)
    with pytest.raises(uf.GraphError, match="does not fit"):
        tuning.replace_head(graph, 3, output=second)
    assert graph.summary() == before


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("squeeze", [lambda z: ops.squeeze(z, 1), lambda z: ops.reshape(z, (-1,)), lambda z: z[:, 0]])
def test_a_single_score_gets_its_class_axis_back(tmp_path, squeeze, batch):
    graph, x = uf.Graph(), normal(1 if batch == 1 else 5, 4)
    z = graph.placeholder("x", "float32", (batch, 4)) @ graph.constant("w", normal(4, 1))
    ops.sigmoid(squeeze(z) + graph.constant("b", normal(1))).rename("y")
    graph.save(tmp_path / "model.onnx")
    graph = uf.load(tmp_path / "model.onnx")
    assert tuning.replace_head(graph, 3).shape == (batch, 3)
    graph["head.bias"].value = bias = normal(3)
    graph.save(tmp_path / "new.onnx")
    onnx.checker.check_model(tmp_path / "new.onnx", full_check=True)
    (y,) = ReferenceEvaluator(str(tmp_path / "new.onnx")).run(None, {"x": x})
    assert y == pytest.approx(special.expit(x @ graph["head.weight"].value + bias), abs=1e-6)


def test_a_zip_map_follows_a_new_head(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>
        net (float[n, 2] x) => (float[n, 3] maps) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
            a = MatMul(x, w) p = Softmax(a) maps = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(p) }""")
    scores = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    uf.tuning.replace_head(graph := uf.onnx.from_model(model), 5)
    graph.save(tmp_path / "m.onnx")
    feeds = {"x": np.float32([[1, 2]])}
    ((row,),) = run_in_onnxruntime(tmp_path / "m.onnx", feeds)
    assert row == pytest.approx(dict(zip("01234", graph.run(feeds)["maps"][0], strict=True)))


@pytest.mark.parametrize("batch", [1, "n"])
def test_a_detector_that_regroups_its_scores_is_refused(batch):
    graph = uf.Graph()
    scores = uf.ops.conv(
        graph.placeholder("x", "float32", (batch, 3, 4, 4)), graph.constant("w", np.ones((6, 3, 1, 1), "f"))
    )
    rows = uf.ops.transpose(scores, (0, 2, 3, 1))
    uf.ops.concatenate([uf.ops.reshape(rows, [uf.ops.size(rows, 0), -1, 2])] * 2, 1)
    with pytest.raises(uf.GraphError, match="groups the scores by their old number"):
        uf.tuning.replace_head(graph, 5, output=scores)
    assert scores.shape == (batch, 6, 4, 4)
