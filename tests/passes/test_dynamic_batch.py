"""Models exported at batch 1, freed, against the original file run row by row in ONNX Runtime."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import assert_matches, normal, run_in_onnxruntime, write_onnx

WEIGHTS = {
    "w": normal(6, 6),
    "token": normal(1, 1, 6),
    "h": normal(1, 1, 2),
    "a": normal(1, 8, 6),
    "b": normal(1, 8, 2),
}
MODELS = {
    "flatten": "y = Reshape(x, {1, -1})",
    "heads merged into the batch": """s = Reshape(x, {1, 4, 2, 3})  t = Transpose<perm = [0, 2, 1, 3]>(s)
        q = Reshape(t, {2, 4, 3})  k = Transpose<perm = [0, 2, 1]>(q)  p = MatMul(q, k)  y = Reshape(p, {1, 32})""",
    "time first": """t = Transpose<perm = [1, 0, 2]>(x)  m = Reshape(t, {4, 6})  p = MatMul(m, w)
        r = Reshape(p, {4, 1, 6})  u = Transpose<perm = [1, 0, 2]>(r)  y = Reshape(u, {1, 24})""",
    "time first with heads": """t = Transpose<perm = [1, 0, 2]>(x)  s = Reshape(t, {4, 2, 3})
        q = Transpose<perm = [1, 0, 2]>(s)  y = Reshape(q, {1, 24})""",
    "class token": "c = Concat<axis = 1>(token, x)  y = Reshape(c, {1, 30})",
    "initial state": """t = Transpose<perm = [1, 0, 2]>(x)  o, last = LSTM<hidden_size = 2>(t, a, b, "", "", h, h)
        y = Reshape(last, {1, 2})""",
    "resize": """i = Reshape(x, {1, 1, 4, 6})  r = Resize<mode = "linear">(i, "", "", {1, 1, 8, 9})  y = Flatten(r)""",
}


def write(path, body):
    arrays = dict(WEIGHTS)
    while "{" in body:
        before, _, rest = body.partition("{")
        numbers, _, after = rest.partition("}")
        arrays[name := f"sizes{len(arrays)}"] = np.array([int(item) for item in numbers.split(",")])
        body = before + name + after
    return write_onnx(path, f"g (float[1, 4, 6] x) => (float[1, m] y) {{ {body} }}", **arrays)


@pytest.mark.parametrize("body", MODELS.values(), ids=MODELS)
def test_rows_come_out_as_they_did_alone(body, tmp_path):
    graph, x = uf.load(path := write(tmp_path / "a.onnx", body)), normal(5, 4, 6)
    graph.make_batch_dynamic()
    graph.save(tmp_path / "b.onnx")
    want = np.concatenate([run_in_onnxruntime(path, {"x": row[None]})[0] for row in x])
    assert (graph["x"].shape, graph["y"].shape[0]) == (("batch", 4, 6), "batch")
    assert_matches(graph.run({"x": x})["y"], want)
    assert_matches(*run_in_onnxruntime(tmp_path / "b.onnx", {"x": x}), want)


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x)  c = Sub(x, m)  y = Reshape(c, {1, 24})",
        "first = Slice(x, {0}, {1})  y = Reshape(first, {1, 24})",
        "s = Softmax<axis = 0>(x)  y = Reshape(s, {1, 24})",
    ],
)
def test_a_model_that_mixes_rows_is_refused_and_left_alone(body, tmp_path):
    graph = uf.load(write(tmp_path / "a.onnx", body))
    before = graph.summary()
    with pytest.raises(uf.GraphError, match="cannot make the batch dynamic"):
        graph.make_batch_dynamic(examples={"x": normal(2, 4, 6)})
    assert graph.summary() == before


def test_a_bad_request_is_named(tmp_path):
    graph = uf.load(write(tmp_path / "a.onnx", MODELS["flatten"]))
    with pytest.raises(uf.GraphError, match="axis 1 has size 1"):
        graph.make_batch_dynamic({"x": 1})
    with pytest.raises(uf.GraphError, match="at least 2"):
        graph.make_batch_dynamic(examples={"x": normal(1, 4, 6)})


def test_equal_examples_do_not_hide_that_rows_mix():
    def model(axis):
        graph = uf.Graph()
        x = graph.placeholder("x", "float32", (1, 3))
        graph.outputs = x / uf.ops.max(x, axis=axis, keepdims=True)
        return graph

    alike = {"x": np.float32([[1, 2, 3]] * 2)}
    with pytest.raises(uf.GraphError, match=r"all alike.*not what each example gives alone"):
        model(None).make_batch_dynamic(examples=alike)
    (sound := model(1)).make_batch_dynamic(examples=alike)
    assert sound["x"].shape == ("batch", 3)


@pytest.mark.parametrize("mixed", range(6))
def test_made_up_integers_differ_between_rows(mixed):
    graph = uf.Graph()
    inputs = [graph.placeholder(f"x{n}", "int64", (1,)) for n in range(6)]
    graph.outputs = inputs[mixed] + uf.ops.max(inputs[mixed])
    with pytest.raises(uf.GraphError, match="not what each example gives alone"):
        graph.make_batch_dynamic()


def test_equal_examples_still_serve_a_model_that_made_up_data_cannot_run():
    graph = uf.Graph()
    graph.outputs = uf.ops.log(graph.placeholder("x", "float32", (1, 3)) - 5)
    with pytest.warns(RuntimeWarning, match="all alike"):
        graph.make_batch_dynamic(examples={"x": np.full((2, 3), 7.0)})
    assert graph["x"].shape == ("batch", 3)
