"""Keras itself as the judge, of published architectures and of what is written back. `make keras` runs this."""

import numpy as np
import pytest
from click.testing import CliRunner

import unfreeze as uf
from tests.formats.keras.record import call, keras_of
from tests.formats.keras.recorded import arrays_of, assert_close, feeds_of, load, unpack
from unfreeze.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
every_form = pytest.mark.parametrize(("major", "extension"), [(2, "h5"), (2, "keras"), (3, "h5"), (3, "keras")])


def assert_keras_agrees(major, path, graph, feeds):
    model = keras_of(major).models.load_model(path, compile=path.suffix == ".keras" or major == 2)
    for got, wanted in zip(graph.run(feeds, engine="reference").values(), call(model, feeds.values()), strict=True):
        assert_close(got, np.asarray(wanted))


@every_form
@pytest.mark.parametrize("name", ["nested", "given_states"])
def test_new_weights(tmp_path, major, extension, name):
    graph = load(tmp_path, major, f"{name}.{extension}")
    for weight in graph.unfreeze("*"):
        weight.value = 0.9 * weight.value + 0.01
    graph.save(path := tmp_path / f"tuned.{extension}")
    assert_keras_agrees(major, path, graph, feeds_of(graph, arrays_of(major, name)))


@every_form
@pytest.mark.parametrize("kind", ["convolution", "unbiased"])
def test_a_new_head(tmp_path, major, extension, kind):
    keras = keras_of(major)
    heads = {
        "convolution": [keras.layers.Conv2D(3, 1), keras.layers.Reshape((3,)), keras.layers.Activation("softmax")],
        "unbiased": [keras.layers.Flatten(), keras.layers.Dense(3, use_bias=False), keras.layers.Softmax()],
    }
    keras.Sequential([keras.Input((1, 1, 4), name="x"), *heads[kind]]).save(path := tmp_path / f"model.{extension}")
    graph = uf.load(path)
    uf.tuning.replace_head(graph, 5)
    graph.parameters["head.bias"].value = np.arange(5, dtype=np.float32)
    graph.save(path)
    assert_keras_agrees(major, path, graph, {"x": np.random.default_rng(0).normal(size=(2, 1, 1, 4)).astype("float32")})


@every_form
@pytest.mark.parametrize("is_functional", [False, True])
def test_the_command_puts_a_head_on_a_model_that_has_none(tmp_path, major, extension, is_functional):
    keras = keras_of(major)
    model = keras.Sequential([keras.Input((4, 4, 3), name="x"), keras.layers.Conv2D(8, 3, activation="tanh")])
    if is_functional:
        inner = keras.Model(model.inputs[0], model.outputs[0])
        model = keras.Model(x := keras.Input((4, 4, 3), name="x"), inner(x))
    model.save(path := tmp_path / f"model.{extension}")
    assert_command_learns(major, path)


@every_form
def test_the_command_learns_new_classes(tmp_path, major, extension):
    assert_command_learns(major, unpack(tmp_path, major, f"adam.{extension}"))


def assert_command_learns(major, model):
    random = np.random.default_rng(0)
    labels = np.arange(200) % 4
    shape = uf.load(model).inputs[0].shape[1:]
    x = (random.normal(size=(4, *shape))[labels] + 0.2 * random.normal(size=(200, *shape))).astype("float32")
    np.savez(data := model.with_name("data.npz"), x=x, label=labels)
    out = model.with_stem("tuned")
    options = ["--data", data, "--label", "label", "--out", out, "--epochs", 30, "--lr", 0.03]
    result = CliRunner().invoke(main, ["finetune", *map(str, [model, *options])], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (scores,) = call(keras_of(major).models.load_model(out, compile=False), [x])
    assert scores.shape == (200, 4)
    assert np.mean(np.argmax(scores, 1) == labels) > 0.9


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "EfficientNetB0", "DenseNet121"])
def test_applications(tmp_path, name):
    """Untrained statistics would let the signal die out, so they are first set to those of the batch."""
    keras = keras_of(3)
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classes=10)
    x = np.random.default_rng(0).normal(size=(4, 64, 64, 3)).astype("float32")
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)
    wanted = np.asarray(model(x, training=False))
    assert np.median(wanted.std(0)) > 1e-4
    for extension in ("h5", "keras"):
        model.save(path := tmp_path / f"model.{extension}")
        graph = uf.load(path)
        (got,) = graph.run({graph.inputs[0].name: x}, engine="reference").values()
        np.testing.assert_allclose(got, wanted, atol=2e-4)
