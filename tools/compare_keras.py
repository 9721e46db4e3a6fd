"""Checks Keras models, as frozen graphs and as SavedModels, against TensorFlow.

It compares outputs, gradients, one step of fine-tuning, and the outputs of the ONNX export in ONNX Runtime.
TensorFlow runs in a process of its own, which may belong to another environment:

    python -m venv ~/tf && ~/tf/bin/pip install tensorflow-cpu keras
    python tools/compare_keras.py --tensorflow-python ~/tf/bin/python
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = ("mobilenet_v2", "lstm", "attention")
FORMS = ("frozen.pb", "frozen_functional.pb", "saved_model")
LEARNING_RATE = 1e-3
TOLERANCE = 1e-3
"""As a share of the largest value."""


def build(name):
    import keras
    from keras import layers

    if name == "mobilenet_v2":
        return keras.applications.MobileNetV2((64, 64, 3), weights=None, classes=10, classifier_activation=None)
    x = keras.Input((12, 16))
    if name == "lstm":
        return keras.Model(x, layers.Dense(4)(layers.LSTM(8)(layers.LSTM(24, return_sequences=True)(x))))
    attended = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x, use_causal_mask=True))
    mixed = layers.Dense(16)(layers.Dense(32, activation="gelu")(attended))
    return keras.Model(x, layers.LayerNormalization()(attended + mixed))


def inputs_for(model, random):
    """Of many inputs, the three that keep furthest from ReLU's kinks, where rounding alone decides the gradient."""
    import keras

    candidates = random.normal(size=(256, *model.input_shape[1:])).astype("float32")
    if not (before := [layer.input for layer in model.layers if isinstance(layer, keras.layers.ReLU)]):
        return candidates[:3]
    probe = keras.Model(model.input, before)
    margins = [
        np.min([np.minimum(abs(part), abs(part - 6)).min((1, 2, 3)) for part in map(np.array, probe(batch))], 0)
        for batch in np.split(candidates, 16)
    ]
    return candidates[np.argsort(np.concatenate(margins))[-3:]]


def record(name, folder):
    """Writes the model in each form, and what TensorFlow computes for it."""
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    model, random = build(name), np.random.default_rng(0)
    weights = model.trainable_variables
    for weight in weights:  # no two are then equal, so that their values identify them in any file
        weight.assign_add(random.normal(0, 0.02, weight.shape))
    if norms := [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]:
        for layer in norms:  # without fitting statistics, the signal dies out in a deep untrained network
            layer.momentum = 0.0
        model(random.normal(size=(16, *model.input_shape[1:])), training=True)

    model.export(str(folder / "saved_model"), verbose=False)
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(tf.TensorSpec(model.input_shape))
    for file, lowered in (("frozen.pb", True), ("frozen_functional.pb", False)):
        frozen = convert_variables_to_constants_v2(function, lower_control_flow=lowered)
        (folder / file).write_bytes(frozen.graph.as_graph_def().SerializeToString())

    x = tf.constant(inputs_for(model, random))
    target = random.normal(size=(3, *model.output_shape[1:])).astype("float32")
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x, training=False)
        loss = tf.reduce_mean(tf.square(y - target))
    x_gradient, *gradients = tape.gradient(loss, [x, *weights])
    arrays = {"x": x, "target": target, "y": y, "x_gradient": x_gradient}
    for place, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
        arrays |= {f"weight{place}": weight.numpy(), f"gradient{place}": gradient}
        weight.assign_sub(LEARNING_RATE * gradient)
    np.savez(folder / "record.npz", **arrays, tuned=model(x, training=False))


def error(got, want):
    if [np.shape(item) for item in got] != [item.shape for item in want]:
        return np.inf
    got, want = (np.concatenate([np.ravel(item) for item in side]) for side in (got, want))
    return np.abs(got - want).max() / np.abs(want).max()


def compare(path, expected, engine):
    """Yields each thing that is compared, with its error."""
    import onnxruntime

    import unfreeze as uf

    onnxruntime.set_default_logger_severity(3)
    graph = uf.load(path)
    (x,), (y,) = graph.inputs, graph.outputs
    feeds = {x.name: expected["x"]}
    yield "outputs", error(graph.run(feeds, engine=engine).values(), [expected["y"]])

    places = range(sum(key.startswith("weight") for key in expected))
    found = {weight.value.tobytes(): weight for weight in graph.unfreeze()}
    weights = [found.pop(expected[f"weight{place}"].tobytes(), None) for place in places]
    if found or None in weights:
        raise ValueError(f"unfreeze() missed {weights.count(None)} weights, and took {list(found.values())} for some")
    loss = uf.ops.mean(uf.ops.square(y - expected["target"]))
    x_gradient, *gradients = graph.gradients(feeds, loss, [x, *weights], engine=engine).values()
    yield "input gradient", error([x_gradient], [expected["x_gradient"]])
    yield "weight gradients", error(gradients, [expected[f"gradient{place}"] for place in places])

    uf.Trainer(loss, uf.optim.SGD(LEARNING_RATE), engine).step(feeds)
    yield "fine-tuned", error(graph.run(feeds, y, engine).values(), [expected["tuned"]])

    graph.save(path.parent / "model.onnx", y)
    session = onnxruntime.InferenceSession(path.parent / "model.onnx")
    yield "ONNX", error(session.run(None, feeds), [expected["tuned"]])


def check(name, folder, engine):
    expected, passed = dict(np.load(folder / "record.npz")), True
    for form in FORMS:
        print(f"{name} {form}:", end="", flush=True)
        try:
            for what, size in compare(folder / form, expected, engine):
                print(f" {what} {size:.0e}{'' if size <= TOLERANCE else ' FAILED'};", end="", flush=True)
                passed &= size <= TOLERANCE
            print()
        except Exception as problem:
            print(f" FAILED with {type(problem).__name__}: {problem}")
            passed = False
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tensorflow-python", default=sys.executable)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--folder", type=Path, help="keeps the models here, and uses those that it already holds")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return record(args.models[0], args.folder)
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            folder = (args.folder or Path(scratch)) / name
            if not (folder / "record.npz").exists():
                folder.mkdir(parents=True, exist_ok=True)
                command = [args.tensorflow_python, __file__, "--record", "--models", name, "--folder", folder]
                subprocess.run(command, check=True, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"})
            passed &= check(name, folder, args.engine)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
