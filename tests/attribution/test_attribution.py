import runpy
import sys

import numpy as np
import pytest
from PIL import Image

import unfreeze as uf
from tests import ROOT
from tests.support.helpers import ENGINES, normal, run_in_onnxruntime
from unfreeze import ops
from unfreeze.attribution import grad_cam, integrated_gradients, saliency

METHODS = (saliency, integrated_gradients, grad_cam)


def doubles(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float64)


def close(got, want, tolerance=1e-9):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def network(layout="NCHW", batch="batch", ending=ops.identity):
    """As many rows, columns and channels as examples, so that no size gives an axis away."""
    graph = uf.Graph()
    x = graph.placeholder("image", "float64", (batch, 3, 3, 3))
    first = ops.transpose(x, (0, 3, 1, 2)) if layout == "NHWC" else x
    maps = ops.conv(ops.tanh(ops.conv(first, doubles(4, 3, 3, 3) / 4, padding=1)), doubles(3, 4, 1, 1))
    maps = ops.transpose(maps, (0, 2, 3, 1)) if layout == "NHWC" else maps
    pooled = ops.mean(ops.softplus(maps).rename("maps"), axis=(1, 2) if layout == "NHWC" else (2, 3))
    graph.outputs = [ending((pooled @ graph.constant("head", doubles(3, 5))).rename("logits")).rename("out")]
    return graph


def text_model(ids_dtype="int64"):
    graph = uf.Graph()
    segments = graph.placeholder("segments", "int64", ("batch", "length"))
    ids = graph.placeholder("ids", ids_dtype, ("batch", "length"))
    mask = graph.placeholder("mask", "float64", ("batch", "length"))
    flat = ops.take(graph.constant("words", doubles(11, 4)), ops.reshape(ops.cast(ids, "int32"), (-1,)))
    vectors = ops.reshape(flat, (ops.size(ids, 0), ops.size(ids, 1), 4)).rename("vectors")
    hidden = (vectors + ops.take(graph.constant("kinds", doubles(2, 4)), segments)) * mask[..., None]
    graph.outputs = [ops.sum(hidden, axis=1) @ doubles(4, 3)]
    ids = np.array([[1, 5, 7], [10, 2, 0]])
    return graph, {"ids": ids, "segments": ids % 2, "mask": (ids > 0).astype(float)}


IMAGES, TARGETS = doubles(3, 3, 3, 3), [4, 0, 2]


@pytest.mark.parametrize("engine", ENGINES)
def test_saliency_is_each_examples_own_finite_difference(engine):
    graph, direction = network(), doubles(3, 3, 3, 3, seed=1)
    found = saliency(graph, {"image": IMAGES}, target=TARGETS, engine=engine)
    up, down = (graph.run({"image": IMAGES + step * direction})["out"][range(3), TARGETS] for step in (1e-6, -1e-6))
    close((found.values * direction).sum(axis=(1, 2, 3)), (up - down) / 2e-6, 1e-7)
    close(found.heat, np.sqrt((found.values**2).sum(axis=1)))
    close(found.score, (up + down) / 2)
    assert (found.wrt, found.target.tolist(), found.completeness_error) == ("image", TARGETS, None)


def test_integrated_gradients_of_a_cubic_and_the_error_of_too_few_steps():
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", ("batch", 4))
    graph.outputs = [x**3 @ doubles(4, 2)]
    rows, start, weights = doubles(3, 4), doubles(4), doubles(4, 2).T[[1, 0, 1]]
    exact, rough = (
        integrated_gradients(graph, {x: rows}, target=[1, 0, 1], baseline=start, steps=steps) for steps in (2, 1)
    )
    close(exact.values, (rows**3 - start**3) * weights)
    close(exact.baseline_score, weights @ start**3)
    close(exact.completeness_error, np.zeros(3))
    close(rough.completeness_error, (-((rows - start) ** 3) / 4 * weights).sum(axis=1))


@pytest.mark.parametrize("batch", ["batch", 3])
def test_grad_cam_before_a_mean_and_a_linear_head_is_the_class_activation_map(batch):
    graph = network(batch=batch)
    found = grad_cam(graph, {"image": IMAGES}, target=TARGETS)
    maps = graph.run({"image": IMAGES}, "maps")["maps"]
    assert found.wrt == "maps"
    assert found.heat.any()
    close(found.heat, np.maximum(np.einsum("nchw,cn->nhw", maps, graph["head"].value[:, TARGETS]) / 9, 0))


@pytest.mark.parametrize("method", METHODS)
def test_the_layout_changes_no_heat(method):
    first = method(network(), {"image": IMAGES}, target=TARGETS, engine="reference")
    last = method(network("NHWC"), {"image": IMAGES.transpose(0, 2, 3, 1)}, target=TARGETS, engine="reference")
    close(last.heat, first.heat)


def spelled_softmax(x):
    powers = ops.exp(x)
    return powers / ops.sum(powers, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "ending", [ops.softmax, spelled_softmax, ops.log_softmax, lambda x: ops.softmax(x)[..., None, None]]
)
def test_a_final_softmax_is_looked_behind(ending):
    graph, plain = network(ending=ending), saliency(network(), {"image": IMAGES}, engine="reference")
    found = saliency(graph, {"image": IMAGES}, engine="reference")
    assert found.of == "logits"
    close(found.values, plain.values)
    kept = saliency(graph, {"image": IMAGES}, logits=False, engine="reference")
    close(kept.score, graph.run({"image": IMAGES})["out"].max(axis=1).ravel())


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize("wrt", [None, "ids"])
def test_token_ids_stand_for_their_embeddings(dtype, wrt):
    graph, feeds = text_model(dtype)
    padding = {"ids": np.full((2, 3), 3)}
    found = integrated_gradients(graph, feeds, wrt=wrt, target=[2, 1], baseline=padding, steps=1)
    change = doubles(11, 4)[feeds["ids"]] - doubles(11, 4)[3]
    assert found.wrt == "vectors"
    close(found.heat, np.einsum("ntd,dn->nt", change, doubles(4, 3)[:, [2, 1]]) * feeds["mask"])


def test_examples_come_first_for_a_weight_and_for_a_tensor_with_time_first():
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", (3, 3))
    graph.outputs = [ops.transpose(ops.transpose(x).rename("turned")) @ graph.constant("w", doubles(3, 2))]
    rows, target = doubles(3, 3), [1, 0, 1]
    close(saliency(graph, {x: rows}, wrt="w", target=target).values, rows[..., None] * np.eye(2)[target][:, None])
    close(saliency(graph, {x: rows}, wrt="turned", target=target).values, doubles(3, 2).T[target])
    close(integrated_gradients(graph, {x: rows}, wrt="w", steps=1).completeness_error, np.zeros(3))


def test_a_vision_transformer_gets_a_grid_of_patches():
    graph = uf.Graph()
    x = graph.placeholder("x", "float64", (1, 3, 4, 6))
    patches = ops.transpose(ops.reshape(ops.conv(x, doubles(5, 3, 2, 2), strides=2), (1, 5, 6)), (0, 2, 1))
    tokens = ops.layer_norm(ops.concatenate([graph.constant("class", doubles(1, 1, 5)), patches], 1)).rename("tokens")
    mixed = ops.softmax(tokens @ ops.swapaxes(tokens, 1, 2) / 9) @ tokens
    graph.outputs = [mixed[:, 0] @ doubles(5, 2)]
    found = grad_cam(graph, {x: doubles(1, 3, 4, 6)}, engine="reference")
    assert (found.wrt, found.heat.shape, found.heat.any()) == ("tokens", (1, 2, 3), True)


def test_scores_with_several_axes_take_a_tuple_and_scores_without_a_batch_are_one_example():
    graph = uf.Graph()
    x = graph.placeholder("x", "float64")
    graph.outputs = [x * x]
    found = saliency(graph, {x: doubles(2, 3, 4)}, target=(-1, [0, 2]))
    want = np.zeros((2, 3, 4))
    want[[0, 1], 2, [0, 2]] = 2 * doubles(2, 3, 4)[[0, 1], 2, [0, 2]]
    close(found.values, want)
    with pytest.raises(uf.GradientError, match="tuple of 2 indices"):
        saliency(graph, {x: doubles(2, 3, 4)})
    graph.outputs = [x @ doubles(4, 3)]
    close(saliency(graph, {x: doubles(4)}, target=2).values, doubles(4, 3).T[2:])


@pytest.mark.parametrize("method", METHODS)
def test_the_graph_stays_as_it_was_with_its_random_numbers(method):
    graph, untouched = (network(ending=lambda x: ops.dropout(x, 0.5)) for _ in range(2))
    found = method(graph, {"image": IMAGES}, engine="reference")
    assert graph.summary() == untouched.summary()
    close(graph.run({"image": IMAGES})["out"], untouched.run({"image": IMAGES})["out"])
    assert found.completeness_error is None or np.abs(found.completeness_error).max() < 1e-6


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (saliency, {"target": 5}, "among the 5 classes"),
        (saliency, {"target": [1, 2]}, "each of the 3 examples"),
        (saliency, {"target": "cat"}, "an integer target"),
        (saliency, {"of": "maps", "wrt": "head", "target": (0, 0, 0)}, "do not depend on"),
        (integrated_gradients, {"steps": 0}, "positive integer"),
        (integrated_gradients, {"baseline": [1, 2]}, "broadcasts to"),
        (integrated_gradients, {"baseline": None}, "finite baseline"),
        (grad_cam, {"wrt": "logits"}, "channels and places"),
        (grad_cam, {"channel_axis": 4}, "channel_axis"),
    ],
)
def test_bad_requests_name_the_cause(method, options, message):
    with pytest.raises(uf.GradientError, match=message):
        method(network(), {"image": IMAGES}, engine="reference", **options)


def test_a_choice_that_is_not_clear_is_left_to_the_caller():
    graph = uf.Graph()
    a, b = (graph.placeholder(name, "float64", (1, 2)) for name in "ab")
    graph.outputs = [(a * b).rename("product"), a + b]
    feeds = {a: [[1, 2]], b: [[3, 4]]}
    with pytest.raises(uf.GradientError, match="`of`"):
        saliency(graph, feeds)
    with pytest.raises(uf.GradientError, match="`wrt`"):
        saliency(graph, feeds, of="product")
    with pytest.raises(uf.GradientError, match="no convolution"):
        grad_cam(graph, feeds, of="product")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_adversarial_example_fools_a_model_within_its_budget(layout, tmp_path, monkeypatch):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (1, 3, 6, 8) if layout == "NCHW" else (1, 6, 8, 3))
    maps = ops.conv(x if layout == "NCHW" else ops.transpose(x, (0, 3, 1, 2)), normal(4, 3, 3, 3) / 5)
    graph.save(tmp_path / "model.onnx", [ops.softmax(ops.flatten(ops.tanh(maps), 1) @ normal(96, 5) / 5).rename("y")])
    photo = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(photo).save(tmp_path / "photo.png")

    def chances(pixels):
        scaled = np.float32((pixels[None] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
        return run_in_onnxruntime("model.onnx", {"x": scaled.transpose(0, 3, 1, 2) if layout == "NCHW" else scaled})[0]

    monkeypatch.chdir(tmp_path)
    target = np.argsort(chances(photo)[0])[-2]
    monkeypatch.setattr(sys, "argv", ["", "model.onnx", "photo.png", f"--target={target}", "--budget=20"])
    runpy.run_path(str(ROOT / "examples/adversarial.py"))
    with Image.open("build/adversarial.png") as saved:
        changed = np.asarray(saved, int)
    assert chances(changed).argmax() == target
    assert np.abs(changed - photo).max() <= 20
