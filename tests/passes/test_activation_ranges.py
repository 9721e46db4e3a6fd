"""Which ranges of activations may change, and what must follow them. ONNX Runtime's integer kernels judge."""

import numpy as np
import pytest

import unfreeze as uf
from tests.formats.tflite.lite_files import Model, layer
from tests.support.helpers import write_onnx
from tests.support.quantized_models import IMAGES, float_network, judged, kernels, quantized, structure
from unfreeze.api.graph import data_of
from unfreeze.formats.tflite.container import LiteFile
from unfreeze.passes.activation_ranges import free_ranges, rescaled, within_reach
from unfreeze.passes.surgery import store


def ranges_of(graph):
    return free_ranges(data_of(graph), graph.outputs)


def widen(graph):
    """Gives every free range half as much room again, and returns the names of their scales."""
    ranges = ranges_of(graph)
    for item, scale in within_reach({item: 1.5 * item.scale for item in ranges}).items():
        store(data_of(graph), rescaled(item, scale, item.zero + 3))
    return sorted(scale.name for item in ranges for scale in item.scales)


@pytest.mark.parametrize("form", ["qdq", "qdq by channel", "operators"])
def test_a_file_with_wider_ranges_gives_the_same_on_the_same_kernels(form, tmp_path):
    small = quantized(float_network(tmp_path / "float.onnx"), form)
    graph = uf.load(small)
    assert len(widen(graph)) >= 3
    graph.save(wider := tmp_path / "wider.onnx")
    got, step = judged(wider, IMAGES), graph["y_scale"].value
    assert 0 < np.abs(got - judged(small, IMAGES)).max() < 4 * step
    assert np.mean(np.abs(got - graph.run(IMAGES)["y"]) > step / 2) < 0.02
    assert (structure(wider), kernels(wider)) == (structure(small), kernels(small))


def small_graph(folder, body, result="float", **tensors):
    """Scales start with s, and zero points with z."""
    text = f"net (float[n, 1, 4] x) => ({result}[n, c, m] y) {{ {body} }}"
    return uf.load(write_onnx(folder / "m.onnx", text, **tensors))


def rounding(x, y, scale="s", zero="z"):
    return f"{y}_q = QuantizeLinear({x}, {scale}, {zero}) {y} = DequantizeLinear({y}_q, {scale}, {zero}) "


S, Z = np.float32(0.03), np.uint8(100)
LEVELS = "a = Sin(x) q = QuantizeLinear(a, s, z) "


@pytest.mark.parametrize(
    ("body", "options"),
    [
        pytest.param(rounding("x", "y"), {}, id="an input"),
        pytest.param(LEVELS + "y = Transpose<perm = [0, 2, 1]>(q)", {"result": "uint8"}, id="an integer output"),
        pytest.param("a = Sigmoid(x)" + rounding("a", "y"), {"s": np.float32(1 / 256)}, id="a power of two"),
        pytest.param(LEVELS + "b = Cast<to = 1>(q) y = Sin(b)", {}, id="levels read as numbers"),
        pytest.param(LEVELS + "y = DequantizeLinear(q, s2, z)", {"s2": 2 * S}, id="levels read by another scale"),
        pytest.param("a = Sin(x)" + rounding("a", "b") + "y = Mul(b, s)", {}, id="a scale with another use"),
        pytest.param(
            LEVELS + "b = Concat<axis = 1>(q, k) y = DequantizeLinear(b, s, z)",
            {"k": np.ones((1, 1, 4), np.uint8)},
            id="stored levels mixed in",
        ),
        pytest.param(
            "a = Sin(x)" + rounding("a", "b") + "c = DequantizeLinear(k, s, z) y = Add(b, c)",
            {"k": np.ones(4, np.uint8)},
            id="a scale shared with a weight",
        ),
    ],
)
def test_a_range_that_something_else_relies_on_stays(body, options, tmp_path):
    assert widen(small_graph(tmp_path, body, **{"s": S, "z": Z} | options)) == []


@pytest.mark.parametrize(("zero", "moved"), [(Z, 103), (np.uint8(0), 0), (np.uint8(128), 128), (np.int8(0), 0)])
def test_a_zero_point_stays_where_it_stands_for_a_relu_or_for_symmetry(zero, moved, tmp_path):
    graph = small_graph(tmp_path, "a = Sin(x)" + rounding("a", "y"), s=S, z=zero)
    assert widen(graph) == ["s"]
    assert graph["z"].value == moved


def test_a_zero_point_that_two_ranges_share_stays(tmp_path):
    body = "a = Sin(x)" + rounding("a", "b") + "c = Cos(b)" + rounding("c", "y", "s2")
    graph = small_graph(tmp_path, body, s=S, s2=S / 3, z=Z)
    assert widen(graph) == ["s", "s2"]
    assert graph["z"].value == Z


def test_a_range_stays_within_the_clip_in_front_of_it(tmp_path):
    limits = {"low": np.float32(0), "high": np.float32(6)}
    graph = small_graph(tmp_path, "a = Clip(x, low, high)" + rounding("a", "y"), s=S * 0.7, z=np.uint8(0), **limits)
    widen(graph)
    assert graph["s"].value == pytest.approx(6 / 255)


@pytest.mark.parametrize(("between", "count"), [("AveragePool<kernel_shape = [2]>(b)", 1), ("Add(b, b)", 2)])
def test_equal_scales_are_one_range_unless_arithmetic_lies_between(between, count, tmp_path):
    body = "a = Sin(x)" + rounding("a", "b") + f"c = {between}" + rounding("c", "y", "s2", "z2")
    assert len(ranges_of(small_graph(tmp_path, body, s=S, z=Z, s2=S, z2=Z))) == count


@pytest.mark.parametrize(("factors", "kept"), [((9, 0.1), 2), ((20, 0.05), 0), ((0.001, 1000), 2)])
def test_a_result_gets_no_scale_far_below_that_of_its_operand(factors, kept, tmp_path):
    body = "a = Sin(x)" + rounding("a", "b") + "c = Add(b, b)" + rounding("c", "y", "s2")
    ranges = ranges_of(small_graph(tmp_path, body, s=S, s2=S, z=Z))
    assert len(within_reach({item: S * factor for item, factor in zip(ranges, factors, strict=True)})) == kept


def test_a_bias_that_two_layers_share_holds_both_their_ranges(tmp_path):
    layers = "v = DequantizeLinear(w, sw) u = DequantizeLinear(bias, sb) c = Conv(b, v, u)"
    body = "a = Sin(x)" + rounding("a", "b") + layers + rounding("c", "d", "s2") + "y = Conv(d, v, u)"
    weights = {"w": np.full((1, 1, 2), 9, np.int8), "sw": S, "bias": np.int32([70]), "sb": S * S}
    assert widen(small_graph(tmp_path, body, s=S, s2=S, z=Z, **weights)) == []


def test_a_tflite_file_keeps_the_rules_of_its_kernels(tmp_path):
    model = Model()
    y = layer(
        model,
        "CONV_2D",
        model.input((1, 4, 4, 3), "int8", scale=0.01),
        (4, 1, 1, 3),
        "int8",
        0.01,
        0.03,
        (1, 4, 4, 4),
        9,
        stride_w=1,
        stride_h=1,
    )
    window = {"stride_w": 4, "stride_h": 4, "filter_width": 4, "filter_height": 4}
    y = model.op("AVERAGE_POOL_2D", [y], model.tensor((1, 1, 1, 4), "int8", 0.03, 9), "Pool2D", **window)
    model.give(layer(model, "FULLY_CONNECTED", y, (5, 4), "int8", 0.03, 0.011, (1, 5)))
    graph = uf.load(path := model.save(tmp_path / "m.tflite"))
    (before,) = graph.run({graph.inputs[0]: model.feeds[0]}).values()
    widen(graph)
    graph.save(path)
    (after,) = uf.load(path).run({graph.inputs[0].name: model.feeds[0]}).values()
    assert np.abs(after.astype(int) - before).max() <= 6
    subgraph = LiteFile(path.read_bytes()).model.subgraphs[0]
    _, (pooled, result), (_, weight, bias, output) = (
        [subgraph.tensors[index].quantization for index in (*operator.inputs, *operator.outputs)]
        for operator in subgraph.operators
    )
    assert (*pooled.scale, *pooled.zero_point) == (*result.scale, *result.zero_point) == (pytest.approx(0.045), 12)
    np.testing.assert_allclose(bias.scale, result.scale * weight.scale, 1e-6)
    assert output.scale == np.float32(0.011)
