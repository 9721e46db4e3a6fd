import json

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import unfreeze as uf
from tests.finetune.tuning_cases import Tuned, blobs, invoke, mlp, random_weights, save_model, value, write_table
from tests.support.command_line import call_json
from unfreeze.finetune.data import masks
from unfreeze.finetune.data.modality import Source

X = np.float32(np.random.default_rng(0).normal(size=(200, 3)))
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "to", "os", "##lo", "lima", "cup", "pan", "send"]


def predictions(*arguments):
    return call_json("run", *arguments)["predictions"]


@pytest.mark.parametrize("flags", [["--no-header"], []])
def test_several_targets_without_a_header(tmp_path, flags):
    y = np.c_[X[:, 0] - X[:, 1], 500 + 40 * X[:, 2]]
    np.savetxt(data := tmp_path / "data.csv", np.c_[y, X], "%.4f", ",")
    report = tmp_path / "report.html"
    tuned = Tuned(mlp(tmp_path / "model.onnx", 2), data, *flags, "--label", 1, "--label", 2, "--report", report)
    assert sum(tuned.result["examples"].values()) == len(X)
    assert (np.mean((tuned(x=X) - y) ** 2, axis=0) < 0.05 * y.var(axis=0)).all()
    assert f"→</span> {tuned.result['after']['r2 of column 2']:.3f}" in report.read_text(encoding="utf-8")
    np.savetxt(data, X[:3], "%.4f", ",")
    assert [row["column 2"] for row in predictions(tuned.path, data)] == pytest.approx(tuned(x=X[:3])[:, 1], 1e-4)


@pytest.mark.parametrize("form", ["columns", "text", "list"])
def test_several_labels(tmp_path, form):
    wanted, data, flags = (
        [np.array(list("pqr"))[row].tolist() for row in X > 0],
        tmp_path / "data.csv",
        ["--label=kind"],
    )
    if form == "columns":
        np.savetxt(data, np.c_[X, X > 0], "%g", ",", header="a,b,c,p,q,r", comments="")
        flags = ["--label=p", "--label=q", "--label=r"]
    elif form == "text":
        write_table(data, X, ["; ".join(row) for row in wanted])
        flags += ["--task=multilabel", "--class-weights=balanced"]
    else:
        data.write_text("\n".join(json.dumps({"x": x, "kind": k}) for x, k in zip(X.tolist(), wanted, strict=True)))
    tuned = Tuned(mlp(tmp_path / "model.onnx", 3, "Softmax"), data, *flags, "--report", tmp_path / "r.html")
    assert np.mean((tuned(x=X) > 0.5) == (X > 0)) > 0.95
    assert np.mean([sorted(a["labels"]) == b for a, b in zip(predictions(tuned.path, data), wanted, strict=True)]) > 0.9


@pytest.fixture
def encoder(tmp_path):
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    settings = json.loads(tokenizer.to_str())
    settings["post_processor"] = {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    nodes = [("Gather", "words ids", "e"), ("Gather", "kinds types", "k"), ("Mul", "e k", "m")]
    nodes += [("MatMul", "m w", "p"), ("Tanh", "p", "hidden")]
    inputs = [value(name, "int64", ["n", "length"]) for name in ("ids", "types", "mask")]
    weights = random_weights(words=(11, 8), kinds=(2, 8), w=(8, 8))
    return save_model(tmp_path / "model.onnx", nodes, inputs, [value("hidden", "float32", ["n", "length", 8])], weights)


def test_pairs_become_close_unit_vectors(tmp_path, encoder):
    (data := tmp_path / "data.csv").write_text(
        "q,a,not\n" + "cup,to oslo,send\npan,lima,send\nsend cup,to oslo,lima\n" * 3
    )
    tuned = Tuned(encoder, data, "--text=q", "--text=a", "--text=not", "--report", tmp_path / "r.html", epochs=30)
    assert tuned.result["after"]["recall@1"] == 1
    assert tuned.result["after"]["loss"] < 0.05  # which it could not be if a repeated match counted as wrong
    found = predictions(tuned.path, "--text=pan", "--text=to oslo", "--text=lima")[0]
    assert (found["closest"], np.linalg.norm(found["vector"])) == ("lima", pytest.approx(1))


def test_two_texts_are_told_apart_by_their_token_types(tmp_path, encoder):
    (data := tmp_path / "data.csv").write_text("q,a,fits\n" + "cup,pan,1\npan,cup,0\n" * 4)
    tuned = Tuned(encoder, data, "--text=q", "--text=a", "--label=fits", epochs=30)
    assert tuned.result["after"]["auroc"] == 1
    assert [row["label"] for row in predictions(tuned.path, data)[:2]] == ["1", "0"]
    assert predictions(tuned.path, "--text=pan", "--text=cup")[0]["label"] == "0"


@pytest.mark.parametrize("form", ["jsonl", "conll"])
def test_tags_go_to_the_first_token_of_each_word(tmp_path, encoder, form):
    rows = [("oslo cup", "B-TOWN B-GOOD"), ("send pan to lima", "O B-GOOD O B-TOWN")] * 4
    rows, data = [(words.split(), tags.split()) for words, tags in rows], tmp_path / f"data.{form}"
    if form == "jsonl":
        data.write_text("\n".join(json.dumps({"w": words, "t": tags}) for words, tags in rows))
    else:
        data.write_text("\n".join("".join(f"{w} X {t}\n" for w, t in zip(*row, strict=True)) for row in rows))
    flags = ["--task=tokens", "--text=w", "--label=t"] if form == "jsonl" else ["--train=head"]
    tuned = Tuned(encoder, data, *flags, "--report", tmp_path / "r.html", epochs=40, lr=0.2)
    assert predictions(tuned.path, "--text=send oslo pan")[0]["entities"] == "oslo [TOWN], pan [GOOD]"
    (data := tmp_path / "short.jsonl").write_text('{"w": ["cup", "pan"], "t": ["O"]}')
    assert "row 1, column 't'" in invoke(encoder, data, "--task=tokens", "--text=w", "--label=t").stderr


def scenes(folder, as_colours=False, count=8):
    """Returns the pixels and the classes."""
    classes = np.uint8(np.random.default_rng(0).integers(0, 3, (count, 2, 3)).repeat(4, 1).repeat(4, 2))
    pixels = np.uint8(255 * np.eye(3)[::-1])[classes]
    for name, pictures in {"images": pixels, "masks": pixels if as_colours else classes}.items():
        (folder / name).mkdir(parents=True)
        for number, picture in enumerate(pictures):
            Image.fromarray(picture).save(folder / name / f"{number}.png")
    return np.float32(pixels / 255).transpose(0, 3, 1, 2), classes


def segmenter(path, ending="scores"):
    nodes = [("Conv", "x w", "c", {"strides": [2, 2]}), ("Tanh", "c", "maps"), ("Conv", "maps v", "scores")]
    weights = random_weights(w=(8, 3, 2, 2), v=(5, 8, 1, 1))
    shape = ["n", 8 if ending == "maps" else 5, 4, 6]
    return save_model(path, nodes, [value("x", "float32", ["n", 3, 8, 12])], [value(ending, "float32", shape)], weights)


@pytest.mark.parametrize(("ending", "as_colours"), [("scores", False), ("maps", True)])
def test_segmentation_needs_no_flag(tmp_path, ending, as_colours):
    scenes(tmp_path / "data/train", as_colours)
    x, classes = scenes(tmp_path / "data/val", as_colours, 3)
    flags = "--report", tmp_path / "r.html", "--train=head"
    tuned = Tuned(segmenter(tmp_path / "model.onnx", ending), tmp_path / "data", *flags, epochs=20, lr=0.1)
    assert tuned.result["examples"] == {"training": 8, "validation": 3}
    assert tuned.labels == (["#0000ff", "#00ff00", "#ff0000"] if as_colours else ["0", "1", "2"])
    step = 1 if ending == "maps" else 2
    assert np.mean(tuned(x=x).argmax(axis=1) == classes[:, ::step, ::step]) > 0.9
    predictions(tuned.path, tmp_path / "data/val/images/0.png", "--save", tmp_path / "mask.png")
    with Image.open(tmp_path / "mask.png") as ours, Image.open(tmp_path / "data/val/masks/0.png") as theirs:
        assert np.mean(np.asarray(ours) == np.asarray(theirs)) > 0.9


def test_masks_that_do_not_fit_are_named(tmp_path):
    scenes(data := tmp_path / "data")
    Image.new("L", (5, 5)).save(data / "masks/2.png")
    assert "2.png' is 5 x 5" in invoke(model := segmenter(tmp_path / "model.onnx"), data).stderr
    (data / "masks/2.png").unlink()
    assert "2.png' has no mask" in invoke(model, data).stderr


def test_an_image_and_its_mask_are_flipped_and_cropped_alike(tmp_path):
    _, classes = scenes(tmp_path / "data")
    source, rows = Source([tmp_path / "data"], flip=True, crop=True), np.arange(8)
    examples = masks.read_labelled(uf.load(segmenter(tmp_path / "model.onnx")), source, print).examples
    examples.classes = {0: 0, 1: 1, 2: 2}
    with examples.varied((0, 1)):
        changed = examples.masks(rows)
        assert np.mean(2 - examples.feeds(rows)["x"].argmax(axis=1) == changed) > 0.95
    assert np.mean(changed == classes) < 0.9
    assert np.array_equal(examples.masks(rows), classes)


def test_validation_data_is_held_out_and_must_fit(tmp_path):
    x, labels = blobs()
    given = mlp(tmp_path / "model.onnx"), write_table(tmp_path / "data.csv", x, labels), "--label=kind"
    other = write_table(tmp_path / "val.csv", x[:9, ::-1], labels[:9], ("c", "b", "a", "kind"))
    result = Tuned(*given, "--validation-data", other).result
    assert (result["examples"], result["after"]["accuracy"]) == ({"training": 120, "validation": 9}, 1)
    write_table(other, x[:2], [0, 7])
    assert "row 3 of the validation data has the label '7'" in invoke(*given, "--validation-data", other).stderr


@pytest.mark.parametrize(("weights", "share"), [("balanced", 0.5), ("rare=3", 0.25)])
def test_class_weights_move_the_best_guess(tmp_path, weights, share):
    data = write_table(tmp_path / "data.csv", np.zeros((40, 3)), ["rare"] * 4 + ["usual"] * 36)
    flags = "--label=kind", "--class-weights", weights, "--batch-size=40"
    tuned = Tuned(mlp(tmp_path / "model.onnx", 2, "Softmax"), data, *flags, epochs=150)
    assert tuned(x=0 * X[:1])[0, 0] == pytest.approx(share, abs=0.01)
