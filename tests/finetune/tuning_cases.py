"""Small ONNX models and data for the tests of `unfreeze finetune`, which ONNX Runtime judges."""

import csv
import json

import numpy as np
import onnx
import onnxruntime
from click.testing import CliRunner
from onnx import helper, numpy_helper

from unfreeze.cli.main import main


def value(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def save_model(path, nodes, inputs, outputs, weights):
    nodes = [helper.make_node(op, reads.split(), [gives], **dict(*more)) for op, reads, gives, *more in nodes]
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", inputs, outputs, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def random_weights(dtype="float32", **shapes):
    random = np.random.default_rng(1)
    return {name: (random.normal(size=shape) * 0.4).astype(dtype) for name, shape in shapes.items()}


def mlp(path, width=3, ending=None, batch="n", dtype="float32", columns=None, weights=None, features=3):
    """With `columns`, it has an input for each."""
    nodes = [
        ("Reshape", "x shape", "flat"),
        ("Gemm", "flat w1 b1", "a", {"transB": 1}),
        ("Relu", "a", "h"),
        ("MatMul", "h w2", "p"),
        ("Add", "p b2", "z"),
        (ending or "Identity", "z", "y"),
    ]
    inputs = [value(name, dtype, [batch, 1]) for name in columns or ()] or [value("x", dtype, [batch, features])]
    if columns:
        nodes.insert(0, ("Concat", " ".join(columns), "x", {"axis": 1}))
    stored = random_weights(dtype, w1=(16, features), b1=(16,), w2=(16, width), b2=(width,)) | (weights or {})
    stored["shape"] = np.array([-1 if batch == "n" else batch, features])
    return save_model(path, nodes, inputs, [value("y", dtype, [batch, width])], stored)


def blobs(classes=3, count=120, raw=True):
    """With `raw`, the features are far from 0 and of very different scales."""
    random, labels = np.random.default_rng(2), np.arange(count) % classes
    angles = 2 * np.pi * labels / classes
    x = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1) + 0.15 * random.normal(size=(count, 3))
    return (x * [1000, 0.01, 50] + [20000, 0.5, -300] if raw else x).round(5), labels


def write_table(path, x, labels, header=("a", "b", "c", "kind")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *([*row, label] for row, label in zip(x, labels, strict=True))])
    return path


def invoke(model, data, *more, out=None):
    out = out or data.parent / "tuned.onnx"
    arguments = ["finetune", model, "--data", data, "--out", out, *more]
    return CliRunner().invoke(main, list(map(str, arguments)))


class Tuned:
    def __init__(self, model, data, *more, epochs=8, lr=0.02):
        result = invoke(model, data, "--json", "--epochs", epochs, "--lr", lr, *more)
        assert result.exit_code == 0, result.stderr
        self.path, self.said, self.result = data.parent / "tuned.onnx", result.stderr, json.loads(result.stdout)
        onnx.checker.check_model(self.path, full_check=True)
        self.session = onnxruntime.InferenceSession(self.path)
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.labels = json.loads(self.metadata.get("unfreeze.labels", "[]"))

    def __call__(self, **feeds):
        return self.session.run(None, feeds)[0]

    def accuracy(self, labels, **feeds):
        return np.mean(np.array(self.labels)[self(**feeds).argmax(axis=1)] == np.asarray(labels).astype(str))
