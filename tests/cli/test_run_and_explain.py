"""The commands `run`, `grad` and `explain`."""

import csv

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import unfreeze as uf
from tests.support.command_line import call, call_json, failure
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.finetune.description import Description, Feature, ImageFormat

W, LABELS = normal(3, 3), ["=cat", "dog", "7"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(graph, description=None):
    if description is not None:
        description.store(graph)
    graph.save("m.onnx")
    return "m.onnx"


def linear(batch="n", weights=W, squash=ops.identity):
    graph = uf.Graph()
    squash(graph.placeholder("x", "float32", (batch, 3)) @ graph.constant("w", weights)).rename("y")
    return graph


def table(rows=5):
    x = normal(rows, 3)
    np.savetxt("t.csv", x[:, ::-1], delimiter=",", header="c,b,a", comments="")
    return x, [Feature(name, "x") for name in "abc"]


@pytest.mark.parametrize("given", ["x=x.npy", "x.npy", "x.npz", "x=x.npz", "x=[[1,2,3]]", "x=[1, 2, 3]", "x=1,2,3.0"])
def test_each_way_to_give_an_input(given):
    np.save("x.npy", x := np.array([[1.0, 2, 3]]))
    np.savez("x.npz", x=x)
    got = call_json("run", saved(linear()), given)["outputs"]["y"]["values"]
    assert_matches(np.array(got), x @ W, 1e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "missing a feed for 'x'"),
        (["z=1"], "inputs are: 'x'"),
        (["x=1,2"], "expected shape"),
        (["x=abc"], "expected a .npy or .npz file, or values"),
        (["x=[[1,2,3],[4]]"], "the feed for 'x'"),
        (["x={}"], "the feed for 'x'"),
        (["x=1,2,3", "x=1,2,3"], "given twice"),
        (["x=no.npy"], "No such file"),
        (["x=objects.npy"], "never loaded"),
        (["x=cut.npy"], "cannot read 'cut.npy'"),
        (["other.npz"], "expected arrays named ['x']"),
        (["hello"], "there is no file 'hello'"),
        (["--text", "hello"], "tokenizer"),
        (["x=1,2,3", "--device", "tpu"], "tpu"),
    ],
)
def test_wrong_inputs_are_refused(given, message, tmp_path):
    np.save("objects.npy", np.array([{}]))
    np.savez("other.npz", a=W, b=W)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "objects.npy").read_bytes()[:20])
    assert message in failure("run", saved(linear()), *given)


def test_any_output_can_be_saved():
    graph = uf.Graph()
    x, text = graph.placeholder("a=b", "float32", (2,)), graph.placeholder("text", "string", (1,))
    graph.outputs = [ops.cast(x, "bfloat16").rename("file"), ops.string_upper(text).rename("loud")]
    graph.save("m.ufz")
    call("run", "m.ufz", "a=b=1,2", "text=x=y", "--save", "out.npz")
    with np.load("out.npz") as found:
        assert {name: array.tolist() for name, array in found.items()} == {"file": [1, 2], "loud": ["X=Y"]}
    assert "holds one array" in failure("run", "m.ufz", "--random", "--save", "out.npy")
    assert "no folder" in failure("run", "m.ufz", "--random", "--save", "no/out.npz", status=2)


@pytest.mark.parametrize("batch", ["n", 1, 3])
def test_a_tuned_model_prints_label_names(batch):
    x, features = table()
    model, want = saved(linear(batch), Description(labels=LABELS, features=features)), softmax(x @ W, axis=1)
    found = call_json("run", model, "t.csv", "--batch-size", 2, "--top", 3)["predictions"]
    assert [row["label"] for row in found] == [LABELS[index] for index in want.argmax(axis=1)]
    assert_matches(np.float32([[item["probability"] for item in row["top"]] for row in found]), -np.sort(-want))
    assert [line.split()[2] for line in call("run", model, "t.csv").stdout.splitlines()[1:]] == [
        row["label"] for row in found
    ]
    call("run", model, "t.csv", "--top", 3, "--save", "out.csv")
    with open("out.csv") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"'=cat", "dog", "7"}


def test_a_cut_model_loses_its_labels_and_needs_no_targets():
    (x, features), graph = table(), linear(squash=lambda logits: ops.tanh(logits.rename("inner")))
    graph.outputs = ["y", (graph["y"] - graph.placeholder("target", "float32", ("n", 3))).rename("error")]
    model = saved(graph, Description(labels=LABELS, features=features))
    assert_matches(
        np.float32(call_json("run", model, "t.csv", "--output", "inner")["outputs"]["inner"]["values"]), x @ W
    )
    for output, has_labels in [("inner", False), ("y", True)]:
        call("convert", model, "cut.onnx", "--output", output)
        assert ("predictions" in call_json("run", "cut.onnx", "x=1,2,3")) is has_labels


def test_a_regression_prints_values_and_nan_has_no_label():
    x, features = table()
    model = saved(linear(weights=W[:, :1]), Description("regression", scores="values", features=features))
    assert_matches(np.float32([row["value"] for row in call_json("run", model, "t.csv")["predictions"]]), x @ W[:, 0])
    assert "not numbers" in failure("run", saved(linear(), Description(labels=LABELS)), "x=nan,1,1")


def test_grad_takes_a_sum_a_class_or_a_cotangent():
    np.save("x.npy", x := normal(2, 3))
    np.save("g.npy", g := normal(2, 3, seed=1))
    model = saved(linear(squash=ops.tanh))
    for words, weights in [([], 1), (["--target", 2], np.float32([0, 0, 1])), (["--cotangent", "y=g.npy"], g)]:
        call("grad", model, "x.npy", "--wrt", "x", "--wrt", "*", "--save", "out.npz", *words)
        inner = weights * (1 - np.tanh(x @ W) ** 2)
        with np.load("out.npz") as found:
            assert_matches(found["x"], inner @ W.T)
            assert_matches(found["w"], x.T @ inner)
    (entry,) = call_json("grad", model, "x.npy", "--cotangent", "y=g.npy")["gradients"].values()
    assert entry["norm"] == pytest.approx(np.linalg.norm(inner @ W.T), rel=1e-5)
    assert "among the 3 classes" in failure("grad", model, "x.npy", "--target", 3)
    assert "is a softmax" in call("grad", saved(linear(squash=ops.softmax)), "x.npy").stderr


def test_explain_shares_a_score_out_among_the_columns():
    x, features = table(2)
    model = saved(linear(), Description(labels=LABELS, features=features))
    found = call_json("explain", model, "t.csv", "--target", "7")["explanations"]
    assert [(entry["label"], entry["columns"]) for entry in found] == [("7", list("abc"))] * 2
    assert_matches(np.float32([entry["heat"] for entry in found]), x * W[:, 2])
    assert "expected one of the labels" in failure("explain", model, "t.csv", "--target", "cow", status=2)


def test_a_row_is_explained_from_the_mean_row_with_its_completeness_error():
    x, features = table(1)
    for feature, mean in zip(features, [5, -2, 0.5], strict=True):
        feature.mean = [mean]
    model = saved(linear(), Description(labels=LABELS, features=features))
    (found,) = call_json("explain", model, "t.csv", "--target", "7")["explanations"]
    assert_matches(np.float32([found["heat"]]), (x - np.float32([5, -2, 0.5])) * W[:, 2])
    assert "completeness error" in call("explain", model, "t.csv").stdout


def test_one_score_for_two_labels_explains_the_predicted_one():
    x, features = table(6)
    description = Description(labels=["no", "yes"], scores="probabilities", features=features)
    found = call_json("explain", saved(linear(weights=W[:, :1], squash=ops.sigmoid), description), "t.csv")
    signs = np.sign(x @ W[:, :1])
    assert set(signs.flat) == {-1, 1}
    assert [entry["label"] for entry in found["explanations"]] == ["yes" if sign > 0 else "no" for sign in signs.flat]
    assert_matches(np.float32([entry["heat"] for entry in found["explanations"]]), signs * x * W[:, 0])


def test_texts_get_labels_and_highlighted_tokens(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = ["[PAD]", "[UNK]", "good", "bad", "<b>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(words))), "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    graph = uf.Graph()
    vectors = graph.constant("vectors", np.float32([[0, 0], [0, 0], [0, 3], [2, 0], [0, 1]]))
    ops.sum(ops.take(vectors, graph.placeholder("input_ids", "int64", ("n", "length"))), axis=1).rename("y")
    model = saved(graph, Description(labels=["sad", "glad"], text="text", tokenizer=tokenizer.to_str()))
    found = call_json("run", model, "--text", "bad film", "--text", "good")["predictions"]
    assert [(row["example"], row["label"]) for row in found] == [("bad film", "sad"), ("good", "glad")]
    (entry,) = call_json("explain", model, "--text", "good bad <b>", "--save", "t.html")["explanations"]
    assert (entry["label"], entry["tokens"]) == ("glad", ["good", "bad", "<b>"])
    assert entry["heat"] == pytest.approx([3, 0, 1])
    assert "&lt;b&gt;" in (tmp_path / "t.html").read_text()
    assert "good bad" in call("explain", model, "--text", "good bad").stdout
    assert "expected an image" in failure("explain", model, "--text", "good", "--save", "t.png")


def test_images_get_labels_and_an_overlay_on_what_decides():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 3, 8, 8))
    features = ops.relu(ops.conv(x, graph.constant("k", np.eye(3, dtype=np.float32)[..., None, None])))
    ops.mean(features, axis=(2, 3)).rename("y")
    format = ImageFormat("x", 8, 8, 3, "chw", [0.0], [1.0])
    model = saved(graph, Description(labels=["red", "green", "blue"], image=format))
    pixels = np.zeros((240, 320, 3), np.uint8)
    pixels[:120, 160:, 1] = 255
    Image.fromarray(pixels).save("photo.png")
    assert call_json("run", model, "photo.png")["predictions"][0]["label"] == "green"
    assert "green" in call("explain", model, "photo.png").stdout
    with Image.open("photo.grad-cam.png") as picture:
        drawn = np.asarray(picture).astype(int)
    assert drawn.shape == pixels.shape
    assert drawn[60, 240, 0] > drawn[60, 240, 2] + 50
    assert drawn[200, 40].tolist() == [0, 0, 0]
    assert "shows one example" in failure("explain", model, "photo.png", "photo.png", "--save", "o.png", status=2)


def test_a_blank_grad_cam_gives_way_or_is_warned_of():
    graph = uf.Graph()
    features = ops.conv(
        graph.placeholder("x", "float32", ("n", 1, 8, 8)), graph.constant("k", np.ones((1, 1, 1, 1), "f"))
    )
    ops.sum(-features, axis=(2, 3)).rename("y")
    model = saved(graph)
    np.save("x.npy", np.ones((1, 1, 8, 8), np.float32))
    assert call_json("explain", model, "x.npy")["explanations"][0]["method"] == "integrated-gradients"
    assert "zero everywhere" in call("explain", model, "x.npy", "--method", "grad-cam").stderr
