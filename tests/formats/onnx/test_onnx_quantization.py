"""Quantised models: their values, their gradients, and the way back to floats."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import unfreeze as uf
from tests.support.onnx_layers import MICROSOFT, assert_agrees, check_layer, levels, model_of, normal, weight_names
from unfreeze.ops.quantized.packed_blocks import FORMATS

f32, u8, i8 = np.float32, np.uint8, np.int8
node = helper.make_node


def test_long_integer_products_are_exact():
    a, b = levels(u8, 3, 3000, low=200), levels(u8, 3000, 2, low=200)
    graph, feeds = check_layer("MatMulInteger", 10, a, b, u8(1), u8([0, 3]))
    for engine in ("reference", "compiled"):
        np.testing.assert_array_equal(
            graph.run(feeds, engine=engine)["y"], (a.astype(int) - 1) @ (b.astype(int) - [0, 3])
        )


def test_quantized_layers():
    x, ends = (levels(u8, 2, 4, 5, 5), f32(0.02), u8(120)), (f32(0.111), u8(100))  # no sum is a tie
    weight = levels(u8, 6, 2, 3, 3), f32([1, 2, 3, 1, 2, 3]) / 700, u8([128] * 6)
    graph, _ = check_layer(
        "QLinearConv", 10, *x, *weight, *ends, levels(np.int32, 6, low=-999, high=999), group=2, pads=[1] * 4
    )
    assert len(graph.dequantize()) == 2
    check_layer("QLinearAdd", MICROSOFT, *x, levels(u8, 5), f32(0.031), u8(7), *ends)
    check_layer("QLinearMul", MICROSOFT, *x, levels(u8, 5), f32(0.031), u8(7), *ends)
    check_layer("QLinearGlobalAveragePool", MICROSOFT, *x, *ends)
    check_layer(
        "DynamicQuantizeMatMul", MICROSOFT, normal(3, 5), levels(u8, 5, 2), f32([0.1, 0.2]), u8([3, 9]), normal(2)
    )
    check_layer("MatMulIntegerToFloat", MICROSOFT, x[0], levels(u8, 5, 2), x[1], f32([0.1, 0.2]), x[2], u8([3, 9]))


@pytest.mark.parametrize("engine", ["reference", "compiled"])
@pytest.mark.parametrize("depth", [8, 300])
def test_a_dynamically_quantized_model(depth, engine, tmp_path):
    nodes = [
        node("Gather", ["table_quantized", "ids"], ["rows"]),
        node("DequantizeLinear", ["rows", "table_scale", "table_zero"], ["x"]),
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("MatMulInteger", ["q", "w_quantized", "zero", "w_zero"], ["total"]),
        node("Cast", ["total"], ["real"], to=1),
        node("Mul", ["scale", "w_scale"], ["scales"]),
        node("Mul", ["real", "scales"], ["product"]),
        node("Add", ["product", "bias"], ["y"]),
    ]
    stored = {
        "table_quantized": levels(u8, 5, depth),
        "table_scale": f32(0.01),
        "table_zero": u8(99),
        "bias": normal(3),
    }
    stored |= {
        "w_quantized": levels(i8, depth, 3, low=-60, high=60),
        "w_scale": f32([1, 2, 3]) / 99,
        "w_zero": i8([0, 1, 2]),
    }
    table = (stored["table_quantized"].astype(f32) - 99) * f32(0.01)
    w = (stored["w_quantized"] - stored["w_zero"]) * stored["w_scale"]
    feeds = {"ids": np.array([[4, 1], [0, 1]])}
    graph = uf.onnx.from_model(model := model_of(nodes, feeds, stored, ["y"]))
    assert_agrees(graph, model, feeds, engine)
    gradient = graph.gradients(feeds, "y", "x", engine=engine)["x"]
    np.testing.assert_allclose(gradient, np.broadcast_to(w.sum(1), gradient.shape), atol=1e-5)
    assert weight_names(graph) == {"bias"}

    assert [weight.name for weight in graph.dequantize()] == ["table", "w"]
    assert weight_names(graph) == {"table", "w", "bias"}
    assert "w_quantized" not in graph
    graph.save(tmp_path / "float.onnx")
    for version in (graph, uf.load(tmp_path / "float.onnx")):
        got = version.run(feeds, engine=engine)["y"]
        np.testing.assert_allclose(got, table[feeds["ids"]] @ w + stored["bias"], atol=1e-4)
    with pytest.raises(uf.GraphError, match="found none"):
        graph.dequantize()


def test_gradients_pass_through_rounding_but_not_saturation():
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("Transpose", ["q"], ["turned"]),
        node("DequantizeLinear", ["turned", "scale", "zero"], ["rounded"]),
        node("DequantizeLinear", ["w_quantized", "w_scale"], ["weight"], axis=0),
        node("Mul", ["rounded", "weight"], ["y"]),
    ]
    stored = {"scale": f32(0.5), "zero": u8(1), "w_quantized": i8([[2], [3], [4], [5]]), "w_scale": f32([1, 2, 3, 4])}
    feeds = {"x": f32([[-3, 0.25, 1.1, 500]])}
    graph = uf.onnx.from_model(model := model_of(nodes, feeds, stored, ["y"]))
    assert_agrees(graph, model, feeds)
    assert graph.gradients(feeds, "y", "x")["x"].tolist() == [[0, 6, 12, 0]]
    near_the_ends = {"x": f32([[-0.8, -0.7, 127.2, 127.3]])}  # the middle two are only rounded
    assert graph.gradients(near_the_ends, "y", "x")["x"].tolist() == [[0, 6, 12, 0]]
    assert graph.run(feeds | {"q": u8([[1, 1, 1, 3]])})["y"].ravel().tolist() == [0, 0, 0, 20]
    graph.dequantize()  # the limits stay, as quantisers fold a ReLU into them
    np.testing.assert_allclose(graph.run(feeds)["y"].ravel(), [-1, 1.5, 13.2, 2540], rtol=1e-6)
    assert weight_names(graph) == {"w"}


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("Split", [], {"axis": 1, "num_outputs": 2}),
        ("Pad", [np.int64([0, 0, 1, 1, 0, 0, 1, 1])], {}),
        ("Resize", [None, f32([1, 1, 2, 2])], {}),
        ("Resize", [None, f32([1, 1, 2, 2])], {"mode": "linear"}),
        ("MaxPool", [], {"kernel_shape": [2, 2]}),
        ("ReduceMax", [], {}),
        ("Clip", [20.5, 40.5], {}),
        ("Max", [30.5], {}),
    ],
)
def test_gradients_pass_through_ops_on_levels(op, others, attributes):
    """The judge is the same op on floats. The levels are the even numbers, and the bounds lie between them."""
    feeds = {"x": f32(np.random.default_rng(0).permutation(64).reshape(2, 2, 4, 4))}
    names = ["" if item is None else f"other{place}" for place, item in enumerate(others)]
    results = ["m", "rest"] if op in ("Split", "MaxPool") else ["m"]

    def graph_of(nodes, bound):
        given = {
            name: bound(item) if np.ndim(item) == 0 else item for name, item in zip(names, others, strict=True) if name
        }
        return uf.onnx.from_model(model_of(nodes, feeds, given | {"scale": f32(0.5)}, ["y"]))

    plain = graph_of([node(op, ["x", *names], results, **attributes), node("Identity", ["m"], ["y"])], f32)
    nodes = [
        node("QuantizeLinear", ["x", "scale"], ["q"]),
        node(op, ["q", *names], results, **attributes),
        node("DequantizeLinear", ["m", "scale"], ["y"]),
    ]
    quantized = graph_of(nodes, lambda bound: u8(2 * bound))
    values = plain.run(feeds, engine="reference")["y"]
    wanted, got = (graph.gradients(feeds, "y", "x", np.cos(values), "reference")["x"] for graph in (plain, quantized))
    assert wanted.any()
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    quantized.dequantize()
    np.testing.assert_allclose(quantized.run(feeds, engine="reference")["y"], values, atol=0.25)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks(name):
    elements, size, _ = FORMATS[name]
    feeds = {"x": levels(u8, 6 * size)}
    model = model_of(
        [node("DequantizePacked", ["x"], ["y"], format=f"gguf:{name}", shape=[3, 2 * elements])], feeds, {}, ["y"], 29
    )
    with np.errstate(all="ignore"):
        (wanted,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(uf.onnx.from_model(model).run(feeds)["y"], wanted)
