"""`inspect`, `compare`, `convert`, `bench` and `ops`, as commands and as functions."""

import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.formats.tensorflow import tensorflow_text as tf
from tests.formats.tensorflow.test_tensorflow_saved_model import signature, write
from tests.support import small_models
from tests.support.command_line import call, call_json, failure
from tests.support.helpers import assert_matches, normal, run_in_onnxruntime, write_onnx
from unfreeze import analysis, ops
from unfreeze.formats.samediff import records


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layers(path, prefix="", batch="n", activation="Relu", **changed):
    weights = {"w1": normal(4, 6), "w2": normal(6, 6), "w3": normal(6, 2)} | changed
    text = f"""g (float[{batch}, 4] @x) => (float[{batch}, 2] @y) {{
        @a = MatMul(@x, w1)  @b = {activation}(@a)  @c = Gemm<alpha = 2.0>(@b, w2)  @d = Tanh(@c)
        @y = MatMul(@d, w3) }}"""
    return write_onnx(path, text.replace("@", prefix), **weights)


def test_inspect_describes_a_model():
    found = call_json("inspect", layers("m.onnx"), "--size", "n=5", "--tensors")
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 4]}]
    assert found["ops"] == {"MatMul": 2, "Gemm": 1, "Relu": 1, "Tanh": 1}
    assert (found["weight_values"], found["flops"], found["flops_formula"]) == (72, 2 * 5 * 72, "144*n")
    assert [item["name"] for item in found["tensors"]] == list("abcdy")
    assert (found["runnable"], found["gradient_stops"], found["without_gradient"]) == (True, {}, [])
    assert "the sizes ['n']" in failure("inspect", "m.onnx", "--size", "m=5")
    assert "expected shape" in failure("inspect", "m.onnx", "--size", "x=5x5")


def test_inspect_draws_the_graph_or_a_part(tmp_path):
    call("inspect", layers("m.onnx"), "--svg", "all.svg")
    call("inspect", "m.onnx", "--svg", "part.svg", "--part", "x")
    assert [">tanh" in (tmp_path / name).read_text() for name in ("all.svg", "part.svg")] == [True, False]
    assert "acme.Warp" in failure("inspect", unsupported_onnx()[0], "--svg", "all.svg")


def unsupported_onnx():
    text = """<ir_version: 10, opset_import: ["" : 21, "acme" : 1]> g (float[n, 3] x) => (float[n, 3] y) {
        a = acme.Warp(x, w)  b = Relu(a)  c = acme.Warp(b, w)  y = acme.Twist(c) }"""
    return write_onnx("m.onnx", text, w=normal(3, 2)), {"acme.Warp": 2, "acme.Twist": 1}


def unsupported_tensorflow():
    nodes = [tf.placeholder("x", tf.FLOAT, -1, 3), tf.const("w", normal(3, 2)), tf.node("a", "Warp", "x", "w")]
    with open("m.pbtxt", "w") as file:
        file.write(tf.graph_text(*nodes, tf.node("y", "Twist", "a")))
    return "m.pbtxt", {"Warp": 1, "Twist": 1}


def unsupported_saved_model():
    nodes = [tf.placeholder("p", tf.FLOAT, -1, 3), tf.const("w", normal(3, 2)), tf.node("a", "Warp", "p", "w")]
    serving = signature("serving_default", {"x": "p:0"}, {"y": "a:0"}).replace("unknown_rank: true", tf.dims([-1, 3]))
    return write(Path.cwd(), [*nodes, tf.node("unused", "Twist")], [serving]), {"Warp": 1}


def product():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 3))
    (x @ graph.parameter("w", normal(3, 2))).rename("y")
    return graph


def unsupported_samediff():
    product().save("m.fb")
    with open("m.fb", "r+b") as file:
        flat = records.decode(records.FlatGraph, file.read())
        flat.nodes[-1].op_name, flat.nodes[-1].op_number = "warp", 12345
        file.seek(0)
        file.truncate(file.write(records.encode(flat)))
    return "m.fb", {"warp": 1}


def unsupported_sdz():
    path, missing = unsupported_samediff()
    flat = records.decode(records.FlatGraph, Path(path).read_bytes())
    content = bytes(records.encode(flat))
    with zipfile.ZipFile("m.sdz", "w") as archive:
        archive.writestr("m.sdnb", b"SDNB" + struct.pack(">iqqq", 1, 32 + len(content), 0, 32) + content)
    return "m.sdz", missing


def unsupported_native():
    graph = product()

    @uf.op
    def gone_by_now(x):
        return x * 2

    gone_by_now(graph["y"].rename("a")).rename("y")
    graph.outputs = "y"
    graph.save("m.ufz")
    del uf.core.registry.USER_OPS["gone_by_now"]
    return "m.ufz", {"gone_by_now": 1}


@pytest.mark.parametrize(
    "make",
    [
        unsupported_onnx,
        unsupported_tensorflow,
        unsupported_saved_model,
        unsupported_samediff,
        unsupported_sdz,
        unsupported_native,
    ],
)
def test_inspect_works_on_a_file_with_unsupported_ops(make):
    path, missing = make()
    found = call_json("inspect", path)
    assert (found["runnable"], sorted(found["unsupported_ops"])) == (False, sorted(missing))
    assert missing.items() <= found["ops"].items()
    assert [(item["name"], item["dtype"], item["shape"][1]) for item in found["inputs"]] == [("x", "float32", 3)]
    assert [item["name"] for item in found["outputs"]] == ["y"]
    assert found["weights"] == [{"name": "w", "dtype": "float32", "shape": [3, 2]}]
    text = call("inspect", path).stdout.partition("Cannot be run")[2]
    assert all(name in text for name in missing)


def test_inspect_says_where_gradients_stop():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (2, 3))
    lost, kept = graph.parameter("lost", normal(3, 3)), graph.parameter("kept", normal(3, 3))
    hidden = (
        ops.round(x @ lost).rename("rounded")
        + ops.where(x > 0, kept[0], ops.zeros_like(x))
        + ops.ceil(x).rename("raised")
    )
    graph.outputs = [scores := hidden @ kept, ops.argmax(scores, axis=1).rename("best")]
    found = analysis.inspect(graph)
    assert found.gradient_stops == {"round": ["rounded"], "ceil": ["raised"], "argmax": ["best"]}
    gradients = graph.gradients({x: normal(2, 3)}, scores, [x, lost, kept])
    assert found.without_gradient == [name for name, values in gradients.items() if not values.any()] == ["x", "lost"]


def test_flops_count_depthwise_convolutions_and_the_steps_of_loops():
    graph = uf.Graph()
    x, w = graph.placeholder("x", "float32", ("n", 4, 8, 8)), graph.parameter("w", normal(6, 6))
    y = ops.conv(x, graph.parameter("k", normal(4, 1, 3, 3)), groups=4)
    graph.outputs = ops.scan(lambda state, row: (state, row @ w), x[0, 0, 0], y)[1]
    assert analysis.inspect(graph, {"n": 5}).flops == 5 * 2 * (4 * 36 * 9 + 4 * 6 * 36)
    graph.outputs = ops.while_loop(lambda v: ops.sum(v) < 9, lambda v: v @ w, w)
    assert "only a part" in analysis.inspect(graph).flops_caveat


def test_generated_inputs_fit_the_model(tmp_path):
    small_models.transformer(tmp_path / "t.onnx")
    graph = uf.load("t.onnx")
    ids = graph.inputs[0].name
    feeds = analysis.sample_feeds(graph, {ids: (3, 5)})
    assert {array.shape for array in feeds.values()} == {(3, 5)}
    assert feeds[ids].max() > 1
    assert_matches(*graph.run(feeds, graph.outputs[0], "reference").values(), run_in_onnxruntime("t.onnx", feeds)[0])
    assert "no memory can hold" in failure("run", "t.onnx", "--size", f"{ids}={10**11}x{10**11}")
    assert np.array_equal(analysis.sample_feeds(graph, {ids: (3, 5)})[ids], feeds[ids])
    assert not np.array_equal(analysis.sample_feeds(graph, {ids: (3, 5)}, seed=1)[ids], feeds[ids])


@pytest.mark.parametrize("prefix", ["", "other_"], ids=["by name", "by structure"])
def test_compare_finds_the_first_tensor_that_differs(prefix):
    w2 = normal(6, 6)
    w2[:, 3] += 0.01
    np.save("x.npy", x := normal(3, 4))
    found = call_json("compare", layers("a.onnx"), layers("b.onnx", prefix, w2=w2), "x.npy", status=3)
    first = found["first"]
    assert (first["name"], first["other_name"], first["stored_operands"]) == ("c", f"{prefix}c", ["w2"])
    gaps = 0.02 * np.maximum(x @ normal(4, 6), 0).sum(axis=1)
    assert (first["index"], first["max_error"]) == ([gaps.argmax(), 3], pytest.approx(gaps.max(), rel=1e-3))
    assert "First difference: c" in call("compare", "a.onnx", "b.onnx", status=3).stdout
    assert call_json("compare", "a.onnx", "b.onnx", "--atol", 10)["agrees"]


def test_compare_finds_a_changed_op_and_takes_the_sizes_that_the_second_model_fixes():
    found = call_json("compare", layers("a.onnx"), layers("b.onnx", batch=7, activation="Abs"), status=3)
    assert (found["first"]["name"], found["first"]["shape"]) == ("b", [7, 6])


@pytest.mark.parametrize("suffix", [".fb", ".ufz", ".onnx"])
def test_a_converted_model_agrees(suffix):
    nodes = [tf.placeholder("x", tf.FLOAT, -1, 3), tf.const("w", normal(3, 2)), tf.node("a", "MatMul", "x", "w")]
    with open("m.pbtxt", "w") as file:
        file.write(tf.graph_text(*nodes, tf.node("y", "Tanh", "a")))
    call("convert", "m.pbtxt", f"m{suffix}")
    assert "The models agree" in call("compare", "m.pbtxt", f"m{suffix}").stdout


@pytest.mark.parametrize("suffix", [".fb", ".ufz"])
def test_the_first_difference_is_found_across_formats(suffix):
    call("convert", layers("b.onnx", w2=normal(6, 6, seed=1)), f"b{suffix}")
    for models in (layers("a.onnx"), f"b{suffix}"), (f"b{suffix}", "a.onnx"):
        first = call_json("compare", *models, status=3)["first"]
        assert first["stored_operands"] == ["w2"]
    assert call_json("compare", "a.onnx", f"b{suffix}", status=3)["first"]["name"] == "c"


def constant(value, name="y"):
    graph = uf.Graph()
    graph.outputs = graph.constant(name, value)
    return graph


@pytest.mark.parametrize(
    ("a", "b", "agrees"),
    [
        ([np.nan, 1.0], [np.nan, 1.0], True),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([np.inf], [np.inf], True),
        ([np.inf], [-np.inf], False),
        ([1.0], [np.inf], False),
        ([1e-20, 2e-20], [1e-20, 3e-20], False),
        ([-1e30, 1.0, 2.0], [-1e30, 1.0, 2.5], False),
        ([2**60], [2**60 + 1], False),
        (np.float32([0.1]), np.float16([0.1]), True),
        ([1j], [-1j], False),
        ([[1.0]], [1.0], False),
        (["a"], ["b"], False),
        (["1"], [1], False),
        (np.zeros(0), np.zeros(0), True),
    ],
)
def test_what_agrees(a, b, agrees):
    assert bool(analysis.compare(constant(a), constant(b))) is agrees


def test_nan_in_both_models_proves_nothing():
    text = "g (float[1] x) => (float[1] y) { l = Log(x)  y = OP(l) }"
    first, second = (uf.load(write_onnx("m.onnx", text.replace("OP", op))) for op in ("Sin", "Cos"))
    assert any(analysis.sample_feeds(first, seed=seed)["x"] < 0 for seed in range(6))
    assert not any(analysis.compare(first, second, seed=seed) for seed in range(6))
    with pytest.raises(uf.FeedError, match="nothing but NaN"):
        analysis.compare(first, second, {"x": [-1]})


def test_a_missing_output_is_a_difference_and_unclear_pairs_are_refused():
    first, second = uf.load(layers("a.onnx")), uf.load("a.onnx")
    second.outputs = ["y", "c"]
    assert analysis.compare(first, second).unpaired == ["c"]
    assert not analysis.compare(first, second)
    assert analysis.compare(first, second, outputs="y")
    first, second = uf.load("a.onnx"), uf.load(layers("b.onnx", "other_"))
    first.outputs, second.outputs = ["b"], ["other_a", "other_b"]
    with pytest.raises(uf.GraphError, match="cannot tell"):
        analysis.compare(first, second)
    assert analysis.compare(first, second, outputs="b", pairs={"b": "other_b"})


def test_convert_cuts_frees_the_batch_and_changes_the_dtype():
    words = ["--input", "b", "--output", "d", "--dynamic-batch", "--dtype", "float64", "--opset", 18]
    found = call_json("convert", layers("a.onnx", batch=1), "b.onnx", *words)
    assert found["inputs"] == [{"name": "b", "dtype": "float64", "shape": ["batch", 6]}]
    assert onnx.load("b.onnx").opset_import[0].version == 18
    b = normal(5, 6, dtype=np.float64)
    assert_matches(*run_in_onnxruntime("b.onnx", {"b": b}), np.tanh(2 * b @ normal(6, 6)))
    assert call_json("convert", "b.onnx", "c.onnx", "--size", "batch=3")["outputs"][0]["shape"] == [3, 6]


def test_convert_keeps_masks_within_float16_but_refuses_a_weight_that_overflows():
    text = """g (float[2] x, float[2] m) => (float[2] y) {
        low = Constant<value = float {-3e38}>()  s = Mul(m, low)  t = Add(x, s)  y = Softmax(t) }"""
    assert "low" in call("convert", write_onnx("a.onnx", text), "b.onnx", "--dtype", "float16").stderr
    feeds = {"x": np.float16([1, 2]), "m": np.float16([0, 1])}
    assert run_in_onnxruntime("b.onnx", feeds)[0].tolist() == [1, 0]
    assert "'w3'" in failure("convert", layers("a.onnx", w3=normal(6, 2) * 1e12), "b.onnx", "--dtype", "float16")


def test_a_failed_conversion_writes_nothing(tmp_path):
    layers("a.onnx")
    assert "expected the extension" in failure("convert", "a.onnx", "b.pb", status=2)
    assert "do not depend on" in failure("convert", "a.onnx", "b.onnx", "--input", "d", "--output", "b")
    assert "no option opset" in failure("convert", "a.onnx", "b.fb", "--opset", 18)
    assert "no variable named 'z'" in failure("convert", "a.onnx", "b.onnx", "--output", "z")
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


def test_bench_times_and_profiles(tmp_path):
    words = ["--runs", 7, "--size", "n=3", "--profile", "--trace", "t.json", "--engine", "reference"]
    found = call_json("bench", layers("a.onnx"), *words)
    assert (found["runs"], found["inputs"]) == (7, {"x": [3, 4]})
    assert 0 < found["min_ms"] <= found["median_ms"] <= found["p90_ms"] <= found["max_ms"]
    assert ["tanh node 'd'"] in [event["nodes"] for event in found["profile"]]
    assert len(json.loads((tmp_path / "t.json").read_text())["traceEvents"]) == len(found["profile"])


def test_ops_are_found_by_their_own_and_foreign_names():
    assert [op["name"] for op in call_json("ops")["ops"]] == ops.__all__
    (own,) = call_json("ops", "max_pool")["ops"]
    assert "MaxPool" in own["foreign_names"]["ONNX"]
    assert "maxpool2d" in own["foreign_names"]["ND4J"]
    for name, source, built in [
        ("Conv2D", "tensorflow", "conv"),
        ("mmul", "nd4j", "matmul"),
        ("Mul", "onnx", "multiply"),
    ]:
        (found,) = call_json("ops", name, "--from", source)["foreign_ops"]
        assert built in found["built_from"]
    assert "not supported" in call("ops", "DictVectorizer").stdout
    assert "log_softmax" in call("ops", "softmax", "--search").stdout
    assert "did you mean softmax" in failure("ops", "sofmtax")


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_masked_scores_do_not_excuse_the_others(fill):
    def masking(factor):
        graph = uf.Graph()
        (graph.placeholder("x", "float32", (5,)) * np.float32([1, 1, 1, 1, factor]) + mask).rename("scores")
        return graph

    mask, feeds = np.float32([fill, fill, fill, 0, 0]), {"x": np.float32([0.5, -0.3, 0.2, 1, 2])}
    assert uf.analysis.compare(masking(1), masking(1 + 1e-6), feeds)
    assert uf.analysis.compare(masking(1), masking(1.1), feeds).outputs[0].index == (4,)
