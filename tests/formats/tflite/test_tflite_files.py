"""Names, states, cuts and refusals; and writing back weights, heads and metadata."""

import zipfile

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import unfreeze as uf
from tests.formats.tflite import cases
from tests.formats.tflite.lite_files import FORMS, Model, classifier, layer, new
from tests.formats.tflite.test_tflite_ops import called, run
from tests.support.command_line import call
from unfreeze.formats.tflite.container import LiteFile


def loaded(model, folder, **options):
    return uf.load(model.save(folder / "m.tflite"), **options)


def structure(path):
    file = LiteFile(path.read_bytes())
    return [
        ([file.op_name(op) for op in graph.operators], [(t.name, t.type, t.sparsity is None) for t in graph.tensors])
        for graph in file.model.subgraphs
    ]


def train(graph, arrays, steps=5):
    """Returns the loss before and after, by which the first row of the last output is to become -1, 0, 1, ..."""
    outputs = list(graph.outputs)
    scores = uf.quantization.real(outputs[-1])
    loss = uf.ops.mean(uf.ops.square(scores - np.arange(-1, scores.shape[-1] - 1, dtype=np.float32)))
    trainer = uf.Trainer(loss, uf.optim.Adam(0.02), engine="reference")
    losses = [trainer.step(dict(zip(graph.inputs, arrays, strict=True))) for _ in range(steps)]
    graph.outputs = outputs
    return losses[0], losses[-1]


def test_a_signatures_names_and_the_tensors_both_work_whatever_their_order(tmp_path):
    m = Model()
    b, a = m.input((3,), name="serving_default_b:0"), m.input((3,), name="serving_default_a:0")
    difference = m.op("SUB", [a, b], m.tensor(name="Call:1"), "Sub", fused_activation_function=3)
    total = m.op("ADD", [a, b], m.tensor(name="Call:0"), "Add")
    m.give([difference, total]).sign("serving_default", {"a": a, "b": b}, {"a_sum": total, "gap": difference})
    graph = loaded(m, tmp_path)
    assert [[item.name for item in side] for side in (graph.inputs, graph.outputs)] == [["b", "a"], ["gap", "a_sum"]]
    assert graph.run({"a": [1, 5, 9], "b": [2, 2, 2]})["gap"].tolist() == [0, 3, 6]
    graph.save(tmp_path / "m.ufz")
    feeds = {"serving_default_a:0": [1, 5, 9], "b": [2, 2, 2]}
    assert uf.load(tmp_path / "m.ufz").run(feeds, ["Call:0"])["Call:0"].tolist() == [3, 7, 11]


def test_nearest_resizing_with_half_pixel_centres(tmp_path):
    m = Model()
    inputs = [m.input((1, 1, 3, 1), value=[1, 2, 3]), m.constant([1, 5])]
    m.give(m.op("RESIZE_NEAREST_NEIGHBOR", inputs, None, "ResizeNearestNeighbor", half_pixel_centers=True))
    assert run(m, tmp_path)[0].ravel().tolist() == [1, 1, 2, 3, 3]


def test_each_row_of_a_dense_layer_has_its_own_scale(tmp_path):
    m = Model()
    x = m.op("QUANTIZE", [m.input((1, 2), value=[1, 1])], m.tensor((1, 2), "int8", 2 / 255, -1))
    weight = m.constant([[127, -64], [127, 64]], "int8", scale=[1 / 127, 10 / 127])
    y = m.op("FULLY_CONNECTED", [x, weight, -1], m.tensor((1, 2), "int8", 30 / 255, -1), "FullyConnected")
    np.testing.assert_allclose(run(m.give(m.op("DEQUANTIZE", [y])), tmp_path)[0], [[0.47059, 14.94118]], 1e-5)


def test_same_padding_goes_at_the_bottom_and_right(tmp_path):
    m = Model()
    inputs = [m.input((1, 4, 5, 1), value=np.arange(1, 21)), m.constant(np.ones((1, 2, 2, 1)), "float32"), -1]
    m.give(m.op("CONV_2D", inputs, None, "Conv2D", stride_h=3, stride_w=4))
    assert run(m, tmp_path)[0][0, :, :, 0].tolist() == [[16, 15], [33, 20]]


def test_sizes_that_are_left_open_and_tensors_without_names(tmp_path):
    m = Model()
    x = m.input((1, 2), name="", shape_signature=[-1, 2])
    graph = loaded(m.give(m.op("NEG", [m.op("ABS", [x], m.tensor(name=""))], m.tensor(name=""))), tmp_path)
    assert called(graph, [[[1, -2], [3, 4]]])[0].tolist() == [[-1, -2], [-3, -4]]


def two_signatures():
    m = Model()
    for key in ("first", "second"):
        x = m.input((1, 2), name=f"{key}_x")
        weight = m.tensor((2, 2), buffer=1) if key == "second" else m.constant([[1, 2], [3, 4]], "float32", name="w")
        y = m.op("FULLY_CONNECTED", [x, weight, -1], m.tensor((1, 2)), "FullyConnected")
        y = m.op("NEG", [y]) if key == "second" else y
        m.give(y).sign(key, {"x": x}, {"y": y})
        if key == "first":
            m.subgraph()
    return m


def test_signatures_that_share_a_weight_go_on_sharing_it(tmp_path):
    graph = loaded(two_signatures(), tmp_path)
    graph["w"].value = [[1, 0], [0, 5]]
    graph.save(path := tmp_path / "tuned.tflite")
    assert uf.load(path, signature="second").run({"x": [[1, 1]]})["y"].tolist() == [[-1, -5]]
    with pytest.raises(uf.ModelFileError, match=r"signatures \['first', 'second'\], got 'third'"):
        uf.load(path, signature="third")
    uf.tuning.replace_head(graph, 3)
    with pytest.raises(uf.ModelFileError, match="another of its signatures uses 'w'"):
        graph.save(path)


def test_an_unknown_op_is_named_and_can_be_cut_off(tmp_path):
    m = Model()
    y = m.op(
        "Mystery", [m.op("ABS", [m.input((2,))], m.tensor(name="before"))], m.tensor((2,), name="after"), custom=b""
    )
    m.give(m.op("NEG", [y], m.tensor(name="end")))
    with pytest.raises(uf.UnsupportedOpError, match="Mystery node 'after'"):
        loaded(m, tmp_path)
    assert called(loaded(m, tmp_path, outputs=["before"]), [[-1, 2]])[0].tolist() == [1, 2]
    assert called(loaded(m, tmp_path, inputs=["after"]), [[-1, 2]])[0].tolist() == [1, -2]


def test_a_cut_keeps_the_state(tmp_path):
    model = cases.build("variable")
    whole = loaded(model, tmp_path)
    cut = loaded(model, tmp_path, outputs=[whole.outputs[0].name])
    np.testing.assert_array_equal(called(cut, model.feeds, 3), called(whole, model.feeds, 3))


@pytest.mark.parametrize(("op", "cause"), [("edgetpu-custom-op", "the Edge TPU"), ("ethos-u", "an Ethos-U")])
def test_a_file_for_an_accelerator_is_refused(op, cause, tmp_path):
    m = Model()
    with pytest.raises(uf.UnsupportedOpError, match=f"compiled for {cause}"):
        loaded(m.give(m.op(op, [m.input((2,))], custom=b"")), tmp_path)


@pytest.mark.parametrize("method", ["saliency", "grad-cam", "integrated-gradients"])
def test_a_model_with_integer_inputs_and_outputs_is_explained(method, tmp_path):
    model = classifier("int8")
    np.save(tmp_path / "x.npy", model.feeds[0])
    path, heat = model.save(tmp_path / "m.tflite"), tmp_path / "heat.npz"
    call("explain", path, f"image={tmp_path / 'x.npy'}", "--method", method, "--save", heat)
    with np.load(heat) as saved:
        assert saved["heat"].any()


def test_the_batch_of_a_quantised_model_that_mixes_rows_stays_fixed(tmp_path):
    m = Model()
    x = m.op("QUANTIZE", [m.input((1, 4))], m.tensor((1, 4), "int8", 0.01))
    mean = m.op("MEAN", [x, m.constant([0])], m.tensor((1, 4), "int8", 0.01), "Reducer", keep_dims=True)
    graph = loaded(m.give(m.op("ADD", [x, mean], m.tensor((1, 4), "int8", 0.02), "Add")), tmp_path)
    with pytest.raises(uf.GraphError, match="not what each example gives alone"):
        graph.make_batch_dynamic()


def test_a_bundle_of_models_says_how_to_get_at_them(tmp_path):
    (path := tmp_path / "hands.task").write_bytes(bytes(2))
    with zipfile.ZipFile(path, "a") as bundle:
        bundle.writestr("detector.tflite", classifier("int8").content())
    with pytest.raises(uf.ModelFileError, match=r"unzip it, and load one of \['detector.tflite'\]"):
        uf.load(path)


@pytest.mark.parametrize("form", FORMS)
def test_trained_weights_go_back_in_their_own_form(form, tmp_path):
    model = classifier(form)
    graph = loaded(model, tmp_path)
    (before,) = called(graph, model.feeds)
    graph.unfreeze(quantized=True)
    first, last = train(graph, model.feeds)
    assert last < first
    graph.save(tmp_path / "m.ufz")
    uf.load(tmp_path / "m.ufz").save(path := tmp_path / "tuned.tflite")
    (after,) = called(uf.load(path), model.feeds)
    np.testing.assert_allclose(after, called(graph, model.feeds)[0], 1e-5)
    assert not np.array_equal(after, before)
    assert structure(path) == structure(tmp_path / "m.tflite")
    assert path.stat().st_size < len(model.content()) + 100
    assert uf.load(path).metadata == {"labels": "ant\nbee\ncow", "input_mean": "[127.5]", "input_std": "[127.5]"}


@pytest.mark.parametrize(
    "name", ["loop", "sequence_lstm-coupled", "sequence_lstm-plain", "quantised_svdf", "blockwise"]
)
def test_weights_of_loops_stateful_layers_and_blocks_are_trained_and_saved(name, tmp_path):
    model = cases.build(name)
    graph = loaded(model, tmp_path)
    assert not set(graph.states) & {item.name.removesuffix(".master") for item in graph.unfreeze(quantized=True)}
    first, last = train(graph, model.feeds)
    assert last < first
    graph.save(path := tmp_path / "tuned.tflite")
    np.testing.assert_allclose(called(uf.load(path), model.feeds, 2)[-1], called(graph, model.feeds, 2)[-1], 1e-4, 1e-6)


@pytest.mark.parametrize("is_widened", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_new_head_comes_with_its_shapes_and_label_file(form, is_widened, tmp_path):
    model = classifier(form)
    graph = loaded(model, tmp_path)
    if is_widened:
        graph.make_batch_dynamic()
    uf.tuning.replace_head(graph, 5, seed=0)
    train(graph, model.feeds, 2)
    graph.metadata["labels"] = "a\nb\nç\nd\ne"
    graph.save(path := tmp_path / "tuned.tflite")
    saved, subgraph = uf.load(path), LiteFile(path.read_bytes()).subgraph(0)
    assert (saved.inputs[0].shape, saved.outputs[0].shape) == ((1, 8, 8, 3), (1, 5))
    assert subgraph.tensors[subgraph.outputs[0]].shape.tolist() == [1, 5]
    np.testing.assert_allclose(called(saved, model.feeds), called(graph, model.feeds), 2e-3)
    assert structure(path) == structure(tmp_path / "m.tflite")
    with zipfile.ZipFile(path) as archive:
        assert (archive.read("labels.txt").decode(), archive.read("notes.txt")) == ("a\nb\nç\nd\ne\n", b"kept")


def test_old_labels_never_name_new_classes(tmp_path):
    graph = loaded(classifier("float32"), tmp_path)
    uf.tuning.replace_head(graph, 2)
    with pytest.warns(UserWarning, match="labels.txt now numbers the 2 new classes"):
        graph.save(path := tmp_path / "tuned.tflite")
    assert uf.load(path).metadata["labels"] == "0\n1"
    graph.metadata["labels"] = "one"
    with pytest.raises(uf.ModelFileError, match="expected 2 lines"):
        graph.save(path)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_new_head_gets_a_bias_of_its_own(is_shared, tmp_path):
    m = Model()
    y, bias = m.input((1, 2)), m.constant([1, 2], "float32") if is_shared else -1
    for _ in range(2):
        y = m.op("FULLY_CONNECTED", [y, m.weight(2, 2), bias], m.tensor((1, 2)), "FullyConnected")
    graph = loaded(m.give(y), tmp_path)
    uf.tuning.replace_head(graph, 3)
    train(graph, m.feeds)
    graph.save(path := tmp_path / "tuned.tflite")
    np.testing.assert_allclose(called(uf.load(path), m.feeds), called(graph, m.feeds), 1e-6)


def test_tensors_that_shared_a_buffer_by_chance_part(tmp_path):
    m = Model()
    first, second = m.constant([1, 2], "float32", name="first"), m.tensor((2,), buffer=1)
    graph = loaded(
        m.give(m.op("MUL", [m.op("ADD", [m.input((2,)), first], None, "Add"), second], None, "Mul")), tmp_path
    )
    graph["first"].value = [5, 5]
    graph.save(path := tmp_path / "tuned.tflite")
    assert called(uf.load(path), [[0, 0]])[0].tolist() == [5, 10]


def test_buffers_behind_the_flatbuffer_stay_there(tmp_path):
    m = Model()
    m.give(m.op("ADD", [m.input((2,)), m.tensor((2,), buffer=1, name="w")], None, "Add"))
    m.root.buffers.append(new("Buffer", offset=1024, size=8))
    (path := tmp_path / "m.tflite").write_bytes(m.content().ljust(1024, b"\0") + np.float32([3, 4]).tobytes())
    graph = uf.load(path)
    assert called(graph, [[1, 1]])[0].tolist() == [4, 5]
    graph["w"].value = [7, 8]
    graph.save(path)
    assert path.read_bytes().endswith(np.float32([7, 8]).tobytes())
    assert called(uf.load(path), [[1, 1]])[0].tolist() == [8, 9]


def test_an_edit_that_the_file_cannot_hold_is_refused_with_its_nodes(tmp_path):
    m = Model()
    hidden = layer(m, "FULLY_CONNECTED", m.input((1, 4)), (3, 4), "float32")
    graph = loaded(m.give(layer(m, "FULLY_CONNECTED", hidden, (2, 3), "float32")), tmp_path)
    graph.replace(graph[f"t{hidden}"], uf.ops.sin(graph[f"t{hidden}"]))
    with pytest.raises(uf.ModelFileError, match=r"these edits:\n  sin node 'sin'\nUndo"):
        graph.save(path := tmp_path / "tuned.tflite")
    with pytest.raises(uf.ModelFileError, match=r"expected the file's outputs"):
        graph.save(path, [f"t{hidden}", *graph.outputs])
    other = uf.Graph()
    uf.ops.sin(other.placeholder("x", "float32", (1,)))
    with pytest.raises(uf.ModelFileError, match=r"only a graph that came from a \.tflite file"):
        other.save(path)
    assert not path.exists()


@pytest.mark.parametrize("form", FORMS)
def test_onnx_runtime_runs_the_file_saved_as_onnx(form, tmp_path):
    model = classifier(form)
    (graph := loaded(model, tmp_path)).save(tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()  # its optimiser would round the inputs of more layers to 8 bits
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (scores,) = onnxruntime.InferenceSession(tmp_path / "m.onnx", options).run(None, {"image": model.feeds[0]})
    np.testing.assert_allclose(scores, called(graph, model.feeds)[0], atol=1e-5 if scores.dtype.kind == "f" else 1)


@pytest.mark.parametrize("form", ["int8", "float16"])
def test_finetune_gives_a_file_that_drops_into_the_same_app(form, tmp_path):
    colours, random = {"blue": (0, 0, 200), "red, dark": (120, 0, 0)}, np.random.default_rng(0)
    for name, colour in colours.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(6):
            pixels = (colour + random.integers(0, 50, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.png")
    path, out = classifier(form).save(tmp_path / "m.tflite"), tmp_path / "tuned.tflite"
    assert "bee" in call("run", path, tmp_path / "photos" / "blue" / "0.png", "--top", "3").output
    call("finetune", path, "--data", tmp_path / "photos", "--epochs", "15", "--out", out)
    tuned = uf.load(out)
    assert structure(out) == structure(path)
    assert (tuned.inputs[0].shape, tuned.metadata["labels"]) == ((1, 8, 8, 3), "blue\nred, dark")
    for place, colour in enumerate(colours.values()):
        pixels = np.broadcast_to(np.add(colour, 25), (1, 8, 8, 3))
        assert called(tuned, [pixels - 128 if form == "int8" else pixels / 127.5 - 1])[0].argmax() == place


@pytest.mark.parametrize(("form", "targets"), [("float32", 1), ("int8", 1), ("int8", 2)])
def test_a_regression_in_a_unit_of_its_own_goes_back_into_the_file(form, targets, tmp_path):
    model, steps = Model(), (0.03, 0.05) if form == "int8" else (None, None)
    x = model.input((1, 4), form, scale=steps[0], name="x")
    path = model.give(layer(model, "FULLY_CONNECTED", x, (1, 4), form, *steps, (1, 1), 5)).save(tmp_path / "m.tflite")
    x = np.float32(model.random.uniform(-3, 3, (400, 4)))
    np.savez(data := tmp_path / "d.npz", x=x, y=(y := 20 * x[:, :targets] + 700))
    call("finetune", path, "--data", data, "--label", "y", "--out", out := tmp_path / "tuned.tflite")
    tuned = uf.load(out)
    scores = uf.quantization.real(tuned.outputs[0])
    rows = np.int8(np.rint(x / 0.03)) if form == "int8" else x
    got = np.concatenate([tuned.run({"x": row[None]}, scores)[scores] for row in rows[:20]])
    np.testing.assert_allclose(got, y[:20], atol=6)
    assert structure(out) == structure(path)
