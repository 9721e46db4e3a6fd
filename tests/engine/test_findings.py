"""What random graphs have found, each as small as it can be made."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime
from unfreeze import ops
from unfreeze.core.dtypes import as_dtype


def assert_onnx_agrees(graph, feeds, output, path):
    graph.save(path / "model.onnx", [output])
    want = graph.run(feeds, output, "reference")[output.name]
    assert_matches(uf.load(path / "model.onnx").run(feeds)[output.name], want)
    if all(item.dtype.isbuiltin == 1 for item in graph.inputs):
        assert_matches(run_in_onnxruntime(path / "model.onnx", feeds)[0], want)


@pytest.mark.parametrize("engine", ENGINES)
def test_items_of_a_list_keep_their_rank_in_the_gradient_of_a_branch(engine):
    graph, data = uf.Graph(), normal(2, 3)
    x = graph.placeholder("x", "float32", (None, 3))
    items = ops.make_list([x, 2 * x[:1]])
    y = ops.cond(ops.size(x) > 1, lambda: ops.list_get(items, 0) @ ops.transpose(ops.list_get(items, 1)), lambda: x)
    want = 2 * np.stack([data[0] + data.sum(0), data[0]])
    assert_matches(graph.gradients({x: data}, y, "x", engine=engine)["x"], want)


def test_a_gradient_that_waits_for_sizes_has_a_derivative_and_is_refused_by_writers(tmp_path):
    graph, feeds = uf.Graph(), {"x": normal(1, 1, 4), "w": np.float32([[[1, 2]]])}
    x, w = (graph.placeholder(name, "float32", (1, 1, None)) for name in "xw")
    (slope,) = uf.grad(ops.conv(x, w), [x])
    assert graph.gradients(feeds, slope, "w")["w"].tolist() == [[[3, 3]]]
    for name in ("model.onnx", "model.fb"):
        with pytest.raises(uf.UnsupportedOpError):
            graph.save(tmp_path / name, [slope])


def test_a_gradient_that_waits_for_a_rank_is_refused_by_writers(tmp_path):
    graph = uf.Graph()
    x, w = (graph.placeholder(name, "float32", (1, 1, None)) for name in "xw")
    (slope,) = uf.grad(ops.batch_norm(ops.conv(x, w), *np.ones((4, 1), np.float32)), [x])
    with pytest.raises(uf.UnsupportedOpError):
        graph.save(tmp_path / "model.onnx", [slope])


def test_padding_never_wins_in_a_float_without_infinities():
    x = np.array([[[-2, 0.5]]], as_dtype("float8_e4m3fn"))
    assert ops.max_pool(x, 2, strides=1, padding=1).tolist() == [[[-2, 0.5, 0.5]]]


def test_saved_windows_over_an_axis_that_is_all_padding(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", (1, 2, None))
    y = ops.conv(x, np.ones((3, 2, 1)), np.ones(3), padding=1)
    for output in (y, *uf.grad(y, [x])):
        assert_onnx_agrees(graph, {"x": np.zeros((1, 2, 0))}, output, tmp_path)


def test_a_saved_log_softmax_in_float64_keeps_nan(tmp_path):
    graph = uf.Graph()
    y = ops.log_softmax(graph.placeholder("x", "float64", (2, 3)))
    assert_onnx_agrees(graph, {"x": np.array([[np.inf, 1, 2], [np.nan, 0, 1]])}, y, tmp_path)


def test_a_saved_scan_keeps_the_dtype_of_its_body(tmp_path):
    graph, dtype = uf.Graph(), as_dtype("float8_e4m3fn")
    rows = graph.placeholder("rows", dtype, (2, 3))
    total, _ = ops.scan(lambda total, row: (total + row, None), rows[0], rows)
    assert_onnx_agrees(graph, {"rows": np.ones((2, 3), dtype)}, total, tmp_path)


def test_the_bits_of_a_packed_dtype_are_not_saved(tmp_path):
    graph = uf.Graph()
    with pytest.raises(uf.UnsupportedOpError, match="less than a byte"):
        graph.save(tmp_path / "model.onnx", [ops.bitcast(graph.placeholder("x", "int4", (2,)), "uint8")])


def test_items_of_a_list_are_not_taken_to_have_one_size(tmp_path):
    graph, feeds = uf.Graph(), {"x": normal(5)}
    x = graph.placeholder("x", "float32", (None,))
    items = ops.make_list([x, x[2:]])
    y = ops.iota(ops.size(ops.list_get(items, 0)) - ops.size(ops.list_get(items, 1)))
    for engine in ENGINES:
        assert graph.run(feeds, y, engine)[y.name].tolist() == [0, 1]
    assert_onnx_agrees(graph, feeds, y, tmp_path)


def test_the_narrowest_integers_divide_by_zero_without_a_warning():
    x, y = np.array([[3, -8, 5], [0, -1, 2]]).astype(as_dtype("int4"))
    assert (ops.floor_divide(x, y).tolist(), ops.mod(x, y).tolist()) == ([0, -8, 2], [0, 0, 1])


def test_a_product_in_a_short_sum_overflows_as_in_the_reference():
    graph = uf.Graph()
    x, w = (graph.placeholder(name, "float32", (2, 8)) for name in "xw")
    y, feeds = ops.sum(x * w, axis=0), {"x": np.float32([[-np.inf], [3e38]]).repeat(8, 1), "w": np.full((2, 8), 2.0)}
    for engine in ENGINES:
        assert np.isnan(graph.run(feeds, y, engine)[y.name]).all()


def test_a_scan_without_steps_keeps_its_other_sizes_in_a_samediff_file(tmp_path):
    graph = uf.Graph()
    rows, start = graph.placeholder("rows", "float32", (None, None)), graph.placeholder("start", "float32", ("n",))
    _, sums = ops.scan(lambda total, row: (total, total + row), start, rows)
    graph.save(tmp_path / "model.fb", [ops.sum(sums, axis=0).rename("y")])
    for count in (0, 2):
        feeds = {"rows": np.ones((count, 1)), "start": np.ones(5)}
        assert uf.load(tmp_path / "model.fb").run(feeds)["y"].tolist() == [2 * count] * 5


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_saved_scatter_keeps_nan(mode, tmp_path):
    graph = uf.Graph()
    x, updates = (graph.placeholder(name, "float32", (3,)) for name in ("x", "updates"))
    feeds = {"x": np.float32([np.nan, 1, 2]), "updates": np.float32([0, np.nan, 5])}
    assert_onnx_agrees(graph, feeds, ops.scatter(x, np.array([0, 1, 1]), updates, axis=0, mode=mode), tmp_path)


def test_a_gradient_that_only_the_data_settles_compiles():
    graph = uf.Graph()
    x, w = graph.placeholder("x", "float32", ("n", 2, 3)), graph.placeholder("w", "float32", (2, 3, "taps"))
    y = ops.conv_transpose(x, w, None, graph.placeholder("size", "int64", (1,)), strides=2, padding="same")
    feeds = {"x": normal(2, 2, 3), "w": normal(2, 3, 3, seed=1), "size": [5], "g": normal(2, 3, 5, seed=2)}
    gradients = uf.grad(y, [x, w], [graph.placeholder("g", "float32", (2, "c", "length"))])
    compiled, reference = (graph.run(feeds, gradients, engine) for engine in ("compiled", "reference"))
    for name, want in reference.items():
        assert_matches(compiled[name], want)
    # The result is linear in x, so its gradient must reproduce the weighted sum.
    total = (graph.run(feeds, y, "reference")[y.name] * feeds["g"]).sum()
    assert (compiled[gradients[0].name] * feeds["x"]).sum() == pytest.approx(total, rel=1e-5)


def test_the_saved_gradient_of_cumprod_does_not_multiply_infinity_by_its_start(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", (2, 3))
    (gradient,) = uf.grad(ops.cumprod(x, axis=1), [x], [graph.constant("g", np.float64([[1, 2, 3], [4, 5, 6]]))])
    assert_onnx_agrees(graph, {"x": np.array([[2, 3, np.inf], [1, 2, 3]])}, gradient, tmp_path)


def test_a_narrow_depthwise_convolution_rounds_once():
    x, weight = np.float16([[[300, 300]] * 2]), np.float16([[[300, -299]]] * 2)
    assert ops.conv(x, weight, groups=2).tolist() == [[[300], [300]]]


def test_empty_parts_keep_their_sizes_in_a_samediff_file(tmp_path):
    graph = uf.Graph()
    parts = graph.placeholder("a", "float32", (0, 3)), graph.placeholder("b", "float32", (None, 2))
    graph.save(tmp_path / "model.fb", [ops.concatenate(parts, axis=1).rename("y")])
    assert uf.load(tmp_path / "model.fb").run({"a": np.ones((0, 3)), "b": np.ones((0, 2))})["y"].shape == (0, 5)
