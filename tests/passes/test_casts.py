"""Float16 and bfloat16 are how numbers are stored, and not how a run computes."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, run_in_onnxruntime, write_onnx
from unfreeze import ops

NORM = """<ir_version: 8, opset_import: ["" : 13]> norm (float16[n, 4] x) => (float16[n, 4] y) {
    mean = ReduceMean<axes = [-1]>(x) centred = Sub(x, mean) squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares) safe = Add(variance, epsilon) spread = Sqrt(safe)
    y = Div(centred, spread) }"""
X = np.float16([[400, -300, 100, -200], [1, 2, 3, 5]])


@pytest.mark.parametrize("engine", ENGINES)
def test_squares_do_not_overflow_between_ops(engine, tmp_path):
    path = write_onnx(tmp_path / "norm.onnx", NORM, two=np.array(2, "e"), epsilon=np.array(1e-5, "e"))
    graph, cotangent = uf.load(path), np.float16([[900, 100, -500, 0], [1, -2, 0, 3]])
    assert_matches(graph.run({"x": X}, engine=engine)["y"], run_in_onnxruntime(path, {"x": X})[0], 2e-3)
    want = graph.astype("float64").gradients({"x": X}, "y", "x", [cotangent])["x"]
    assert_matches(graph.gradients({"x": X}, "y", "x", [cotangent], engine)["x"], np.float16(want), 2e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_in_a_loop_too_but_a_cast_still_rounds(engine):
    graph = uf.Graph()
    x = graph.placeholder("x", "float16", (2, 4))
    roots = ops.scan(lambda carry, row: (carry, ops.sqrt(row * row)), (), x)[1]
    rounded = ops.cast(ops.cast(ops.cast(x, "float32") / 3, "float16"), "float32")
    got = graph.run({x: X}, [roots, rounded], engine)
    assert_matches(got[roots], abs(X))
    assert got[rounded].tolist() == np.float16(np.float32(X) / 3).tolist()


def test_astype_clamps_a_mask_and_leaves_the_original():
    graph = uf.Graph()
    scores, hidden = (graph.placeholder(name, "float32", (2, 3)) for name in ("scores", "hidden"))
    lowest = graph.constant("lowest", np.finfo("f").min)
    ops.softmax(scores + hidden * lowest).rename("y")
    got = graph.astype("float16").run({"scores": [[1, 2, 3], [0, 0, 0]], "hidden": [[0, 0, 1], [1, 1, 1]]})["y"]
    assert_matches(got, np.float16([[0.2689, 0.7311, 0], [1 / 3] * 3]), 1e-3)
    assert lowest.value == np.finfo("f").min
