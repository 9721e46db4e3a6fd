"""ONNX files in and out, judged by ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime, write_onnx
from tests.support.small_models import residual_network, tokens, transformer
from unfreeze import ops

MODELS = {
    "transformer": (transformer, [tokens(3, 17), tokens(1, 1), tokens(2, 64)]),
    "residual network": (residual_network, [{"image": normal(2, 3, 21, 18)}, {"image": normal(1, 3, 8, 33)}]),
}
models = pytest.mark.parametrize(("write", "inputs"), MODELS.values(), ids=MODELS)


@models
@pytest.mark.parametrize("engine", ENGINES)
def test_models_agree_with_onnxruntime(write, inputs, engine, tmp_path):
    graph = uf.load(path := write(tmp_path / "model.bin"))
    for feeds in inputs:
        assert_matches(*graph.run(feeds, engine=engine).values(), *run_in_onnxruntime(path, feeds))
    assert graph.explain(inputs[0]).fallbacks == ()


@models
def test_weight_gradients_predict_onnxruntime(write, inputs, tmp_path):
    """Our gradient against the slope of a judge that knows nothing of it."""
    graph, feeds = uf.load(write(tmp_path / "model.onnx")), inputs[0]
    weights, (output,) = graph.unfreeze(), graph.outputs
    cotangent = normal(*graph.run(feeds)[output.name].shape)
    want, got = (graph.gradients(feeds, output, weights, [cotangent], engine) for engine in ENGINES)
    for weight in weights:
        assert_matches(got[weight.name], want[weight.name], 1e-4)
        start, gradient, ends = weight.value, got[weight.name], []
        for step in (1e-3, -1e-3):
            weight.value = start + step * gradient / np.linalg.norm(gradient)
            graph.save(tmp_path / "moved.onnx")
            ends.append(np.vdot(run_in_onnxruntime(tmp_path / "moved.onnx", feeds)[0].astype(float), cotangent))
        weight.value = start
        assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=1e-2), weight.name


@models
def test_a_saved_file_keeps_names_axes_and_opset(write, inputs, tmp_path):
    original, saved = write(tmp_path / "a.onnx"), tmp_path / "b.onnx"
    uf.load(original).save(saved)
    onnx.checker.check_model(saved, full_check=True)
    before, after = onnx.load(original), onnx.load(saved)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert after.opset_import[0].version == before.opset_import[0].version
    assert {node.output[0] for node in before.graph.node} <= {node.output[0] for node in after.graph.node}
    assert {node.name for node in before.graph.node if node.name} <= {node.name for node in after.graph.node}
    assert [w.name for w in uf.load(saved).unfreeze()] == [w.name for w in uf.load(original).unfreeze()]
    for feeds in inputs:
        assert_matches(*run_in_onnxruntime(saved, feeds), *run_in_onnxruntime(original, feeds))


def test_an_op_that_the_old_opset_lacks_raises_it(tmp_path):
    graph, feeds = uf.load(transformer(tmp_path / "a.onnx")), tokens(2, 5)
    flag = ops.cast(graph["hidden"] > 0.1, "int32") & 1
    graph.save(tmp_path / "b.onnx", flag)
    assert onnx.load(tmp_path / "b.onnx").opset_import[0].version == 21
    assert_matches(*run_in_onnxruntime(tmp_path / "b.onnx", feeds), graph.run(feeds, flag)[flag.name])


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
        (11, "y = Softmax<axis = 1>(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (13, "y = ReduceSum<noop_with_empty_axes = 1>(x)"),
        (13, "s = Constant<value_ints = [0, -1, 2]>() y = Reshape(x, s)"),
        (13, "m = ReduceMax<axes = [1]>(x) s = Constant<value_ints = [1, 5, 1]>() y = Expand(m, s)"),
        (15, "s = Shape<start = 1>(x) z = ConstantOfShape<value = float[1] {2}>(s) y = Max(x, z)"),
        (18, "a = Constant<value_ints = [-1]>() y = ReduceMean(x, a)"),
    ],
)
def test_each_opset_has_its_own_meaning(opset, body, tmp_path):
    header = f'<ir_version: 8, opset_import: ["" : {opset}]> g (float[n, 3, 4] x) => (float[a, b, c] y)'
    path, feeds = write_onnx(tmp_path / "a.onnx", f"{header} {{ {body} }}"), {"x": normal(2, 3, 4)}
    assert_matches(uf.load(path).run(feeds)["y"], *run_in_onnxruntime(path, feeds))


def test_a_constant_that_became_an_attribute_cannot_change_silently(tmp_path):
    text = "g (float[2, 3] x) => (float[1, 3] y) { y = ReduceSum(x, axes) }"
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text, axes=np.array([0])))
    with pytest.raises(uf.UnfreezeError, match="'axes' cannot be changed or fed"):
        graph.run({"x": normal(2, 3), "axes": [1]})


def test_an_initializer_listed_as_an_input_is_optional(tmp_path):
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text, w=np.float32([2, 3])))
    assert graph.run({"x": [1, 1]})["y"].tolist() == [2, 3]
    assert graph.run({"x": [1, 1], "w": [4, 5]})["y"].tolist() == [4, 5]


def test_all_unsupported_ops_are_listed_at_once(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 21, "shop" : 1]> g (float[2] x) => (float[2] y)
    { [first] a = shop.Fold(x)  b = Relu(a)  c = shop.Fold(b)  y = shop.Stretch(c) }"""
    with pytest.raises(uf.UnsupportedOpError, match=r"(?s)a\.onnx.*Fold node 'first' and 1 more.*Stretch") as caught:
        uf.load(write_onnx(tmp_path / "a.onnx", text))
    assert caught.value.ops == ("shop.Fold", "shop.Stretch")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu<slope = 2.0>(x)", "Relu node 'y'.*slope"),
        ("y = Relu(nowhere)", "'nowhere'"),
        ("y = Add(x, z) z = Relu(y)", "cycle"),
        ("y = Transpose<perm = [0, 1]>(x)", "Transpose node 'y'.*axes"),
    ],
)
def test_a_bad_node_is_named(body, message, tmp_path):
    with pytest.raises(uf.ModelFileError, match=rf"a\.onnx.*{message}"):
        uf.load(write_onnx(tmp_path / "a.onnx", f"g (float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize("damage", ["missing", "folder", "empty", "text", "cut off"])
def test_an_unreadable_file_is_named(damage, tmp_path):
    path, whole = tmp_path / "bad.onnx", transformer(tmp_path / "good.onnx").read_bytes()
    if damage == "folder":
        path.mkdir()
    elif damage != "missing":
        path.write_bytes({"empty": b"", "text": b"hello, world", "cut off": whole[: len(whole) // 2]}[damage])
    with pytest.raises(uf.ModelFileError, match=re.escape(str(path)) + ".*expected"):
        uf.load(path)


def test_external_data_may_be_linked_but_not_outside(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    original, path, feeds = transformer(tmp_path / "a.onnx"), folder / "model.onnx", tokens(2, 4)
    onnx.save(onnx.load(original), path, save_as_external_data=True, location="weights")
    for file, blob in ((folder / "weights", tmp_path / "blob"), (path, tmp_path / "model")):
        file.symlink_to(file.rename(blob))
    assert_matches(uf.load(path).run(feeds)["hidden"], *run_in_onnxruntime(original, feeds))
    path.write_bytes(path.read_bytes().replace(b"weights", b"../blob"))
    with pytest.raises(uf.ModelFileError, match="inside the model's folder"):
        uf.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path, graph = transformer(tmp_path / "a.onnx"), uf.Graph()
    before = path.read_bytes()
    ops.max_pool(graph.placeholder("x", "float32", None), 2)
    with pytest.raises(uf.ModelFileError, match="known rank"):
        graph.save(path)
    with pytest.raises(uf.ModelFileError, match="extension"):
        graph.save(tmp_path / "a.txt")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
