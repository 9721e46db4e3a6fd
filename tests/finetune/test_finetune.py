import json
import signal
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import unfreeze as uf
from tests.finetune.tuning_cases import Tuned, blobs, invoke, mlp, random_weights, save_model, value, write_table
from unfreeze.finetune.batching import split
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.data.reading import read_examples
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.data.texts import text_examples
from unfreeze.finetune.description import Description
from unfreeze.finetune.tasks.classification import Classification
from unfreeze.finetune.tasks.task import Context, Task

X, CLASSES = blobs()
X32, NAMES = X.astype(np.float32), np.array(["cat", "ant", "bee"])[CLASSES]


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "data.csv", X, NAMES)


@pytest.fixture
def model(tmp_path):
    return mlp(tmp_path / "model.onnx")


def weights_of(path):
    return {item.name: onnx.numpy_helper.to_array(item) for item in onnx.load(path).graph.initializer}


def predicted(graph, scores):
    return [row["label"] for row in Classification.predictions(Description.of(graph), scores, None, None)]


def interrupt_at(patch, epochs, steps):
    step = uf.Trainer.step

    def interrupting(trainer, feeds):
        if (trainer.epochs, trainer.steps) == (epochs, steps):
            signal.raise_signal(signal.SIGINT)
        return step(trainer, feeds)

    patch.setattr(uf.Trainer, "step", interrupting)


@pytest.mark.parametrize(
    ("options", "head", "sums_to_one"),
    [
        ({}, "kept", False),
        ({"ending": "Softmax", "batch": 1}, "kept", True),
        ({"ending": "Softmax", "width": 5, "batch": 1, "dtype": "float64"}, "replaced", True),
        ({"ending": "Sigmoid", "width": 1}, "replaced", True),
        ({"ending": "Relu", "width": 8}, "added", False),
        ({"dtype": "float16", "width": 2}, "replaced", False),
    ],
)
def test_a_table_of_raw_features(tmp_path, table, options, head, sums_to_one):
    tuned = Tuned(mlp(tmp_path / "model.onnx", **options), table, "--label", "kind")
    x = X.astype(options.get("dtype", "float32"))
    assert tuned.labels == ["ant", "bee", "cat"]
    assert tuned.accuracy(NAMES, x=x) > 0.95
    assert tuned.result["head"] == head
    assert f"Head: {head}" in tuned.said
    assert np.allclose(tuned(x=x).sum(axis=1), 1) == sums_to_one
    assert tuned.session.get_outputs()[0].name == ("logits" if head == "added" else "y")


def test_a_larger_fixed_batch_is_freed_too(tmp_path, table):
    assert Tuned(mlp(tmp_path / "model.onnx", batch=3), table, "--label", "kind").accuracy(NAMES, x=X32) > 0.95


def test_a_batch_that_cannot_be_freed_stays(tmp_path, table):
    model = mlp(tmp_path / "model.onnx", batch=7, weights={"b1": np.zeros((7, 16), np.float32)})
    tuned = Tuned(model, table, "--label", "kind")
    assert "stays fixed at 7" in tuned.said
    assert tuned.accuracy(NAMES[:7], x=X32[:7]) == 1


@pytest.mark.parametrize(("classes", "head"), [(2, "kept"), (3, "replaced")])
def test_two_columns_of_one_sigmoid_are_probabilities(tmp_path, classes, head):
    nodes = [("Gemm", "x w b", "z"), ("Sigmoid", "z", "p"), ("Sub", "one p", "q"), ("Concat", "q p", "y", {"axis": 1})]
    weights = random_weights(w=(3, 1), b=(1,)) | {"one": np.float32(1)}
    ends = [value("x", "float32", ["n", 3])], [value("y", "float32", ["n", 2])]
    x, labels = blobs(classes)
    data = write_table(tmp_path / "data.csv", x, labels)
    tuned = Tuned(save_model(tmp_path / "model.onnx", nodes, *ends, weights), data, "--label", "kind", lr=0.1)
    assert (tuned.result["head"], tuned.result["scores"]) == (head, "probabilities")
    assert tuned.accuracy(labels, x=np.float32(x)) > 0.95


def test_a_linear_classifier_with_a_zipmap_is_trained(tmp_path, table):
    coefficients = {"coefficients": [0.1] * 9, "intercepts": [0.0] * 3, "classlabels_ints": [0, 1, 2]}
    nodes = [
        onnx.helper.make_node("LinearClassifier", ["x"], ["label", "z"], domain="ai.onnx.ml", **coefficients),
        onnx.helper.make_node("ZipMap", ["z"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2]),
    ]
    dicts = onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(7, value("", "float32", None).type))
    outputs = [value("label", "int64", ["n"]), onnx.helper.make_value_info("y", dicts)]
    graph = onnx.helper.make_graph(nodes, "linear", [value("x", "float32", ["n", 3])], outputs)
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "model.onnx")
    tuned = Tuned(tmp_path / "model.onnx", table, "--label", "kind")
    assert tuned.result["head"] == "kept"
    assert "ZipMap" not in {node.op_type for node in onnx.load(tuned.path).graph.node}
    assert tuned.accuracy(NAMES, x=X32) > 0.95


@pytest.mark.parametrize("ending", ["Relu", "Softplus"])
def test_an_activation_that_cannot_reach_the_targets_goes(tmp_path, ending):
    target = X[:, 0] / 1000 - 20
    data = write_table(tmp_path / "data.csv", X, target)
    tuned = Tuned(mlp(tmp_path / "model.onnx", 1, ending), data, "--label", "kind", epochs=20)
    assert np.abs(tuned(x=X32)[:, 0] - target).mean() < 0.1


def test_the_best_epoch_is_kept_also_by_a_run_that_was_stopped(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).normal(size=(60, 4))
    given = mlp(tmp_path / "model.onnx", 1), write_table(tmp_path / "data.csv", noise[:, :3], noise[:, 3])
    arguments = ["--label", "kind", "--validation", 0.5, "--json", "--epochs"]
    result = json.loads(invoke(*given, *arguments, 60).stdout)
    losses, whole = [scores["loss"] for scores in result["validation"]], (tmp_path / "tuned.onnx").read_bytes()
    assert result["after"]["loss"] == pytest.approx(min(losses))
    assert result["kept_epoch"] == np.argmin(losses) + 1 < 40

    with monkeypatch.context() as patch:
        interrupt_at(patch, 40, 81)
        assert invoke(*given, *arguments, 50).exit_code == 130
    for epochs in (50, 60):
        more = "--checkpoint", tmp_path / "tuned.checkpoint.ufz"
        resumed = json.loads(invoke(*given, *arguments, epochs, *more).stdout)
    assert [scores["loss"] for scores in resumed["validation"]] == losses[50:]
    assert (tmp_path / "tuned.onnx").read_bytes() == whole


def test_inputs_take_the_columns_of_their_names(tmp_path, table):
    tuned = Tuned(mlp(tmp_path / "model.onnx", columns=["C", "A", "B"], batch=1), table, "--label", "KIND")
    assert tuned.accuracy(NAMES, A=X32[:, :1], B=X32[:, 1:2], C=X32[:, 2:]) > 0.95


def test_a_single_sigmoid_is_kept_for_two_classes(tmp_path):
    x, labels = blobs(2)
    data = write_table(tmp_path / "data.csv", x, np.array(["FALSE", "TRUE"])[labels])
    tuned = Tuned(mlp(tmp_path / "model.onnx", 1, "Sigmoid"), data, "--label", "kind")
    scores = tuned(x=x.astype(np.float32))
    assert np.array_equal(scores > 0.5, labels[:, None])
    assert predicted(uf.load(tuned.path), scores[:2]) == ["false", "true"]


@pytest.mark.parametrize("width", [1, 4])
def test_a_regression_is_given_in_its_own_unit(tmp_path, width):
    target = 3 * X[:, 0] + 2e5 * X[:, 1] + 0.5
    data = write_table(tmp_path / "data.csv", X, target)
    ending = "Softmax" if width > 1 else None
    tuned = Tuned(mlp(tmp_path / "model.onnx", width, ending), data, "--label", "kind", epochs=20)
    assert np.std(tuned(x=X32)[:, 0] - target) < 0.1 * target.std()
    assert abs(tuned(x=X32).mean() - target.mean()) < 0.1 * target.std()


def test_a_sigmoid_stays_for_a_regression_of_shares(tmp_path):
    shares = 1 / (1 + np.exp(20 - X[:, 0] / 1000))
    tuned = Tuned(
        mlp(tmp_path / "model.onnx", 1, "Sigmoid"), write_table(tmp_path / "a.csv", X, shares), "--label=kind"
    )
    assert tuned.result["head"] == "kept"
    assert np.abs(tuned(x=X32)[:, 0] - shares).mean() < 0.03


def test_a_model_that_fits_raw_features_loses_nothing(tmp_path, model, table):
    standard = write_table(tmp_path / "standard.csv", (X - X.mean(axis=0)) / X.std(axis=0), NAMES)
    learnt = weights_of(Tuned(model, standard, "--label", "kind").path)
    w1 = learnt["w1"] / X.std(axis=0)
    learnt |= {"w1": np.float32(w1), "b1": np.float32(learnt["b1"] - w1 @ X.mean(axis=0))}
    fitting = mlp(tmp_path / "fitting.onnx", weights={name: learnt[name] for name in ("w1", "b1", "w2", "b2")})
    before = onnxruntime.InferenceSession(fitting).run(None, {"x": X32})[0]
    assert Tuned(fitting, table, "--label", "kind", epochs=1, lr=0)(x=X32) == pytest.approx(before, abs=2e-3)
    assert Tuned(fitting, table, "--label", "kind", epochs=1).accuracy(NAMES, x=X32) > 0.95


def test_a_tuned_model_is_tuned_again_by_its_description(tmp_path, model, table):
    first = Tuned(model, table, "--label", "kind").path.rename(tmp_path / "first.onnx")
    some = NAMES != "ant"
    reordered = write_table(tmp_path / "more.csv", X[some, ::-1], NAMES[some], header=("C", "B", "A", "Kind"))
    again = Tuned(first, reordered, epochs=1, lr=1e-3)
    assert again.labels == ["ant", "bee", "cat"]
    assert again.accuracy(NAMES, x=X32) > 0.95
    assert np.array_equal(read_examples(uf.load(again.path), Source([reordered])).feeds([0])["x"], X32[:1])


def test_categories_become_one_hot_columns(tmp_path):
    rows = [(row, ["red", "green", "blue"][index], a) for row, (index, a) in enumerate(zip(CLASSES, X, strict=True))]
    data = write_table(tmp_path / "data.csv", [(row, colour, a[2]) for row, colour, a in rows], CLASSES)
    model = mlp(tmp_path / "model.onnx", features=4)
    assert "--ignore" in invoke(mlp(tmp_path / "two.onnx", features=2), data, "--label", "kind").stderr
    tuned = Tuned(model, data, "--label", "kind", "--ignore", "a")
    assert tuned.accuracy(CLASSES, x=np.float32(np.c_[np.eye(3)[2 - CLASSES], X[:, 2]])) == 1


@pytest.mark.parametrize("layer", ["MatMul", "Conv"])
def test_each_feature_of_a_sequence_is_scaled_on_its_own(tmp_path, layer):
    axes, shape = ((0, 1, 2), (3, 8)) if layer == "MatMul" else ((0, 2, 1), (8, 3, 1))
    x = np.stack([X32] * 2, axis=1).transpose(axes)
    pool = ("ReduceMean", "a", "m", {"axes": [axes.index(1)], "keepdims": 0})
    ends = [value("x", "float32", ["n", *x.shape[1:]])], [value("y", "float32", ["n", 3])]
    nodes, weights = [(layer, "x w", "a"), pool, ("MatMul", "m v", "y")], random_weights(w=shape, v=(8, 3))
    np.savez(tmp_path / "data.npz", x=x, y=CLASSES)
    tuned = Tuned(save_model(tmp_path / "model.onnx", nodes, *ends, weights), tmp_path / "data.npz", "--label", "y")
    assert tuned.accuracy(CLASSES, x=x) > 0.95


def test_many_columns_with_alike_offsets_are_not_taken_for_pixels(tmp_path):
    x = np.float32(np.tile(blobs(raw=False)[0], 22) + np.linspace(1000, 1100, 66))
    np.savez(tmp_path / "data.npz", x=x, y=CLASSES)
    tuned = Tuned(mlp(tmp_path / "model.onnx", features=66), tmp_path / "data.npz", "--label", "y")
    assert tuned.accuracy(CLASSES, x=x) > 0.95


def test_arrays_with_one_hot_labels(tmp_path, model):
    np.savez(tmp_path / "data.npz", features=X, y=np.eye(3)[CLASSES])
    assert Tuned(model, tmp_path / "data.npz", "--label", "y").accuracy(CLASSES, x=X32) > 0.95


def test_a_samediff_graph_that_ends_in_its_loss(tmp_path, table):
    graph, weights = uf.Graph(), random_weights(w=(3, 2), b=(2,))
    z = graph.placeholder("in", "float32", (None, 3)) @ graph.parameter("w", weights["w"])
    out = uf.ops.softmax(z + graph.parameter("b", weights["b"])).rename("out")
    uf.losses.mse_loss(out, graph.placeholder("label", "float32", (None, 2)))
    graph.save(tmp_path / "model.fb")
    assert Tuned(tmp_path / "model.fb", table, "--label", "kind").accuracy(NAMES, **{"in": X32}) > 0.95


@pytest.mark.parametrize("suffix", [".ufz", ".fb"])
def test_other_formats_hold_the_description(tmp_path, model, table, suffix):
    out = tmp_path / "new" / f"tuned{suffix}"
    assert invoke(model, table, "--label", "kind", "--epochs", 8, "--lr", 0.02, out=out).exit_code == 0
    graph = uf.load(out)
    assert [item.name for item in graph.inputs] == ["x"]
    assert np.mean(predicted(graph, graph.run({"x": X32})["y"]) == NAMES) > 0.95


@pytest.mark.parametrize(
    ("cells", "head", "names", "indices"),
    [
        ("2 0 1", 5, "0 1 2", [2, 0, 1]),
        ("3 0 1", None, "0 1 2 3", [3, 0, 1]),
        ("1.0 0.0 1", None, "0 1", [1, 0, 1]),
        ("1 2 3", 3, "1 2 3", [0, 1, 2]),
        ("1 2 3", 4, "0 1 2 3", [1, 2, 3]),
        ("10 9 -1", None, "-1 9 10", [2, 1, 0]),
        ("0 2020", None, "0 2020", [0, 1]),
        ("True false TRUE", None, "false true", [1, 0, 1]),
        ("Yes no YES Yes", None, "no Yes", [1, 0, 1, 1]),
    ],
)
def test_classes_and_their_indices(cells, head, names, indices):
    table = Table("table", {"y": cells.split()}, range(9))
    data = Labelled(None, Task.read_column(table, "y", print), Description())
    targets = Classification.of(data, Context(SimpleNamespace(count=head, say=print), Description(), False))
    assert (targets.names, targets.values.tolist()) == (names.split(), indices)


def test_the_split_is_stratified_and_leaves_each_class_an_example():
    values = np.repeat([0, 1, 2], [80, 20, 1])
    training, held = split(values, 0.25, 0, 1)
    assert np.bincount(values[held], minlength=3).tolist() == [20, 5, 0]
    assert sorted([*training, *held]) == list(range(101))


def test_an_encoder_gets_a_masked_mean_and_keeps_its_tokenizer(tmp_path):
    words = ["[PAD]", "[UNK]", "good", "fine", "bad", "poor", "it", "is"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    nodes = [
        ("Gather", "words ids", "embedded"),
        ("Shape", "ids", "length", {"start": 1}),
        ("Slice", "positions zero length", "places"),
        ("Add", "embedded places", "sum"),
        ("MatMul", "sum w", "product"),
        ("Tanh", "product", "hidden"),
        ("Cast", "attention_mask", "unused", {"to": 1}),
    ]
    inputs = [value(name, "int64", ["n", "length"]) for name in ("ids", "attention_mask")]
    weights = random_weights(words=(8, 6), positions=(5, 6), w=(6, 6)) | {"zero": np.array([0])}
    model = save_model(
        tmp_path / "model.onnx", nodes, inputs, [value("hidden", "float32", ["n", "length", 6])], weights
    )
    rows = [([f"{word} {'it is ' * count}"], word in words[2:4]) for word in words[2:6] for count in range(5)]
    data = write_table(tmp_path / "data.csv", *zip(*rows, strict=True), header=("body", "liked"))
    tuned = Tuned(model, data, "--label", "liked", "--text", "body", "--tokenizer", tmp_path, epochs=15)
    ids, mask = np.array([[2, 6, 0], [4, 0, 0], [3, 6, 7]]), np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1]])
    assert tuned.accuracy(["true", "false", "true"], ids=ids, attention_mask=mask) == 1
    alone = tuned(ids=ids[1:2, :1], attention_mask=mask[1:2, :1])
    assert tuned(ids=ids, attention_mask=mask)[1:2] == pytest.approx(alone, abs=1e-5)
    feeds = text_examples(uf.load(tuned.path), ["bad", "good it is it is it is"]).feeds([0, 1])
    assert feeds["ids"].tolist() == [[4, 0, 0, 0, 0], [2, 6, 7, 6, 7]]  # the model has five positions


@pytest.mark.parametrize(("channels", "is_last"), [(3, False), (1, True)])
def test_a_folder_of_images(tmp_path, channels, is_last):
    random, names = np.random.default_rng(0), np.repeat(["across", "down"], 12)
    stripes = np.arange(8)[:, None] % 2 * 200 + np.zeros((8, 8))
    pixels = np.uint8([(stripes if name == "across" else stripes.T) + random.uniform(0, 50, (8, 8)) for name in names])
    for index, name in enumerate(names):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).convert(["L", "RGB"][index % 2]).save(tmp_path / f"images/{name}/{index}.PNG")
    (tmp_path / "images/down/._0.PNG").write_bytes(b"what macOS leaves")
    order = [0, 3, 1, 2] if is_last else [0, 1, 2, 3]
    nodes = [("Transpose", "x", "first", {"perm": order}), ("Conv", "first w", "c"), ("Relu", "c", "maps")]
    shape = [1, 8, 8, channels] if is_last else [1, channels, 8, 8]
    if is_last:
        nodes += [("GlobalAveragePool", "maps", "pool"), ("Flatten", "pool", "flat"), ("Gemm", "flat v", "y")]
    output = value("y", "float32", [1, 10]) if is_last else value("maps", "float32", [1, 4, 6, 6])
    weights = random_weights(w=(4, channels, 3, 3), v=(4, 10))
    model = save_model(tmp_path / "model.onnx", nodes, [value("x", "float32", shape)], [output], weights)
    tuned = Tuned(model, tmp_path / "images", epochs=20)
    x = np.float32(pixels[:, None].repeat(channels, axis=1) / 255)
    assert tuned.accuracy(names, x=x.transpose(0, 2, 3, 1) if is_last else x) == 1
    (tmp_path / "images/down/cut.png").write_bytes((tmp_path / "images/down/12.PNG").read_bytes()[:60])
    assert "cut.png" in invoke(model, tmp_path / "images").stderr


@pytest.mark.parametrize("pattern", ["?2", "head"])
def test_a_pattern_limits_what_is_trained(model, table, pattern):
    before, after = weights_of(model), weights_of(Tuned(model, table, "--label", "kind", "--train", pattern).path)
    assert [name for name in ("w1", "b1", "w2", "b2") if np.array_equal(before[name], after[name])] == ["w1", "b1"]


def test_lora_is_merged_into_the_matrices(tmp_path):
    data = write_table(tmp_path / "data.csv", blobs(raw=False)[0], NAMES)
    model = mlp(tmp_path / "model.onnx", width=5)
    tuned = Tuned(model, data, "--label", "kind", "--lora", 1)
    before, after = weights_of(model), weights_of(tuned.path)
    assert np.linalg.matrix_rank(after["w1"] - before["w1"], tol=1e-5) == 1
    assert np.array_equal(after["b1"], before["b1"])
    assert tuned.accuracy(NAMES, x=np.float32(blobs(raw=False)[0])) > 0.95


def test_ctrl_c_keeps_the_work_and_the_run_goes_on(tmp_path, model, table, monkeypatch):
    arguments = ["--label", "kind", "--epochs", 3, "--lr", 0.02]
    whole = weights_of(Tuned(model, table, "--label", "kind", epochs=3).path)
    finished = (tmp_path / "tuned.onnx").read_bytes()
    with monkeypatch.context() as patch:
        interrupt_at(patch, 1, 9)
        result = invoke(model, table, *arguments)
    checkpoint = tmp_path / "tuned.checkpoint.ufz"
    assert result.exit_code == 130
    assert checkpoint.name in result.stderr
    assert (tmp_path / "tuned.onnx").read_bytes() == finished
    assert onnxruntime.InferenceSession(tmp_path / "tuned-2.onnx").run(None, {"x": X32})[0].shape == (120, 3)
    assert "not a checkpoint of" in invoke(model, table, *arguments, "--seed", 1, "--checkpoint", checkpoint).stderr
    resumed = Tuned(model, table, "--label", "kind", "--checkpoint", checkpoint, epochs=3)
    assert "from step 10" in resumed.said
    assert all(np.array_equal(array, whole[name]) for name, array in weights_of(resumed.path).items())


def test_the_output_is_checked_before_training(tmp_path, model, table):
    original = model.read_bytes()
    (tmp_path / "link.onnx").symlink_to(model)
    for out, cause in [
        (model, "overwrite"),
        ("link.onnx", "overwrite"),
        ("a.pt", ".onnx"),
        ("data.csv/a.onnx", "write"),
    ]:
        result = invoke(model, table, "--label", "kind", out=tmp_path / out)
        assert result.exit_code == 2
        assert cause in result.stderr
        assert "Epoch" not in result.stderr
    assert model.read_bytes() == original


def test_a_report(tmp_path, model, table):
    tuned = Tuned(model, table, "--label", "kind", "--report", tmp_path / "report.html")
    assert "bee" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert json.loads(tuned.metadata["unfreeze.task"])["label"] == "kind"
    assert [item.mean[0] for item in Description.of(uf.load(tuned.path)).features] == pytest.approx(X.mean(axis=0))
