"""The forms of network layers that ONNX's node tests leave out, and which of their tensors are weights."""

import numpy as np
import pytest
from onnx import helper

import unfreeze as uf
from tests.support.onnx_layers import assert_agrees, check_layer, levels, model_of, normal, weight_names

f32, i32, i64 = np.float32, np.int32, np.int64
IMAGE = normal(2, 4, 6, 7)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmaxes_take_their_axis_by_version(op, opset):
    check_layer(op, opset, IMAGE)
    check_layer(op, opset, IMAGE, axis=2)


def test_dropout_is_off_unless_asked_for():
    check_layer("Dropout", 7, IMAGE, ratio=0.9)
    check_layer("Dropout", 13, IMAGE, f32(0.9), False, outputs="y,mask")
    feeds = {"x": np.ones(4000, f32), "training": np.array(True)}
    node = helper.make_node("Dropout", ["x", "ratio", "training"], ["y", "mask"], seed=1)
    graph = uf.onnx.from_model(model_of([node], feeds, {"ratio": f32(0.75)}, ["y", "mask"]))
    got = graph.run(feeds)
    assert 0.22 < got["mask"].mean() < 0.28
    np.testing.assert_array_equal(got["y"], 4 * got["mask"])
    np.testing.assert_array_equal(graph.run(feeds | {"training": False})["y"], feeds["x"])


def test_gemm_with_a_computed_matrix():
    nodes = [helper.make_node("Reshape", ["w", "shape"], ["b"]), helper.make_node("Gemm", ["x", "b"], ["y"])]
    feeds = {"x": f32([[1, 2]])}
    graph = uf.onnx.from_model(model_of(nodes, feeds, {"w": f32([1, 2, 3, 4]), "shape": i64([2, 2])}, ["y"]))
    assert graph.run(feeds)["y"].tolist() == [[7, 10]]
    assert weight_names(graph) == {"w"}


def test_a_plain_initializer_of_a_product_is_trainable():
    graph, feeds = check_layer("MatMul", 13, f32([[1, 2]]), normal(2, 1))
    assert weight_names(graph) == {"x1"}
    assert graph.gradients(feeds, "y", "x1")["x1"].tolist() == [[1], [2]]


def test_average_pools_with_uneven_padding():
    graph, feeds = check_layer("AveragePool", 11, f32([[[1, 2, 3, 4]]]), kernel_shape=[2], pads=[0, 1])
    assert graph.run(feeds)["y"].ravel().tolist() == [1.5, 2.5, 3.5, 4]
    x = np.arange(12, dtype=f32).reshape(1, 1, 6, 2)
    graph, feeds = check_layer("AveragePool", 19, x, kernel_shape=[5, 1], auto_pad="SAME_LOWER", count_include_pad=1)
    columns = [[1.2, 2.4, 4, 6, 5.6, 4.8], [1.8, 3.2, 5, 7, 6.4, 5.4]]
    np.testing.assert_allclose(graph.run(feeds)["y"][0, 0].T, columns, rtol=1e-6)


@pytest.mark.parametrize(
    "geometry",
    [
        {"pads": [0, 1, 2, 0]},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "VALID"},
        {"pads": [1, 0, 1, 1], "ceil_mode": 1},
        {"dilations": [2, 2], "ceil_mode": 1},
    ],
    ids=str,
)
def test_pooling(geometry):
    geometry = {"kernel_shape": [3, 2], "strides": [2, 3], **geometry}
    check_layer("LpPool", 22, IMAGE, p=3, **geometry)
    for flag in (0, 1):
        check_layer("AveragePool", 22, IMAGE, count_include_pad=flag, **geometry)
        check_layer("MaxPool", 12, IMAGE, outputs="y,indices", storage_order=flag, **geometry)


def test_unpooling_reads_indices_in_the_given_shape():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        helper.make_node("MaxPool", ["x"], ["pooled", "indices"], **window),
        helper.make_node("MaxUnpool", ["pooled", "indices", "shape"], ["y"], **window),
    ]
    model = model_of(nodes, {"x": IMAGE}, {"shape": i64(IMAGE.shape)}, ["y"])
    assert_agrees(uf.onnx.from_model(model), model, {"x": IMAGE})


@pytest.mark.parametrize("opset", [7, 11])
@pytest.mark.parametrize(
    "geometry",
    [
        {"pads": [0, 1, 2, 0], "output_padding": [1, 0], "dilations": [1, 2]},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "SAME_UPPER"},
        {"output_shape": [12, 14]},
        {"output_shape": [12, 14], "auto_pad": "SAME_UPPER"},
    ],
    ids=str,
)
def test_transposed_convolution(opset, geometry):
    graph, _ = check_layer(
        "ConvTranspose", opset, IMAGE, normal(4, 3, 3, 3), normal(6), group=2, strides=[2, 2], **geometry
    )
    assert weight_names(graph) == {"x1", "x2"}


def test_deformable_convolution():
    operands = IMAGE, normal(6, 2, 2, 3), normal(2, 24, 3, 5), normal(6), normal(2, 12, 3, 5)
    check_layer(
        "DeformConv", 19, *operands, group=2, offset_group=2, strides=[2, 1], pads=[1, 1, 0, 1], dilations=[1, 2]
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_resizes(mode):
    check_layer("Upsample", 7, IMAGE, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    check_layer("Upsample", 9, IMAGE, f32([1, 1, 2.5, 3]), mode=mode, fed=2)
    check_layer("Resize", 10, IMAGE, f32([1, 1, 0.6, 1.7]), mode=mode)
    check_layer("Resize", 11, IMAGE, f32([]), f32([]), i64([2, 4, 9, 3]), mode=mode)
    check_layer(
        "Resize", 11, IMAGE, f32([]), f32([1, 1, 0.7, 2]), mode=mode, coordinate_transformation_mode="asymmetric"
    )


def test_regions():
    boxes = f32([[1, 0.4, 1, 9, 7.6], [0, 5, 5, 20, 20], [1, 3, 3, 3, 3], [0, -9, -9, -4, 2]])
    check_layer("MaxRoiPool", 7, IMAGE, boxes, pooled_shape=[2, 3], spatial_scale=0.5)
    for opset in (10, 16):
        check_layer("RoiAlign", opset, IMAGE, boxes[:2, 1:], i64([1, 0]), output_height=2, spatial_scale=0.5)
    check_layer("GridSample", 16, IMAGE, normal(2, 3, 2, 2), mode="bicubic")


@pytest.mark.parametrize(("opset", "shape", "extra"), [(7, (4, 6, 7), {"spatial": 0}), (9, (4,), {}), (15, (4,), {})])
def test_running_statistics_are_not_weights(opset, shape, extra):
    vectors = [abs(normal(*shape)) for _ in range(4)]
    graph, _ = check_layer("BatchNormalization", opset, IMAGE, *vectors, **extra)
    assert weight_names(graph) == {"x1", "x2"}


def test_running_statistics_are_not_weights_in_training_mode():
    vectors = [abs(normal(4)) for _ in range(4)]
    graph, _ = check_layer("BatchNormalization", 15, IMAGE, *vectors, training_mode=1, outputs="y,mean,variance")
    assert weight_names(graph) == {"x1", "x2"}


def test_group_normalization_once_had_a_scale_for_each_group():
    scale, bias, feeds = normal(2), normal(2), {"x": IMAGE}
    node = helper.make_node("GroupNormalization", ["x", "scale", "bias"], ["y"], num_groups=2)
    old = model_of([node], feeds, {"scale": scale, "bias": bias}, ["y"], 18)
    new = model_of([node], feeds, {"scale": scale.repeat(2), "bias": bias.repeat(2)}, ["y"], 21)
    assert_agrees(uf.onnx.from_model(old), new, feeds)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "activations", "extra"),
    [
        ("RNN", 1, ["Elu"], {"activation_alpha": [0.5, 0.7]}),
        ("GRU", 3, ["Sigmoid", "Tanh"], {"linear_before_reset": 1}),
        ("GRU", 3, ["Sigmoid", "Softsign"], {"clip": 0.8}),
        ("LSTM", 4, ["Sigmoid", "Tanh", "Tanh"], {"input_forget": 1}),
        (
            "LSTM",
            4,
            ["HardSigmoid", "LeakyRelu", "Tanh"],
            {"activation_alpha": [0.3, 0.1, 0.2, 0.4], "activation_beta": [0.4, 0.6]},
        ),
    ],
)
def test_recurrent_layers(op, gates, activations, extra, direction):
    sides = 1 + (direction == "bidirectional")
    operands = [normal(4, 3, 5), normal(sides, 2 * gates, 5), normal(sides, 2 * gates, 2), normal(sides, 4 * gates)]
    operands += [
        i32([4, 1, 3]),
        normal(sides, 3, 2),
        *([normal(sides, 3, 2), normal(sides, 6)] if op == "LSTM" else []),
    ]
    settings = {"direction": direction, "hidden_size": 2, "activations": activations * sides, **extra}
    graph, _ = check_layer(op, 7, *operands, outputs="y,h,c" if op == "LSTM" else "y,h", **settings)
    assert weight_names(graph) == {"x1", "x2", "x3"} | ({"x7"} if op == "LSTM" else set())


def test_settings_are_not_weights():
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Cast", ["shape"], ["extents"], to=1),
        helper.make_node("Mul", ["extents", "growth"], ["grown"]),
        helper.make_node("Cast", ["grown"], ["sizes"], to=7),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["large"]),
        helper.make_node("Concat", ["ones", "zoom"], ["scales"], axis=0),
        helper.make_node("Resize", ["large", "", "scales"], ["larger"]),
        helper.make_node("RotaryEmbedding", ["x", "cos", "sin", "positions"], ["turned"]),
        helper.make_node("PRelu", ["turned", "slope"], ["scores"]),
        helper.make_node("NegativeLogLikelihoodLoss", ["scores", "labels", "shares"], ["loss"]),
    ]
    feeds = {
        "x": normal(1, 2, 3, 4),
        "zoom": f32([2, 1]),
        "positions": i64([[0, 2, 1]]),
        "labels": levels(i64, 1, 3, 4, low=0, high=2),
    }
    stored = {"growth": f32([1, 1, 2, 2]), "ones": f32([1, 1]), "cos": normal(3, 2), "sin": normal(3, 2)}
    model = model_of(nodes, feeds, stored | {"slope": f32([0.2]), "shares": f32([1, 3])}, ["larger", "loss"], 23)
    assert_agrees(graph := uf.onnx.from_model(model), model, feeds)
    assert weight_names(graph) == {"slope"}


def test_the_gradient_op_can_be_taken_at_other_values():
    nodes = [
        helper.make_node("Mul", ["a", "b"], ["product"]),
        helper.make_node("Mul", ["product", "a"], ["y"]),
        helper.make_node("Gradient", ["c", "c"], ["da", "db"], domain="ai.onnx.preview.training", xs=["a", "b"], y="y"),
    ]
    feeds = {"a": f32([2]), "b": f32([3]), "c": f32([5])}
    got = uf.onnx.from_model(model_of(nodes, feeds, {}, ["da", "db"])).run(feeds)
    assert (got["da"], got["db"]) == (50, 25)
