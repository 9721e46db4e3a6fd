"""What a new user does, in the current folder. check_package.py runs it in a venv that has no extras."""

import csv
import importlib
import pkgutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import unfreeze as uf

assert Path(uf.__file__).is_relative_to(sys.prefix), f"{uf.__file__} is not the installed package"
for module in pkgutil.walk_packages(uf.__path__, "unfreeze."):
    if module.name not in ("unfreeze.__main__", "unfreeze.interop.torch_layer", "unfreeze.interop.jax_function"):
        importlib.import_module(module.name)

random = np.random.default_rng(0)
model = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["" : 17]>
network (float[batch, 4] x) => (float[batch, 2] logits)
{ product = MatMul(x, first)  hidden = Relu(product)  logits = MatMul(hidden, second) }""")
for name, shape in {"first": (4, 16), "second": (16, 2)}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.3, shape).astype("f4"), name))
onnx.save(model, "model.onnx")
rows = random.normal(size=(200, 4)).astype("f4")
labels = (rows[:, 0] > rows[:, 1]).astype("int64")


def accuracy(path):
    (logits,) = ReferenceEvaluator(path).run(None, {"x": rows})
    return np.mean(logits.argmax(axis=1) == labels)


def command(line):
    program = Path(sysconfig.get_path("scripts"), "unfreeze")
    return subprocess.run([program, *line.split()], text=True, capture_output=True)


graph = uf.load("model.onnx")
graph.unfreeze()
loss = uf.losses.cross_entropy(graph["logits"], graph.placeholder("labels", "int64", ("batch",)))
uf.Trainer(loss, uf.optim.AdamW(0.02), engine="compiled").fit({"x": rows, "labels": labels}, epochs=20)
graph.save("by_library.onnx", outputs=["logits"])
for path in ("model.ufz", "model.fb"):
    graph.save(path, outputs=["logits"])
    assert np.mean(uf.load(path).run({"x": rows})["logits"].argmax(axis=1) == labels) == accuracy("by_library.onnx")

Path("graph.pbtxt").write_text("""
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "y" op: "Neg" input: "x" }""")
assert uf.load("graph.pbtxt").run({"x": [2]})["y"].tolist() == [-2]

with open("table.csv", "w", newline="") as file:
    examples = ([*row, ("no", "yes")[label]] for row, label in zip(rows, labels, strict=True))
    csv.writer(file).writerows([["a", "b", "c", "d", "answer"], *examples])
tuned = command("finetune model.onnx --data table.csv --label answer --epochs 40 --out by_command.onnx")
assert tuned.returncode == 0, tuned.stderr

refused = command("inspect hf://owner/repo/model.onnx")
assert refused.returncode == 1
assert "pip install 'unfreeze[hub]'" in refused.stderr, refused.stderr

before, by_library, by_command = map(accuracy, ["model.onnx", "by_library.onnx", "by_command.onnx"])
print(f"accuracy {before:.0%} before, {by_library:.0%} by the library, {by_command:.0%} by the command")
assert before < 0.8
assert min(by_library, by_command) > 0.9
