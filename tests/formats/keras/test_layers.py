"""Every layer, against what the Keras that wrote it computed."""

import numpy as np
import onnxruntime
import pytest

import unfreeze as uf
from tests.formats.keras.keras_cases import CASES
from tests.formats.keras.recorded import arrays_of, assert_close, assert_gives, feeds_of, load, numbered

every_case = pytest.mark.parametrize("name", CASES)
every_major = pytest.mark.parametrize("major", [2, 3])


@every_case
@every_major
@pytest.mark.parametrize("extension", ["h5", "keras"])
def test_outputs(tmp_path, major, name, extension):
    graph, arrays = load(tmp_path, major, f"{name}.{extension}"), arrays_of(major, name)
    assert_gives(graph, feeds_of(graph, arrays), numbered(arrays, "out"))


@every_case
@every_major
def test_gradients(tmp_path, major, name):
    graph, arrays = load(tmp_path, major, f"{name}.keras"), arrays_of(major, name)
    weights = graph.unfreeze() if len(arrays["norms"]) else []
    inputs = [item for item in graph.inputs if item.dtype.kind == "f"]
    if not inputs:
        assert not numbered(arrays, "grad")
        return
    pairs = [pair for pair in zip(graph.outputs, numbered(arrays, "cot"), strict=True) if pair[0].dtype.kind == "f"]
    outputs, cotangents = map(list, zip(*pairs, strict=True))
    got = graph.gradients(feeds_of(graph, arrays), outputs, [*inputs, *weights], cotangents, engine="reference")
    for item, wanted in zip(inputs, numbered(arrays, "grad"), strict=True):
        assert_close(got[item.name], wanted, item.name)
    assert_close(sorted(np.linalg.norm(got[item.name]) for item in weights), arrays["norms"])


@pytest.mark.parametrize("name", ["dense", "channels_last", "masked_recurrent", "recurrent", "attention", "nested"])
def test_saving_as_onnx(tmp_path, name):
    graph, arrays = load(tmp_path, 3, f"{name}.keras"), arrays_of(3, name)
    graph.save(path := tmp_path / "model.onnx")
    results = onnxruntime.InferenceSession(path).run(None, feeds_of(graph, arrays))
    for got, wanted in zip(results, numbered(arrays, "out"), strict=True):
        assert_close(got, wanted)


@every_major
def test_a_stateful_layer_goes_on_through_states(tmp_path, major):
    graph, arrays = load(tmp_path, major, "stateful.keras"), arrays_of(major, "stateful")
    feeds = feeds_of(graph, arrays)
    following = graph.run(feeds, graph.states.values())
    assert len(following) == 3
    assert_gives(graph, feeds | {old: following[new] for old, new in graph.states.items()}, numbered(arrays, "again"))


@every_major
@pytest.mark.parametrize("extension", ["h5", "keras"])
def test_names_and_frozen_layers(tmp_path, major, extension):
    graph = load(tmp_path, major, f"nested.{extension}")
    assert [[item.name for item in side] for side in (graph.inputs, graph.outputs)] == [["a", "b"], ["first", "second"]]
    trained = [item.name for item in graph.unfreeze()]
    assert {"shared/kernel", "shared/bias"} < set(trained)
    assert len(trained) == 6
    assert len(graph.unfreeze("pair/frozen/*")) == 6


def test_a_cut_leaves_the_rest_unread(tmp_path):
    whole, arrays = load(tmp_path, 3, "adam.h5"), arrays_of(3, "adam")
    results = whole.run({"x": arrays["x"]}, ["conv", "hidden"])
    part = uf.load(tmp_path / "adam.h5", inputs=["conv"], outputs=["hidden"])
    assert_gives(part, {"conv": results["conv"]}, [results["hidden"]])
    assert "scores/kernel" not in part
