"""`finetune --keep-quantized`, `finetune --teacher` and `quantize`. ONNX Runtime runs what they save."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

import unfreeze as uf
from tests.support.command_line import call, call_json, failure
from tests.support.helpers import normal, write_onnx
from tests.support.quantized_models import FORMS, float_network, judged, kernels, quantized, structure
from unfreeze.quantization.distillation import Distillation


def patterned(count, classes, seed):
    labels = np.arange(count) % classes
    return np.float32(normal(classes, 3, 8, 8, seed=9)[labels] + normal(count, 3, 8, 8, seed=seed) / 2), labels


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("unlabelled.npz", x=patterned(128, 5, 1)[0])
    return float_network(tmp_path / "float.onnx")


def kinds(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def distance(path, original):
    feeds = {"x": patterned(128, 5, 2)[0]}
    return np.mean(np.square(judged(path, feeds) - judged(original, feeds)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [5, 3])
def test_labels_are_learnt_in_the_files_own_form(original, form, classes):
    small, (x, y) = quantized(original, form), patterned(120, classes, 1)
    np.savez("d.npz", x=x, y=y)
    options = "--data", "d.npz", "--label", "y", "--classes", ",".join("01234"[:classes]), "--epochs", 8
    done = call_json("finetune", small, *options, "--keep-quantized", "--out", "out.onnx")
    x, y = patterned(60, classes, 2)
    assert np.mean(judged("out.onnx", {"x": x}).argmax(1) == y) > 0.9
    assert done["head"] == ("kept" if classes == 5 else "replaced")
    if classes == 5:
        assert structure("out.onnx") == structure(small)
    elif form != "blocks":
        assert kinds("out.onnx") == kinds(small)


def test_without_the_flag_it_is_named(original):
    np.savez("d.npz", **dict(zip("xy", patterned(20, 5, 1), strict=True)))
    options = "--data", "d.npz", "--label", "y", "--epochs", 1, "--out", "out.onnx"
    assert "--keep-quantized" in call("finetune", quantized(original, "qdq"), *options).stderr
    assert "no quantised weights" in failure("finetune", original, *options, "--keep-quantized")


def test_a_dequantised_model_has_its_head_replaced(original):
    np.savez("d.npz", **dict(zip("xy", patterned(21, 3, 1), strict=True)))
    options = "--data", "d.npz", "--label", "y", "--epochs", 1, "--out", "out.onnx"
    assert call_json("finetune", quantized(original, "qdq"), *options)["head"] == "replaced"


def test_only_the_quantised_head_is_trained_if_asked(original):
    small = quantized(original, "qdq")
    np.savez("d.npz", **dict(zip("xy", patterned(40, 5, 1), strict=True)))
    options = "--data", "d.npz", "--label", "y", "--epochs", 5, "--train", "head", "--keep-quantized"
    call("finetune", small, *options, "--out", "out.onnx")
    old, new = (
        {item.name: onnx.numpy_helper.to_array(item).tobytes() for item in onnx.load(path).graph.initializer}
        for path in (small, "out.onnx")
    )
    assert [name for name in old if old[name] != new[name] and "quantized" in name] == ["w3_quantized"]


BYTES = """net (int8[1, 4, 4, 3] x) => (int8[1, 5] y) {
    r = DequantizeLinear(x, xs, low) f = Reshape(r, row) d = DequantizeLinear(w, ws) h = MatMul(f, d)
    q = QuantizeLinear(h, hs, zero) l = DequantizeLinear(q, hs, zero) s = Reshape(l, scores) p = Softmax(s)
    y = QuantizeLinear(p, ps, low) }"""


def test_a_model_of_bytes_keeps_its_interface_and_its_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scales = {name: np.float32(value) for name, value in {"xs": 1 / 255, "ws": 0.01, "hs": 0.1, "ps": 1 / 256}.items()}
    others = {"low": np.int8(-128), "zero": np.int8(0), "row": np.array([1, 48]), "scores": np.array([1, 5])}
    write_onnx(tmp_path / "m.onnx", BYTES, w=np.int8(normal(48, 5) * 30), **scales, **others)
    random, colours = np.random.default_rng(0), {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}
    for name, colour in colours.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(8):
            Image.fromarray(np.uint8(colour + random.integers(-30, 30, (4, 4, 3)))).save(f"photos/{name}/{number}.png")
    call("finetune", "m.onnx", "--data", "photos", "--keep-quantized", "--epochs", 30, "--out", "out.onnx")
    saved = onnx.load("out.onnx").graph
    assert kinds("out.onnx") == kinds("m.onnx")
    assert list(saved.input) == list(onnx.load("m.onnx").graph.input)
    assert [(item.name, item.type.tensor_type.elem_type) for item in saved.output] == [("y", onnx.TensorProto.INT8)]
    for place, colour in enumerate(colours.values()):
        (scores,) = ReferenceEvaluator("out.onnx").run(
            None, {"x": np.int8(np.broadcast_to(colour, (1, 4, 4, 3)) - 128)}
        )
        assert (scores.shape, scores.argmax()) == ((1, 3), place)
    (said,) = call_json("run", "out.onnx", "photos/red/0.png")["predictions"]
    assert said["label"] == "red"
    assert 0.5 < said["probability"] <= 1


DENSE = "net (float[n, 8] x) => (float[n, 1] y) { h = Gemm(x, w, b) r = Relu(h) y = Gemm(r, v, c) }"


@pytest.fixture
def regression(tmp_path, monkeypatch):
    """A float model, and labels in another unit than its own."""
    monkeypatch.chdir(tmp_path)
    weights = {"w": normal(8, 32) / 3, "b": normal(32) / 9, "v": normal(32, 1) / 5, "c": normal(1)}
    original, x = write_onnx(tmp_path / "float.onnx", DENSE, **weights), normal(600, 8)
    np.savez("d.npz", x=x, y=4 * judged(original, {"x": x}) + 3)
    return original


@pytest.mark.parametrize("form", ["qdq", "operators"])
def test_a_kept_head_gets_the_range_that_its_labels_need(regression, form):
    options = {"op_types_to_quantize": ["Gemm", "Relu"]}
    small, feeds = quantized(regression, form, {"x": normal(600, 8)}, **options), {"x": normal(200, 8)}
    done = call("finetune", small, "--data", "d.npz", "--label", "y", "--keep-quantized", "--out", "out.onnx")
    assert "Widened the output's range" in done.stderr
    want = 4 * judged(regression, feeds) + 3
    before = uf.load(small)
    scale, zero = before["y_scale"].value, before["y_zero_point"].value
    ends = (np.float32([-128, 127]) + 128 * (form == "operators") - zero) * scale
    least_within_them = np.mean(np.square(np.clip(want, *ends) - want))
    assert np.mean(np.square(judged("out.onnx", feeds) - want)) < 0.1 * least_within_them
    assert structure("out.onnx") == structure(small)


@pytest.mark.parametrize("form", ["qdq", "operators", "dynamic"])
@pytest.mark.parametrize(("unit", "optimizer"), [(300, "adamw"), (0.001, "adamw"), (300, "sgd")])
def test_a_new_head_gives_labels_in_their_unit_without_more_nodes(regression, form, unit, optimizer):
    def labels(x):
        return unit * (np.hstack([judged(regression, {"x": x}), x[:, :1]]) + np.float32([5, -2]))

    np.savez("d.npz", x=(x := normal(600, 8)), y=labels(x))
    small = quantized(
        regression, form, {"x": x}, **{"op_types_to_quantize": ["Gemm", "Relu"]} if form == "operators" else {}
    )
    options = "--data", "d.npz", "--label", "y", "--optimizer", optimizer, "--keep-quantized", "--out", "out.onnx"
    assert call_json("finetune", small, *options)["head"] == "replaced"
    want = labels(x := normal(200, 8))
    assert (np.mean(np.square(judged("out.onnx", {"x": x}) - want), 0) < 0.05 * want.var(0)).all()
    assert kinds("out.onnx") == kinds(small)


def test_labels_beyond_an_integer_output_are_warned_of(regression):
    text = """net (float[n, 8] x) => (int8[n, 1] y) {
        d = DequantizeLinear(w, ws) h = MatMul(x, d) y = QuantizeLinear(h, ys, zero) }"""
    scales = {"ws": np.float32(0.01), "ys": np.float32(0.01), "zero": np.int8(0)}
    small = write_onnx(regression.with_name("m.onnx"), text, w=np.int8(normal(8, 1) * 30), **scales)
    np.savez("d.npz", x=(x := normal(100, 8)), y=x @ normal(8, 1))
    options = "--data", "d.npz", "--label", "y", "--keep-quantized", "--epochs", 1, "--out", "out.onnx"
    assert "only goes from -1.28 to 1.27" in call("finetune", small, *options).stderr
    assert uf.load("out.onnx")["ys"].value == scales["ys"]


def test_a_form_that_cannot_be_written_is_refused_before_training(original, tmp_path):
    text = "net (float[n, 4] x) => (float[n, 2] y) { e = Neg(w) d = DequantizeLinear(e, s) y = MatMul(x, d) }"
    write_onnx(tmp_path / "odd.onnx", text, w=np.int8(normal(4, 2) * 9), s=np.float32(0.1))
    np.savez("d.npz", x=normal(8, 4), y=np.arange(8) % 2)
    message = failure("finetune", "odd.onnx", "--data", "d.npz", "--label", "y", "--keep-quantized", "--out", "o.onnx")
    assert "cannot be written back, as other ops compute" in message


@pytest.fixture
def teach(original):
    small = quantized(original, "blocks")
    return small, ("finetune", small, "--teacher", original, "--data", "unlabelled.npz", "--keep-quantized")


def test_a_teacher_wins_accuracy_back(original, teach):
    small, command = teach
    done = call_json(*command, "--epochs", 10, "--out", "out.onnx")
    assert distance("out.onnx", original) < 0.5 * distance(small, original)
    assert done["after"]["error"] < done["before"]["error"]
    assert structure("out.onnx") == structure(small)


@pytest.mark.parametrize("form", ["qdq", "qdq by channel", "operators"])
def test_a_teacher_mends_ranges_that_were_measured_on_other_data(original, form):
    """These inputs span the range of the real ones, but excite the layers far less."""
    x = patterned(128, 5, 1)[0]
    faint = x / 10
    faint[0, 0, 0, 0], faint[0, 0, 7, 7] = x.min(), x.max()
    small = quantized(original, form, {"x": faint})
    options = "--teacher", original, "--data", "unlabelled.npz", "--keep-quantized", "--epochs", 1
    assert "ranges of activations anew" in call("finetune", small, *options, "--out", "out.onnx").stderr
    assert distance("out.onnx", original) < 0.01 * distance(small, original)
    assert structure("out.onnx") == structure(small)
    assert kernels(original.with_name("out.onnx")) == kernels(small)
    call("finetune", small, *options, "--train", "w3*", "--out", "head.onnx")
    assert uf.load("head.onnx")["y_scale"].value == uf.load(small)["y_scale"].value


def test_new_ranges_beside_a_mask_mean_the_same_to_integer_kernels(tmp_path, monkeypatch):
    """They would lose the scores in rounding, if their sum with the mask got the range that it deserves."""
    monkeypatch.chdir(tmp_path)
    text = """net (float[n, 6] x, float[n, 6] hidden) => (float[n, 3] y) {
        a = MatMul(x, v) m = Mul(hidden, lowest) b = Add(a, m) p = Softmax(b) y = MatMul(p, w) }"""
    weights = {"v": normal(6, 6), "w": normal(6, 3), "lowest": np.float32(-3e38)}
    original = write_onnx(tmp_path / "float.onnx", text, **weights)

    def examples(seed):
        return {"x": normal(256, 6, seed=seed), "hidden": np.float32(np.arange(6) > 1 + np.arange(256)[:, None] % 5)}

    np.savez("d.npz", **examples(1))
    small, feeds = quantized(original, "qdq", examples(1)), examples(2)
    call(
        "finetune",
        small,
        "--teacher",
        original,
        "--data",
        "d.npz",
        "--keep-quantized",
        "--epochs",
        1,
        "--out",
        "o.onnx",
    )
    saved = uf.load("o.onnx")
    assert np.abs(judged("o.onnx", feeds) - saved.run(feeds)["y"]).max() <= 2 * saved["y_scale"].value


def test_a_model_that_overflows_without_its_ranges_is_still_taught(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """net (float[n, 4] x) => (float[n, 2] y) { d = DequantizeLinear(w, s) h = MatMul(x, d)
        q = QuantizeLinear(h, hs) r = DequantizeLinear(q, hs) e = Exp(r)
        p = QuantizeLinear(e, es) y = DequantizeLinear(p, es) }"""
    scales = {"s": np.float32(0.1), "hs": np.float32(0.01), "es": np.float32(0.05)}
    small = write_onnx(tmp_path / "m.onnx", text, w=np.int8(normal(4, 2) * 30), **scales)
    np.savez("d.npz", x=100 * normal(32, 4))
    options = "--teacher", small, "--data", "d.npz", "--keep-quantized", "--epochs", 1, "--out", "out.onnx"
    assert call_json("finetune", small, *options)["after"]["error"] == 0


def test_a_worse_file_is_never_saved(original):
    options = "--data", "unlabelled.npz", "--epochs", 2, "--lr", 5, "--out", "out.onnx"
    small = quantized(original, "qdq")
    done = call("finetune", small, "--teacher", small, "--keep-quantized", *options)
    assert "nothing came closer" in done.stderr
    assert "so the file's own stay" in done.stderr
    assert distance("out.onnx", small) == 0


@pytest.mark.parametrize("form", ["blocks", "qdq"])
def test_an_interrupted_lesson_goes_on(original, form, monkeypatch):
    small, usual = quantized(original, form, {"x": normal(8, 3, 8, 8)}), Distillation.on_epoch
    command = "finetune", small, "--teacher", original, "--data", "unlabelled.npz", "--keep-quantized", "--epochs", 4

    def interrupt(self, run, scores):
        usual(self, run, scores)
        if run.trainer.epochs == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Distillation, "on_epoch", interrupt)
        assert "--checkpoint 'out.checkpoint.ufz'" in call(*command, "--out", "out.onnx", status=130).stderr
    assert distance("out.onnx", original) < distance(small, original)
    done = call(*command, "--checkpoint", "out.checkpoint.ufz", "--out", "resumed.onnx")
    assert "Going on from step" in done.stderr
    call(*command, "--out", "whole.onnx")
    assert distance("resumed.onnx", "whole.onnx") < 1e-10


def test_a_smaller_float_model_learns_from_a_teacher(original, tmp_path):
    text = "net (float[n, 3, 8, 8] pixels) => (float[n, 5] scores) { f = Flatten(pixels) scores = MatMul(f, w) }"
    write_onnx(tmp_path / "tiny.onnx", text, w=normal(192, 5) / 50)
    done = call_json(
        "finetune", "tiny.onnx", "--teacher", original, "--data", "unlabelled.npz", "--epochs", 30, "--out", "o.onnx"
    )
    x = patterned(128, 5, 2)[0]
    before, after = (
        np.mean(np.square(judged(path, {"pixels": x}) - judged(original, {"x": x}))) for path in ("tiny.onnx", "o.onnx")
    )
    assert after < 0.5 * before
    assert done["after"]["agreement"] > done["before"]["agreement"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[n, 3, 8, 8] x) => (float[n, 192] y) { y = Flatten(x) }", "its 'y' has shape (16, 192)"),
        ("(float[n, 5] x) => (float[n, 5] y) { y = Relu(x) }", "it takes"),
    ],
)
def test_a_teacher_that_does_not_match_is_refused(original, tmp_path, text, cause):
    write_onnx(tmp_path / "other.onnx", f"net {text}")
    assert cause in failure(
        "finetune", original, "--teacher", "other.onnx", "--data", "unlabelled.npz", "--out", "o.onnx"
    )
    assert not (tmp_path / "o.onnx").exists()


def test_options_for_labels_are_refused_with_a_teacher(teach):
    assert "--classes is for learning labels" in failure(*teach[1], "--classes", "a,b", "--out", "out.onnx")


def test_quantize_beats_plain_rounding(original):
    options = "--data", "unlabelled.npz", "--weights", "int4", "--activations", "float", "--block-size", 16
    done = call_json("quantize", original, *options, "--epochs", 5, "--skip", "conv", "--out", "out.onnx")
    assert distance("out.onnx", original) < distance(quantized(original, "blocks"), original)
    assert len(done["epochs"]) == 5
    assert np.array_equal(uf.load("out.onnx")["w1"].value, uf.load(original)["w1"].value)
    assert "would overwrite" in failure("quantize", original, *options, "--out", original, status=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_of_a_text_file_is_an_example(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    text = "net (int64[n, t] ids) => (float[n, t, 4] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    write_onnx(tmp_path / "m.onnx", text, table=normal(4, 32), w=normal(32, 4))
    model = '{"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, "c": 3}, "unk_token": "?"}'
    (tmp_path / "tokenizer.json").write_text(
        f'{{"version": "1.0", "pre_tokenizer": {{"type": "Whitespace"}}, "model": {model}}}'
    )
    (tmp_path / "lines.txt").write_text('a, b\r\n\r\n"c\r\nb\tc a\r\n', encoding, newline="")
    done = call("quantize", "m.onnx", "--data", "lines.txt", "--activations", "float", "--epochs", 1, "--out", "o.onnx")
    assert "Examples: 3 to learn from" in done.stderr


def test_a_model_that_cannot_be_saved_is_refused_under_the_name_that_was_asked_for(original):
    np.savez("d.npz", **dict(zip("xy", patterned(20, 5, 1), strict=True)))
    message = failure("finetune", original, "--data", "d.npz", "--label", "y", "--out", "out.tflite")
    assert "cannot save 'out.tflite'" in message
