"""What a saved ONNX file keeps, what it must not keep, and how it is laid out on disk. ONNX Runtime is the judge."""

import numpy as np
import onnx
import onnxruntime
import pytest

import unfreeze as uf
from tests.support.helpers import assert_matches, normal, run_in_onnxruntime, write_onnx
from tests.support.small_models import residual_network, tokens, transformer
from unfreeze import ops
from unfreeze.formats.onnx import storage

LOOP = """<ir_version: 8, opset_import: ["" : 16, "shop" : 1], doc_string: "Counts", metadata_props: ["owner": "us"]>
g (float[n, 2] x, int64 turns, float[1] unused) => (float[n, 2] y) {
    start = shop.Twice(x)
    y = Loop(turns, "", start) <body = b (int64 i, bool c, float[n, 2] h) => (bool d, float[n, 2] next)
        <float[2, 2] w = {0.5, -1, 2, 0.25}> { d = Identity(c)  p = MatMul(h, w)  next = Add(p, x) }>
}
<domain: "shop", opset_import: ["" : 16]> Twice (a) => (b) { b = Add(a, a) }"""
LOOP_FEEDS = {"x": normal(3, 2), "turns": np.array(3), "unused": normal(1)}


def assert_saved_as_it_runs(graph, path, feeds, **options):
    graph.save(path, **options)
    onnx.checker.check_model(path, full_check=True)
    expected = list(graph.run(feeds, options.get("outputs"), "reference").values())
    for results in (run_in_onnxruntime(path, feeds), run_again(path, feeds)):
        for got, want in zip(results, expected, strict=True):
            assert_matches(got, want)
    return onnx.load(path)


def run_again(path, feeds):
    graph = uf.load(path)
    return graph.run({item.name: feeds[item.name] for item in graph.inputs}, engine="reference").values()


def op_types(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("write", [transformer, residual_network])
def test_an_unedited_file_comes_back_node_for_node(write, tmp_path):
    graph = uf.load(path := write(tmp_path / "a.onnx")).copy()
    graph.unfreeze()
    graph.prune()
    graph.save(tmp_path / "b.onnx")
    before, after = (onnx.load(item).graph for item in (path, tmp_path / "b.onnx"))
    assert [n for n in after.node if n.op_type != "Constant"] == [n for n in before.node if n.op_type != "Constant"]


def test_functions_sub_graphs_and_metadata_are_kept(tmp_path):
    graph = uf.load(path := write_onnx(tmp_path / "a.onnx", LOOP))
    before, after = onnx.load(path), assert_saved_as_it_runs(graph, tmp_path / "b.onnx", LOOP_FEEDS)
    assert op_types(after) == ["Twice", "Loop"]
    for field in ("functions", "opset_import", "metadata_props", "doc_string", "ir_version"):
        assert getattr(after, field) == getattr(before, field)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)


def test_changed_weights_and_names_reach_sub_graphs(tmp_path):
    graph = uf.load(write_onnx(tmp_path / "a.onnx", LOOP))
    (weight,) = graph.unfreeze()
    weight.value = normal(2, 2)
    weight.rename("h")
    graph["x"].rename("p")
    feeds = {"p" if name == "x" else name: value for name, value in LOOP_FEEDS.items()}
    assert op_types(assert_saved_as_it_runs(graph, tmp_path / "b.onnx", feeds)) == ["Twice", "Loop"]


def test_an_edit_replaces_only_the_nodes_that_it_touches(tmp_path):
    graph = uf.load(write_onnx(tmp_path / "a.onnx", LOOP))
    graph.replace("start", ops.tanh(graph["start"]))
    model = assert_saved_as_it_runs(graph, tmp_path / "b.onnx", LOOP_FEEDS)
    assert (op_types(model), model.opset_import[0].version) == (["Twice", "Tanh", "Loop"], 16)


def test_a_number_that_came_from_an_attribute_can_be_changed(tmp_path):
    text = "g (float[2, 2] x) => (float[2, 2] y) { y = Gemm<alpha = 3.0>(x, x) }"
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    (alpha,) = (item for item in graph.variables if item.kind == "constant")
    alpha.value = 5
    x = normal(2, 2)
    graph.save(tmp_path / "b.onnx")
    assert_matches(*run_in_onnxruntime(tmp_path / "b.onnx", {"x": x}), 5 * x @ x)


def test_a_value_from_inside_an_imported_node_can_be_an_output(tmp_path):
    text = "g (float[2, 2] x) => (float[2, 2] y) { y = Gemm<alpha = 3.0>(x, x, x) }"
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    results = [item for item in graph.variables if item.kind == "result"]
    assert_saved_as_it_runs(graph, tmp_path / "b.onnx", {"x": normal(2, 2)}, outputs=results)


def test_a_new_shape_leaves_no_stale_declaration(tmp_path):
    graph = uf.load(write_onnx(tmp_path / "a.onnx", LOOP.replace("n, 2", "1, 2")))
    graph.set_shape("x", (3, 2))
    assert_saved_as_it_runs(graph, tmp_path / "b.onnx", LOOP_FEEDS)


def test_a_deferred_node_survives_an_edit_before_it(tmp_path):
    text = "g (float[2, 3] x, int64[1] axes) => (float[a, b] y) { y = ReduceSum(x, axes) }"
    graph = uf.load(write_onnx(tmp_path / "a.onnx", text))
    graph.replace("x", ops.exp(graph["x"]))
    assert_saved_as_it_runs(graph, tmp_path / "b.onnx", {"x": normal(2, 3), "axes": np.array([1])})


@pytest.mark.parametrize("opset", [11, 13, 17, 18, 23])
def test_a_chosen_opset(opset, tmp_path):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    model = assert_saved_as_it_runs(graph, tmp_path / "b.onnx", tokens(2, 5), opset=opset)
    assert model.opset_import[0].version == opset


def test_everything_that_cannot_be_written_is_listed(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (3, 3))
    graph.outputs = [ops.svd(x)[1], ops.igamma(x, x), ops.igamma(x, x + 1), ops.cast(x, "int32") & 1]
    with pytest.raises(uf.UnsupportedOpError, match=r"(?s)igamma node.* and 1 more.*svd") as caught:
        graph.save(tmp_path / "a.onnx")
    assert caught.value.ops == ("igamma", "svd")
    with pytest.raises(uf.UnsupportedOpError, match="BitwiseAnd, which opset 13 lacks"):
        graph.save(tmp_path / "a.onnx", opset=13)
    with pytest.raises(uf.ModelFileError, match="expected an opset from 11"):
        graph.save(tmp_path / "a.onnx", opset=9)
    assert not list(tmp_path.iterdir())


def test_random_ops_stay_random(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (4000,))
    graph.save(tmp_path / "a.onnx", [ops.dropout(x, 0.25), ops.random_normal(ops.shape(x)), ops.dropout(x, 0.25)])
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (kept, draws, other), (again, *_) = (session.run(None, {"x": np.ones(4000, np.float32)}) for _ in range(2))
    assert np.mean(kept == 0) == pytest.approx(0.25, abs=0.05)
    assert (draws.mean(), draws.std()) == pytest.approx((0, 1), abs=0.1)
    assert np.mean(kept != again) > 0.3
    assert np.mean(kept != other) > 0.3


def test_checks_still_stop_a_run(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ())
    (halved,) = ops.while_loop(lambda x: x > 1, lambda x: (x / 2,), (ops.check(x, x > 0),), max_iterations=3)
    graph.save(path := tmp_path / "a.onnx", halved)
    assert run_in_onnxruntime(path, {"x": np.array(8, np.float32)}) == [1]
    for bad in (-1, 9):
        with pytest.raises(Exception, match="out of data bounds"):
            run_in_onnxruntime(path, {"x": np.array(bad, np.float32)})


def test_complex_numbers_may_pass_through_but_not_come_out(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 12))
    spectrum = ops.rfft(x)
    outputs = [abs(spectrum), ops.irfft(ops.exp(spectrum * (0.1 + 0.2j)) / (spectrum + 9))]
    outputs += uf.grad(outputs, [x])
    assert_saved_as_it_runs(graph, tmp_path / "a.onnx", {"x": normal(3, 12)}, outputs=outputs)
    with pytest.raises(uf.UnsupportedOpError, match="real and imaginary"):
        graph.save(tmp_path / "a.onnx", spectrum)


@pytest.mark.parametrize("asked", [True, None])
def test_external_data_and_saving_over_the_mapped_file(asked, tmp_path, monkeypatch):
    graph, feeds = uf.load(original := transformer(tmp_path / "a.onnx")), tokens(2, 5)
    (folder := tmp_path / "out").mkdir()
    graph.save(path := folder / "model.onnx", external_data=True)
    if asked is None:
        monkeypatch.setattr(storage, "LARGEST_FILE", original.stat().st_size - 1)
        with pytest.raises(uf.ModelFileError, match="less than 2 GB"):
            graph.save(path, external_data=False)
    mapped, before = uf.load(path), set(folder.iterdir())
    weight = max(mapped.unfreeze(), key=lambda item: item.value.size)
    mapped = uf.load(path)
    mapped[weight.name].value = weight.value * 2
    assert_saved_as_it_runs(mapped, path, feeds, external_data=asked)
    assert (len(before), len(after := set(folder.iterdir())), before & after) == (2, 2, {path})
    monkeypatch.undo()
    mapped.save(path)
    assert list(folder.iterdir()) == [path]


def test_model_and_data_are_replaced_together_or_not_at_all(tmp_path, monkeypatch):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    graph.save(path := tmp_path / "a.onnx", external_data=True)
    before = {item: item.read_bytes() for item in tmp_path.iterdir()}
    for weight in graph.unfreeze():
        weight.value = weight.value + 1
    replace = type(path).replace

    def full_disk(source, target):
        if target == path:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(type(path), "replace", full_disk)
    with pytest.raises(uf.ModelFileError, match="No space left"):
        graph.save(path, external_data=True)
    assert {item: item.read_bytes() for item in tmp_path.iterdir()} == before


def run_steps(path, state, batches):
    session, losses = onnxruntime.InferenceSession(path), []
    names = [output.name for output in session.get_outputs()]
    for batch in batches:
        results = dict(zip(names, session.run(None, batch | state), strict=True))
        state = {name: results[f"next/{name}"] for name in state}
        losses.append(results["loss"])
    return losses, state


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (uf.optim.SGD(0.05, 0.9), {"accumulate": 2, "clip_norm": 0.5}),
        (uf.optim.AdamW(uf.schedules.Exponential(0.01, 0.8), eps=1e-3), {}),
    ],
)
def test_an_exported_step_trains_as_we_do(optimizer, options, tmp_path):
    graph = uf.load(residual_network(tmp_path / "a.onnx"))
    weights = graph.unfreeze()
    trainer = uf.Trainer(ops.mean(ops.square(graph.outputs[0] - 1)).rename("loss"), optimizer, "reference", **options)
    first, *batches = ({"image": normal(rows, 3, 9, 8, seed=seed)} for seed, rows in enumerate([2, 2, 3, 1, 2]))
    trainer.step(first)
    losses, state = run_steps(path := tmp_path / "step.onnx", trainer.export(path, steps=4), batches)
    onnx.checker.check_model(path, full_check=True)
    assert losses == pytest.approx([trainer.step(batch) for batch in batches], rel=1e-4)
    for weight in weights:
        assert_matches(state[weight.name], weight.value, 1e-4)
    with pytest.raises(Exception, match="out of data bounds"):
        run_steps(path, state, [first])


def test_an_exported_step_skips_a_batch_that_is_not_finite(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 2))
    loss = ops.mean(ops.dropout(x, 0.1) @ graph.parameter("w", normal(2, 2)))
    start = uf.Trainer(loss, uf.optim.AdamW()).export(path := tmp_path / "step.onnx")
    _, state = run_steps(path, start, [{"x": np.full((40, 2), np.nan, np.float32)}])
    for name, value in start.items():
        assert_matches(state[name], value)


def test_a_classifier_that_ends_in_maps_gives_a_matrix_and_is_saved_as_it_was(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 1]>
        classifier (float[n, 2] x) => (seq(map(string, float)) y) {
            p = Softmax(x)
            y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "maybe"]>(p)
        }""")
    model.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    graph, feeds, path = uf.onnx.from_model(model), {"x": np.float32([[1, 2], [5, 3], [0, 0]])}, tmp_path / "a.onnx"
    maps = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    matrix = [[row["no"], row["maybe"]] for row in maps]
    np.testing.assert_allclose(graph.run(feeds, engine="reference")["y"], matrix, rtol=1e-6)
    doubled = graph["y"] * 2
    graph.save(path, ["y"])
    assert onnxruntime.InferenceSession(path).run(None, feeds)[0] == maps
    graph.save(path, ["y", doubled])
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, feeds), [matrix, np.multiply(matrix, 2)])
