"""Writes `tests/data/keras_<major>.zip`. It needs TensorFlow and tf-keras: `python -m tests.formats.keras.record 3`."""

import importlib
import io
import os
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np

from tests.formats.keras.keras_cases import CASES, TRAINED, classifier

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # for channels-first layers
BATCH = 3


def keras_of(major):
    return importlib.import_module("keras" if major == 3 else "tf_keras")


def randomise(model, random):
    for weight in model.weights:
        if "int" not in str(weight.dtype):
            values = np.round(random.normal(size=weight.shape) * 32) / 64  # few digits keep the files small
            weight.assign((abs(values) + 0.5 if "variance" in weight.name else values).astype("float32"))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()


def example(tensor, random):
    shape = [BATCH, *(size or 4 for size in tensor.shape[1:])]
    if tensor.name == "ids":
        return (random.integers(1, 6, shape) * [[1, 0, 1, 1, 0], [0, 1, 1, 1, 1], [1, 1, 1, 0, 0]]).astype("int32")
    values = random.normal(size=shape).astype("float32")
    if tensor.name == "gappy":
        values[0, 1] = values[1, 0] = values[2, -2:] = 0
    return values


def call(model, inputs, **options):
    import tensorflow as tf

    tensors = list(map(tf.convert_to_tensor, inputs))
    if isinstance(getattr(model, "input", None), dict):
        tensors = [dict(zip(sorted(model.input), tensors, strict=True))]
    return tf.nest.flatten(model(tensors if len(tensors) > 1 else tensors[0], training=False))


def results(model, random, is_stateful):
    """The gradients are for the inputs and, as their norm, for the weights."""
    import tensorflow as tf

    inputs = [tf.constant(example(item, random)) for item in model.inputs]
    with tf.GradientTape() as tape:
        tape.watch(floats := [x for x in inputs if x.dtype.is_floating])
        outputs = call(model, inputs)
        cotangents = [np.round(random.normal(size=y.shape) * 2).astype("float32") for y in outputs]
        total = sum(tf.reduce_sum(y * g) for y, g in zip(outputs, cotangents, strict=True) if y.dtype.is_floating)
    slopes, by_weight = tape.gradient(total, [floats, model.trainable_weights], unconnected_gradients="zero")
    groups = {"in": inputs, "out": outputs, "cot": cotangents, "grad": slopes}
    groups["again"] = call(model, inputs) if is_stateful else []
    arrays = {f"{key}{place}": np.asarray(x) for key, group in groups.items() for place, x in enumerate(group)}
    norms = sorted(np.linalg.norm(tf.convert_to_tensor(item)) for item in by_weight)
    return arrays | {"norms": np.array(norms)}


def trained(keras, loss, optimizer, random, save):
    model = classifier(keras)
    randomise(model, random)
    model.compile(optimizer(keras.optimizers), loss)
    x, labels = random.normal(size=(6, 4, 4, 2)).astype("float32"), random.integers(0, 3, 6)
    y = labels if loss.startswith("sparse") else np.eye(3, dtype="float32")[labels]
    losses = []
    for step in range(4):
        if step == 2:
            save(model)
        model.reset_metrics()
        losses.append(model.train_on_batch(x, y))
    return {"x": x, "y": y, "losses": np.array(losses[2:]), "after": np.asarray(model(x, training=False))}


def main(major):
    keras, members = keras_of(major), {}
    with tempfile.TemporaryDirectory() as folder:

        def save(model, name):
            for extension in ("h5", "keras"):
                model.save(path := f"{folder}/model.{extension}")
                members[f"{name}.{extension}"] = Path(path).read_bytes()

        def note(name, arrays):
            np.savez(content := io.BytesIO(), **arrays)
            members[f"{name}.npz"] = content.getvalue()

        for name, make in CASES.items():
            model, random = make(keras, major), np.random.default_rng(0)
            randomise(model, random)
            save(model, name)
            note(name, results(model, random, name == "stateful"))
        for name, settings in TRAINED.items():
            note(name, trained(keras, *settings, np.random.default_rng(0), lambda model, n=name: save(model, n)))
    with zipfile.ZipFile(Path(__file__).parents[2] / f"data/keras_{major}.zip", "w", zipfile.ZIP_LZMA) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(int(sys.argv[1]))
